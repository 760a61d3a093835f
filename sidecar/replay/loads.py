"""What the history shows of loading: how long it takes, and which models push each other out."""

from math import inf

from sidecar.core.request import Runner
from sidecar.replay.calls import Call
from sidecar.replay.grouping import medians


class Loads:
    def __init__(self, calls: list[Call]) -> None:
        self.seconds: dict[Call, float] = {}  # of those that set off a load
        self.at_first: list[Runner] = []  # that were loaded when the history begins
        # Those whose loads no other request explains, as when the model had expired.
        self.find_model_gone: set[Call] = set()
        self._fits: set[frozenset[str]] = set()
        self._evictors: set[str] = set()
        self._aliases: dict[Runner, Runner] = {}
        answered = (call for call in calls if call.runs and call.entry.status == 200)
        self._learn(sorted(answered, key=lambda call: call.runs[-1][0] - call.entry.load_seconds))
        self._usual = medians((call.runner.weights, seconds) for call, seconds in self.seconds.items())

    def seconds_for(self, call: Call, weights: str) -> float:
        own = self.seconds.get(call) if weights == call.runner.weights else None
        return own or self._usual.get(weights, 0.0)

    def clash(self, one: str, other: str) -> bool:
        return frozenset((one, other)) not in self._fits and not self._evictors.isdisjoint((one, other))

    def as_loaded(self, runner: Runner) -> Runner:
        """The same for options that took turns without a load, as when one spells out the default context."""
        return self._aliases.get(runner, runner)

    def _learn(self, calls: list[Call]) -> None:
        last_calls: dict[str, Call] = {}  # by weights, with the latest last
        loaded_at: dict[str, float] = {}
        since_last_use: dict[Call, list[str]] = {}  # the models that ran, for loads of a runner that had run before
        for call in calls:
            weights = call.runner.weights
            order = list(last_calls)
            between = order[order.index(weights) + 1 :] if weights in last_calls else order
            last = last_calls.pop(weights, None)
            last_calls[weights] = call
            ready = call.runs[-1][0]
            if not call.entry.load_seconds:
                self._fits.update(frozenset((weights, other)) for other in between)
                if not last:
                    self.at_first.append(call.runner)
                elif self.as_loaded(last.runner) != call.runner:
                    self._aliases.setdefault(call.runner, self.as_loaded(last.runner))
            elif ready - call.entry.load_seconds >= loaded_at.get(weights, -inf):  # or it only waited for that load
                loaded_at[weights] = ready
                self.seconds[call] = call.entry.load_seconds
                is_same_runner = last and last.runner == call.runner
                if last and is_same_runner and not last.entry.unloads:
                    since_last_use[call] = between
                if call.entry.evicted and (is_same_runner or not last):
                    self._evictors.add(weights)
        for call, others in since_last_use.items():
            if not any(self.clash(call.runner.weights, other) for other in others):
                self.find_model_gone.add(call)
