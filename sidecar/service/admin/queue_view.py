"""Those who wait: in which order, and for how much longer."""

import asyncio
from collections.abc import AsyncIterator, Collection
from heapq import merge
from itertools import takewhile
from math import inf
from operator import itemgetter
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
    seconds_to_come: float | None  # None in an outage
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
        await asyncio.sleep(0)  # the sorting below must not add to the end of that
        in_order = sorted((ticket for ticket in tickets if ticket in places), key=places.__getitem__)
        others = [ticket for ticket in tickets if ticket not in places]  # held by a limit, or newer than the order
        gone = len(list(takewhile(lambda ticket: not self._views.is_waiting(ticket), places)))  # since the order
        last_position = len(places) - gone
        async for ticket in in_slices(in_order + others):
            obstacle = self._views.obstacle(ticket)
            if not obstacle:
                continue
            if ticket in places:
                position, starts = places[ticket]
                seconds = max(0.0, starts - self._clock()) if starts < inf else None
                yield Place(ticket, max(1, position - gone), seconds, obstacle)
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
        frozen = self._views.order(self._clock())
        async for _ in in_slices(frozen.copy_in_steps()):
            pass
        models = await asyncio.to_thread(frozen.for_each_model)
        now = self._clock()
        first_waits = [self._views.forecast(ranked[0][0], now) for ranked in models]
        starts = await asyncio.to_thread(_merged, models, first_waits, frozen.leak_interval)
        return {ticket: (position, now + wait) async for position, (wait, ticket) in in_slices(enumerate(starts, 1))}


def _merged(
    models: list[list[tuple[TicketId, float]]], first_waits: list[float | None], leak_interval: float
) -> list[tuple[float, TicketId]]:
    """The tickets of all models, each with its wait, by when they start. Those in an outage come last."""
    waits = (
        [(inf if first is None else first + ahead, ticket) for ticket, ahead in ranked]
        for ranked, first in zip(models, first_waits, strict=True)
    )
    starts = list(merge(*waits, key=itemgetter(0)))
    return [(max(wait, starts[0][0] + index * leak_interval), ticket) for index, (wait, ticket) in enumerate(starts)]
