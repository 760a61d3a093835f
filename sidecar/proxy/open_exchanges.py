"""The exchanges under way, and what can be done to them from outside: cancel, pause and reload."""

import asyncio
from collections.abc import Iterator
from itertools import count
from math import inf

import structlog

from sidecar.config.settings import Settings
from sidecar.proxy.chores import event_or_timeout, in_slices
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.inbound.model_access import no_longer_allowed
from sidecar.proxy.pauses import EVERYBODY, Selection
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.tickets import Tickets

log = structlog.get_logger()


class OpenExchanges:
    def __init__(self, driver: SchedulerDriver, tickets: Tickets) -> None:
        self._driver = driver
        self._tickets = tickets
        self._by_unique_id: dict[str, Exchange] = {}  # as they arrived
        self._repeats = count(2)
        self._has_new_pause = asyncio.Event()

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
            exchange.abort.throw(_cancelled())
        return exchange is not None

    async def cancel_callers(self, selection: Selection) -> int:
        """Newest first, so that none of them starts meanwhile. Returns how many there were."""
        exchanges = [exchange for exchange in self if selection.has(exchange.caller)]
        async for exchange in in_slices(reversed(exchanges)):
            exchange.abort.throw(_cancelled())
        return len(exchanges)

    async def pause(self, selection: Selection, seconds: float) -> None:
        self._tickets.pauses.add(selection, self._driver.clock() + seconds)
        self._has_new_pause.set()
        length = {"seconds": round(seconds)} if seconds < inf else {}
        log.warning("paused: requests are held", callers=_shown(selection), **length)
        await self.follow_pauses(newest_first=True)

    async def resume(self, selections: list[Selection]) -> None:
        for selection in selections:
            self._tickets.pauses.remove(selection)
            log.info("resumed: requests are no longer held", callers=_shown(selection))
        await self.follow_pauses(newest_first=False)

    async def end_pauses_in_time(self) -> None:
        pauses = self._tickets.pauses
        while True:
            self._has_new_pause.clear()
            seconds = pauses.next_end - self._driver.clock()
            if seconds > 0:
                await event_or_timeout(self._has_new_pause, seconds if seconds < inf else None)
            else:
                await self.resume([selection for selection, end in pauses if end == pauses.next_end])

    async def configure(self, settings: Settings) -> None:
        """Put new settings in force for the requests that are here already."""
        exchanges = list(self)
        for exchange in exchanges:
            exchange.settings = settings
        async for exchange in in_slices(exchanges):
            old_rights = exchange.caller.rights
            exchange.caller = exchange.caller.under(settings)
            self._refuse_if_no_longer_allowed(exchange)
            if exchange.submission:
                self._tickets.revise(exchange, exchange.submission, exchange.caller.rights != old_rights)

    async def follow_pauses(self, newest_first: bool) -> None:
        """In whichever order lets none start out of turn: the newest are the first to be held, and the last let go."""
        queued = [(exchange, exchange.submission) for exchange in self if exchange.submission]
        queued.sort(key=lambda pair: pair[1].ticket, reverse=newest_first)
        async for exchange, submission in in_slices(queued):
            self._tickets.follow_pauses(exchange, submission)

    def _refuse_if_no_longer_allowed(self, exchange: Exchange) -> None:
        if is_arriving(exchange) or self._is_waiting(exchange):
            refusal = no_longer_allowed(exchange)
            if refusal:
                exchange.abort.throw(refusal)

    def _is_waiting(self, exchange: Exchange) -> bool:
        if not exchange.submission:
            return False
        ticket = exchange.submission.ticket
        views = self._driver.views
        return views.is_surely_waiting(ticket) and not views.has_begun(ticket)


def is_arriving(exchange: Exchange) -> bool:
    """It has no ticket yet, and has not been passed on without one, as a request for the cloud is."""
    is_placed = exchange.submission or exchange.is_set_aside
    return exchange.route.runs_model and not is_placed and exchange.awaiting in (None, Awaiting.UPLOAD)


def _cancelled() -> Refusal:
    return Refusal(409, Outcome.CANCELLED, "an operator cancelled this request", is_final=True)


def _shown(selection: Selection) -> str:
    return "everybody" if selection == EVERYBODY else selection.text
