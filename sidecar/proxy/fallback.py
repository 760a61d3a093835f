"""Sends a request to another model when its own is too slow to come, fails, or is away."""

import asyncio

from sidecar.config.settings import Fallback
from sidecar.core.ticket import State, Ticket
from sidecar.protocol.fields import with_model
from sidecar.protocol.models import parse_model
from sidecar.protocol.routes import Kind
from sidecar.proxy.admission import Admission
from sidecar.proxy.courier import Courier
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.gate import Gate
from sidecar.proxy.headers import for_stranger
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream import Answer, Upstream

_CHECK_EVERY = 0.25
# Not the caller's own limits, and not an operator's decision.
_GROUNDS = ("queue_full", "waited_too_long", "upstream_away", "upstream_failed", "upstream_silent")


class Impatient(Exception):
    """The request could go on waiting, but its fallback is the better bet."""


class Dispatch:
    """The way from a request to its answer, by the fallback if need be."""

    def __init__(self, gate: Gate, admission: Admission, upstream: Upstream) -> None:
        self._gate = gate
        self._admission = admission
        self._courier = Courier(gate, upstream)
        self._upstream = upstream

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
            if refusal.outcome not in _GROUNDS:
                raise
        return await self._from_fallback(exchange, fallback)

    async def _deliver_in_time(self, exchange: Exchange, ticket: Ticket, fallback: Fallback) -> Answer:
        breaker, loop = self._gate.scheduler.breaker, asyncio.get_running_loop()
        patience = float("inf") if fallback.after_wait is None else fallback.after_wait

        def is_overdue() -> bool:
            # A model behind the same breaker is no way around it.
            blocked = bool(fallback.url) and breaker.holds([ticket.caller])
            waited = max(ticket.forecast, ticket.waited(self._gate.clock()))
            return ticket.state not in (State.RUNNING, State.DONE) and (blocked or waited > patience)

        timer: asyncio.TimerHandle

        def check() -> None:
            nonlocal timer
            if is_overdue():
                exchange.interrupts.throw(Impatient(), urgent=False)
            timer = loop.call_later(_CHECK_EVERY, check)

        if is_overdue():
            raise Impatient
        timer = loop.call_later(_CHECK_EVERY, check)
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
        model = fallback.to if fallback.url and ":" not in fallback.to else parse_model(fallback.to).name
        ticket = await self._admission.enter(exchange, model, elsewhere=bool(fallback.url))
        if not fallback.url:
            return await self._courier.deliver(exchange, ticket, body)
        other = Upstream(self._upstream.session, fallback.url, fallback.api_key_env)
        answer = await self._courier.attempt(exchange, ticket, other, for_stranger(exchange), body)
        self._gate.answered(ticket)
        if answer.response.status == 401:  # the caller's key never went there
            answer.response.close()
            raise other.refused_our_key()
        return answer


def _fallback_for(exchange: Exchange) -> Fallback | None:
    """Embeddings have none: another model's vectors would silently spoil an index."""
    route, ask = exchange.route, exchange.ask
    if route.kind is not Kind.GENERATES or not ask.is_plain or ask.only_loads:
        return None
    for fallback in exchange.settings.fallbacks:
        if fallback.model == ask.model and (route.portable or not (fallback.url or "").endswith("/v1")):
            return fallback
    return None


def _is_failure(answer: Answer) -> bool:
    return answer.response.status >= 500 or answer.response.status == 429
