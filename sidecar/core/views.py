"""What can be asked of the scheduler. No question changes anything, and every answer is frozen."""

from collections.abc import Mapping
from types import MappingProxyType

from msgspec.structs import replace

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.forecast.order import FrozenOrder
from sidecar.core.forecast.wait import Forecaster
from sidecar.core.lifecycle import Lifecycle
from sidecar.core.limits.bill import Bill
from sidecar.core.limits.quotas import Quotas
from sidecar.core.limits.rate_limits import RateLimits
from sidecar.core.policy import TOKENS, Account
from sidecar.core.queue.fair_order import lane_of
from sidecar.core.request import Request, Runner, Target, TicketId
from sidecar.core.snapshot import (
    AttemptView,
    BucketView,
    Denial,
    Obstacle,
    Phase,
    QuotaCount,
    Snapshot,
    State,
    TicketView,
    Wait,
    WaitReason,
)
from sidecar.core.ticket import WAITING, Entry, Ticket

_UNDER_WAY = (State.RUNNING, State.DELIVERING)
_IMAGINED = TicketId(1 << 62)  # later than any that is real


class Views:
    def __init__(
        self,
        lifecycle: Lifecycle,
        dispatcher: Dispatcher,
        forecaster: Forecaster,
        rate_limits: RateLimits,
        quotas: Quotas,
    ) -> None:
        self._lifecycle = lifecycle
        self._tickets = lifecycle.tickets
        self._dispatcher = dispatcher
        self._gpu = dispatcher.gpu
        self._forecaster = forecaster
        self._rate_limits = rate_limits
        self._quotas = quotas

    # The whole

    def snapshot(self, now: float) -> Snapshot:
        room = self._lifecycle.room
        oldest = next(self._lifecycle.waiting(), None) if room else None
        known = {*self._gpu.residency.installed, *self._gpu.residency.loaded}
        slots = {weights: self._gpu.slot_count(Runner(weights)) for weights in known}
        return Snapshot(
            waiting=len(room),
            waiting_bytes=room.bytes,
            running=len(self._tickets) - len(room),
            oldest_wait=self._lifecycle.wait(oldest, now).total if oldest else 0.0,
            busy_seconds=self._gpu.busy_seconds(now),
            paused_seconds=self._dispatcher.turns.paused_seconds,
            is_loading=self._gpu.residency.loading is not None,
            slots=MappingProxyType(slots),
            outages=self._dispatcher.breakers.outages(),
        )

    def order(self) -> FrozenOrder:
        return FrozenOrder(self._dispatcher.order, self._dispatcher.costs, self._dispatcher.leak_rate.interval)

    def running(self) -> tuple[TicketId, ...]:
        """Those that are running or being delivered, as they arrived."""
        return tuple(id for id, ticket in self._tickets.items() if ticket.state in _UNDER_WAY)

    def is_loaded(self, runner: Runner) -> bool:
        residency = self._gpu.residency
        is_settled = not residency.loading and not residency.needs_load(runner)
        return is_settled and residency.loaded.get(runner.weights) == runner

    def is_upstream_away(self) -> bool:
        return self._dispatcher.breakers.upstream is not None

    # One ticket

    def state(self, id: TicketId) -> State:
        return self._tickets[id].state if id in self._tickets else State.DONE

    def target(self, id: TicketId) -> Target:
        return self._tickets[id].target

    def denial(self, id: TicketId) -> Denial | None:
        return self._tickets[id].denial

    def is_waiting(self, id: TicketId) -> bool:
        """Here, or as a spare inside the upstream."""
        ticket = self._tickets.get(id)
        return bool(ticket and (ticket.state in WAITING or (ticket.attempt and ticket.attempt.is_spare)))

    def wait(self, id: TicketId, now: float) -> Wait:
        return self._lifecycle.wait(self._tickets[id], now)

    def ticket(self, id: TicketId, now: float) -> TicketView:
        ticket = self._tickets[id]
        attempt = ticket.attempt
        return TicketView(
            depth=ticket.depth,
            forecast=ticket.forecast,
            wait=self._lifecycle.wait(ticket, now),
            buckets=self._rate_limits.readings(ticket.bill, now),
            gpu_seconds=self._gpu.gpu_seconds(attempt, now) if attempt else 0.0,
            load_seconds=attempt.load_seconds if attempt else 0.0,
            load_payer=attempt.load.payer if attempt and attempt.load else None,
            wasted_seconds=ticket.wasted_seconds,
            interruptions=ticket.interruptions,
            evicted=ticket.evicted,
        )

    def attempt(self, id: TicketId, now: float) -> AttemptView | None:
        """None unless the ticket is running or being delivered."""
        if self.state(id) not in _UNDER_WAY:
            return None
        ticket = self._tickets[id]
        attempt = ticket.attempt
        if not attempt:  # on another server
            return AttemptView(Phase.WORKING, now - ticket.since)
        if attempt.is_spare:
            phase = Phase.SENT_AHEAD
        elif attempt.answered is not None:
            phase = Phase.ANSWERING
        else:
            phase = Phase.LOADING if attempt is self._gpu.residency.loading else Phase.WORKING
        ended = now if attempt.ended is None else attempt.ended
        return AttemptView(phase, ended - attempt.started, attempt.expected_seconds)

    def obstacle(self, id: TicketId) -> Obstacle | None:
        """None unless the ticket waits here."""
        match self.state(id):
            case State.HELD:
                unpaid = next(charge for charge in self._tickets[id].bill.charges if not charge.is_paid)
                return Obstacle(WaitReason.OWN_LIMIT, unpaid.account.rule)
            case State.IN_DEBT:
                return Obstacle(WaitReason.OWN_LIMIT, self._lifecycle.debtors.account_of(self._tickets[id].bill).rule)
            case State.BACKING_OFF:
                return Obstacle(WaitReason.RETRY)
            case State.QUEUED:
                return Obstacle(self._reason_in_queue(self._tickets[id]))
        return None

    def prompt_tokens(self, id: TicketId) -> int:
        """A guess, for an answer that does not say."""
        ticket = self._tickets[id]
        return self._dispatcher.costs.prompt_tokens(ticket.request.work, _weights(ticket.target))

    def forecast(self, id: TicketId, now: float) -> float:
        """The wait still to come."""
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

    def forecast_for(self, request: Request, target: Target, now: float) -> float:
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

    def quota_use(self) -> Mapping[Account, float]:
        return MappingProxyType(dict(self._quotas.used))

    def _forecast(self, ticket: Ticket, now: float) -> float:
        held = self._rate_limits.wait(ticket.bill, now)
        runner = ticket.target.runner
        if not runner:
            return held
        order = self._dispatcher.order
        if ticket not in order:  # as if its buckets let it in now
            is_light = order.is_light(order.flow_for(ticket.request), now)
            ticket = replace(ticket, entry=Entry(runner, now, is_light, lane_of(ticket.request.priority, is_light)))
        ahead = self._forecaster.ahead_of(ticket, now)
        leak_rate = self._dispatcher.leak_rate
        paced = max(0.0, leak_rate.next_start - now) + ahead.requests * leak_rate.interval
        return max(held, ahead.seconds, paced)

    def _reason_in_queue(self, ticket: Ticket) -> WaitReason:
        """The dispatcher's reason for the ticket's model, as it bears on this ticket."""
        runner = ticket.entry.runner
        hold = self._dispatcher.holds.of(runner.weights)
        if not hold:
            return WaitReason.OTHER_CALLERS
        if hold.runner not in (runner, None):
            return WaitReason.ANOTHER_MODEL
        if hold.reason is not WaitReason.OTHER_CALLERS:
            return hold.reason
        own_next = self._dispatcher.order.queue_for(ticket.request, runner.weights).waiting.first()
        is_behind_its_own = own_next is not ticket or set(hold.callers) == {ticket.request.caller}
        return WaitReason.OWN_REQUESTS if is_behind_its_own else WaitReason.OTHER_CALLERS


def _weights(target: Target) -> str:
    return target.runner.weights if target.runner else ""
