"""Which models are loaded, with which options, and which cannot be loaded together. All of it is observed."""

from collections.abc import Iterable, Mapping, Set
from enum import Enum, auto
from typing import NamedTuple

from msgspec import Struct

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS
from sidecar.core.request import Request, Runner
from sidecar.core.ticket import Attempt, Load

# Ollama's default. A model that somebody unloaded longer ago would have gone by itself.
KEEP_ALIVE_SECONDS = 300.0
CONTEXT = "num_ctx"


class Need(Enum):
    """What Ollama has to do before it can serve a runner."""

    NOTHING = auto()
    LOAD = auto()
    RELOAD = auto()  # the same weights are loaded with other options
    MAYBE_RELOAD = auto()  # it leaves the context to Ollama, whose default has not been seen


class Loaded(Struct):
    since: float
    runner: Runner | None = None  # None: somebody else loaded it
    context: int = 0  # as the upstream lists it, if it does
    embeds: bool = False


class _Unload(NamedTuple):
    request: Request
    at: float


class Residency:
    def __init__(self) -> None:
        self.installed: Set[str] = frozenset()  # any other weights load nothing
        self.most_loaded: int | None = None  # of a router, which makes room by killing a model, busy or not
        self.loaded: dict[str, Loaded] = {}
        self.pending: Attempt | None = None  # whose load has not been seen to get under way
        self._default_contexts: Recent[str, int] = Recent(MOST_MODELS)
        self._unfit: Recent[str, set[frozenset[str]]] = Recent(MOST_MODELS)  # for each, the sets that it cannot join
        self._companions: Recent[str, set[str]] = Recent(MOST_MODELS)  # that each has been seen beside
        self._unloads: dict[str, _Unload] = {}  # by weights; each takes effect once its model is idle
        self._observed_at = 0.0

    def start(self, attempt: Attempt, now: float) -> None:
        runner = attempt.runner
        if self.pending and self.pending.runner == runner and self.pending.ended is None:
            attempt.awaited_load = self.pending.load
            return
        unload = self._unloads.pop(runner.weights, None) if attempt.concurrency == 1 else None
        if unload:
            self.loaded.pop(runner.weights, None)
        need = self.need(runner)
        if need is Need.NOTHING:
            if runner.weights in self.loaded:
                self.loaded[runner.weights].runner = self.loaded[runner.weights].runner or runner
            return
        attempt.load = Load(now, need is Need.RELOAD, _payer(unload, attempt, now), need is not Need.MAYBE_RELOAD)
        self.pending = attempt
        if need is Need.LOAD:  # the next poll may come too late for the record
            attempt.load.evicts = bool(self.crowds(runner.weights, self.loaded.keys() - self._unloads.keys()))
        if need is not Need.MAYBE_RELOAD:
            self.loaded[runner.weights] = Loaded(now, runner, embeds=attempt.ticket.request.work.max_tokens == 0)

    def answered(self, attempt: Attempt) -> None:
        """Whatever Ollama had to do for it is done."""
        if attempt.load and not attempt.load.is_certain:
            attempt.load = None  # the context that is listed never changed
            self.pending = None if self.pending is attempt else self.pending
            if attempt.runner.weights in self.loaded:
                self.loaded[attempt.runner.weights].runner = attempt.runner

    def unload(self, weights: str, request: Request, now: float) -> None:
        """The request has asked Ollama to unload the model."""
        if weights in self.loaded:
            self._unloads[weights] = _Unload(request, now)

    def observe(self, contexts: Mapping[str, int] | None, inside: Iterable[Attempt], now: float) -> None:
        """Take in the upstream's list of loaded models with their contexts, or None if it gave none."""
        if contexts is None:
            self.pending = None
            return
        gone = self.loaded.keys() - contexts.keys()
        was_settled = self.pending is None or self.pending.answered is not None
        inside = list(inside)
        if self.most_loaded:  # a list may be out of date by the time it comes, and here that would cost an answer
            gone -= {attempt.runner.weights for attempt in inside if attempt.answered is not None}
        unanswered = {attempt.runner.weights: attempt for attempt in inside if attempt.answered is None}
        if self.pending:
            self._observe_load(self.pending, contexts, gone - self._unloads.keys(), now)
        self._learn_what_fits(contexts.keys())
        for weights in gone:
            attempt = unanswered.get(weights)
            if not attempt:
                del self.loaded[weights]
            elif not self.pending and not attempt.load:  # it was pushed out before the request reached it
                attempt.load = Load(now, evicts=False)
                self.pending = attempt
        for weights, context in contexts.items():
            loaded = self.loaded.setdefault(weights, Loaded(now))
            loaded.context = context
            if was_settled and context and loaded.runner and CONTEXT not in dict(loaded.runner.options):
                self._default_contexts.remember(weights, context)
        self._observed_at = now

    # Queries

    def need(self, runner: Runner) -> Need:
        loaded = self.loaded.get(runner.weights)
        if not loaded:
            return Need.LOAD if runner.weights in self.installed else Need.NOTHING
        if loaded.runner == runner:
            return Need.NOTHING
        wanted = dict(runner.options)
        wanted_context = wanted.pop(CONTEXT, None) or self._default_contexts.get(runner.weights)
        if not loaded.runner:
            return Need.RELOAD if wanted_context and loaded.context not in (0, wanted_context) else Need.NOTHING
        options = dict(loaded.runner.options)
        context = options.pop(CONTEXT, None) or self._default_contexts.get(runner.weights)
        if options != wanted:
            return Need.RELOAD
        if context and wanted_context:
            return Need.NOTHING if context == wanted_context else Need.RELOAD
        return Need.MAYBE_RELOAD if loaded.context else Need.RELOAD

    def is_ready(self, runner: Runner) -> bool:
        """Whether it is loaded, and nothing is about to change that."""
        pending = self.pending
        is_settled = not pending or (pending.runner == runner and pending.answered is not None)
        is_staying = runner.weights in self.loaded and not self.is_unloading(runner.weights) and not self.is_overfull
        return is_settled and is_staying and self.need(runner) is Need.NOTHING

    @property
    def is_overfull(self) -> bool:
        """One of the models has gone from the router, and no list has shown which."""
        return self.most_loaded is not None and len(self.loaded) > self.most_loaded

    def is_unloading(self, weights: str) -> bool:
        return weights in self._unloads

    def crowds(self, newcomer: str, others: Set[str]) -> list[frozenset[str]]:
        """The sets among `others` that the newcomer is known not to fit beside. One of each has to go."""
        if self.most_loaded and len(others - {newcomer}) >= self.most_loaded:  # any of them may be the one to go
            return [frozenset([other]) for other in sorted(others - {newcomer})]
        return [crowd for crowd in self._unfit.get(newcomer, ()) if crowd <= others]

    def is_in_the_way(self, weights: str, newcomer: str) -> bool:
        """Whether the model is among those loaded of which one has to go for the newcomer."""
        return newcomer not in self.loaded and any(
            weights in crowd for crowd in self.crowds(newcomer, self.loaded.keys())
        )

    def is_pushed_out(self, weights: str) -> bool:
        """Whether another model may take its place as soon as it is idle, before any list shows that."""
        if self.is_overfull:
            return weights in self.loaded
        if not self.pending or self.pending.ended is not None:
            return False
        return any(weights in crowd for crowd in self.crowds(self.pending.runner.weights, self.loaded.keys()))

    def clash(self, one: str, other: str) -> bool:
        """Whether the two never fit together, whatever else is loaded."""
        return bool(self.crowds(one, {other}))

    def fits_beside(self, newcomer: str, other: str) -> bool:
        return other in self._companions.get(newcomer, ())

    def _observe_load(self, attempt: Attempt, contexts: Mapping[str, int], gone: Set[str], now: float) -> None:
        load = attempt.load
        assert load
        newcomer = attempt.runner.weights
        loaded = self.loaded.get(newcomer)
        if not load.is_certain and loaded and contexts.get(newcomer) != loaded.context:
            load.is_certain = load.evicts = True
            load.began = max(load.began, self._observed_at)
            self.loaded[newcomer] = Loaded(load.began, attempt.runner)
        evicted = gone - {newcomer}
        if evicted:
            load.evicts = True
            load.began = max(load.began, self._observed_at)  # until then it was waiting for them
            if loaded:
                loaded.since = load.began
        for victim in evicted:
            stayers = contexts.keys() - {newcomer}
            self._note_unfit(newcomer, {victim, *stayers})
            # A large model may push out an embedder that would have fitted in beside it.
            if not self.loaded[victim].embeds:
                self._note_unfit(victim, {newcomer, *stayers})
        is_over = attempt.answered is not None or attempt.ended is not None
        if is_over or (load.is_certain and newcomer in contexts):
            self.pending = None

    def _note_unfit(self, newcomer: str, crowd: set[str]) -> None:
        # An embedder is too small to matter, and only the first model in the way would be known as such.
        large = {weights for weights in crowd if not (weights in self.loaded and self.loaded[weights].embeds)}
        self._unfit.remember(newcomer, self._unfit.get(newcomer) or set()).add(frozenset(large or crowd))

    def _learn_what_fits(self, together: Set[str]) -> None:
        for weights in together:
            self._companions.remember(weights, self._companions.get(weights) or set()).update(together)
            if weights in self._unfit:
                self._unfit[weights].difference_update(self.crowds(weights, together))


def _payer(unload: _Unload | None, attempt: Attempt, now: float) -> Request | None:
    """Another caller's request that pays for the attempt's load, because it unloaded the model."""
    if unload and unload.request.caller != attempt.ticket.request.caller and now - unload.at < KEEP_ALIVE_SECONDS:
        return unload.request
    return None
