"""How many requests a model runs at once. No API tells, so it is read from the answers that overlap.

To find out, and to hide the time that Ollama spends on a request before it asks for a slot, a *spare* request
may be sent beyond the known slots. It waits inside Ollama, and is recalled if a chat needs its place.
"""

from collections import deque
from itertools import takewhile
from math import inf

from msgspec import Struct

from sidecar.core.request import Usage
from sidecar.core.ticket import Attempt

MOST_SLOTS = 64
# Behind a request shorter than this, Ollama's 50 ms or so of handling would be a noticeable gap.
SHORT_REQUEST = 2.5
# Tiny requests are mostly handling, so several go together, up to this much work in all.
PIPELINE_SECONDS = 0.25
PIPELINE_DEPTH = 16
# Trials are counted in requests that ended while others waited.
FIRST_TRIAL = 2
RAREST_TRIAL = 32
FIRST_RECHECK = 12
RAREST_RECHECK = 200


class _Span(Struct, frozen=True):
    """A time in which a request was surely at work."""

    begin: float
    end: float
    reported: float


class SlotDiscovery:
    def __init__(self) -> None:
        self.count = 1
        self._spans: deque[_Span] = deque(maxlen=2 * MOST_SLOTS)
        self._paces: deque[float] = deque(maxlen=8)  # seconds for a token, all things included
        self._fastest = inf
        self._unseen_pairs = 0
        self._recheck_at = FIRST_RECHECK
        self._contended = 0
        self._trial_at = FIRST_TRIAL
        self._trial_interval = FIRST_TRIAL
        self._unconfirmed = 0  # requests in a row that had company and showed no sign of it
        self._best_overlap = 1

    def takes_spare(self, inside: int, work: float, is_light: bool) -> bool:
        """Whether one more may join `inside` requests that are expected to take `work` seconds in all."""
        if inside == self.count and self._contended >= self._trial_at and inside < MOST_SLOTS:
            return True
        if is_light or self._contended < FIRST_TRIAL:
            return False
        if inside < 2 * self.count:  # one for each slot, since requests that began together end together
            return work / inside * self.count < SHORT_REQUEST
        return work < PIPELINE_SECONDS and inside < self.count + PIPELINE_DEPTH

    def spare_sent(self) -> None:
        if self._contended >= self._trial_at:
            self._trial_interval = min(2 * self._trial_interval, RAREST_TRIAL)
            self._trial_at = self._contended + self._trial_interval

    def learn(self, attempt: Attempt, usage: Usage, is_contended: bool) -> None:
        assert attempt.ended is not None
        self._contended += is_contended
        generating = attempt.generation_seconds(usage)
        if generating is None:
            generating = self._unseen_generation(attempt, usage.output_tokens, attempt.ended)
        overlap = self._overlap(generating + (usage.prompt_seconds or 0.0), attempt.ended)
        if overlap is None:
            return
        if overlap > self.count:
            self._set(overlap)
        # Without Ollama's own durations only a part of each request is seen, and so fewer seem to overlap.
        elif overlap == self.count or (usage.prompt_seconds is None and overlap > self.count / 2):
            self._unconfirmed = 0
            self._best_overlap = 1
        elif attempt.concurrency >= self.count:
            self._unconfirmed += 1
            self._best_overlap = max(self._best_overlap, overlap)
            if self._unconfirmed >= 2 * self.count + 2:
                self._set(self._best_overlap)

    def _set(self, count: int) -> None:
        self.count = count
        self._unconfirmed = 0
        self._best_overlap = 1
        self._contended = self._trial_at = self._trial_interval = FIRST_TRIAL

    def _unseen_generation(self, attempt: Attempt, tokens: int, ended: float) -> float:
        """For an answer that came in one piece with no durations: its tokens, at the best pace of late."""
        if not tokens or attempt.load:
            return 0.0
        pace = (ended - attempt.sent) / tokens
        fastest = self._fastest
        self._fastest = min(pace, fastest * 1.05 if attempt.concurrency == 1 else fastest)
        self._unseen_pairs += self.count == 2
        if self._unseen_pairs >= self._recheck_at:
            self._time_one_alone()
            return 0.0
        if attempt.concurrency == self.count:
            self._paces.append(pace)
        if pace < 0.8 * fastest:  # unlike the others, so they say nothing about it
            return 0.0
        # A pace includes prompts and waits. Taking one slot for two would double a chat's wait, so there it is cut.
        if self.count <= 2:
            return tokens * 0.7 * self._fastest
        return tokens * min(pace, *self._paces, self._fastest * self.count / 2)

    def _time_one_alone(self) -> None:
        """Two slots look just like one that has become faster. Only timing a request alone tells them apart."""
        self._recheck_at = min(4 * self._recheck_at, RAREST_RECHECK)
        self._unseen_pairs = 0
        self.count = 1
        self._fastest = inf
        self._contended = 0
        self._trial_at = FIRST_TRIAL + 2

    def _overlap(self, working: float, ended: float) -> int | None:
        """The most requests at work at once, during the `working` seconds before `ended`."""
        # An answer reaches us a little after its slot was freed, so the ends of a span are not to be trusted.
        margin = 0.01 + working / 20
        span = _Span(ended - working + margin, ended - margin, ended)
        if span.end <= span.begin:
            return None
        others = list(takewhile(lambda other: other.reported > span.begin, reversed(self._spans)))
        self._spans.append(span)
        moments = [span.begin, *(other.begin for other in others if span.begin < other.begin < span.end)]
        return 1 + max(sum(other.begin <= moment < other.end for other in others) for moment in moments)
