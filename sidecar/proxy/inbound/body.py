"""Reads a request's body. It is read before the request waits: behind unread bytes, a hang-up goes unseen."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from math import inf
from typing import TypeVar

from aiohttp import HttpVersion11, web

from sidecar.containers.room import Room
from sidecar.protocol.fields import Body, Unacceptable
from sidecar.protocol.peek import RequestInfo, peek
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.refusal import Outcome, Refusal

T = TypeVar("T")

# Work on a larger body is left to a thread, so that other streams go on meanwhile.
LARGE_BODY = 512 << 10


class Bodies:
    """The scheduler bounds the bodies that wait or have a slot. The others share `queue.maxBytes` here."""

    def __init__(self) -> None:
        self._room: Room[Exchange] = Room()
        self._thread = ThreadPoolExecutor(1, "bodies")  # only one, since the work takes as much memory again

    async def read(self, exchange: Exchange) -> None:
        """Gives the exchange its `body` and its `info`."""
        http = exchange.http
        limit = min(exchange.settings.server.max_body_size, exchange.settings.queue.max_bytes)
        if (http.content_length or 0) > limit:
            raise _too_large(limit)
        has_all_come = http.content.is_eof() and http.content.total_bytes <= limit
        try:
            exchange.body = http.content.read_nowait() if has_all_come else await self._collect(exchange, limit)
            exchange.info = await self.work_on(exchange, partial(_peek, exchange))
        finally:
            self._room.discard(exchange)

    async def work_on(self, exchange: Exchange, work: Callable[[], T]) -> T:
        """For whatever parses the exchange's body."""
        try:
            if len(exchange.body) <= LARGE_BODY and "Content-Encoding" not in exchange.http.headers:
                return work()
            with nullcontext() if exchange.submission else self.without_slot(exchange):
                return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except Unacceptable as error:
            outcome = Outcome.TOO_LARGE if error.status == 413 else Outcome.BAD_REQUEST
            raise Refusal(error.status, outcome, str(error)) from None

    @contextmanager
    def without_slot(self, exchange: Exchange) -> Iterator[None]:
        """Counts a body that is neither in the queue nor in a slot of ours, such as one on its way elsewhere."""
        try:
            self._count(exchange, len(exchange.body))
            yield
        finally:
            self._room.discard(exchange)

    async def _collect(self, exchange: Exchange, limit: int) -> Body:
        body = bytearray()
        async for chunk in upload(exchange):
            body += chunk
            if len(body) > limit:
                raise _too_large(limit)
            self._count(exchange, len(body))
        exchange.expect(None)
        return body

    def _count(self, exchange: Exchange, size: int) -> None:
        self._room.discard(exchange)
        if size:
            self._room.add(exchange, exchange.caller.id, exchange.began, size)
        while surplus := self._room.surplus(inf, exchange.settings.queue.max_bytes):
            self._room.discard(surplus)
            if surplus is exchange:
                raise _too_many()
            surplus.abort.throw(_too_many())


def _peek(exchange: Exchange) -> RequestInfo:
    headers = exchange.http.headers
    content_type = headers.get("Content-Type", "")
    query_model = exchange.http.query.get("model") if exchange.route.multipart else None
    return peek(exchange.route, exchange.body, content_type, headers.get("Content-Encoding", ""), query_model)


async def upload(exchange: Exchange) -> AsyncIterator[bytes]:
    """The body as it comes."""
    http = exchange.http
    if http.version == HttpVersion11 and http.headers.get("Expect", "").lower() == "100-continue":
        exchange.send_interim(b"100 Continue")
    while True:
        exchange.expect(Awaiting.UPLOAD)
        try:
            chunk = await http.content.readany()
        except web.RequestPayloadError:
            raise Refusal(400, Outcome.BAD_REQUEST, "the request's body is not valid HTTP") from None
        exchange.expect(Awaiting.UPSTREAM)
        if not chunk:
            return
        yield chunk


async def defer_continue(http: web.Request) -> None:
    """Replaces aiohttp's `100 Continue`, which would invite the body before the key is checked."""


def _too_large(limit: int) -> Refusal:
    message = f"the request is larger than {limit / (1 << 20):.3g} MB; send less, or raise server.maxBodySize"
    return Refusal(413, Outcome.TOO_LARGE, message)


def _too_many() -> Refusal:
    message = "the requests that are arriving take more than queue.maxBytes, and yours the most; try again"
    return Refusal(503, Outcome.QUEUE_FULL, message, 2.0)
