"""A model's slots: how many the history shows, how much they slow each other, and the prompts that they keep."""

from bisect import bisect_right
from collections import Counter, deque
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

from sidecar.core.request import Work
from sidecar.replay.calls import Call

# A slot counts if it was in use for this share of the time that the one before it was. Less is an error of timing.
LEAST_USE = 0.02
USUAL_CROWDING = 0.5  # where the history does not show it: half-way between no slowing and taking turns


class Slots(NamedTuple):
    number: int = 1
    crowding: float = USUAL_CROWDING  # how much each other running request slows one

    def slowdown(self, running: int) -> float:
        return 1 + self.crowding * (max(1, min(running, self.number)) - 1)


class PromptCache:
    """The prompts in the slots that are free."""

    def __init__(self, slots: Slots) -> None:
        self._free = deque([Work()] * slots.number, maxlen=slots.number)

    def take(self, work: Work) -> int:
        """Takes the slot that has most of the prompt, and returns how many bytes that is."""
        if not self._free:
            return 0
        best = max(self._free, key=work.bytes_shared_with)
        self._free.remove(best)
        return work.bytes_shared_with(best)

    def give_back(self, work: Work) -> None:
        self._free.append(work)


def slots_of(calls: list[Call]) -> Slots:
    """From the calls of one model. It shortens the runs for which there cannot have been a slot."""
    # Ollama gives an embedder one slot, but its answers do not show when each had it.
    number = _number_seen(calls) if any(call.entry.output_tokens for call in calls) else 1
    _fit_runs(calls, number)
    return Slots(number, _crowding(calls, number)) if number > 1 else Slots()


def _number_seen(calls: list[Call]) -> int:
    ms_with: Counter[int] = Counter()  # by the number that ran
    running = 0
    for (at, change), (until, _) in pairwise(_changes([run for call in calls for run in _sure_runs(call)])):
        running += change
        ms_with[running] += round((until - at) * 1000)
    number = 1
    at_least = ms_with.total() - ms_with[0]
    while (more := at_least - ms_with[number]) > LEAST_USE * at_least:
        number += 1
        at_least = more
    return number


def _sure_runs(call: Call) -> list[tuple[float, float]]:
    """Requests that wait for a load race for the slots, and the scheduler cannot see who has won."""
    entry = call.entry
    if entry.output_ms is not None:
        return [middle((max(start, end - entry.output_ms / 1000), end)) for start, end in call.runs[-1:]]
    return [] if entry.load_seconds or entry.status != 200 else [middle(run) for run in call.runs]


def _fit_runs(calls: list[Call], number: int) -> None:
    """Also marks those that were overtaken."""
    free_since = [-inf] * number  # in order
    runs = [(call, index) for call in calls if call.entry.status == 200 for index in range(len(call.runs))]
    for call, index in sorted(runs, key=lambda run: run[0].runs[run[1]][1]):
        start, end = call.runs[index]
        freed = free_since.pop(max(0, bisect_right(free_since, start) - 1))
        call.runs[index] = max(start, freed), end
        call.was_overtaken |= freed > middle((start, end))[0]
        free_since.append(end)


def seconds_alone(calls: list[Call], slots: Slots) -> dict[Call, float]:
    """How long each would have had its slot with nothing beside it."""
    progress_at = {}
    progress = before = 0.0
    running = 0
    for at, change in _changes([run for call in calls for run in call.runs]):
        progress += (at - before) / slots.slowdown(running) if running > 0 else 0.0
        progress_at[at] = progress
        running += change
        before = at
    return {call: sum(progress_at[end] - progress_at[start] for start, end in call.runs) for call in calls}


def seconds_in_slot(call: Call) -> float:
    return sum(end - start for start, end in call.runs)


def middle(run: tuple[float, float]) -> tuple[float, float]:
    """In which it surely had its slot. At its ends it may overlap the runs before and after it."""
    start, end = run
    margin = (end - start) / 10
    return start + margin, end - margin


def _changes(runs: list[tuple[float, float]]) -> list[tuple[float, int]]:
    return sorted(change for start, end in runs for change in ((start, 1), (end, -1)))


def _crowding(calls: list[Call], number: int) -> float:
    """By the time that a token took alone, and in company."""
    alone = []
    in_company = []
    for call, share in seconds_alone(calls, Slots(number, 1.0)).items():
        entry = call.entry
        if share and entry.output_tokens and entry.output_ms != 0 and len(call.runs) == 1:
            seconds = seconds_in_slot(call)
            pace = (entry.output_ms / 1000 if entry.output_ms else seconds) / entry.output_tokens
            others = seconds / share - 1
            if others < 0.1:
                alone.append(pace)
            elif others > 0.5:
                in_company.append((pace, others))
    if not alone or not in_company:
        return USUAL_CROWDING
    usual = median(alone)
    return min(1.0, max(0.0, median((pace / usual - 1) / others for pace, others in in_company)))
