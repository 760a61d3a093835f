"""Why each model's queue stands still, and so whom its requests have waited for.

All the requests for a model wait for the same thing. So each model has running totals, of the seconds lost to the
upstream and of those lost to each caller who is waiting. A request's part is the difference between two readings,
and no event has to visit every request.
"""

from collections.abc import Collection, Mapping

from msgspec import Struct

from sidecar.core.request import Runner
from sidecar.core.snapshot import Wait, WaitReason
from sidecar.core.ticket import Ticket


class Hold(Struct, frozen=True):
    """What keeps a model's next request from starting."""

    reason: WaitReason
    callers: tuple[str, ...] = ()  # one for each request in the way, so a caller may be named twice
    runner: Runner | None = None  # that is next


class _Reading(Struct, frozen=True):
    own_requests: float
    upstream: float


class _Totals:
    """Of one model, for as long as anybody waits for it."""

    __slots__ = ("hold", "own_seconds", "since", "upstream_seconds", "waiting")

    def __init__(self, now: float) -> None:
        self.hold: Hold | None = None
        self.since = now
        self.upstream_seconds = 0.0
        self.own_seconds: dict[str, float] = {}
        self.waiting: dict[str, int] = {}  # by caller

    def read(self, caller: str, now: float) -> _Reading:
        own = self.own_seconds.get(caller, 0.0)
        if not self.hold:
            return _Reading(own, self.upstream_seconds)
        if self.hold.reason is WaitReason.UPSTREAM_AWAY:
            return _Reading(own, self.upstream_seconds + now - self.since)
        share = self.hold.callers.count(caller) / len(self.hold.callers)
        return _Reading(own + share * (now - self.since), self.upstream_seconds)

    def change(self, hold: Hold, now: float) -> None:
        if self.hold:
            for caller in self.waiting.keys() & self.hold.callers:
                self.own_seconds[caller] = self.read(caller, now).own_requests
            self.upstream_seconds = self.read("", now).upstream
        self.hold = hold
        self.since = now


class Holds:
    def __init__(self) -> None:
        self._totals: dict[str, _Totals] = {}  # by weights
        self._first_readings: dict[Ticket, _Reading] = {}

    def add(self, ticket: Ticket, now: float) -> None:
        weights = ticket.entry.runner.weights
        caller = ticket.request.caller
        if weights not in self._totals:
            self._totals[weights] = _Totals(now)
        totals = self._totals[weights]
        totals.waiting[caller] = totals.waiting.get(caller, 0) + 1
        self._first_readings[ticket] = totals.read(caller, now)

    def remove(self, ticket: Ticket) -> None:
        weights = ticket.entry.runner.weights
        caller = ticket.request.caller
        totals = self._totals[weights]
        del self._first_readings[ticket]
        totals.waiting[caller] -= 1
        if not totals.waiting[caller]:
            del totals.waiting[caller]
            totals.own_seconds.pop(caller, None)
        if not totals.waiting:
            del self._totals[weights]

    def record(self, holds: Mapping[str, Hold], now: float) -> None:
        for weights, hold in holds.items():
            if hold != self._totals[weights].hold:
                self._totals[weights].change(hold, now)

    # Queries

    def of(self, weights: str) -> Hold | None:
        return self._totals[weights].hold

    def callers_waiting_for(self, weights: str) -> Collection[str]:
        return self._totals[weights].waiting.keys() if weights in self._totals else ()

    def wait(self, ticket: Ticket, now: float) -> Wait:
        """The time since it was last added, by cause."""
        first = self._first_readings[ticket]
        last = self._totals[ticket.entry.runner.weights].read(ticket.request.caller, now)
        own = max(0.0, last.own_requests - first.own_requests)
        upstream = max(0.0, last.upstream - first.upstream)
        others = max(0.0, now - ticket.since - own - upstream)
        return Wait(own_requests=own, other_callers=others, upstream=upstream)
