"""How much of a model's time goes to callers who come while others are waiting, which no forecast can see."""

from math import exp

MEMORY = 900.0  # seconds of the model's time
MOST_SHARE = 0.75


class Newcomers:
    def __init__(self) -> None:
        # Sums that fade, over the time in which somebody waited.
        self._contended = 0.0
        self._unforeseen = 0.0
        self._squared_visits = 0.0

    def note(self, seconds: float, is_newcomer: bool, visit_so_far: float) -> None:
        fade = exp(-seconds / MEMORY)
        unforeseen = seconds if is_newcomer else 0.0
        self._contended = self._contended * fade + seconds
        self._unforeseen = self._unforeseen * fade + unforeseen
        self._squared_visits = self._squared_visits * fade + (visit_so_far + unforeseen) ** 2 - visit_so_far**2

    def added_to(self, wait: float) -> float:
        """They come in lumps, and most short waits meet none. So the likely addition is below the mean."""
        if not self._unforeseen or not wait:
            return 0.0
        share = min(MOST_SHARE, self._unforeseen / self._contended)
        mean = wait * share / (1 - share)
        lump = self._squared_visits / self._unforeseen
        return mean * mean / (mean + lump) if mean else 0.0
