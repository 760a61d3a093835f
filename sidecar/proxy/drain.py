"""Before the process stops: answers under way get time to finish, and requests that wait are set aside, unharmed."""

import asyncio
from collections.abc import Callable
from math import inf

from sidecar.protocol.routes import Kind
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.open_exchanges import OpenExchanges
from sidecar.proxy.refusal import shutting_down
from sidecar.proxy.tickets import Tickets

POLL_SECONDS = 0.05


class Drain:
    def __init__(self, exchanges: OpenExchanges, tickets: Tickets, clock: Callable[[], float]) -> None:
        self._exchanges = exchanges
        self._tickets = tickets
        self._clock = clock
        self._deadline = inf
        self._hands_over = False

    @property
    def has_begun(self) -> bool:
        return self._deadline < inf

    async def begin(self, seconds: float, can_hand_over: Callable[[Exchange], bool] | None) -> None:
        """Sets aside each request that would reach the next process, by a hand-over or else by its client's retry."""
        self._deadline = self._clock() + seconds
        self._hands_over = can_hand_over is not None
        self._tickets.sets_aside = can_hand_over or _can_be_retried
        await self._exchanges.follow_pauses(newest_first=True)

    async def wait(self) -> None:
        """Until only requests that are set aside are left, or the time is up."""
        while unfinished := [exchange for exchange in self._exchanges if not exchange.is_set_aside]:
            if self._clock() >= self._deadline:
                return
            for exchange in unfinished:  # one that has failed, or has given way, waits again
                if exchange.submission:
                    self._tickets.follow_pauses(exchange, exchange.submission)
            await asyncio.sleep(POLL_SECONDS)

    def keeps_back(self, exchange: Exchange) -> bool:
        """Of those without a ticket. A pull or an answer from the cloud would hold up the drain, and then be cut."""
        return self.has_begun and exchange.route.names_model and exchange.route.kind is not Kind.READS

    async def set_aside(self, exchange: Exchange) -> None:
        """It never returns: the exchange is handed over or refused."""
        exchange.is_set_aside = True
        await asyncio.Event().wait()

    def will_refuse(self, exchange: Exchange) -> bool:
        return exchange.is_set_aside and not self._hands_over

    def return_to_balancer(self, address: str | None) -> None:
        """A trusted proxy that checks our health has other machines, so its requests need not wait for the end."""
        for exchange in self._exchanges:
            if self.will_refuse(exchange) and exchange.caller.is_proxied and exchange.http.remote == address:
                exchange.abort.throw(shutting_down())

    def hurry(self) -> None:
        self._deadline = 0.0

    async def refuse_the_rest(self) -> None:
        while self._exchanges:
            for exchange in self._exchanges:
                exchange.abort.throw(shutting_down())
            await asyncio.sleep(POLL_SECONDS)


def _can_be_retried(exchange: Exchange) -> bool:
    """An SDK tries again only after a status that tells it to."""
    return not exchange.reply.response
