"""The leak: at most so many starts a second, evenly spaced."""

from math import inf


class Pace:
    def __init__(self) -> None:
        self.interval = 0.0
        self._last = -inf
        self._was_awaited = False

    @property
    def next_start(self) -> float:
        return self._last + self.interval

    def take(self, now: float) -> bool:
        """Claim the next start, if it is due."""
        due = self.next_start
        if now < due:
            self._was_awaited = True
            return False
        # Counting from the schedule keeps a late timer from causing drift.
        # Counting from now, after a pause, keeps the pause from earning a burst.
        on_schedule = self._was_awaited and now - due < max(self.interval / 2, 0.002)
        self._last = due if on_schedule else now
        self._was_awaited = on_schedule and self.next_start <= now
        return True
