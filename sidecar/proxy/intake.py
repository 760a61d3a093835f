"""Reads a request's body. It is read before the request waits: behind unread bytes, a hang-up goes unseen."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import HttpVersion11, web

from sidecar.protocol.fields import Body, Unacceptable
from sidecar.protocol.peek import Ask, peek
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.refusal import Refusal

# Looking at a larger body is left to a thread, so that other streams go on meanwhile.
LARGE_BODY = 512 << 10


class Intake:
    def __init__(self) -> None:
        self.uploading = 0  # bytes of bodies that have not yet reached the queue
        self._one_large_body = asyncio.Lock()

    async def read(self, exchange: Exchange) -> tuple[Body, Ask]:
        request, settings = exchange.request, exchange.settings
        limit = min(settings.server.max_body_size, settings.queue.max_bytes)
        if (request.content_length or 0) > limit:
            raise _too_large(limit)
        if request.content.is_eof() and request.content.total_bytes <= limit:  # the usual case
            whole = request.content.read_nowait()
            return whole, await self._peek(exchange, whole)

        body = bytearray()
        try:
            async for chunk in upload(exchange):
                body += chunk
                self.uploading += len(chunk)
                if len(body) > limit:
                    raise _too_large(limit)
                if self.uploading > settings.queue.max_bytes and len(body) > LARGE_BODY:
                    raise Refusal(503, "queue_full", "too many large requests are arriving at once; try again", 2.0)
            exchange.expect(None)
            return body, await self._peek(exchange, body)
        finally:
            self.uploading -= len(body)

    async def _peek(self, exchange: Exchange, body: Body) -> Ask:
        request, route = exchange.request, exchange.route
        encoding = request.headers.get("Content-Encoding", "")
        hints = (
            request.headers.get("Content-Type", ""),
            encoding,
            request.query.get("model") if route.multipart else None,
        )
        try:
            if len(body) <= LARGE_BODY and not encoding:
                return peek(route, body, *hints)
            async with self._one_large_body:
                return await asyncio.to_thread(peek, route, body, *hints)
        except Unacceptable as error:
            raise Refusal(error.status, "too_large", str(error)) from None


async def upload(exchange: Exchange) -> AsyncIterator[bytes]:
    """The body as it comes."""
    request = exchange.request
    if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
        interim(request, b"100 Continue")
    while True:
        exchange.expect(Awaiting.UPLOAD)
        try:
            chunk = await request.content.readany()
        except web.RequestPayloadError:
            raise Refusal(400, "bad_request", "the request's body is not valid HTTP") from None
        exchange.expect(Awaiting.UPSTREAM)
        if not chunk:
            return
        yield chunk


def interim(request: web.Request, status: bytes) -> None:
    if request.transport and not request.transport.is_closing():
        request.transport.write(b"HTTP/1.1 %b\r\n\r\n" % status)


async def defer_continue(request: web.Request) -> None:
    """Replaces aiohttp's `100 Continue`, which would invite the body before the key is checked."""


def _too_large(limit: int) -> Refusal:
    message = f"the request is larger than {limit / (1 << 20):.3g} MB; send less, or raise server.maxBodySize"
    return Refusal(413, "too_large", message)
