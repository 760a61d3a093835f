"""The listening sockets, and the limit on how many connections they accept."""

import asyncio
import resource
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import cast

import structlog
from aiohttp import web

from sidecar.config.values import Address
from sidecar.service import systemd

log = structlog.get_logger()

BACKLOG = 4096
_RESERVED_FILES = 256  # for the upstream's connections, the log and the usage file
_BUSY = b'{"error":"the sidecar has too many connections (see server.maxConnections); try again later"}'


def bind(address: Address) -> list[socket.socket]:
    if inherited := systemd.inherited_sockets():
        return inherited
    if address.host in ("", "::") and socket.has_dualstack_ipv6():
        return [socket.create_server(("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True)]
    return [socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)]


def raise_file_limit() -> int:
    """Every waiting request holds a socket, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 < hard < 1 << 20 else 1 << 16, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class ConnectionLimit:
    """A protocol factory that gives connections past the limit a 503."""

    def __init__(self, server: web.Server, limit: Callable[[], int]) -> None:
        self._server = server
        self._limit = limit
        self._by_files = max(raise_file_limit() - _RESERVED_FILES, 64)
        self._at_most = 0  # counting is slow, so it is done only when this bound reaches the limit
        self._arriving = 0  # accepted in this round of the loop, and not yet known to the server

    def __call__(self) -> asyncio.BaseProtocol:
        limit = min(self._limit(), self._by_files)
        if self._at_most >= limit:
            self._at_most = len(self._server.connections) + self._arriving
            if self._at_most >= limit:
                log.warning("refused a connection: too many are open", limit=limit)
                return _TurnAway()
        self._at_most += 1
        if not self._arriving:
            asyncio.get_running_loop().call_soon(setattr, self, "_arriving", 0)
        self._arriving += 1
        return self._server()


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        asyncio.get_running_loop().call_later(1, transport.close)

    def data_received(self, data: bytes) -> None:
        head = b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 5\r\n"
        self._transport.write(head + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY))
        self._transport.close()
