"""A virtual clock, and what is to happen when."""

from collections.abc import Callable
from heapq import heappop, heappush
from itertools import count
from math import inf


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], None]) -> None:
        self.action: Callable[[], None] | None = action

    def cancel(self) -> None:
        self.action = None


class Timeline:
    """`now` counts from `origin`, a Unix time, since those are too coarse for the scheduler's arithmetic."""

    def __init__(self, origin: float) -> None:
        self.origin = origin
        self.now = 0.0
        self._timers: list[tuple[float, int, Timer]] = []
        self._numbers = count()

    @property
    def unix_time(self) -> float:
        return self.origin + self.now

    def at(self, unix_time: float, action: Callable[[], None]) -> Timer:
        return self.after(unix_time - self.unix_time, action)

    def after(self, seconds: float, action: Callable[[], None]) -> Timer:
        timer = Timer(action)
        heappush(self._timers, (self.now + max(0.0, seconds), next(self._numbers), timer))
        return timer

    def advance(self, deadline: float) -> bool:
        """Does the next thing, or goes on to the deadline if that is sooner. False if there is neither."""
        while self._timers and self._timers[0][0] <= deadline:
            at, _, timer = heappop(self._timers)
            if timer.action:
                self.now = at
                timer.action()
                return True
        if deadline < inf:
            self.now = deadline
        return deadline < inf
