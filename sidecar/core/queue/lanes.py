"""Which lane goes first.

Each priority has one lane for light requests, such as a person's in a chat, and after it one for busy callers. In a
light lane people go before machines that begin a task, and each of those first come, first served.

Nothing starves. A lane that has been passed over by higher priorities for AGEING seconds goes first once. And a busy
lane gets up to half of the time back, for requests that came first, once its light lane is LIGHT_LEAD seconds ahead of
it, or has gone first LIGHT_STREAK times without a break: people let up sooner than that.
"""

from collections.abc import Set

from sidecar.core.request import Priority

AGEING = 60.0  # also how far a caller's count may stray from the floor
LIGHT_STREAK = 16
LIGHT_LEAD = 5 * AGEING
LANES = range(2 * len(Priority))


def lane_of(priority: Priority, is_light: bool) -> int:
    return 2 * priority + (0 if is_light else 1)


class LaneOrder:
    def __init__(self) -> None:
        self._passed_over: dict[int, float] = {}  # seconds, of each lane in which somebody waits
        self._owed = [0.0 for _ in LANES]  # to a busy lane: the seconds that its light lane has had beyond its own
        self._streaks = [0 for _ in LANES]  # of light requests that went before a busy lane

    def start(self, lane: int) -> None:
        if self._passed_over.get(lane, 0.0) >= AGEING:
            del self._passed_over[lane]

    def age(self, served: int, seconds: float, waiting: Set[int]) -> None:
        self._passed_over = {
            lane: self._passed_over.get(lane, 0.0) + (seconds if lane > served | 1 else 0.0)
            for lane in waiting
            if lane != served
        }
        busy = served | 1
        if served != busy and busy in waiting:
            self._owed[busy] += seconds
            self._streaks[busy] += 1
        else:
            self._owed[busy] = max(0.0, self._owed[busy] - seconds)
            if busy - 1 not in waiting or not self._owed[busy]:
                self._streaks[busy] = 0

    def owes(self, lane: int) -> bool:
        return self._owed[lane] > (0.0 if self._streaks[lane] >= LIGHT_STREAK else LIGHT_LEAD)

    def precedence(self, lane: int, came_first: bool) -> float:
        """Lower goes first. Of the lanes that have aged, that is the one passed over for longest."""
        passed_over = self._passed_over.get(lane, 0.0)
        if passed_over >= AGEING:
            return -passed_over
        return lane - 1.5 if came_first and self.owes(lane) else lane
