"""How many requests a model runs at once. No API tells, so it is read from the answers that overlap.

The count is only ever what has been seen. Requests beyond it are sent all the same, as *spares*: if there is a free
slot they take it, and if not they wait inside Ollama, where they can be recalled at no loss.

Until a spare is seen to wait, the model is not known to be *full*, and it is sent many, as if there were no sidecar.
A spare that turns out not to have waited puts it in doubt again.
"""

from collections import deque
from collections.abc import Iterable
from math import inf

from msgspec import Struct

from sidecar.core.estimates.costs import FEW_SAMPLES, SPEED_MEMORY, Ratio
from sidecar.core.request import BYTES_PER_TOKEN, Usage
from sidecar.core.ticket import Attempt

# What Ollama spends on a request before it asks for a slot. Times this close say nothing of who was first.
HANDLING_SECONDS = 0.05
# Requests get slots in the order sent, unless they were sent closer together than this.
SURELY_EARLIER = 1.0
# No machine reads a prompt more slowly than this many tokens for each that it generates.
SLOWEST_READING = 6
SPANS_KEPT = 64


class _Span(Struct, frozen=True):
    """A time in which a request surely had a slot."""

    sent: float
    begin: float
    end: float


class SlotDiscovery:
    def __init__(self) -> None:
        self.count = 1
        self.is_full = False
        self._spans: deque[_Span] = deque(maxlen=SPANS_KEPT)
        self._overlaps: list[int] = []  # of the last requests that had every chance to show the count, and did not
        self._token_seconds = Ratio(0.0, SPEED_MEMORY)
        self._waits = 0  # spares in a row that seem to have waited

    def learn(self, attempt: Attempt, usage: Usage, inside: Iterable[Attempt]) -> float:
        """Returns the latest moment at which the attempt can have got its slot."""
        assert attempt.ended is not None
        began = max(attempt.sent, attempt.ended - self._least_work(attempt, usage))
        # An answer reaches us a little after its slot was freed, so the ends of a span are not to be trusted.
        margin = (attempt.ended - began) / 10
        span = _Span(attempt.sent, began + margin, attempt.ended - margin)
        is_telling = span.end - span.begin > HANDLING_SECONDS / 2
        overlap = self._overlap(attempt, span, inside) if is_telling else None
        self._spans.append(span)

        if overlap and overlap > self.count:
            self.count = overlap
            self.doubt()
            self._overlaps.clear()
            return attempt.sent if attempt.concurrency <= overlap else began
        if attempt.was_spare and attempt.started > attempt.sent and began > attempt.started - HANDLING_SECONDS:
            self._waits += 1
            is_timed = attempt.generation_seconds(usage) is not None
            self.is_full |= is_timed or self._waits >= self.count + FEW_SAMPLES
        if overlap == self.count:
            self._overlaps.clear()
        elif overlap and attempt.concurrency >= self.count:
            self._note_shortfall(overlap)
        return began

    def doubt(self) -> None:
        self.is_full = False
        self._waits = 0

    def _note_shortfall(self, overlap: int) -> None:
        self._overlaps.append(overlap)
        if len(self._overlaps) >= self.count + FEW_SAMPLES:
            self.count = max(self._overlaps)
            self._overlaps.clear()

    def _least_work(self, attempt: Attempt, usage: Usage) -> float:
        """The seconds for which it must have had a slot."""
        generating = attempt.generation_seconds(usage)
        if generating is not None:
            return generating + (usage.prompt_seconds or 0.0)
        # It came in one piece with no durations. So: its tokens, at twice the usual pace.
        seconds = usage.output_tokens * self._token_seconds.value / 2
        if usage.output_tokens and not attempt.load and not attempt.awaited_load:
            prompt_tokens = attempt.ticket.request.work.prompt_bytes / BYTES_PER_TOKEN
            self._token_seconds.add(attempt.duration, usage.output_tokens + prompt_tokens / SLOWEST_READING)
        return seconds

    def _overlap(self, attempt: Attempt, span: _Span, inside: Iterable[Attempt]) -> int:
        """The most requests that had a slot at once during the span."""
        others = [other for other in self._spans if other.end > span.begin]
        for other in inside:
            if not other.is_in_parts:
                others.append(_Span(other.sent, inf if other.answered is None else other.answered, inf))
        # During a load all wait together, and then race for the slots.
        earlier = -inf if attempt.load or attempt.awaited_load else attempt.sent - SURELY_EARLIER
        begins = [span.begin if other.sent < earlier else max(other.begin, span.begin) for other in others]
        changes = sorted(
            change
            for other, begin in zip(others, begins, strict=True)
            if begin < min(other.end, span.end)
            for change in ((begin, 1), (other.end, -1))
        )
        most = at_once = 1
        for _, change in changes:
            at_once += change
            most = max(most, at_once)
        return most
