"""The leak: at most so many starts a second, evenly spaced."""

from math import inf


class LeakRate:
    def __init__(self) -> None:
        self.interval = 0.0
        self.last_caller = ""
        self._last_start = -inf
        self._is_awaited = False

    @property
    def next_start(self) -> float:
        return self._last_start + self.interval

    def note_waiter(self) -> None:
        self._is_awaited = True

    def start(self, caller: str, now: float) -> None:
        # Counting from the schedule keeps a late timer from causing drift.
        # Counting from now, after a pause, keeps the pause from earning a burst.
        due = self.next_start
        is_on_schedule = self._is_awaited and now - due < max(self.interval / 2, 0.002)
        self._last_start = due if is_on_schedule else now
        self._is_awaited = is_on_schedule and self.next_start <= now
        self.last_caller = caller
