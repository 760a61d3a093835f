"""What can be asked of the scheduler. No question changes anything, and every answer is frozen."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec.structs import replace

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.forecast.order import FrozenOrder
from sidecar.core.forecast.wait import Forecaster
from sidecar.core.gpu.occupancy import callers_of
from sidecar.core.gpu.residency import Need
from sidecar.core.lifecycle import Lifecycle
from sidecar.core.limits.bill import Bill
from sidecar.core.limits.quotas import Quotas
from sidecar.core.limits.rate_limits import RateLimits
from sidecar.core.policy import TOKENS, Account
from sidecar.core.queue.lanes import lane_of
from sidecar.core.request import Request, Runner, Target, TicketId
from sidecar.core.snapshot import (
    AttemptView,
    BucketView,
    Denial,
    Obstacle,
    Phase,
    QuotaCount,
    QuotaView,
    Snapshot,
    State,
    TicketView,
    Wait,
    WaitReason,
)
from sidecar.core.ticket import WAITING, Attempt, Entry, Ticket

_UNDER_WAY = (State.RUNNING, State.DELIVERING)
_IMAGINED = TicketId(1 << 62)  # later than any that is real


class Views:
    def __init__(
        self,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        rate_limits: RateLimits,
        quotas: Quotas,
    ) -> None:
        self._lifecycle = lifecycle
        self._tickets = lifecycle.tickets
        self._dispatcher = dispatcher
        self._gpu = dispatcher.gpu
        self._forecaster = Forecaster(dispatcher)
        self._rate_limits = rate_limits
        self._quotas = quotas

    # The whole

    def snapshot(self, now: float) -> Snapshot:
        room = self._lifecycle.room
        oldest = next(self._lifecycle.waiting(), None) if room else None
        known = {*self._gpu.residency.installed, *self._gpu.residency.loaded}
        slots = {weights: self._gpu.slot_count(weights) for weights in known}
        return Snapshot(
            waiting=len(room),
            waiting_bytes=room.bytes,
            running=len(self._tickets) - len(room) - len(self._lifecycle.proofs),
            oldest_wait=self._lifecycle.wait(oldest, now).total if oldest else 0.0,
            busy_seconds=self._gpu.busy_seconds(now),
            paused_seconds=self._dispatcher.turns.paused_seconds,
            is_loading=self._gpu.residency.pending is not None,
            slots=MappingProxyType(slots),
            outages=self._dispatcher.breakers.outages(),
        )

    def order(self, now: float) -> FrozenOrder:
        return FrozenOrder(self._dispatcher, now)

    def running(self) -> tuple[TicketId, ...]:
        """Those that are running or being delivered, as they arrived."""
        return tuple(id for id, ticket in self._tickets.items() if ticket.state in _UNDER_WAY)

    def is_loaded(self, runner: Runner) -> bool:
        return self._gpu.residency.is_ready(runner)

    def is_upstream_away(self) -> bool:
        return self._dispatcher.breakers.upstream is not None

    def upstream_stops_reading(self) -> bool:
        return self._gpu.stops_reading

    # One ticket

    def state(self, id: TicketId) -> State:
        return self._tickets[id].state if id in self._tickets else State.DONE

    def target(self, id: TicketId) -> Target:
        return self._tickets[id].target

    def context(self, id: TicketId) -> int:
        """The length that the ticket's model is loaded with, or 0 if that is not known."""
        loaded = self._gpu.residency.loaded.get(_weights(self._tickets[id].target))
        return loaded.context if loaded else 0

    def is_alone(self, id: TicketId) -> bool:
        """Whether no other ticket wants its model."""
        return self._dispatcher.orders[_weights(self._tickets[id].target)].present == 1

    def has_begun(self, id: TicketId) -> bool:
        """Whether it was interrupted, or its answer was cut off."""
        return id in self._tickets and self._tickets[id].has_begun

    def is_suspended(self, id: TicketId) -> bool:
        return self._tickets[id].is_suspended

    def denial(self, id: TicketId) -> Denial | None:
        return self._tickets[id].denial

    def is_waiting(self, id: TicketId) -> bool:
        """Here, or as a spare inside the upstream."""
        return self.state(id) in WAITING

    def awaits_other_model(self, id: TicketId) -> bool:
        """It was sent, but Ollama may be putting its load off until a model that is at work has gone."""
        return self._gpu.awaits_other_model(self._tickets[id]) if id in self._tickets else False

    def is_surely_waiting(self, id: TicketId) -> bool:
        return self.is_waiting(id) and not self._gpu.may_be_running(self._tickets[id])

    def wait(self, id: TicketId, now: float) -> Wait:
        return self._lifecycle.wait(self._tickets[id], now)

    def ticket(self, id: TicketId, now: float) -> TicketView:
        ticket = self._tickets[id]
        attempt = ticket.attempt
        waited_for = ticket.waited_for
        return TicketView(
            depth=ticket.depth,
            forecast=ticket.forecast,
            wait=self._lifecycle.wait(ticket, now),
            buckets=self._rate_limits.readings(ticket.bill, now),
            gpu_seconds=ticket.kept_seconds + (self._useful_seconds(attempt, now) if attempt else 0.0),
            load_seconds=attempt.load_seconds if attempt else 0.0,
            load_payer=attempt.load.payer if attempt and attempt.load else None,
            wasted_seconds=ticket.wasted_seconds,
            interruptions=ticket.interruptions,
            was_continued=ticket.has_delivered,
            reread_seconds=attempt.reread_seconds if attempt else 0.0,
            evicted=ticket.evicted,
            waited_for=max(waited_for, key=waited_for.__getitem__) if waited_for else None,
            runs=(*ticket.runs, *(attempt.runs if attempt else ())),
        )

    def attempt(self, id: TicketId, now: float) -> AttemptView | None:
        """None unless the ticket is running or being delivered."""
        if self.state(id) not in _UNDER_WAY:
            return None
        ticket = self._tickets[id]
        attempt = ticket.attempt
        if not attempt:  # on another server
            return AttemptView(Phase.WORKING, now - ticket.since)
        if attempt.answered is not None:
            phase = Phase.ANSWERING
        else:
            phase = Phase.LOADING if attempt is self._gpu.residency.pending else Phase.WORKING
        ended = now if attempt.ended is None else attempt.ended
        return AttemptView(phase, ticket.kept_seconds + ended - attempt.started, attempt.expected_seconds)

    def obstacle(self, id: TicketId) -> Obstacle | None:
        """None unless the ticket waits."""
        match self.state(id):
            case State.HELD:
                unpaid = next(charge for charge in self._tickets[id].bill.charges if not charge.is_paid)
                return Obstacle(WaitReason.OWN_LIMIT, unpaid.account.rule)
            case State.IN_DEBT:
                return Obstacle(WaitReason.OWN_LIMIT, self._lifecycle.debtors.account_of(self._tickets[id].bill).rule)
            case State.SUSPENDED:
                return Obstacle(WaitReason.SUSPENDED)
            case State.QUEUED_ELSEWHERE:
                return Obstacle(WaitReason.FALLBACK_BUSY)
            case State.BACKING_OFF:
                return Obstacle(WaitReason.RETRY)
            case State.SENT_AHEAD:
                return Obstacle(self._reason_inside(self._tickets[id]), is_sent_ahead=True)
            case State.QUEUED:
                return Obstacle(self._reason_in_queue(self._tickets[id]))
        return None

    def prompt_tokens(self, id: TicketId) -> int:
        """A guess, for an answer that does not say."""
        ticket = self._tickets[id]
        return self._dispatcher.costs.prompt_tokens(ticket.request.work, _weights(ticket.target))

    def forecast(self, id: TicketId, now: float) -> float | None:
        """The wait still to come. None in an outage or a pause, when nobody can know."""
        return self._forecast(self._tickets[id], now) if self.state(id) in WAITING else 0.0

    # A request that has not been submitted

    def tokens(self, request: Request, target: Target) -> int:
        """A guess of its prompt and answer together, if any of its limits counts tokens."""
        for account in (*target.buckets, *target.quotas):
            if account.unit == TOKENS:
                return self._dispatcher.costs.tokens(request, _weights(target))
        return 0

    def reservations(self, request: Request, target: Target) -> Mapping[Account, int]:
        """What it would reserve of its quotas."""
        return Bill(_IMAGINED, target, self.tokens(request, target)).reservations

    def forecast_for(self, request: Request, target: Target, now: float) -> float | None:
        bill = Bill(_IMAGINED, target, self.tokens(request, target))
        return self._forecast(Ticket(_IMAGINED, request, 0, target, bill, now), now)

    # Limits

    def bucket_accounts(self) -> tuple[Account, ...]:
        return self._rate_limits.accounts()

    def bucket(self, account: Account, now: float) -> BucketView | None:
        return self._rate_limits.view(account, now)

    def bucket_levels(self, now: float) -> Mapping[Account, float]:
        return self._rate_limits.levels(now)

    def quota_day(self) -> str:
        return self._quotas.day

    def quota_accounts(self) -> frozenset[Account]:
        return self._quotas.accounts()

    def quota_count(self, account: Account) -> QuotaCount:
        return self._quotas.count(account)

    def quota(self, account: Account) -> QuotaView | None:
        return self._quotas.view(account)

    def quota_use(self) -> Mapping[Account, float]:
        return MappingProxyType(dict(self._quotas.used))

    def _forecast(self, ticket: Ticket, now: float) -> float | None:
        if ticket.is_suspended or ticket.state is State.QUEUED_ELSEWHERE:
            return None
        held = self._rate_limits.wait(ticket.bill, now)
        runner = ticket.target.runner
        if not runner:
            return held
        if self._dispatcher.chooser.breaker_on(runner.weights):
            return None
        order = self._dispatcher.orders[runner.weights]
        if ticket not in order:  # as if its buckets let it in now
            is_light = order.is_light(ticket.request, now)
            ticket = replace(ticket, entry=Entry(runner, now, is_light, lane_of(ticket.request.priority, is_light)))
        ahead = self._forecaster.ahead_of(ticket, now)
        leak_rate = self._dispatcher.leak_rate
        paced = max(0.0, leak_rate.next_start - now) + ahead.requests * leak_rate.interval
        return max(held, ahead.seconds, paced)

    def _useful_seconds(self, attempt: Attempt, now: float) -> float:
        seconds = self._gpu.gpu_seconds(attempt, now)
        return seconds - attempt.reread_seconds if attempt.ticket.has_delivered else seconds

    def _reason_inside(self, ticket: Ticket) -> WaitReason:
        if ticket.interruptions:
            return WaitReason.PAUSED
        inside = self._gpu.inside(ticket.entry.runner.weights)
        callers = set(callers_of(attempt for attempt in inside if attempt.ticket is not ticket))
        return WaitReason.OWN_REQUESTS if callers == {ticket.request.caller} else WaitReason.OTHER_CALLERS

    def _reason_in_queue(self, ticket: Ticket) -> WaitReason:
        """The dispatcher's reason for the ticket's model, as it bears on this ticket."""
        runner = ticket.entry.runner
        hold = self._dispatcher.holds.of(runner.weights)
        if not hold:
            return WaitReason.OTHER_CALLERS
        if hold.reason is not WaitReason.UPSTREAM_AWAY and ticket.interruptions:
            return WaitReason.PAUSED
        if hold.reason is not WaitReason.UPSTREAM_AWAY and self._gpu.residency.need(runner) is Need.RELOAD:
            return WaitReason.OTHER_OPTIONS
        if hold.reason is WaitReason.ANOTHER_MODEL and self._gpu.residency.need(runner) is Need.NOTHING and hold.runner:
            hold = replace(hold, reason=WaitReason.OTHER_CALLERS)  # only the head waits for a reload
        if hold.reason is not WaitReason.OTHER_CALLERS:
            return hold.reason
        own_next = self._dispatcher.orders[runner.weights].queue_of(ticket).waiting.first()
        is_behind_its_own = own_next is not ticket or set(hold.callers) == {ticket.request.caller}
        return WaitReason.OWN_REQUESTS if is_behind_its_own else WaitReason.OTHER_CALLERS


def _weights(target: Target) -> str:
    return target.runner.weights if target.runner else ""
