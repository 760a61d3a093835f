"""Each caller's waits and refusals, counted in the same way for what was recorded and what was replayed."""

from collections import Counter
from typing import NamedTuple

from msgspec import Struct

from sidecar.proxy.refusal import Outcome
from sidecar.replay.calls import REFUSED, Call
from sidecar.replay.grouping import grouped, percentile

_REFUSALS = (*REFUSED, Outcome.FORBIDDEN)


class Ending(NamedTuple):
    outcome: str
    wait: float | None  # None if it never ran
    at: float  # Unix time


class Figures(Struct, frozen=True, rename="camel"):
    median_wait: float | None  # of those that ran
    p95_wait: float | None
    refused: int
    outcomes: dict[str, int]


def recorded_ending(call: Call) -> Ending:
    entry = call.entry
    has_run = call.shows_its_cost or entry.prompt_tokens
    return Ending(entry.outcome, entry.waited if has_run else None, call.finished)


def by_caller(calls: list[Call], endings: list[Ending]) -> dict[str, list[Ending]]:
    groups = grouped(zip(calls, endings, strict=True), lambda pair: pair[0].entry.caller)
    return {caller: [ending for _, ending in pairs] for caller, pairs in groups.items()}


def figures_of(endings: list[Ending]) -> Figures:
    waits = sorted(ending.wait for ending in endings if ending.wait is not None)
    outcomes = Counter(ending.outcome for ending in endings)
    median, p95 = (round(percentile(waits, share), 3) if waits else None for share in (0.5, 0.95))
    return Figures(median, p95, sum(outcomes[outcome] for outcome in _REFUSALS), dict(outcomes))


def most_delay(before: list[Ending], after: list[Ending]) -> float:
    """The most by which a request ends later. A client that waits for each answer adds up its waits here."""
    return round(max(0.0, *(new.at - old.at for old, new in zip(before, after, strict=True))), 3)
