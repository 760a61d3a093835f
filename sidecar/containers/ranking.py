"""A priority queue whose items can be ranked anew or removed."""

from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")

_tiebreak = count()


class Ranking(dict[T, tuple[Any, int, T]]):
    """The lowest rank comes first. An outdated entry stays in the heap until it is in the way.

    It is a dict of each item's entry, so that `len` and `in` cost next to nothing. Only its own methods may change it.
    """

    __slots__ = ("_heap",)

    def __init__(self) -> None:
        self._heap: list[tuple[Any, int, T]] = []

    def put(self, item: T, rank: Any) -> None:
        entry = (rank, next(_tiebreak), item)
        self[item] = entry
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self) + 16:
            self._heap = list(self.values())
            heapify(self._heap)

    def discard(self, item: T) -> None:
        if self.pop(item, None) and not self:
            self._heap.clear()

    def first(self) -> T:
        heap = self._heap
        while self.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return heap[0][2]

    def first_rank(self) -> Any:
        return self[self.first()][0]

    def take_first(self) -> T:
        item = self.first()
        self.discard(item)
        return item
