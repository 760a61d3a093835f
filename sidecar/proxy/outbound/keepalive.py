"""Keeps a client from giving up while its request waits or is paused, its model loads and its prompt is read."""

import asyncio
from contextlib import suppress

from aiohttp import HttpVersion11

from sidecar.protocol import clients
from sidecar.protocol.apis import CODEX_FILLER, OPENAI_RESPONSES
from sidecar.proxy.exchange import Exchange, Submission
from sidecar.proxy.outbound.replies import Replies
from sidecar.proxy.upstream.catalog import Catalog

LONGEST_SILENCE = 15.0


class KeepAlive:
    """Active from `start` until `stop`, which is due before an attempt's first byte is passed on."""

    __slots__ = ("_catalog", "_exchange", "_replies", "_running", "_submission")

    def __init__(self, exchange: Exchange, submission: Submission, replies: Replies, catalog: Catalog) -> None:
        self._exchange = exchange
        self._submission = submission
        self._replies = replies
        self._catalog = catalog
        self._running: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def start(self) -> None:
        """Harmless when repeated."""
        after = self._exchange.settings.queue.keep_alive_after
        if after and not self._running and (self._takes_filler() or self._takes_interim()):
            self._running = asyncio.get_running_loop().call_later(
                after, self._begin_filling, min(after, LONGEST_SILENCE)
            )

    def stop(self) -> None:
        if self._running:
            self._running.cancel()
            self._running = None

    def _begin_filling(self, interval: float) -> None:
        self._running = asyncio.create_task(self._fill(interval))

    def _takes_filler(self) -> bool:
        """Ollama answers a request that only loads a model with one JSON object, and callers parse it as one."""
        info = self._exchange.info
        return info.streams and not info.only_loads and self._exchange.route.api.filler is not None

    def _takes_interim(self) -> bool:
        http = self._exchange.http
        is_direct = http.version == HttpVersion11 and not self._exchange.caller.is_proxied
        return is_direct and clients.is_direct_node(http.headers)

    async def _fill(self, interval: float) -> None:
        exchange = self._exchange
        api = exchange.route.api
        model = exchange.info.model
        is_for_codex = api is OPENAI_RESPONSES and clients.is_codex(exchange.http.headers)
        with suppress(ConnectionError):
            while True:
                # A 200 cannot be taken back, so it waits until a 404 is ruled out.
                if not exchange.reply.response and self._takes_filler() and self._catalog.exists(model):
                    await self._replies.begin_early(exchange, self._submission)
                if exchange.reply.response and api.filler:
                    await exchange.reply.response.write(CODEX_FILLER if is_for_codex else api.filler(model))
                elif self._takes_interim():
                    exchange.send_interim(b"102 Processing")
                await asyncio.sleep(interval)
