"""Keeps a client from giving up while its request waits, its model loads and its prompt is read."""

import asyncio
from contextlib import suppress
from types import TracebackType

from aiohttp import HttpVersion11

from sidecar.protocol import clients
from sidecar.protocol.apis import CODEX_FILLER, OPENAI_RESPONSES
from sidecar.proxy import headers
from sidecar.proxy.catalog import Catalog
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate import Gate
from sidecar.proxy.intake import interim
from sidecar.proxy.relay import begin

LONGEST_SILENCE = 15.0


class KeepAlive:
    """Active within its `with` block, which ends before the upstream's first byte is passed on."""

    __slots__ = ("_catalog", "_exchange", "_gate", "_running")

    def __init__(self, exchange: Exchange, gate: Gate, catalog: Catalog) -> None:
        self._exchange, self._gate, self._catalog = exchange, gate, catalog
        self._running: asyncio.TimerHandle | asyncio.Task[None] | None = None

    def __enter__(self) -> None:
        after = self._exchange.settings.queue.keep_alive_after
        if after and (self._takes_filler() or self._takes_interim()):
            self._running = asyncio.get_running_loop().call_later(after, self._start, min(after, LONGEST_SILENCE))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._running:
            self._running.cancel()

    def _start(self, interval: float) -> None:
        self._running = asyncio.create_task(self._fill(interval))

    def _takes_filler(self) -> bool:
        """Ollama answers a request that only loads a model with one JSON object, and callers parse it as one."""
        return self._exchange.ask.streams and not self._exchange.ask.only_loads

    def _takes_interim(self) -> bool:
        request = self._exchange.request
        is_direct = request.version == HttpVersion11 and not self._exchange.caller.is_proxied
        return is_direct and clients.is_direct_node(request.headers)

    async def _fill(self, interval: float) -> None:
        exchange, api = self._exchange, self._exchange.route.api
        for_codex = api is OPENAI_RESPONSES and clients.is_codex(exchange.request.headers)
        with suppress(ConnectionError):
            while True:
                # A 200 cannot be taken back, so it waits until a 404 is ruled out.
                if not exchange.response and self._takes_filler() and self._catalog.exists(exchange.ask.model):
                    await self._send_headers()
                if exchange.response:
                    await exchange.response.write(CODEX_FILLER if for_codex else api.filler(exchange.ask.model))
                elif self._takes_interim():
                    interim(exchange.request, b"102 Processing")
                await asyncio.sleep(interval)

    async def _send_headers(self) -> None:
        exchange, now = self._exchange, self._gate.clock()
        early = headers.own(exchange, exchange.route.api.stream_type)
        remaining = self._gate.scheduler.forecast(exchange.ticket, now) if exchange.ticket else 0.0
        early["X-Queue-Remaining-Ms"] = str(round(remaining * 1000))
        exchange.is_stream = True
        fields = headers.for_client(exchange, early, now)
        fields.popall("X-Fallback-Model", None)  # which model will answer is not yet certain
        await begin(exchange, 200, None, fields)
