"""How many requests a model runs at once. No API tells, so it is read from the answers that overlap.

To find out, and to hide the time that Ollama spends on a request before it asks for a slot, a *spare* request
may be sent beyond the known slots. It waits inside Ollama, and is recalled if a chat needs its place.
"""

from collections import deque
from itertools import takewhile
from math import inf

from sidecar.core.costs import output_seconds
from sidecar.core.ticket import Report, Ticket

MOST_SLOTS = 64
# Behind a request shorter than this, Ollama's 50 ms or so of handling would be a noticeable gap.
SHORT_REQUEST = 2.5
# Tiny requests are mostly handling, so several go together, up to this much work in all.
PIPELINE_SECONDS = 0.25
PIPELINE_DEPTH = 16
# Trials are counted in requests that ended while others waited.
FIRST_TRIAL = 2
RAREST_TRIAL = 32
FIRST_RECHECK, RAREST_RECHECK = 12, 200


class Slots:
    def __init__(self) -> None:
        self.count = 1
        self._spans: deque[tuple[float, float, float]] = deque(maxlen=2 * MOST_SLOTS)  # from, to, reported
        self._paces: deque[float] = deque(maxlen=8)  # seconds for a token, all things included
        self._fastest = inf
        self._unseen_pairs, self._recheck_at = 0, FIRST_RECHECK
        self._contended = 0
        self._trial_at = self._trial_interval = FIRST_TRIAL
        self._unconfirmed = 0  # requests in a row that had company and showed no sign of it
        self._best_overlap = 1

    def takes_spare(self, inside: int, work: float, light: bool) -> bool:
        """Whether one more may join `inside` requests that are expected to take `work` seconds in all."""
        if inside == self.count and self._contended >= self._trial_at and inside < MOST_SLOTS:
            return True
        if light or self._contended < FIRST_TRIAL:
            return False
        if inside < 2 * self.count:  # one for each slot, since requests that began together end together
            return work / inside * self.count < SHORT_REQUEST
        return work < PIPELINE_SECONDS and inside < self.count + PIPELINE_DEPTH

    def spare_sent(self) -> None:
        if self._contended >= self._trial_at:
            self._trial_interval = min(2 * self._trial_interval, RAREST_TRIAL)
            self._trial_at = self._contended + self._trial_interval

    def learn(self, ticket: Ticket, report: Report, now: float, contended: bool) -> None:
        self._contended += contended
        generating = output_seconds(ticket, report, now)
        if generating is None:
            generating = self._unseen_generation(ticket, report.output_tokens, now)
        overlap = self._overlap(generating + (report.prompt_seconds or 0.0), now)
        if overlap is None:
            return
        if overlap > self.count:
            self._set(overlap)
        # Without Ollama's own durations only a part of each request is seen, and so fewer seem to overlap.
        elif overlap == self.count or (report.prompt_seconds is None and overlap > self.count / 2):
            self._unconfirmed, self._best_overlap = 0, 1
        elif ticket.crowd >= self.count:
            self._unconfirmed += 1
            self._best_overlap = max(self._best_overlap, overlap)
            if self._unconfirmed >= 2 * self.count + 2:
                self._set(self._best_overlap)

    def _set(self, count: int) -> None:
        self.count, self._unconfirmed, self._best_overlap = count, 0, 1
        self._contended = self._trial_at = self._trial_interval = FIRST_TRIAL

    def _unseen_generation(self, ticket: Ticket, tokens: int, now: float) -> float:
        """For an answer that came in one piece with no durations: its tokens, at the best pace of late."""
        if not tokens or ticket.loads:
            return 0.0
        pace, fastest = (now - ticket.sent) / tokens, self._fastest
        self._fastest = min(pace, fastest * 1.05 if ticket.crowd == 1 else fastest)
        self._unseen_pairs += self.count == 2
        if self._unseen_pairs >= self._recheck_at:
            # Two slots look just like one that has become faster. Only timing a request alone tells them apart.
            self._recheck_at, self._unseen_pairs = min(4 * self._recheck_at, RAREST_RECHECK), 0
            self.count, self._fastest, self._contended, self._trial_at = 1, inf, 0, FIRST_TRIAL + 2
            return 0.0
        if ticket.crowd == self.count:
            self._paces.append(pace)
        if pace < 0.8 * fastest:  # unlike the others, so they say nothing about it
            return 0.0
        # A pace includes prompts and waits. Taking one slot for two would double a chat's wait, so there it is cut.
        if self.count <= 2:
            return tokens * 0.7 * self._fastest
        return tokens * min(pace, *self._paces, self._fastest * self.count / 2)

    def _overlap(self, working: float, now: float) -> int | None:
        """The most requests at work at once, during the last `working` seconds."""
        # An answer reaches us a little after its slot was freed, so the ends of a span are not to be trusted.
        margin = 0.01 + working / 20
        begin, end = now - working + margin, now - margin
        if end <= begin:
            return None
        others = list(takewhile(lambda span: span[2] > begin, reversed(self._spans)))
        self._spans.append((begin, end, now))
        moments = [begin, *(start for start, _, _ in others if begin < start < end)]
        return 1 + max(sum(start <= moment < stop for start, stop, _ in others) for moment in moments)
