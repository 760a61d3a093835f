"""Splits time evenly between the attempts that are at work, at a cost that does not grow with their number."""


class TimeShare:
    __slots__ = ("_busy_seconds", "_changed", "_share", "workers")

    def __init__(self) -> None:
        self.workers = 0
        self._share = 0.0
        self._busy_seconds = 0.0
        self._changed = 0.0

    def change_workers(self, by: int, now: float) -> float:
        """Returns `share`."""
        if self.workers:
            self._busy_seconds += now - self._changed
            self._share += (now - self._changed) / self.workers
        self._changed = now
        self.workers += by
        return self._share

    def share(self, now: float) -> float:
        """What a worker would have had that was there from the beginning. Its own is the difference of two of these."""
        return self._share + (now - self._changed) / self.workers if self.workers else self._share

    def busy_seconds(self, now: float) -> float:
        return self._busy_seconds + (now - self._changed if self.workers else 0.0)
