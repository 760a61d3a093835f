"""The door to the core. Code outside tells it what has happened, and asks `views` for frozen answers.

Every call takes `now`. After any events, `step` makes the decisions that are due and says when to call it again.
"""

from collections.abc import Iterable, Mapping, Set
from itertools import count
from math import inf

from msgspec.structs import replace

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.lifecycle import Lifecycle
from sidecar.core.limits.bill import Bill
from sidecar.core.limits.late_spends import LateSpends
from sidecar.core.limits.quotas import Quotas
from sidecar.core.limits.rate_limits import RateLimits
from sidecar.core.policy import Account, Policy
from sidecar.core.request import Request, Target, TicketId, Usage
from sidecar.core.snapshot import Denial, DenialReason, LimitChanges, QuotaCount, Seniority, State, Step, TicketView
from sidecar.core.suspensions import Suspensions
from sidecar.core.ticket import WAITING, Report, Ticket
from sidecar.core.views import Views

# A step that has this much to decide leaves the rest to the next one, so that streams go on meanwhile.
DECISIONS_IN_A_STEP = 100


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self._rate_limits = RateLimits()
        self._late_spends = LateSpends(self._rate_limits)
        self._quotas = Quotas()
        self._dispatcher = dispatcher = Dispatcher()
        self._lifecycle = Lifecycle(dispatcher, self._rate_limits, self._quotas)
        self._suspensions = Suspensions(self._lifecycle, dispatcher.gpu)
        self._tickets = self._lifecycle.tickets
        self._reports_wanted: tuple[TicketId, ...] = ()
        self._ids = map(TicketId, count(1))
        self.views = Views(self._lifecycle, dispatcher, self._rate_limits, self._quotas)
        if policy.shares_limits:
            self._rate_limits.spends = {}
            self._quotas.changed = set()
        self.configure(policy, 0.0)

    def configure(self, policy: Policy, now: float) -> None:
        self._policy = policy
        self._dispatcher.configure(policy)
        self._rate_limits.configure(policy.rate_limits, now)
        self._quotas.configure(policy.quotas)
        self._lifecycle.deadlines.configure(policy, self._lifecycle.waiting())

    # What happens to a request

    def submit(
        self, request: Request, target: Target, now: float, is_suspended: bool = False, earned: Seniority | None = None
    ) -> TicketId:
        id = earned.ticket if earned else next(self._ids)
        bill = Bill(id, target, self.views.tokens(request, target))
        ticket = Ticket(id, request, len(self._lifecycle.room), target, bill, now, is_suspended=is_suspended)
        self._tickets[id] = ticket
        if earned:
            ticket.wait = earned.wait
        if earned and earned.is_admitted:
            self._lifecycle.admit(ticket, now)
        else:
            self._admit_or_deny(ticket, now)
        if request.is_proof:
            self._lifecycle.proofs.add(ticket)
        elif ticket.state in WAITING:
            ticket.forecast = self.views.forecast(id, now)
            self._lifecycle.deadlines.watch(ticket)  # a fallback's depends on the forecast
        return id

    def answered(self, id: TicketId, now: float) -> None:
        """Its answer is going to the client, so it is recalled only after a `report`. Harmless when repeated."""
        attempt = self._tickets[id].attempt
        if attempt and attempt.answered is None:  # not after `failed`
            self._dispatcher.answered(attempt, now)
            self._lifecycle.follow_promotions(now)
            if self._dispatcher.breakers.have_failures:
                self._dispatcher.breakers.model_answered(attempt.runner.weights)
                self.upstream_is_back()

    def report(self, id: TicketId, unsent_seconds: float, now: float) -> None:
        """For how long a stream has worked without sending anything. Infinite if it cannot be continued now."""
        attempt = self._tickets[id].attempt
        if attempt:
            attempt.report = Report(now, unsent_seconds)

    def failed(self, id: TicketId, cause: str, is_away: bool, now: float) -> None:
        """The attempt has failed. It keeps its slot until `retry` or `release`, so that nobody overtakes it."""
        attempt = self._tickets[id].attempt
        if not attempt:
            return
        self._dispatcher.gpu.answered(attempt, True, now)
        self._lifecycle.follow_promotions(now)
        if is_away:
            self.upstream_is_away(cause, now)
        else:
            self._dispatcher.breakers.model_failed(attempt, cause, now)

    def retry(self, id: TicketId, target: Target, delay: float, now: float) -> None:
        """Give up the ticket's attempt, or its denial, and let it try again at no second charge.

        On the same target it has its old place again after `delay`. On another it meets that one's limits.
        """
        ticket = self._tickets[id]
        is_same_target = delay > 0 or target == ticket.target  # a reload may have changed it, but the delay holds
        if is_same_target and target.runner and ticket.state is State.RUNNING:
            self._lifecycle.back_off(ticket, delay, now)
            return
        has_paid = ticket.has_paid_for(target)
        self._lifecycle.change_target(ticket, target, now)
        # Here its budgets are checked again before it starts. For another server that has to be done now.
        if target.runner and (has_paid or ticket.has_delivered):
            self._lifecycle.enter(ticket, now)
        else:
            self._bill_anew(ticket, now)
            self._admit_or_deny(ticket, now)

    def revise(self, id: TicketId, request: Request, target: Target, now: float) -> None:
        """After a reload, a ticket that has yet to run gets the priority and the limits that apply to it now."""
        ticket = self._tickets[id]
        if ticket.state not in WAITING or ticket.has_begun or (request, target) == (ticket.request, ticket.target):
            return
        if ticket.state in (State.SENT_AHEAD, State.BACKING_OFF) and request.priority is ticket.request.priority:
            return  # it has passed its limits, and is about to run
        if ticket.attempt:
            self._lifecycle.recall(ticket, now)
        keeps_bill = ticket.has_paid_for(target)
        self._lifecycle.change_target(ticket, target, now)
        ticket.request = request
        if keeps_bill:
            self._lifecycle.enter(ticket, now)
        else:
            self._bill_anew(ticket, now)
            self._lifecycle.admit(ticket, now)

    def suspend(self, id: TicketId, now: float) -> None:
        self._suspensions.suspend(self._tickets[id], now)

    def resume(self, id: TicketId, now: float) -> None:
        self._suspensions.resume(self._tickets[id], now)

    def upstream_finished(self, id: TicketId, now: float) -> None:
        """The answer is complete, though its client has yet to read it. The slot is free."""
        ticket = self._tickets[id]
        self._lifecycle.stop_attempt(ticket, True, now)
        self._lifecycle.move(ticket, State.DELIVERING, now)

    def release(self, id: TicketId, usage: Usage | None, now: float) -> TicketView:
        """End a ticket in any state, and return its last view. Without `usage` it never ran, and is charged nothing."""
        ticket = self._tickets[id]
        if usage:
            self._lifecycle.stop_attempt(ticket, usage.whole, now)
            if usage.whole and ticket.attempt:
                self._dispatcher.learn(ticket.attempt, usage, now)
                self._lifecycle.follow_promotions(now)
            self._lifecycle.move(ticket, State.DONE, now)
        else:
            self._lifecycle.take_back(ticket, State.DONE, now)
        self._lifecycle.settle(ticket, usage.prompt_tokens + usage.output_tokens if usage else None, now)
        self._lifecycle.leave_target(ticket, now)
        view = self.views.ticket(id, now)
        ticket.attempt = None  # which points back to it
        del self._tickets[id]
        self._lifecycle.proofs.discard(ticket)
        return view

    # What happens to the upstream

    def models_installed(self, weights: Set[str], most_loaded: int | None = None) -> None:
        self._dispatcher.gpu.residency.installed = frozenset(weights)
        self._dispatcher.gpu.residency.most_loaded = most_loaded

    def models_loaded(self, contexts: Mapping[str, int] | None, now: float) -> None:
        """The length of context that each of the weights is loaded with, or 0. None if the upstream does not say."""
        self._dispatcher.gpu.observe(contexts, now)

    def upstream_stops_reading(self, does: bool) -> None:
        """Whether it gives up a prompt when the client leaves, or reads it to its end."""
        self._dispatcher.gpu.stops_reading = does

    def model_unloaded(self, weights: str, request: Request, now: float) -> None:
        self._dispatcher.gpu.residency.unload(weights, request, now)

    def upstream_is_away(self, cause: str, now: float) -> None:
        self._dispatcher.breakers.upstream_is_away(cause, now)

    def upstream_is_back(self) -> None:
        if self._dispatcher.breakers.upstream:
            self._dispatcher.breakers.upstream_is_back()
            self._dispatcher.gpu.forget_slots()  # it may have been restarted to change OLLAMA_NUM_PARALLEL

    # What happens to the limits: with time, in an earlier process, and on other machines

    def begin_day(self, day: str) -> None:
        self._quotas.begin_day(day)

    def add_quota_use(self, account: Account, amount: float) -> None:
        self._quotas.add_use(account, amount)

    def quota_used_elsewhere(self, account: Account, count: QuotaCount) -> None:
        self._quotas.learn(account, count)

    def spent_elsewhere(self, spends: Iterable[tuple[Account, float]], now: float) -> None:
        for account, amount in spends:
            self._rate_limits.absorb(account, amount, now)

    def spent_earlier_elsewhere(self, spends: Iterable[tuple[Account, float]], spent_at: float) -> None:
        """Oldest first. They take effect with `caught_up`."""
        for account, amount in spends:
            self._late_spends.add(account, amount, spent_at)

    def caught_up(self, now: float) -> None:
        self._late_spends.charge(now)

    def take_limit_changes(self) -> LimitChanges:
        """Those since the last call. Only for a policy that shares its limits."""
        changes = LimitChanges(self._rate_limits.spends or {}, frozenset(self._quotas.changed or ()))
        self._rate_limits.spends = {}
        self._quotas.changed = set()
        return changes

    # The decisions

    def step(self, now: float) -> Step:
        lifecycle = self._lifecycle
        deadline = inf
        self._reports_wanted = ()
        unreported = self._suspensions.pause_streams(now) if self._suspensions.running else ()
        has_waiters = lifecycle.room or lifecycle.proofs
        if has_waiters or self._dispatcher.breakers.have_failures or self._dispatcher.gpu.residency.pending:
            deadline = self._dispatch(now)
            if deadline > now and self._turn_away(now):
                deadline = now  # those who left may have been in somebody's way
            deadline = min(deadline, lifecycle.next_due, lifecycle.deadlines.next)
        if lifecycle.room:
            lifecycle.occupants.note(self._dispatcher.gpu, now)
        else:
            lifecycle.occupants.forget()
        return Step(
            tickets=self.take_decided(),
            reports_wanted=(*self._reports_wanted, *unreported),
            deadline=min(deadline, self._suspensions.look_again_at(now)),
            outages=self._dispatcher.breakers.outages(),
            models_may_have_changed=self._dispatcher.gpu.take_wish_to_poll(),
            has_limit_changes=bool(self._rate_limits.spends or self._quotas.changed),
        )

    def take_decided(self) -> tuple[TicketId, ...]:
        """The tickets that were started, recalled or denied since the last call or step."""
        decided = tuple(self._lifecycle.decided)
        self._lifecycle.decided.clear()
        return decided

    def _dispatch(self, now: float) -> float:
        """Start whatever can start, and say when more might."""
        for _ in range(DECISIONS_IN_A_STEP):
            self._lifecycle.queue_those_due(now)
            choice = self._dispatcher.chooser.choose(now)
            self._dispatcher.abide_by(choice, now)
            if not choice.changes_something:
                self._reports_wanted = tuple(attempt.ticket.id for attempt in choice.ask)
                return choice.choose_again_at
            if choice.dismiss:
                self._lifecycle.deny(choice.dismiss, Denial(DenialReason.UNLOADED), now)
            if choice.start:
                self._lifecycle.start(choice.start, now)
            for attempt in sorted(choice.recall, key=lambda attempt: not attempt.is_spare):  # before they get a slot
                self._lifecycle.recall(attempt.ticket, now)
        return now

    def _turn_away(self, now: float) -> bool:
        """Deny those who have waited for too long, and those for whom there is no room. True if there were any."""
        lifecycle = self._lifecycle
        overdue = lifecycle.deadlines.take_overdue(self._tickets.values(), DECISIONS_IN_A_STEP, now)
        for ticket, denial in overdue.items():
            lifecycle.deny(ticket, replace(denial, retry_after=self.views.forecast(ticket.id, now) or 0.0), now)
        has_sent_away = lifecycle.fill_other_servers(DECISIONS_IN_A_STEP, now)
        for denied in range(len(overdue), DECISIONS_IN_A_STEP):
            surplus = lifecycle.room.surplus(self._policy.capacity, self._policy.max_bytes)
            if not surplus:
                return denied > 0 or has_sent_away
            lifecycle.deny(surplus, Denial(DenialReason.FULL, surplus.forecast or 0.0), now)
        return True

    def _admit_or_deny(self, ticket: Ticket, now: float) -> None:
        denial = self._quotas.denial(ticket.bill) or self._rate_limits.denial(ticket.bill, now)
        if denial:
            self._lifecycle.deny(ticket, denial, now)
        else:
            self._lifecycle.admit(ticket, now)

    def _bill_anew(self, ticket: Ticket, now: float) -> None:
        tokens = self.views.tokens(ticket.request, ticket.target)
        self._lifecycle.replace_bill(ticket, Bill(ticket.id, ticket.target, tokens), now)
