"""What the history shows of loading: how long it takes, and which models push each other out."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from math import inf

from sidecar.core.request import Runner
from sidecar.proxy.refusal import Outcome
from sidecar.replay.calls import Call
from sidecar.replay.grouping import medians

# A load is put down to every model that ran before it, so one switch without a load outweighs this many with one.
WEIGHT_OF_NO_LOAD = 2
SHORTEST_LOAD = 0.2  # Ollama reports its handling of any request as a load


class Loads:
    def __init__(self, calls: list[Call]) -> None:
        answered = sorted((call for call in calls if call.runs and call.entry.status == 200), key=_got_slot)
        self.seconds = {call: call.entry.load_seconds for call in _loaders(answered)}
        self.at_first: list[Runner] = []  # that were loaded when the history begins
        self._evictors: set[str] = set()
        # Above zero where a switch between two models, or between two runners of one, takes no load.
        self._votes: Counter[frozenset[str | Runner]] = Counter()
        self._runners: dict[Runner, None] = {}
        returns = self._learn(answered)
        self._usual = medians((call.runner.weights, seconds) for call, seconds in self.seconds.items())
        self._aliases = {runner: self._first_like(runner) for runner in self._runners}
        # Those whose loads no other request explains, as when the model had expired.
        self.find_model_gone = {
            call for call, others in returns.items() if not any(self.clash(call.runner.weights, it) for it in others)
        }

    @property
    def installed(self) -> set[str]:
        return {runner.weights for runner in self._runners}

    def seconds_for(self, call: Call, weights: str) -> float:
        own = self.seconds.get(call) if weights == call.runner.weights else None
        return own or self._usual.get(weights, 0.0)

    def clash(self, one: str, other: str) -> bool:
        return self._votes[frozenset((one, other))] <= 0 and not self._evictors.isdisjoint((one, other))

    def as_loaded(self, runner: Runner) -> Runner:
        """The same for options that took turns without a load, as when one spells out the default context."""
        return self._aliases.get(runner, runner)

    def _first_like(self, runner: Runner) -> Runner:
        return next(other for other in self._runners if other == runner or self._votes[frozenset((other, runner))] > 0)

    def _learn(self, calls: list[Call]) -> dict[Call, list[str]]:
        """Returns the calls that loaded a model again as it had been, each with the models that ran meanwhile."""
        returns = {}
        last_calls: dict[str, Call] = {}  # by weights, with the latest last
        for runner, group in groupby(calls, lambda call: call.runner):
            stint = list(group)
            order = list(last_calls)
            between = order[order.index(runner.weights) + 1 :] if runner.weights in last_calls else order
            last = last_calls.pop(runner.weights, None)
            last_calls[runner.weights] = stint[-1]
            self._runners[runner] = None
            self._judge_switch(stint, last.runner if last else runner, between)
            for before, call in zip((last, *stint), stint, strict=False):
                if call in self.seconds and before and before.runner == runner and not before.entry.unloads:
                    returns[call] = between if before is last else []
            if not last and not stint[0].entry.load_seconds and not any(call.entry.evicted for call in stint):
                self.at_first.append(runner)
        return returns

    def _judge_switch(self, stint: list[Call], runner_before: Runner, between: list[str]) -> None:
        """A stint is calls in a row on one runner. They race, so any of them may be the one that shows an eviction."""
        first = stint[0].entry
        runner = stint[0].runner
        switches: list[frozenset[str | Runner]] = [frozenset((runner.weights, other)) for other in between]
        if runner_before != runner:
            switches.append(frozenset((runner_before, runner)))
        if any(call.entry.evicted for call in stint):
            self._votes.subtract(switches)
            if runner_before == runner:
                self._evictors.add(runner.weights)
        # A load is set apart only for an answer that came whole, and in one attempt.
        elif not first.load_seconds and first.outcome == Outcome.OK and not first.interruptions:
            self._votes.update(switches * WEIGHT_OF_NO_LOAD)


def _loaders(calls: list[Call]) -> Iterator[Call]:
    """Those that set off a load, and did not only wait for one."""
    loaded_at: dict[str, float] = {}
    for call in calls:
        if call.entry.load_seconds > SHORTEST_LOAD and _got_slot(call) >= loaded_at.get(call.runner.weights, -inf):
            loaded_at[call.runner.weights] = call.runs[-1][0]
            yield call


def _got_slot(call: Call) -> float:
    return call.runs[-1][0] - call.entry.load_seconds
