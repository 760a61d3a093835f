"""Circuit breakers: while the upstream is away or a model fails, only one request at a time tries it.

Each model has a breaker of its own, so one that fails holds up no other.
"""

from collections.abc import Collection, Container

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS
from sidecar.core.snapshot import Outage
from sidecar.core.ticket import Attempt

FAILURES_TO_OPEN = 5
FIRST_COOLDOWN = 0.5
LONGEST_COOLDOWN = 8.0


class Breaker:
    def __init__(self, weights: str | None) -> None:
        self.weights = weights  # None: it stands for the whole upstream
        self.opened: float | None = None
        self.cause = ""
        self.next_probe = 0.0
        self.last_failure = 0.0
        self.probe: Attempt | None = None
        self._cooldown = FIRST_COOLDOWN
        self._failures = 0
        self._failed_callers: set[str] = set()  # two are enough to know that it is not one caller's doing

    def fail(self, caller: str, cause: str, now: float) -> None:
        self.last_failure = now
        self._failures += 1
        if len(self._failed_callers) < 2:
            self._failed_callers.add(caller)
        if self._failures >= FAILURES_TO_OPEN:
            self.open(cause, now)

    def open(self, cause: str, now: float) -> None:
        if self.opened is None:
            self.opened = now
        if self.probe:
            self._cooldown = min(2 * self._cooldown, LONGEST_COOLDOWN)
        self.cause = cause
        self.probe = None
        self.next_probe = now + self._cooldown

    @property
    def is_probing(self) -> bool:
        return self.probe is not None and self.probe.ended is None

    def holds(self, callers: Collection[str]) -> bool:
        """One caller's failures may be its own doing, so they hold the queue only while it is alone there."""
        if self.opened is None:
            return False
        return len(self._failed_callers) != 1 or all(caller in self._failed_callers for caller in callers)


class Breakers:
    def __init__(self) -> None:
        self.holds_while_away = True
        self.upstream: Breaker | None = None  # while it is away
        self._models: Recent[str, Breaker] = Recent(MOST_MODELS)  # those that failed last time

    def upstream_is_away(self, cause: str, now: float) -> None:
        self.upstream = self.upstream or Breaker(None)
        self.upstream.open(cause, now)

    def upstream_is_back(self) -> None:
        self.upstream = None

    def model_failed(self, attempt: Attempt, cause: str, now: float) -> None:
        weights = attempt.runner.weights
        breaker = self._models.remember(weights, self._models.get(weights) or Breaker(weights))
        breaker.fail(attempt.ticket.request.caller, cause, now)

    def model_answered(self, weights: str) -> None:
        self._models.pop(weights, None)

    def lapse(self, in_demand: Container[str], now: float) -> None:
        """Only a request can show that a model works again. With none to try it, its failures are forgotten."""
        for weights, breaker in list(self._models.items()):
            if weights not in in_demand and now - breaker.last_failure >= LONGEST_COOLDOWN:
                del self._models[weights]

    # Queries

    @property
    def have_failures(self) -> bool:
        return bool(self.upstream or self._models)

    def holding(self, weights: str, callers: Collection[str]) -> Breaker | None:
        """The open breaker that holds these callers' requests for the model, if any."""
        if self.upstream:
            return self.upstream if self.holds_while_away else None
        breaker = self._models.get(weights)
        return breaker if breaker and breaker.holds(callers) else None

    def outages(self) -> tuple[Outage, ...]:
        if not self.have_failures:
            return ()
        breakers = [self.upstream, *self._models.values()] if self.upstream else self._models.values()
        return tuple(Outage(one.weights, one.cause, one.is_probing) for one in breakers if one.opened is not None)
