"""Which models are loaded, and which cannot be loaded together. The second is learned from evictions."""

from collections.abc import Iterable, Set

from sidecar.core.ticket import Runner, Ticket


class Residency:
    def __init__(self) -> None:
        self.installed: Set[str] = frozenset()  # any other name loads nothing
        self.loaded: dict[str, Runner | None] = {}  # None: loaded by somebody else, with unknown options
        # Ollama puts off a load for as long as the model in its way gets requests,
        # so nothing else is sent until this one is seen to be under way.
        self.loading: Ticket | None = None
        self._load_is_over = False
        self._exclusive: set[tuple[str, str]] = set()

    def needs_load(self, runner: Runner) -> bool:
        if runner.weights not in self.loaded:
            return runner.weights in self.installed
        return self.loaded[runner.weights] not in (runner, None)

    def clash(self, one: Runner, other: Runner) -> bool:
        return one != other and (one.weights == other.weights or (one.weights, other.weights) in self._exclusive)

    def start(self, ticket: Ticket) -> None:
        runner = ticket.line.runner
        ticket.loads = self.needs_load(runner)
        if ticket.loads:
            staying = {w: r for w, r in self.loaded.items() if not self.clash(runner, r or Runner(w))}
            ticket.evicts = len(staying) < len(self.loaded)
            self.loaded, self.loading, self._load_is_over = staying, ticket, False
        if ticket.loads or runner.weights in self.loaded:
            self.loaded[runner.weights] = runner

    def heard_from(self, ticket: Ticket) -> None:
        """The ticket was answered or has ended, so the next look at the upstream shows what its load did."""
        self._load_is_over |= ticket is self.loading

    def observe(self, present: Set[str] | None, running: Iterable[Ticket]) -> None:
        """Take in the upstream's list of loaded models, or None if it gave none."""
        if present is None:
            self.loading = None
            return
        gone = self.loaded.keys() - present
        if self.loading:
            newcomer = self.loading.line.runner.weights
            for evicted in gone - {newcomer}:
                self._exclusive |= {(newcomer, evicted), (evicted, newcomer)}
                self.loading.evicts = True
            if newcomer in present or self._load_is_over:
                self.loading = None
        self._exclusive -= {(one, other) for one in present for other in present}
        self.loaded = {weights: self.loaded.get(weights) for weights in present}
        for ticket in running:
            runner = ticket.line.runner
            if runner.weights in gone:
                self.loaded[runner.weights] = runner
                if ticket.answered is None and not self.loading:  # it was pushed out, and must be loaded again
                    self.loading, self._load_is_over, ticket.loads = ticket, False, True
