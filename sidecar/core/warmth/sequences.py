"""How a caller's like requests follow each other: how soon, with how much of the same text, and what a switch costs."""

from collections import deque
from math import inf

from msgspec import Struct

from sidecar.core.estimates.costs import FEW_SAMPLES, Speed
from sidecar.core.gpu.slot_discovery import HANDLING_SECONDS
from sidecar.core.queue.fair_order import SAMPLE
from sidecar.core.request import Usage, Work
from sidecar.core.ticket import Attempt

GAPS_KEPT = 2 * FEW_SAMPLES


class _Ended(Struct, frozen=True, eq=False):
    work: Work
    at: float


class _Start(Struct, frozen=True):
    """How long a request took to its first token."""

    seconds: float
    tokens: int  # generated within those seconds, where the API does not show when generation began
    lost_bytes: int  # of its prompt that were not in its slot, and would have been without a switch

    def prompt_seconds(self, per_token: float) -> float:
        return max(0.0, self.seconds - self.tokens * per_token)


class Sequence:
    __slots__ = ("_cold", "_ended", "_gaps", "_has_switched", "_warm", "kept_share")

    def __init__(self) -> None:
        self.kept_share = 0.0  # of a prompt, that the next one began with
        self._ended: deque[_Ended] = deque(maxlen=SAMPLE)  # that nothing has followed yet
        self._gaps: deque[float] = deque(maxlen=GAPS_KEPT)
        self._cold: _Start | None = None  # after somebody else had the slot
        self._has_switched = False  # otherwise `_cold` is only that of a prompt that was new
        self._warm: deque[_Start] = deque(maxlen=FEW_SAMPLES)

    def arrive(self, work: Work, now: float) -> tuple[int, float]:
        """Returns the bytes that the request shares with the one that it follows, and the gap since that one."""
        if not self._ended:
            return 0, inf
        before = max(reversed(self._ended), key=lambda ended: ended.work.bytes_shared_with(work))
        self._ended.remove(before)
        shared = before.work.bytes_shared_with(work)
        self.note_return(now - before.at, shared / max(1, before.work.prompt_bytes))
        return shared, now - before.at

    def note_return(self, gap: float, kept_share: float) -> None:
        self._gaps.append(gap)
        self.kept_share = kept_share or self.kept_share / 2  # one fresh start, as for a new task, proves little

    def leave(self, work: Work, now: float) -> None:
        self._ended.append(_Ended(work, now))

    def learn(self, attempt: Attempt, usage: Usage, lost_bytes: int, is_new: bool) -> None:
        generating = attempt.generation_seconds(usage)
        seconds = attempt.duration - attempt.load_seconds - (generating or 0.0)
        start = _Start(seconds, usage.output_tokens if generating is None else 0, lost_bytes)
        if not lost_bytes:
            self._warm.append(start)
        elif not is_new or not self._has_switched:
            self._cold = start
            self._has_switched = not is_new

    # Queries

    @property
    def has_returned(self) -> bool:
        return bool(self._gaps)

    @property
    def is_timed(self) -> bool:
        return self._cold is not None

    def saving(self, lost_bytes: float, speed: Speed) -> float:
        """The seconds that a switch would cost a request which loses so much of its cached prompt by it."""
        if not self._cold or lost_bytes <= 0:
            return 0.0
        # With no warm start yet, hope that one takes no time. One turn puts that to the test.
        per_token = speed.seconds_per_token.value if self._warm or speed.is_measured else 0.0
        warm = min((start.prompt_seconds(per_token) for start in self._warm), default=0.0)
        saving = (self._cold.prompt_seconds(per_token) - warm) * lost_bytes / self._cold.lost_bytes
        return saving if saving > 2 * HANDLING_SECONDS else 0.0  # any less is noise

    def patience(self, saving: float) -> float:
        """How long to keep the GPU idle for a return that would save `saving` seconds. Often zero."""
        caught = [gap for gap in self._gaps if gap < saving]
        if not caught:
            return 0.0
        patience = min(saving, 2 * max(caught) + HANDLING_SECONDS)
        lost = sum(caught) + patience * (len(self._gaps) - len(caught))
        return patience if lost < saving * len(caught) else 0.0
