"""Those who wait: in which order, and for how much longer."""

import asyncio
from collections.abc import AsyncIterator, Collection
from typing import NamedTuple

from sidecar.core.request import TicketId
from sidecar.core.snapshot import Obstacle
from sidecar.proxy.chores import in_slices
from sidecar.proxy.scheduler_driver import SchedulerDriver

# Any caller may ask for its place, as often as it likes. So an order is used again for this long for each
# ticket in it: a second for 10,000, and next to no time for a short queue.
REUSE_SECONDS = 1e-4

# A position, and when it starts. Unlike a class, a plain tuple is no work for the garbage collector.
_Places = dict[TicketId, tuple[int, float]]


class Place(NamedTuple):
    ticket: TicketId
    position: int
    seconds_to_come: float
    obstacle: Obstacle


class QueueView:
    def __init__(self, driver: SchedulerDriver) -> None:
        self._clock = driver.clock
        self._views = driver.views
        self._places: _Places = {}
        self._good_until = 0.0
        self._ordering = asyncio.Lock()

    async def places(self, tickets: Collection[TicketId]) -> AsyncIterator[Place]:
        """Of those that still wait, first to last."""
        places = await self._order()
        in_order = sorted((ticket for ticket in tickets if ticket in places), key=places.__getitem__)
        others = [ticket for ticket in tickets if ticket not in places]  # held by a limit, or newer than the order
        last_position = len(places)
        async for ticket in in_slices(in_order + others):
            obstacle = self._views.obstacle(ticket)
            if not obstacle:
                continue
            if ticket in places:
                position, starts = places[ticket]
                yield Place(ticket, position, max(0.0, starts - self._clock()), obstacle)
            else:
                last_position += 1
                yield Place(ticket, last_position, self._views.forecast(ticket, self._clock()), obstacle)

    async def _order(self) -> _Places:
        async with self._ordering:
            if self._clock() >= self._good_until:
                self._places = await self._work_out()
                self._good_until = self._clock() + len(self._places) * REUSE_SECONDS
            return self._places

    async def _work_out(self) -> _Places:
        frozen = self._views.order()
        ranked = await asyncio.to_thread(frozen.first_to_last)
        now = self._clock()
        first_waits: dict[str, float] = {}  # of each model's first ticket
        places: _Places = {}
        async for ticket, weights, seconds_ahead in in_slices(ranked):
            if weights not in first_waits:
                first_waits[weights] = self._views.forecast(ticket, self._clock())
            wait = first_waits[weights] + seconds_ahead
            if frozen.leak_interval:
                wait = max(wait, first_waits[ranked[0][1]] + len(places) * frozen.leak_interval)
            places[ticket] = len(places) + 1, now + wait
        return places
