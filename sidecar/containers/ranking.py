"""A priority queue whose items can be ranked anew or removed."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_tiebreak = count()


class Ranking(Generic[T]):
    """The lowest rank comes first. An outdated entry stays in the heap until it is in the way."""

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
        entry = (rank, next(_tiebreak), item)
        self._entries[item] = entry
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries) + 16:
            self._heap = list(self._entries.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        if self._entries.pop(item, None) and not self._entries:
            self._heap.clear()

    def first(self) -> T:
        heap = self._heap
        while self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]

    def first_rank(self) -> Any:
        return self._entries[self.first()][0]

    def pop(self) -> T:
        item = self.first()
        self.discard(item)
        return item
