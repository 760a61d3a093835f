"""The exchanges under way, and what can be done to them from outside: cancel, reload and drain."""

import asyncio
from collections.abc import Iterator
from itertools import count
from math import inf

from msgspec.structs import replace

from sidecar.config.settings import Settings
from sidecar.proxy.caller import revoked_key
from sidecar.proxy.chores import in_slices
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Outcome, Refusal, shutting_down
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.tickets import Tickets

DRAIN_POLL_SECONDS = 0.05


class OpenExchanges:
    def __init__(self, driver: SchedulerDriver, tickets: Tickets) -> None:
        self.is_draining = False
        self._driver = driver
        self._tickets = tickets
        self._by_unique_id: dict[str, Exchange] = {}  # as they arrived
        self._repeats = count(2)
        self._drain_deadline = inf

    def __len__(self) -> int:
        return len(self._by_unique_id)

    def __iter__(self) -> Iterator[Exchange]:
        return iter(self._by_unique_id.values())

    def by_unique_id(self) -> dict[str, Exchange]:
        return dict(self._by_unique_id)

    def add(self, exchange: Exchange) -> str:
        """Returns the id by which an operator knows it. Clients choose their ids, so a repeat gets a number."""
        is_taken = exchange.id in self._by_unique_id
        unique_id = f"{exchange.id}~{next(self._repeats)}" if is_taken else exchange.id
        self._by_unique_id[unique_id] = exchange
        return unique_id

    def remove(self, unique_id: str) -> None:
        del self._by_unique_id[unique_id]

    def cancel(self, unique_id: str) -> bool:
        exchange = self._by_unique_id.get(unique_id)
        if exchange:
            exchange.abort.throw(Refusal(409, Outcome.CANCELLED, "an operator cancelled this request", is_final=True))
        return exchange is not None

    async def configure(self, settings: Settings, limits_changed: bool) -> None:
        """Put new settings in force for the requests that are here already."""
        exchanges = list(self)
        for exchange in exchanges:
            exchange.settings = settings
            self._renew_key(exchange)
        async for exchange in in_slices(exchanges if limits_changed else ()):
            if exchange.submission:
                self._tickets.apply_new_limits(exchange, exchange.submission)

    async def drain(self, seconds: float) -> None:
        """Turn away those who wait, and give the answers under way so long to finish."""
        self.is_draining = True
        self._drain_deadline = min(self._drain_deadline, self._driver.clock() + seconds)
        while self._by_unique_id:
            is_too_late = self._driver.clock() >= self._drain_deadline
            for exchange in self:
                if is_too_late or self._is_waiting(exchange):
                    exchange.abort.throw(shutting_down())
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    def hurry(self) -> None:
        self._drain_deadline = 0.0

    def _renew_key(self, exchange: Exchange) -> None:
        caller = exchange.caller
        if caller.is_revoked(exchange.settings.auth):
            is_arriving = exchange.route.runs_model and not exchange.submission
            if is_arriving or self._is_waiting(exchange):
                exchange.abort.throw(revoked_key(exchange.http.headers))
        elif caller.key and caller.key != exchange.settings.auth.by_digest[caller.key.sha256]:
            exchange.caller = replace(caller, key=exchange.settings.auth.by_digest[caller.key.sha256])

    def _is_waiting(self, exchange: Exchange) -> bool:
        if not exchange.submission:
            return False
        ticket = exchange.submission.ticket
        views = self._driver.views
        return views.is_waiting(ticket) and not views.may_be_running(ticket) and not views.has_begun(ticket)
