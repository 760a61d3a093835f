"""Which models are loaded, and which cannot be loaded together. The second is learned from evictions."""

from collections.abc import Iterable, Set
from typing import NamedTuple

from sidecar.core.request import Request, Runner
from sidecar.core.ticket import Attempt, Load

# Ollama's default. A model that somebody unloaded longer ago would have gone by itself.
KEEP_ALIVE_SECONDS = 300.0


class _Unload(NamedTuple):
    request: Request
    at: float


class Residency:
    def __init__(self) -> None:
        self.installed: Set[str] = frozenset()  # any other weights load nothing
        self.loaded: dict[str, Runner | None] = {}  # None: loaded by somebody else, with unknown options
        # Ollama puts off a load for as long as the model in its way gets requests,
        # so nothing else is sent until this one is seen to be under way.
        self.loading: Attempt | None = None
        self._exclusive: set[tuple[str, str]] = set()
        self._unloads: dict[str, _Unload] = {}  # by weights; each takes effect once its model is idle

    def start(self, attempt: Attempt, now: float) -> None:
        runner = attempt.runner
        is_alone = attempt.concurrency == 1
        unload = self._unloads.pop(runner.weights, None) if is_alone else None
        if unload:
            self.loaded.pop(runner.weights, None)
        if unload or (is_alone and self.needs_load(runner)):
            self._begin_load(attempt, _payer(unload, attempt, now), now)
        elif runner.weights in self.loaded:
            self.loaded[runner.weights] = runner

    def unload(self, weights: str, request: Request, now: float) -> None:
        """The request has asked Ollama to unload the model."""
        if weights in self.loaded:
            self._unloads[weights] = _Unload(request, now)

    def observe(self, present: Set[str] | None, running: Iterable[Attempt], now: float) -> None:
        """Take in the upstream's list of loaded models, or None if it gave none."""
        if present is None:
            self.loading = None
            return
        gone = self.loaded.keys() - present
        if self.loading:
            self._observe_load(self.loading, present, gone - self._unloads.keys())
        self._exclusive -= {(one, other) for one in present for other in present}
        self.loaded = {weights: self.loaded.get(weights) for weights in present}
        for attempt in running:
            if attempt.runner.weights in gone:
                self.loaded[attempt.runner.weights] = attempt.runner
                if attempt.answered is None and not self.loading:  # it was pushed out, and must be loaded again
                    attempt.load = attempt.load or Load(now, evicts=False, payer=None)
                    self.loading = attempt

    # Queries

    def needs_load(self, runner: Runner) -> bool:
        if runner.weights in self._unloads:
            return True
        if runner.weights not in self.loaded:
            return runner.weights in self.installed
        return self.loaded[runner.weights] not in (runner, None)

    def clash(self, one: Runner, other: Runner) -> bool:
        return one != other and (one.weights == other.weights or (one.weights, other.weights) in self._exclusive)

    def _begin_load(self, attempt: Attempt, payer: Request | None, now: float) -> None:
        runner = attempt.runner
        evicted = [weights for weights, other in self.loaded.items() if self.clash(runner, other or Runner(weights))]
        for weights in evicted:
            del self.loaded[weights]
        self.loaded[runner.weights] = runner
        attempt.load = Load(now, evicts=any(weights not in self._unloads for weights in evicted), payer=payer)
        self.loading = attempt

    def _observe_load(self, attempt: Attempt, present: Set[str], gone: Set[str]) -> None:
        assert attempt.load
        newcomer = attempt.runner.weights
        for evicted in gone - {newcomer}:
            self._exclusive |= {(newcomer, evicted), (evicted, newcomer)}
            attempt.load.evicts = True
        is_over = attempt.answered is not None or attempt.ended is not None
        if newcomer in present or is_over:
            self.loading = None


def _payer(unload: _Unload | None, attempt: Attempt, now: float) -> Request | None:
    """Another caller's request that pays for the attempt's load, because it unloaded the model."""
    if unload and unload.request.caller != attempt.ticket.request.caller and now - unload.at < KEEP_ALIVE_SECONDS:
        return unload.request
    return None
