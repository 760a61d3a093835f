"""A recorded request, as its client would send it again."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import groupby
from math import inf

import msgspec
from msgspec import Struct

from sidecar.core.request import PREFIX_LENGTHS, Runner, Work
from sidecar.protocol.peek import Options
from sidecar.proxy.refusal import Outcome
from sidecar.service.usage.history import Entry

# The refusals that a replay decides anew.
REFUSED = (
    Outcome.RATE_LIMITED,
    Outcome.QUOTA_SPENT,
    Outcome.QUEUE_FULL,
    Outcome.WAITED_TOO_LONG,
    Outcome.RAN_TOO_LONG,
    Outcome.UPSTREAM_AWAY,
)
_ENDED_FROM_OUTSIDE = (
    Outcome.CLIENT_LEFT,
    Outcome.CANCELLED,
    Outcome.SHUTDOWN,
    Outcome.UNAUTHORIZED,
    Outcome.FORBIDDEN,
)


class Call(Struct, eq=False):
    """Its times are Unix times."""

    entry: Entry
    work: Work
    runner: Runner  # on which it ran, or would have
    runs: list[tuple[float, float]]  # for which it had a slot, less its wait for a load
    submitted: float
    finished: float  # so its client could send the next
    patience: float  # the seconds after which its client gave up, or somebody ended it
    was_overtaken: bool = False  # inside the upstream, where requests that come together race for the slots

    @property
    def asked_model(self) -> str:
        return self.entry.fallback_from or self.entry.model

    @property
    def sender(self) -> tuple[str, str | None]:
        """The same for all the requests of one caller."""
        return self.entry.key_name or self.entry.source, self.entry.user

    @property
    def shows_its_cost(self) -> bool:
        return self.patience == inf and self.entry.outcome not in REFUSED


def calls_of(entries: Iterable[Entry]) -> list[Call]:
    """From entries as they were written, to calls as they were submitted."""
    calls = []
    works: dict[str | None, Work] = {}  # by id
    for number, entry in enumerate(entries):
        work = works[entry.id] = _work(entry, works.get(entry.shares_with), number)
        runs = entry.stretches
        if runs:
            start, end = runs[-1]
            runs[-1] = min(start + entry.load_seconds, end), end
        # A stream that was stopped half-way is one with a shorter answer.
        gave_up = entry.outcome in _ENDED_FROM_OUTSIDE and not entry.output_tokens
        finished = runs[-1][1] if runs and entry.outcome == Outcome.OK else entry.ended
        runner = _runner(str(entry.weights or entry.model), entry.options)
        patience = entry.ended - entry.arrived if gave_up else inf
        calls.append(Call(entry, work, runner, runs, entry.arrived, finished, patience))
    return list(_as_submitted(calls))


def _as_submitted(calls: list[Call]) -> Iterator[Call]:
    """Of requests that arrive together, the first to be read is the first in the queue. So they swap their times."""
    by_arrival = sorted(calls, key=lambda call: call.entry.arrived)
    for _, group in groupby(by_arrival, lambda call: round(call.entry.arrived, 1)):
        together = list(group)
        for call, place in zip(sorted(together, key=lambda call: call.entry.ticket), together, strict=True):
            call.submitted = place.entry.arrived
            yield call


def _work(entry: Entry, earlier: Work | None, number: int) -> Work:
    """With checksums that are made up, so that it shares as much with the earlier prompt as it did."""
    count = 0 if entry.max_tokens == 0 else bisect_right(PREFIX_LENGTHS, entry.prompt_bytes)
    shared = earlier.prefix_checksums[: bisect_right(PREFIX_LENGTHS, entry.shared_bytes)] if earlier else ()
    return Work(entry.prompt_bytes, entry.max_tokens, shared + (number,) * (count - len(shared)), bool(entry.has_tools))


@cache
def _runner(weights: str, options: str | None) -> Runner:
    return Runner(weights, msgspec.json.decode(options, type=Options) if options else ())
