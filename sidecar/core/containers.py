"""Two containers that keep the core's cost logarithmic and its memory bounded."""

from collections import OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeVar

K = TypeVar("K")
T = TypeVar("T")

_tiebreak = count()


class Ranking(Generic[T]):
    """A priority queue whose items can be re-ranked or removed. The lowest rank comes first."""

    __slots__ = ("_entries", "_heap")

    def __init__(self) -> None:
        self._entries: dict[T, tuple[Any, int, T]] = {}
        self._heap: list[tuple[Any, int, T]] = []

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[T]:
        """The items, in no particular order."""
        return iter(self._entries)

    def __contains__(self, item: T) -> bool:
        return item in self._entries

    def put(self, item: T, rank: Any) -> None:
        entry = self._entries[item] = (rank, next(_tiebreak), item)
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        if self._entries.pop(item, None) and not self._entries:
            self._heap.clear()

    def first(self) -> T:
        heap, entries = self._heap, self._entries
        while entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]

    def first_rank(self) -> Any:
        return self._entries[self.first()][0]


class Recent(OrderedDict[K, T]):
    """A mapping that keeps only the entries that were remembered last."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size

    def remember(self, key: K, value: T) -> T:
        self[key] = value
        self.move_to_end(key)
        if len(self) > self._size:
            self.popitem(last=False)
        return value
