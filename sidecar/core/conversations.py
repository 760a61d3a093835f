"""Requests that begin with the same text, and what it saves to run them back to back.

A conversation is known by its prompt and not only by its caller, so several agents that one person runs
are told apart.
"""

from collections import deque
from typing import NamedTuple

from sidecar.core.containers import Ranking, Recent
from sidecar.core.costs import Speed, output_seconds
from sidecar.core.rhythm import Rhythm
from sidecar.core.ticket import Report, Runner, Ticket

# Smaller differences between a cold start and a warm one are noise.
LEAST_SAVING = 0.1
LEAST_SAVED_SHARE = 0.3
# After this many cold starts in a row, what is known of warm ones is out of date.
COLD_STARTS_TO_FORGET = 16


class Sample(NamedTuple):
    seconds: float
    tokens: int  # generated within those seconds, where the API does not show when generation began
    prompt_bytes: int


class Conversation:
    __slots__ = ("_cold", "_cold_starts", "_first", "_growth", "_size", "_warm", "rhythm", "waiting")

    def __init__(self) -> None:
        self.rhythm = Rhythm()
        self.waiting: Ranking[Ticket] = Ranking()
        self._size = self._growth = self._cold_starts = 0
        self._first: Sample | None = None  # nothing of it can have been cached
        self._cold: Sample | None = None  # after somebody else had the model
        self._warm: deque[Sample] = deque(maxlen=3)  # straight after its own last request

    def learn(self, ticket: Ticket, report: Report, now: float) -> None:
        assert ticket.started is not None
        size, seconds = ticket.work.prompt_bytes, now - ticket.started
        self._growth, self._size = max(0, size - self._size) if self._first else 0, size
        if report.prompt_seconds is not None:
            sample = Sample(report.prompt_seconds + ticket.load_seconds, 0, size)
        elif (generating := output_seconds(ticket, report, now)) is not None:
            sample = Sample(seconds - generating, 0, size)
        else:
            sample = Sample(seconds, report.output_tokens, size)

        if not self._first:
            self._first = self._cold = sample
        elif ticket.warm:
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
        per_token = speed.per_token.value if self._warm or speed.per_token_is_measured else 0.0

        def prompt_seconds(sample: Sample) -> float:
            return sample.seconds - sample.tokens * per_token

        cold = prompt_seconds(self._cold) * self._size / self._cold.prompt_bytes
        if self._warm:
            warm = max(0.0, min(map(prompt_seconds, self._warm)))
        else:  # hope that only the new text would need reading: one turn puts that to the test
            warm = prompt_seconds(self._first) * self._growth / self._first.prompt_bytes
        return cold - warm if cold - warm > max(LEAST_SAVING, LEAST_SAVED_SHARE * cold) else 0.0


class Conversations:
    def __init__(self) -> None:
        self._by_mark: Recent[tuple[str, Runner, int], Conversation] = Recent(2048)

    def find(self, caller: str, runner: Runner, marks: tuple[int, ...]) -> Conversation | None:
        """The conversation that a prompt continues, or a new one. Short prompts have none."""
        if len(marks) < 2:
            return None
        for mark in reversed(marks):
            if conversation := self._by_mark.pop((caller, runner, mark), None):
                break
        else:
            conversation = Conversation()
        # Not the last mark: clients rewrite the end of a prompt when they extend it.
        return self._by_mark.remember((caller, runner, marks[-2]), conversation)
