"""One request from socket to record: identify, read, admit, wait, relay, settle, record."""

import asyncio
import os
from collections.abc import Callable

import aiohttp
from aiohttp import web

from sidecar.config.settings import Settings
from sidecar.protocol.routes import Kind, classify, split_key
from sidecar.proxy import watchdog
from sidecar.proxy.admission import Admission
from sidecar.proxy.catalog import Catalog
from sidecar.proxy.exchange import Awaiting, Exchange, Record, request_id
from sidecar.proxy.fallback import Dispatch
from sidecar.proxy.gate import Gate
from sidecar.proxy.guard import Guard
from sidecar.proxy.headers import for_upstream
from sidecar.proxy.identity import Identifier, revoked
from sidecar.proxy.intake import Intake, upload
from sidecar.proxy.keepalive import KeepAlive
from sidecar.proxy.refusal import Refusal, shutting_down
from sidecar.proxy.relay import refuse, relay
from sidecar.proxy.upstream import Answer, Upstream


class Proxy:
    def __init__(self, settings: Settings, session: aiohttp.ClientSession, on_record: Callable[[Record], None]) -> None:
        via = f"1.1 ollama-sidecar-{os.urandom(4).hex()}"  # how it knows its own requests when they come back
        self.settings = settings
        self.exchanges: dict[Exchange, None] = {}  # as they arrived
        self.is_draining = False
        self.upstream = Upstream(session, settings.upstream.url, settings.upstream.api_key_env, via)
        self.gate = Gate(settings.policy)
        self.catalog = Catalog(self.upstream, self.gate)
        self.admission = Admission(self.gate, self.catalog, settings)
        self.guard = Guard(via, self.upstream)
        self._identifier = Identifier()
        self._intake = Intake()
        self._dispatch = Dispatch(self.gate, self.admission, self.catalog)
        self._on_record = on_record
        self._drain_deadline = float("inf")

    async def handle(self, request: web.Request) -> web.StreamResponse:
        exchange = self.identify(request)
        self.exchanges[exchange] = None
        try:
            with exchange.interrupts:
                await self.guard.check(exchange)
                answer = await self._obtain(exchange)
                try:
                    return await relay(exchange, answer, self.admission.settle)
                finally:
                    answer.response.release()  # before its end, this hangs up, which stops the GPU
        except Refusal as refusal:
            return await refuse(exchange, refusal)
        except ConnectionError:  # writing to a client that has left
            return exchange.response or web.Response(status=exchange.status)
        except Exception:
            exchange.status, exchange.outcome = 500, "internal_error"
            raise
        finally:
            del self.exchanges[exchange]
            self.admission.settle(exchange, False)
            if exchange.route.kind is Kind.MANAGES:
                self.catalog.refresh()
            elif exchange.ask.unloads:
                self.catalog.look_soon()
            self._on_record(exchange.record(self.gate.clock(), self.catalog.exists(exchange.model)))

    def identify(self, request: web.Request) -> Exchange:
        path_key, path = split_key(request.rel_url.raw_path)
        caller = self._identifier.identify(request, path_key, self.settings)
        query = request.rel_url.raw_query_string
        target = ("" if path.startswith("/") else "/") + (f"{path}?{query}" if query else path)
        route = classify(request.method, path)
        return Exchange(request, self.settings, route, target, path_key, caller, self.gate.clock(), request_id(request))

    async def _obtain(self, exchange: Exchange) -> Answer:
        if exchange.route.runs_model:
            exchange.body, exchange.ask = await self._intake.read(exchange)
            if not self.admission.is_exempt(exchange):
                if self.is_draining:
                    raise shutting_down()
                with KeepAlive(exchange, self.gate, self.catalog):
                    return await self._dispatch.answer(exchange)
        request = exchange.request
        body = upload(exchange) if exchange.body is None and request.body_exists else exchange.body
        exchange.expect(Awaiting.UPSTREAM)
        return await self.upstream.send(request.method, exchange.target, for_upstream(exchange), body)

    async def watch(self) -> None:
        """The work that goes on beside requests, for as long as the proxy serves."""
        await asyncio.gather(self.catalog.watch(), watchdog.watch(self.exchanges))

    async def configure(self, settings: Settings) -> None:
        before, self.settings = self.settings, settings
        exchanges = list(self.exchanges)
        for exchange in exchanges:
            exchange.settings, old_key = settings, exchange.caller.key
            if old_key and (key := settings.auth.by_digest.get(old_key.sha256)):
                if key != old_key:
                    exchange.caller = exchange.caller._replace(key=key)
            elif old_key and _has_not_begun(exchange):
                exchange.interrupts.throw(revoked(exchange.request))
        limits_changed = (before.rate_limiting, before.auth) != (settings.rate_limiting, settings.auth)
        await self.admission.configure(settings, exchanges if limits_changed else ())

    def cancel(self, id: str) -> bool:
        found = [exchange for exchange in self.exchanges if exchange.id == id]
        for exchange in found:
            exchange.interrupts.throw(Refusal(409, "cancelled", "an operator cancelled this request", final=True))
        return bool(found)

    async def drain(self) -> None:
        """Turn away those who wait, and give the answers under way `drainTimeout` to finish."""
        self.is_draining = True
        self._drain_deadline = min(self._drain_deadline, self.gate.clock() + self.settings.server.drain_timeout)
        while self.exchanges:
            for exchange in list(self.exchanges):
                if self.gate.clock() >= self._drain_deadline or (exchange.ticket and _has_not_begun(exchange)):
                    exchange.interrupts.throw(shutting_down())
            await asyncio.sleep(0.05)

    def hurry(self) -> None:
        self._drain_deadline = 0.0


def _has_not_begun(exchange: Exchange) -> bool:
    return exchange.ticket.is_waiting if exchange.ticket else exchange.route.runs_model
