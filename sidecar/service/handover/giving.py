"""The old process's part: it leaves its clients with systemd."""

import asyncio
from math import inf

import structlog

from sidecar.core.snapshot import Wait
from sidecar.proxy.drain import POLL_SECONDS
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.handler import Proxy
from sidecar.proxy.inheritance import as_sent, can_be_inherited, inheritance_of
from sidecar.proxy.open_exchanges import is_arriving
from sidecar.service import systemd
from sidecar.service.connections import Connection, Connections
from sidecar.service.handover.parcel import Client, pack

log = structlog.get_logger()

LAST_BYTES_SECONDS = 2.0  # for a request that is still arriving, and an answer that is still being read


async def wait_until_still(proxy: Proxy, connections: Connections) -> None:
    """A client may send its next request at any moment. What has not been read stays in its socket."""
    for _ in range(round(LAST_BYTES_SECONDS / POLL_SECONDS)):
        await asyncio.sleep(POLL_SECONDS)
        await proxy.drain.wait()
        in_use = {exchange.http.protocol for exchange in proxy.exchanges}
        others = [connection for connection in connections if connection not in in_use]
        for connection in others:
            if connection.is_idle and connection.transport:
                connection.transport.pause_reading()
        if all(connection.is_idle for connection in others) and not any(map(is_arriving, proxy.exchanges)):
            return


def hand_over(proxy: Proxy, connections: Connections) -> None:
    """It does not await, so no byte is read or written in between. Whoever is left over can still be refused."""
    waiting = [exchange for exchange in proxy.exchanges if _can_go(exchange)]
    waiting.sort(key=lambda exchange: exchange.submission.ticket if exchange.submission else inf)
    clients = {exchange.http.protocol: _waiting_client(proxy, exchange) for exchange in waiting}
    clients |= {connection: _idle_client(connection) for connection in connections if connection.is_idle}
    try:
        with pack(list(clients.values())) as parcel:
            systemd.store(parcel)
    except OSError as error:
        log.error("the waiting requests could not be handed over, so they are refused", problem=error.strerror)
        return
    for exchange in waiting:
        exchange.is_handed_over = True
    for connection in clients:
        assert connection.transport
        connection.transport.abort()  # only this process's descriptor: the client notices nothing
    log.info("handed over to systemd, for the next start", requests=len(waiting))


def _can_go(exchange: Exchange) -> bool:
    """Even one that runs, if it has outlasted the drain: it begins again."""
    transport = exchange.http.transport
    is_connected = transport is not None and not transport.is_closing() and not exchange.unsent_bytes
    return is_connected and (exchange.submission is not None or exchange.is_set_aside) and can_be_inherited(exchange)


def _waiting_client(proxy: Proxy, exchange: Exchange) -> Client:
    """A request that was sent behind this one stays here. A close tells its client to send it again."""
    connection = exchange.http.protocol
    assert isinstance(connection, Connection)
    wait = proxy.tickets.view(exchange.submission).wait if exchange.submission else Wait()
    inheritance = inheritance_of(exchange, wait)
    request = as_sent(exchange, closes_connection=connection.has_next_request)
    return Client(exchange.http.get_extra_info("socket").fileno(), inheritance, request)


def _idle_client(connection: Connection) -> Client:
    assert connection.transport
    return Client(connection.transport.get_extra_info("socket").fileno())
