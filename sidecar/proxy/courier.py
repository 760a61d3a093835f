"""Gets a queued request its answer: waits for its turn, sends it, and tries again while that is safe."""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from aiohttp import ClientResponse

from sidecar.core.ticket import Ticket
from sidecar.protocol.fields import Body
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.gate import Gate, Recalled
from sidecar.proxy.headers import Headers, for_upstream
from sidecar.proxy.upstream import Answer, Dropped, Unreachable, Upstream

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
# A request under which the upstream dies may be what kills it.
MOST_DROPS = 3


class Courier:
    def __init__(self, gate: Gate, upstream: Upstream) -> None:
        self._gate = gate
        self._upstream = upstream

    async def deliver(self, exchange: Exchange, ticket: Ticket, body: Body | None) -> Answer:
        gate, breaker, upstream, drops = self._gate, self._gate.scheduler.breaker, self._upstream, 0
        while True:
            try:
                answer = await self.attempt(exchange, ticket, upstream, for_upstream(exchange), body)
            except Recalled:
                continue
            except Unreachable as error:
                breaker.unreachable(error.message, gate.clock())
                gate.on_load()
                if not exchange.settings.upstream.outage_wait:
                    raise
                gate.retry(ticket, 0.0)  # the breaker holds it, in its old place
                continue
            except Dropped as error:
                drops += 1
                breaker.failed(ticket.caller, error.message, gate.clock())
                if drops >= MOST_DROPS or exchange.retries >= exchange.settings.upstream.retries:
                    error.final = True
                    raise
                delay: float | None = _backoff(exchange.retries) if drops > 1 else 0.0
            else:
                if answer.response.status not in exchange.settings.upstream.retry_on:
                    gate.answered(ticket)
                    return answer
                cause = f"the upstream at {upstream.url} answers {answer.response.status}"
                breaker.failed(ticket.caller, cause, gate.clock())
                if (delay := _delay(exchange, answer.response)) is None:
                    gate.answered(ticket, healthy=False)
                    return answer
                answer.response.close()
            exchange.retries += 1
            gate.retry(ticket, delay or 0.0)

    async def attempt(
        self, exchange: Exchange, ticket: Ticket, upstream: Upstream, headers: Headers, body: Body | None
    ) -> Answer:
        with exchange.interrupts:
            exchange.was_delivered = False
            exchange.expect(None)
            await self._gate.turn(ticket, exchange.interrupts)
            exchange.was_delivered = True
            exchange.expect(Awaiting.UPSTREAM)
            try:
                return await upstream.send("POST", exchange.target, headers, body)
            except Unreachable:
                exchange.was_delivered = False
                raise


def _backoff(retries: int) -> float:
    return min(FIRST_BACKOFF * 2.0 ** min(retries, 16), LONGEST_BACKOFF) * random.uniform(0.5, 1.5)


def _delay(exchange: Exchange, response: ClientResponse) -> float | None:
    """How long to wait before the next attempt, or None if there is to be none."""
    settings, asked = exchange.settings.upstream, 0.0
    if header := response.headers.get("Retry-After"):
        with suppress(ValueError):
            asked = float(header) if header[0].isdigit() else parsedate_to_datetime(header).timestamp() - time.time()
    if exchange.retries >= settings.retries or asked > max(settings.outage_wait, LONGEST_BACKOFF):
        return None
    return max(asked, _backoff(exchange.retries))
