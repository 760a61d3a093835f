"""What has been recorded since the last write. Requests are summed up here, so that a write is short."""

from collections import deque
from operator import add

from sidecar.service.usage.events import Event
from sidecar.service.usage.history import Entry
from sidecar.service.usage.totals import Key, Sums

MOST_UNWRITTEN = 100_000  # entries, while the file cannot be written. Sums are never dropped.
_NOTHING = Sums()

Figures = tuple[float, ...]  # in the order of a Row's


class Batch:
    def __init__(self) -> None:
        self.usage: dict[tuple[str, str, str], Figures] = {}  # by day, caller and model
        self.totals: dict[Key, Sums] = {}
        self.entries: deque[Entry] = deque(maxlen=MOST_UNWRITTEN)
        self.events: deque[Event] = deque(maxlen=MOST_UNWRITTEN)

    def __bool__(self) -> bool:
        return bool(self.usage or self.totals or self.entries or self.events)

    def add_usage(self, key: tuple[str, str, str], figures: Figures) -> None:
        earlier = self.usage.get(key)
        self.usage[key] = tuple(map(add, earlier, figures)) if earlier else figures

    def add_total(self, key: Key, sums: Sums) -> None:
        self.totals[key] = self.totals.get(key, _NOTHING).plus(sums)

    def absorb(self, later: "Batch") -> None:
        for key, figures in later.usage.items():
            self.add_usage(key, figures)
        for key, sums in later.totals.items():
            self.add_total(key, sums)
        self.entries += later.entries
        self.events += later.events
