"""The last requests that were queued, from which shares and advice are drawn."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from sidecar.proxy.record import QueueRecord, Record

RECORDS_KEPT = 2000


class Ended(NamedTuple):
    at: float
    record: Record
    queue: QueueRecord


class RecentRecords:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._ended: deque[Ended] = deque(maxlen=RECORDS_KEPT)

    def add(self, record: Record) -> None:
        if record.queue:
            self._ended.append(Ended(self._clock(), record, record.queue))

    def of_last(self, seconds: float) -> list[Ended]:
        """Oldest first."""
        since = self._clock() - seconds
        return [ended for ended in self._ended if ended.at > since]

    @property
    def last_model(self) -> str:
        return self._ended[-1].queue.model if self._ended else ""
