"""The clients' connections, and the limit on how many there are."""

import asyncio
import resource
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import cast

import structlog
from aiohttp import web

from sidecar.service.application import CONNECTION_SETTINGS

log = structlog.get_logger()

_RESERVED_FILES = 256  # for the upstream's connections, the log and the usage file
_BUSY = b'{"error":"the sidecar has too many connections (see server.maxConnections); try again later"}'


class Connection(web.RequestHandler):
    """It knows when it is between two requests, and so could go on in another process."""

    _is_between_requests = True

    def data_received(self, data: bytes) -> None:
        if data:
            self._is_between_requests = False
        super().data_received(data)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        finished = await super().finish_response(request, resp, start_time)
        self._is_between_requests = request.content.is_eof() and not self.has_next_request
        return finished

    @property
    def has_next_request(self) -> bool:
        """One that came before the last answer was out. aiohttp 3.14 has no public way to tell."""
        return bool(self._messages)

    @property
    def is_idle(self) -> bool:
        transport = self.transport
        is_open = transport is not None and not transport.is_closing() and not transport.get_write_buffer_size()
        return is_open and self._is_between_requests


class Connections:
    def __init__(self, server: web.Server, limit: Callable[[], int]) -> None:
        self._server = server
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._by_files = max(raise_file_limit() - _RESERVED_FILES, 64)
        self._at_most = 0  # counting is slow, so it is done only when this bound reaches the limit
        self._arriving = 0  # accepted in this round of the loop, and not yet known to the server

    def __iter__(self) -> Iterator[Connection]:
        return iter(cast(list[Connection], self._server.connections))

    def accept(self) -> asyncio.Protocol:
        """A connection past the limit gets a 503."""
        limit = min(self._limit(), self._by_files)
        if self._at_most >= limit:
            self._at_most = len(self._server.connections) + self._arriving
            if self._at_most >= limit:
                log.warning("refused a connection: too many are open", limit=limit)
                return _TurnAway()
        return self.admit()

    def admit(self) -> Connection:
        """Whatever the limit is."""
        self._at_most += 1
        if not self._arriving:
            self._loop.call_soon(setattr, self, "_arriving", 0)
        self._arriving += 1
        return Connection(self._server, loop=self._loop, **CONNECTION_SETTINGS)


def raise_file_limit() -> int:
    """Every waiting request holds a socket, and the usual soft limit is 1,024."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard if 0 < hard < 1 << 20 else 1 << 16, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class _TurnAway(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        asyncio.get_running_loop().call_later(1, transport.close)

    def data_received(self, data: bytes) -> None:
        head = b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 5\r\n"
        self._transport.write(head + b"Connection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(_BUSY), _BUSY))
        self._transport.close()
