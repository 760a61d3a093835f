"""The decisions: who may ask, who goes next, and how long it will take. No I/O, no asyncio, no clock.

Code outside this package imports four modules and no other:

    scheduler   the door: events go in, snapshots come out. Only the proxy's driver imports it.
    request     what it is told about a request
    policy      what it is told of the configuration
    snapshot    what it answers with
"""
