"""All that is worked out from the history once, and is the same under every configuration."""

from collections.abc import Iterable

from sidecar.core.request import Runner
from sidecar.replay.calls import Call, calls_of
from sidecar.replay.chains import Chains
from sidecar.replay.costs import Costs
from sidecar.replay.grouping import grouped
from sidecar.replay.loads import Loads
from sidecar.replay.slots import slots_of
from sidecar.replay.stoppages import stoppages_of
from sidecar.service.usage.events import Span
from sidecar.service.usage.history import Entry


class Recording:
    def __init__(self, entries: Iterable[Entry], spans: list[Span]) -> None:
        """There must be at least one entry."""
        self.calls = calls = calls_of(entries)
        self.chains = Chains(calls)
        self.stoppages = stoppages_of(spans, calls)
        self.upstream_stops_reading = bool(calls[-1].entry.upstream_stops_reading)

        self.loads = Loads(calls)
        by_weights = grouped(calls, lambda call: call.runner.weights)
        self.slots = {weights: slots_of(of_model) for weights, of_model in by_weights.items()}
        self.costs = Costs(by_weights, self.slots, self.loads.seconds)
        self._runners = {call.entry.model: call.runner for call in calls if call.runs and call.entry.status == 200}
        self.installed = self.loads.installed

    def runner(self, call: Call, model: str) -> Runner:
        """On which the call would run, if it went to this model."""
        is_as_recorded = model == call.entry.model and not call.entry.fallback_url
        if is_as_recorded and call.runner.weights in self.installed:
            return self.loads.as_loaded(call.runner)
        return self.loads.as_loaded(self._runners.get(model, call.runner if is_as_recorded else Runner(model)))
