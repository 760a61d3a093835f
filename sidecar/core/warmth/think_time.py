"""How soon somebody comes back after an answer, and so whether waiting for them pays."""

from collections import deque

GAPS_KEPT = 6
JITTER = 0.02


class ThinkTime:
    __slots__ = ("_gaps", "_left", "_present")

    def __init__(self) -> None:
        self._gaps: deque[float] | None = None  # most callers never come back, and need none
        self._left: float | None = None
        self._present = 0

    def arrive(self, now: float) -> None:
        if not self._present and self._left is not None:
            self._gaps = self._gaps or deque(maxlen=GAPS_KEPT)
            self._gaps.append(now - self._left)
        self._present += 1

    def leave(self, now: float) -> None:
        self._present -= 1
        self._left = now

    def patience(self, saving: float) -> float:
        """How long to keep the GPU idle for a return that would save `saving` seconds. Often zero."""
        if not saving or not self._gaps:
            return 0.0
        caught = [gap for gap in self._gaps if gap < saving]
        if not caught:
            return 0.0
        patience = min(saving, 2 * max(caught) + JITTER)
        lost = sum(caught) + patience * (len(self._gaps) - len(caught))
        return patience if lost < saving * len(caught) else 0.0
