"""Requests that begin with the same text, and what it saves to run them back to back.

A conversation is known by its prompt and not only by its caller, so several agents that one person runs
are told apart.
"""

from collections import deque
from typing import NamedTuple

from sidecar.containers.ranking import Ranking
from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import Speed
from sidecar.core.request import Request, Runner, Usage
from sidecar.core.ticket import Attempt, Ticket
from sidecar.core.warmth.think_time import ThinkTime

MOST_CONVERSATIONS = 2048
# Smaller differences between a cold start and a warm one are noise.
LEAST_SAVING = 0.1
LEAST_SAVED_SHARE = 0.3
# After this many cold starts in a row, what is known of warm ones is out of date.
COLD_STARTS_TO_FORGET = 16


class _Sample(NamedTuple):
    seconds: float
    tokens: int  # generated within those seconds, where the API does not show when generation began
    prompt_bytes: int


class Conversation:
    __slots__ = ("_cold", "_cold_starts", "_first", "_growth", "_size", "_warm", "think_time", "waiting")

    def __init__(self) -> None:
        self.think_time = ThinkTime()
        self.waiting: Ranking[Ticket] = Ranking()
        self._size = 0  # of its last prompt
        self._growth = 0  # over the one before
        self._cold_starts = 0
        self._first: _Sample | None = None  # nothing of it can have been cached
        self._cold: _Sample | None = None  # after somebody else had the model
        self._warm: deque[_Sample] = deque(maxlen=3)  # straight after its own last request

    def learn(self, attempt: Attempt, usage: Usage) -> None:
        sample = _sample(attempt, usage)
        self._growth = max(0, sample.prompt_bytes - self._size) if self._first else 0
        self._size = sample.prompt_bytes
        if not self._first:
            self._first = sample
            self._cold = sample
        elif attempt.is_warm:
            self._warm.append(sample)
            self._cold_starts = 0
        else:
            self._cold = sample
            self._cold_starts += 1
            if self._cold_starts >= COLD_STARTS_TO_FORGET:
                self._warm.clear()

    def saving(self, speed: Speed) -> float:
        """The seconds that its next request saves by going before anyone else."""
        if not self._first or not self._cold:
            return 0.0
        per_token = speed.seconds_per_token.value if self._warm or speed.is_measured else 0.0

        def prompt_seconds(sample: _Sample) -> float:
            return sample.seconds - sample.tokens * per_token

        cold = prompt_seconds(self._cold) * self._size / self._cold.prompt_bytes
        if self._warm:
            warm = max(0.0, min(map(prompt_seconds, self._warm)))
        else:  # hope that only the new text would need reading: one turn puts that to the test
            warm = prompt_seconds(self._first) * self._growth / self._first.prompt_bytes
        saving = cold - warm
        return saving if saving > max(LEAST_SAVING, LEAST_SAVED_SHARE * cold) else 0.0


def _sample(attempt: Attempt, usage: Usage) -> _Sample:
    size = attempt.ticket.request.work.prompt_bytes
    if usage.prompt_seconds is not None:
        return _Sample(usage.prompt_seconds + attempt.load_seconds, 0, size)
    generating = attempt.generation_seconds(usage)
    if generating is not None:
        return _Sample(attempt.duration - generating, 0, size)
    return _Sample(attempt.duration, usage.output_tokens, size)


class Conversations:
    def __init__(self) -> None:
        self._by_checksum: Recent[tuple[str, Runner, int], Conversation] = Recent(MOST_CONVERSATIONS)

    def join(self, request: Request, runner: Runner) -> Conversation | None:
        """The conversation that a prompt continues, or a new one. Short prompts have none."""
        checksums = request.work.prefix_checksums
        if len(checksums) < 2:
            return None
        keys = ((request.caller, runner, checksum) for checksum in reversed(checksums))
        known = next((key for key in keys if key in self._by_checksum), None)
        conversation = self._by_checksum.pop(known) if known else Conversation()
        # Not the last checksum: clients rewrite the end of a prompt when they extend it.
        return self._by_checksum.remember((request.caller, runner, checksums[-2]), conversation)
