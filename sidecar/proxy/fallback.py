"""Sends a request to another model when its own is too slow to come, fails, or is away."""

import asyncio

from sidecar.config.settings import Fallback
from sidecar.core.ticket import State, Ticket
from sidecar.protocol.fields import with_model
from sidecar.protocol.models import parse_model
from sidecar.protocol.routes import Kind
from sidecar.proxy.admission import Admission
from sidecar.proxy.catalog import Catalog
from sidecar.proxy.courier import Courier
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate import Gate
from sidecar.proxy.headers import for_stranger
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream import Answer, Upstream

# Not the caller's own limits, and not an operator's decision.
_GROUNDS = ("queue_full", "waited_too_long", "upstream_away", "upstream_failed", "upstream_silent")


class Impatient(Exception):
    """The request could go on waiting, but its fallback is the better bet."""


class Dispatch:
    """The way from a request to its answer, by the fallback if need be."""

    def __init__(self, gate: Gate, admission: Admission, catalog: Catalog) -> None:
        self._gate = gate
        self._admission = admission
        self._courier = Courier(gate, catalog)
        self._session = catalog.upstream.session

    async def answer(self, exchange: Exchange) -> Answer:
        ticket = await self._admission.enter(exchange, exchange.ask.model)
        fallback = _fallback_for(exchange) if exchange.settings.fallbacks else None
        if not fallback:
            return await self._courier.deliver(exchange, ticket, exchange.body)

        try:
            answer = await self._deliver_in_time(exchange, ticket, fallback)
            if not _is_failure(answer):
                return answer
            answer.response.close()
        except Impatient:
            if second := await self._try_fallback(exchange, fallback):
                return second
            ticket = await self._admission.enter(exchange, exchange.ask.model)  # a slow answer beats none
            return await self._courier.deliver(exchange, ticket, exchange.body)
        except Refusal as refusal:
            if refusal.outcome not in _GROUNDS or ticket.admitted is None:
                raise
        return await self._from_fallback(exchange, fallback)

    async def _deliver_in_time(self, exchange: Exchange, ticket: Ticket, fallback: Fallback) -> Answer:
        breaker, loop = self._gate.scheduler.breaker, asyncio.get_running_loop()
        patience = float("inf") if fallback.after_wait is None else fallback.after_wait
        interval = min(max(patience / 4, 0.1), 1.0)

        def is_overdue() -> bool:
            """Only the wait for the GPU counts: the fallback is no way around the caller's own limits."""
            if ticket.state not in (State.QUEUED, State.RESTING) or ticket.in_debt:
                return False
            now = self._gate.clock()
            own = ticket.held(now)
            if max(0.0 if own else ticket.forecast, ticket.waited(now) - own) > patience:
                return True
            return bool(fallback.url) and breaker.holds([ticket.caller])  # a model here is behind it too

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if is_overdue():
                exchange.interrupts.throw(Impatient(), urgent=False)
            timer = loop.call_later(interval, check)

        if is_overdue():
            raise Impatient
        timer = loop.call_later(interval, check)
        try:
            return await self._courier.deliver(exchange, ticket, exchange.body)
        finally:
            timer.cancel()

    async def _try_fallback(self, exchange: Exchange, fallback: Fallback) -> Answer | None:
        try:
            answer = await self._from_fallback(exchange, fallback)
            if answer.response.status == 200:
                return answer
            answer.response.close()
            exchange.detail = f"its fallback answered {answer.response.status}"
        except Refusal as refusal:
            if refusal.outcome not in _GROUNDS and refusal.status != 429:
                raise
            exchange.detail = f"its fallback failed: {refusal.message}"
        exchange.fallback_from = None
        return None

    async def _from_fallback(self, exchange: Exchange, fallback: Fallback) -> Answer:
        assert exchange.body is not None
        body = with_model(exchange.body, fallback.to)
        exchange.fallback_from = exchange.ask.model
        model = fallback.to if _is_service(fallback) else parse_model(fallback.to).name or fallback.to
        ticket = await self._admission.enter(exchange, model, elsewhere=bool(fallback.url))
        if not fallback.url:
            return await self._courier.deliver(exchange, ticket, body)
        other = Upstream(self._session, fallback.url, fallback.api_key_env, is_stranger=True)
        answer = await self._courier.attempt(exchange, ticket, other, for_stranger(exchange), body)
        self._gate.answered(ticket)
        return answer


def _fallback_for(exchange: Exchange) -> Fallback | None:
    """Embeddings have none: another model's vectors would silently spoil an index."""
    route, ask = exchange.route, exchange.ask
    if route.kind is not Kind.GENERATES or not ask.is_plain or ask.only_loads:
        return None
    for fallback in exchange.settings.fallbacks:
        if fallback.model == ask.model and (route.portable or not _is_service(fallback)):
            return fallback
    return None


def _is_service(fallback: Fallback) -> bool:
    return (fallback.url or "").endswith("/v1")


def _is_failure(answer: Answer) -> bool:
    return answer.response.status >= 500 or answer.response.status == 429
