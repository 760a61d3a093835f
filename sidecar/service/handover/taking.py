"""The new process's part: it serves the clients that the old one left, as if they had just sent their requests."""

import asyncio
import socket
from contextlib import suppress

import structlog

from sidecar.proxy.handler import Proxy
from sidecar.proxy.open_exchanges import is_arriving
from sidecar.service import systemd
from sidecar.service.connections import Connections
from sidecar.service.handover.parcel import Client, unpack

log = structlog.get_logger()

QUEUEING_SECONDS = 5.0


async def take_over(proxy: Proxy, connections: Connections) -> None:
    """Due before any new connection is accepted."""
    parcel = systemd.take_stored()
    if not parcel:
        return
    proxy.tickets.pauses.holds_everybody = True  # or whoever is read fastest would start first
    requests = 0
    for client in unpack(parcel):
        with suppress(OSError):  # it has left meanwhile
            requests += await _connect(client, proxy, connections)
    with suppress(TimeoutError):
        await asyncio.wait_for(_until_all_are_queued(proxy), QUEUEING_SECONDS)
    proxy.tickets.pauses.holds_everybody = False
    await proxy.exchanges.follow_pauses(newest_first=False)
    log.info("took over from the last process", requests=requests)


async def _connect(client: Client, proxy: Proxy, connections: Connections) -> bool:
    """True if it brings a request."""
    accepted = socket.socket(fileno=client.descriptor)
    _, connection = await asyncio.get_running_loop().connect_accepted_socket(connections.admit, accepted)
    if not client.inheritance:
        return False
    proxy.inheritances.expect(connection, client.inheritance)
    connection.data_received(b"".join(client.request))
    return True


async def _until_all_are_queued(proxy: Proxy) -> None:
    while proxy.inheritances.are_expected or any(each.seniority and is_arriving(each) for each in proxy.exchanges):
        await asyncio.sleep(0.01)
