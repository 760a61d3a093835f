"""Keeps a client from giving up while it would hear nothing: before its answer, in a pause, or before a tool call."""

import asyncio
from contextlib import suppress

from aiohttp import HttpVersion11, web

from sidecar.protocol import clients
from sidecar.protocol.apis import CODEX_FILLER
from sidecar.proxy.drain import Drain
from sidecar.proxy.exchange import Exchange, Submission
from sidecar.proxy.outbound import codex
from sidecar.proxy.outbound.replies import Replies
from sidecar.proxy.upstream.catalog import Catalog

LONGEST_INTERVAL = 15.0


class KeepAlive:
    """Active from `start` until `stop`. It looks at intervals whether anything was sent, so a chunk costs nothing."""

    __slots__ = ("_catalog", "_drain", "_exchange", "_replies", "_running", "_submission")

    def __init__(
        self, exchange: Exchange, submission: Submission, replies: Replies, catalog: Catalog, drain: Drain
    ) -> None:
        self._exchange = exchange
        self._submission = submission
        self._replies = replies
        self._catalog = catalog
        self._drain = drain
        self._running: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def start(self) -> None:
        """Harmless when repeated."""
        after = self._exchange.settings.queue.keep_alive_after
        if after and not self._running and (self._takes_filler() or self._takes_interim()):
            interval = min(after / 2, LONGEST_INTERVAL)  # a silence may begin just after a look, and so last for two
            self._running = asyncio.get_running_loop().call_later(after - interval, self._begin_looking, interval)

    def stop(self) -> None:
        if self._running:
            self._running.cancel()
            self._running = None

    def _begin_looking(self, interval: float) -> None:
        self._running = asyncio.create_task(self._fill_silences(interval))

    def _takes_filler(self) -> bool:
        """Ollama answers a request that only loads a model with one JSON object, and callers parse it as one."""
        info = self._exchange.info
        return info.streams and not info.only_loads and self._exchange.route.api.filler is not None

    def _takes_interim(self) -> bool:
        http = self._exchange.http
        is_direct = http.version == HttpVersion11 and not self._exchange.caller.is_proxied
        return is_direct and clients.is_direct_node(http.headers)

    def _has_room_for_filler(self, response: web.StreamResponse) -> bool:
        """Only between the whole records of a stream that goes on, and whose client has read all the others."""
        exchange = self._exchange
        if response.status != 200 or response.content_length is not None:
            return False
        if self._submission.receipt or exchange.unsent_bytes:
            return False
        return not exchange.reply.meter or exchange.reply.meter.awaits_record

    async def _fill_silences(self, interval: float) -> None:
        writer = self._exchange.http.writer
        with suppress(ConnectionError):
            while True:
                sent = writer.output_size
                await asyncio.sleep(interval)
                if writer.output_size == sent:
                    await self._fill()

    async def _fill(self) -> None:
        exchange = self._exchange
        reply = exchange.reply
        api = exchange.route.api
        model = exchange.info.model
        # A 200 cannot be taken back, so it waits until a 404, and the 503 of a process that stops, are ruled out.
        may_begin = self._catalog.exists(model) and not self._drain.will_refuse(exchange)
        if not reply.response and self._takes_filler() and may_begin:
            await self._replies.begin_early(exchange, self._submission)
        if not reply.response:
            if self._takes_interim():
                exchange.send_interim(b"102 Processing")
        elif api.filler and self._has_room_for_filler(reply.response):
            await reply.response.write(CODEX_FILLER if codex.is_reading(exchange) else api.filler(model))
