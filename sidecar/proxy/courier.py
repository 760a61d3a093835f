"""Gets a queued request its answer: waits for its turn, sends it, and tries again while that is safe."""

import random
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

from sidecar.core.ticket import Ticket
from sidecar.protocol.fields import Body
from sidecar.proxy.catalog import Catalog
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.gate import Gate, Recalled
from sidecar.proxy.headers import Headers, for_upstream
from sidecar.proxy.identity import revoked
from sidecar.proxy.upstream import Answer, Dropped, Unreachable, Upstream

FIRST_BACKOFF = 0.25
LONGEST_BACKOFF = 8.0
MOST_DROPS = 3


class Courier:
    def __init__(self, gate: Gate, catalog: Catalog) -> None:
        self._gate = gate
        self._catalog = catalog
        self._breaker = gate.scheduler.breaker

    async def deliver(self, exchange: Exchange, ticket: Ticket, body: Body | None) -> Answer:
        upstream = self._catalog.upstream
        while True:
            try:
                with exchange.interrupts:
                    try:
                        answer = await self.attempt(exchange, ticket, upstream, for_upstream(exchange), body)
                    except (Unreachable, Dropped) as error:
                        delay = await self._after_break(exchange, ticket, error)
                    else:
                        failed = answer.response.status in exchange.settings.upstream.retry_on
                        if not failed or (pause := await self._after_status(exchange, ticket, answer)) is None:
                            self._gate.answered(ticket, healthy=not failed)
                            return answer
                        answer.response.close()
                        delay = pause
                self._gate.retry(ticket, delay)
            except Recalled:
                pass

    async def attempt(
        self, exchange: Exchange, ticket: Ticket, upstream: Upstream, headers: Headers, body: Body | None
    ) -> Answer:
        exchange.was_delivered = False
        exchange.expect(None)
        if (key := exchange.caller.key) and key.sha256 not in exchange.settings.auth.by_digest:
            raise revoked(exchange.request)
        await self._gate.turn(ticket, exchange.interrupts)
        exchange.was_delivered, exchange.sent_in_outage = True, self._breaker.away
        exchange.expect(Awaiting.UPSTREAM)
        return await upstream.send("POST", exchange.target, headers, body)

    async def _after_break(self, exchange: Exchange, ticket: Ticket, error: Unreachable | Dropped) -> float:
        """How long to wait before the next attempt. Raises `error` if there is to be none."""
        settings = exchange.settings.upstream
        if isinstance(error, Unreachable):
            exchange.was_delivered = False
            self._breaker.unreachable(error.message, self._gate.clock())
            self._catalog.look_soon()
        else:
            await self._is_outage(ticket, error.message)
        if isinstance(error, Dropped) and not exchange.sent_in_outage:  # it may be what killed the upstream
            exchange.drops += 1
            if exchange.drops >= MOST_DROPS or exchange.retries >= settings.retries:
                error.final = True
                raise error
            exchange.retries += 1
            return _backoff(exchange.retries - 1) if exchange.drops > 1 else 0.0
        if not settings.outage_wait:
            raise error
        return 0.0  # the breaker holds it, in its old place

    async def _after_status(self, exchange: Exchange, ticket: Ticket, answer: Answer) -> float | None:
        """How long to wait before the next attempt, or None if the client is to have this answer."""
        settings, asked = exchange.settings.upstream, 0.0
        cause = f"the upstream at {self._catalog.upstream.url} answers {answer.response.status}"
        try:
            if (await self._is_outage(ticket, cause) or exchange.sent_in_outage) and settings.outage_wait:
                return 0.0
        except BaseException:
            answer.response.close()
            raise
        if text := answer.response.headers.get("Retry-After"):
            with suppress(ValueError):
                asked = float(text) if text[0].isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        if exchange.retries >= settings.retries or asked > max(settings.outage_wait, LONGEST_BACKOFF):
            return None
        exchange.retries += 1
        return max(asked, _backoff(exchange.retries - 1))

    async def _is_outage(self, ticket: Ticket, cause: str) -> bool:
        """Behind a tunnel or a container's port, an upstream that is away still accepts connections.

        If it cannot list its models either, the failure is not this request's, and costs it no retry.
        """
        await self._catalog.look()
        if self._catalog.answers:
            self._breaker.failed(ticket.caller, cause, self._gate.clock())
        else:
            self._breaker.unreachable(cause, self._gate.clock())
        return not self._catalog.answers


def _backoff(retries: int) -> float:
    return min(FIRST_BACKOFF * 2.0 ** min(retries, 16), LONGEST_BACKOFF) * random.uniform(0.5, 1.5)
