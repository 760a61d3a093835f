"""Limited room that callers share. When it overflows, the newest item of the caller with the most has to go."""

from typing import Generic, TypeVar

from sidecar.containers.ranking import Ranking

T = TypeVar("T")


class _Share(Generic[T]):
    """One caller's items."""

    __slots__ = ("bytes", "caller", "newest_first")

    def __init__(self, caller: str) -> None:
        self.caller = caller
        self.bytes = 0
        self.newest_first: Ranking[T] = Ranking()


class Room(Generic[T]):
    def __init__(self) -> None:
        self.bytes = 0
        self._items: dict[T, tuple[_Share[T], int]] = {}  # each with its size
        self._staying: dict[T, int] = {}  # that take room and are never the ones to go, with their sizes
        self._shares: dict[str, _Share[T]] = {}
        # The rankings are brought up to date only when the room overflows.
        self._most_items: Ranking[_Share[T]] = Ranking()
        self._most_bytes: Ranking[_Share[T]] = Ranking()
        self._unranked: set[_Share[T]] = set()

    def __len__(self) -> int:
        return len(self._items) + len(self._staying)

    def add(self, item: T, caller: str, arrival: float, size: int) -> None:
        """`arrival` says how new the item is, so one that comes back is as old as it was."""
        share = self._shares.get(caller)
        if not share:
            share = self._shares[caller] = _Share(caller)
        share.newest_first.put(item, -arrival)
        self._items[item] = share, size
        self._count(share, size)

    def add_to_stay(self, item: T, size: int) -> None:
        self._staying[item] = size
        self.bytes += size

    def discard(self, item: T) -> None:
        self.bytes -= self._staying.pop(item, 0)
        if item not in self._items:
            return
        share, size = self._items.pop(item)
        share.newest_first.discard(item)
        self._count(share, -size)
        if not share.newest_first:
            del self._shares[share.caller]
            self._unranked.discard(share)
            self._most_items.discard(share)
            self._most_bytes.discard(share)

    def surplus(self, max_items: float, max_bytes: float) -> T | None:
        """The item that has to go, if the room is past either limit."""
        has_too_many = len(self) > max_items
        if not self._items or (not has_too_many and self.bytes <= max_bytes):
            return None
        for share in self._unranked:
            newest = share.newest_first.first_rank()
            self._most_items.put(share, (-len(share.newest_first), newest))
            self._most_bytes.put(share, (-share.bytes, newest))
        self._unranked.clear()
        greediest = self._most_items if has_too_many else self._most_bytes
        return greediest.first().newest_first.first()

    def _count(self, share: _Share[T], size: int) -> None:
        share.bytes += size
        self.bytes += size
        self._unranked.add(share)
