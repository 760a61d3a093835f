"""The decisions: who may ask, who goes next, and how long it will take. No I/O, no asyncio, no clock."""
