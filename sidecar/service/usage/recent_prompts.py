"""Which earlier prompt a prompt began like, and for how long. The checksums that show it stay in memory."""

from collections import deque

from sidecar.containers.recent import Recent
from sidecar.core.request import Work

MOST_BEGINNINGS = 64
MOST_WITH_A_BEGINNING = 8  # as of several agents of one tool


class RecentPrompts:
    def __init__(self) -> None:
        self._by_beginning: Recent[int, deque[tuple[str, Work]]] = Recent(MOST_BEGINNINGS)

    def add(self, id: str, work: Work) -> tuple[str | None, int]:
        """Returns the id of the latest request that shares most with it, and how many bytes that is."""
        if not work.prefix_checksums:
            return None, 0
        beginning = work.prefix_checksums[0]
        alike = self._by_beginning.get(beginning) or deque(maxlen=MOST_WITH_A_BEGINNING)
        shares = ((other_id, other.bytes_shared_with(work)) for other_id, other in alike)
        most = max(shares, key=lambda share: share[1], default=(None, 0))
        self._by_beginning.remember(beginning, alike).appendleft((id, work))
        return most
