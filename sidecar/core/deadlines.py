"""When a waiting ticket has waited for too long: by `max_wait`, for its fallback, or in an outage.

Only time spent waiting counts, so a deadline stands still while an attempt runs.
"""

from collections.abc import Iterable
from math import inf

from sidecar.containers.ranking import Ranking
from sidecar.core.breakers import Breaker
from sidecar.core.dispatcher import Dispatcher
from sidecar.core.elsewhere import Elsewhere
from sidecar.core.policy import Policy
from sidecar.core.snapshot import Denial, DenialReason, State
from sidecar.core.ticket import Ticket

# Whom a breaker holds changes with every arrival, so while one has failures all tickets are checked this often.
SWEEP_SECONDS = 0.25
_WAITING_FOR_THE_GPU = (State.QUEUED, State.BACKING_OFF, State.SENT_AHEAD)


class Deadlines:
    def __init__(self, dispatcher: Dispatcher, elsewhere: Elsewhere) -> None:
        self._elsewhere = elsewhere
        self._dispatcher = dispatcher
        self._policy = Policy()
        self._tickets: Ranking[Ticket] = Ranking()
        self._next_sweep = 0.0

    @property
    def next(self) -> float:
        sweep = self._next_sweep if self._dispatcher.breakers.have_failures else inf
        return min(sweep, self._tickets.first_rank() if self._tickets else inf)

    def configure(self, policy: Policy, waiting: Iterable[Ticket]) -> None:
        is_changed = policy.max_wait != self._policy.max_wait
        self._policy = policy
        for ticket in waiting if is_changed else ():
            self.watch(ticket)

    def watch(self, ticket: Ticket) -> None:
        """Due whenever the ticket has moved to a state in which it waits."""
        self._check_at(ticket, min(self._max_wait_due(ticket), self._fallback_due(ticket)))

    def _check_at(self, ticket: Ticket, due: float) -> None:
        if due < inf:
            self._tickets.put(ticket, due)
        else:
            self._tickets.discard(ticket)

    def forget(self, ticket: Ticket) -> None:
        self._tickets.discard(ticket)

    def take_overdue(self, tickets: Iterable[Ticket], most: int, now: float) -> dict[Ticket, Denial]:
        overdue: dict[Ticket, Denial] = {}
        if self._dispatcher.breakers.have_failures and now >= self._next_sweep:
            overdue = self._sweep(tickets, most, now)
        for _ in range(len(overdue), most):
            if not self._tickets or self._tickets.first_rank() > now:
                break
            ticket = self._tickets.take_first()
            if self._dispatcher.gpu.may_be_running(ticket):
                self._tickets.put(ticket, now + SWEEP_SECONDS)
                continue
            fallback = ticket.target.fallback
            if self._max_wait_due(ticket) <= now:
                overdue[ticket] = Denial(DenialReason.MAX_WAIT)
            elif fallback and fallback.server:
                self._elsewhere.wait(ticket, fallback.server)
                self._check_at(ticket, self._max_wait_due(ticket))
            else:
                overdue[ticket] = Denial(DenialReason.FALLBACK_DUE)
        return overdue

    def _max_wait_due(self, ticket: Ticket) -> float:
        if self._policy.max_wait is None or ticket.has_begun or ticket.is_suspended:
            return inf
        return ticket.since + self._policy.max_wait - (ticket.wait.total - ticket.wait.operator - ticket.excused_wait)

    def _fallback_due(self, ticket: Ticket) -> float:
        """Only the wait for the GPU counts: the fallback is no way around the caller's own limits."""
        fallback = ticket.target.fallback
        if not fallback or ticket.has_delivered or ticket.state not in _WAITING_FOR_THE_GPU:
            return inf
        if not ticket.wait.own_limit and (ticket.forecast or 0.0) > fallback.after_wait:
            return ticket.since
        return ticket.since + fallback.after_wait - (ticket.wait.total - ticket.wait.own_limit - ticket.wait.operator)

    def _sweep(self, tickets: Iterable[Ticket], most: int, now: float) -> dict[Ticket, Denial]:
        overdue: dict[Ticket, Denial] = {}
        breakers: dict[str, Breaker | None] = {}  # of each model that is in demand
        for ticket in tickets:
            if not ticket.target.runner:
                continue
            weights = ticket.target.runner.weights
            if weights not in breakers:
                breakers[weights] = self._dispatcher.chooser.breaker_on(weights)
            breaker = breakers[weights]
            if breaker and ticket.state in (State.QUEUED, State.BACKING_OFF):
                denial = self._outage_denial(ticket, breaker, now)
                if denial:
                    overdue[ticket] = denial
                if len(overdue) == most:
                    return overdue  # and the next step sweeps again
        self._dispatcher.breakers.lapse(breakers, now)
        self._next_sweep = now + SWEEP_SECONDS
        return overdue

    def _outage_denial(self, ticket: Ticket, breaker: Breaker, now: float) -> Denial | None:
        if not breaker.is_probing and now >= breaker.next_probe:
            return None  # the probe is waiting for the GPU, so the model may well have recovered
        fallback = None if ticket.has_delivered else ticket.target.fallback
        if fallback and fallback.server:
            self._elsewhere.wait(ticket, fallback.server)
            return None
        is_only_this_model = breaker.weights is not None
        if fallback and is_only_this_model:
            return Denial(DenialReason.FALLBACK_DUE)
        assert breaker.opened is not None
        # A probe that is slow is likely to be a good sign, such as a model that loads.
        if not breaker.is_probing and now >= max(ticket.entry.at, breaker.opened) + self._policy.outage_wait:
            return Denial(DenialReason.OUTAGE, outage_cause=breaker.cause)
        return None
