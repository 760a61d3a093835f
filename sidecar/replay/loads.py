"""What the history shows of loading: how long it takes, and which models push each other out."""

from collections import Counter
from math import inf

from sidecar.core.request import Runner
from sidecar.proxy.refusal import Outcome
from sidecar.replay.calls import Call
from sidecar.replay.grouping import medians

# A load is put down to every model that ran before it, so one switch without a load outweighs this many with one.
WEIGHT_OF_NO_LOAD = 4


class Loads:
    def __init__(self, calls: list[Call]) -> None:
        self.seconds: dict[Call, float] = {}  # of those that set off a load
        self.at_first: list[Runner] = []  # that were loaded when the history begins
        self._evictors: set[str] = set()
        # Above zero where a switch between two models, or between two runners of one, takes no load.
        self._votes: Counter[frozenset[str | Runner]] = Counter()
        self._runners: dict[Runner, None] = {}
        answered = (call for call in calls if call.runs and call.entry.status == 200)
        returns = self._learn(sorted(answered, key=lambda call: call.runs[-1][0] - call.entry.load_seconds))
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
        loaded_at: dict[str, float] = {}
        for call in calls:
            entry = call.entry
            weights = call.runner.weights
            order = list(last_calls)
            between = order[order.index(weights) + 1 :] if weights in last_calls else order
            last = last_calls.pop(weights, None)
            last_calls[weights] = call
            self._runners[call.runner] = None
            has_other_options = last is not None and last.runner != call.runner
            switches: list[frozenset[str | Runner]] = [frozenset((weights, other)) for other in between]
            if last and has_other_options:
                switches.append(frozenset((last.runner, call.runner)))
            ready = call.runs[-1][0]
            if not entry.load_seconds:
                if not last:
                    self.at_first.append(call.runner)
                if entry.outcome == Outcome.OK and not entry.interruptions:  # or a load would not have been set apart
                    self._votes.update(switches * WEIGHT_OF_NO_LOAD)
            elif ready - entry.load_seconds >= loaded_at.get(weights, -inf):  # or it only waited for that load
                loaded_at[weights] = ready
                self.seconds[call] = entry.load_seconds
                self._votes.subtract(switches if entry.evicted else ())
                if entry.evicted and not has_other_options:
                    self._evictors.add(weights)
                if last and not has_other_options and not last.entry.unloads:
                    returns[call] = between
        return returns
