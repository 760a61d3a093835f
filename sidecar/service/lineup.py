"""Those who wait: in which order, for how much longer, and why."""

import asyncio
from collections.abc import AsyncIterator, Collection, Iterable
from math import inf
from typing import TypeVar

from sidecar.core.ticket import State, Ticket
from sidecar.proxy.gate import Gate

T = TypeVar("T")

WAITING = (State.HELD, State.QUEUED, State.RESTING)
# Any caller may ask for its place, as often as it likes. So an order is used again for this long for each
# ticket in it: a second for 10,000, and next to no time for a short queue.
REUSE_SECONDS = 1e-4

# A position, and when it starts on the gate's clock. Unlike a class, a plain tuple is no work for the collector.
Place = tuple[int, float]


class Lineup:
    def __init__(self, gate: Gate) -> None:
        self._clock, self._scheduler = gate.clock, gate.scheduler
        self._places: dict[Ticket, Place] = {}
        self._good_until = 0.0
        self._ordering = asyncio.Lock()

    async def of(self, tickets: Collection[Ticket]) -> AsyncIterator[tuple[Ticket, int, float]]:
        """Those of them that still wait, first to last, with their position and the seconds to come."""
        places = await self._order()
        # Held by their own limits, or newer than the order.
        unplaced = [ticket for ticket in tickets if ticket not in places]
        placed = sorted((ticket for ticket in tickets if ticket in places), key=lambda ticket: places[ticket][0])
        async for ticket in in_slices(placed):
            if ticket.state in WAITING:
                position, starts = places[ticket]
                yield ticket, position, max(0.0, starts - self._clock())
        waiting = (ticket for ticket in unplaced if ticket.state in WAITING)
        async for position, ticket in in_slices(enumerate(waiting, len(places) + 1)):
            yield ticket, position, self._scheduler.forecast(ticket, self._clock())

    def reason(self, ticket: Ticket) -> str:
        scheduler, gpu = self._scheduler, self._scheduler.gpu
        if ticket.state is State.HELD:
            return next(f"own limit ({c.limit.rule})" for c in ticket.charges if c.limit.rate and not c.paid)
        if ticket.in_debt:
            return next(
                f"own limit ({c.limit.rule})" for c in ticket.charges if c.limit.rate and c.limit.unit == "tokens"
            )
        if scheduler.breaker.holds([ticket.caller]):
            return "upstream away"
        if ticket.state is State.RESTING:
            return "retry"
        runner = ticket.line.runner
        if gpu.in_the_way(runner):
            return "another model"
        if gpu.free_slots(runner) <= 0:
            is_next_of_its_own = ticket.line.tickets.first() is ticket
            others_run = any(other.caller != ticket.caller for other in gpu.running[runner])
            return "other callers" if is_next_of_its_own and others_run else "own requests"
        if gpu.residency.loading:
            return "model load"
        return "leak rate" if scheduler.policy.leak_rate else "warm turn"

    def forget(self) -> None:
        """Let go of an order that is out of date, and with it of requests that have ended."""
        if self._clock() >= self._good_until:
            self._places = {}

    async def _order(self) -> dict[Ticket, Place]:
        async with self._ordering:
            if self._clock() >= self._good_until:
                self._places = await self._work_out()
                self._good_until = self._clock() + len(self._places) * REUSE_SECONDS
            return self._places

    async def _work_out(self) -> dict[Ticket, Place]:
        scheduler = self._scheduler
        queued = [ticket for ticket in scheduler.tickets if ticket.state in (State.QUEUED, State.RESTING)]
        order = await asyncio.to_thread(scheduler.forecaster.lineup, queued) if queued else []
        now, interval = self._clock(), 1 / (scheduler.policy.leak_rate or inf)
        firsts: dict[str, float] = {}  # for each model, the wait of its first ticket
        places: dict[Ticket, Place] = {}
        async for ticket, ahead in in_slices(order):
            if (weights := ticket.line.runner.weights) not in firsts:
                firsts[weights] = scheduler.forecast(ticket, self._clock())
            paced = next(iter(firsts.values())) + len(places) * interval if interval else 0.0
            places[ticket] = len(places) + 1, now + max(firsts[weights] + ahead, paced)
        return places


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets streams go on while a long list is worked through."""
    for index, item in enumerate(items, 1):
        yield item
        if index % 128 == 0:
            await asyncio.sleep(0)
