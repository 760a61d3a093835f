"""A request's life, as a state machine: NEW, HELD by its buckets, QUEUED, RUNNING, DONE.

Every call takes `now`. After any of them, `step` makes the decisions that are due and `deadline` says when
to call it again. The live proxy and the replay in virtual time drive it in the same way.
"""

from collections import OrderedDict
from collections.abc import Iterable, Set
from itertools import chain, count
from math import inf
from typing import NamedTuple

from sidecar.core.breaker import Breaker
from sidecar.core.containers import Ranking
from sidecar.core.costs import Load
from sidecar.core.dispatcher import Dispatcher, Recall, Start
from sidecar.core.forecast import Forecaster
from sidecar.core.limiter import Limiter
from sidecar.core.limits import Charge, Limit
from sidecar.core.pace import Pace
from sidecar.core.quotas import Quotas
from sidecar.core.ticket import Denial, Reason, Report, Runner, State, Ticket
from sidecar.core.waiting_room import WaitingRoom

DEBT_RECHECK = 1.0  # a reload or a refund may end a debt sooner


class Policy(NamedTuple):
    leak_rate: float | None = None
    slots: int | None = None
    capacity: int = 10_000
    max_bytes: float = inf
    max_wait: float | None = None
    max_turn: float = 60.0
    outage_wait: float = 60.0


class Scheduler:
    def __init__(self, policy: Policy) -> None:
        self.limiter = Limiter()
        self.quotas = Quotas()
        self.room = WaitingRoom()
        self.dispatcher = Dispatcher()
        self.gpu = self.dispatcher.gpu
        self.forecaster = Forecaster(self.dispatcher)
        self.breaker = Breaker()
        self.tickets: OrderedDict[Ticket, None] = OrderedDict()  # all that are not done, as they arrived
        self.deadline = inf
        self._pace = Pace()
        self._resting: Ranking[Ticket] = Ranking()
        self._probe: Ticket | None = None
        self._serials = count(1)
        self._changed: list[Ticket] = []
        self.configure(policy, (), 0.0)

    def configure(self, policy: Policy, limits: Iterable[Limit], now: float) -> None:
        self.policy = policy
        self.gpu.fixed_slots = policy.slots
        self.dispatcher.turns.max_turn = self.dispatcher.queue.slack = policy.max_turn
        self._pace.interval = 1 / policy.leak_rate if policy.leak_rate else 0.0
        self.limiter.retune(limits, now)

    def submit(self, ticket: Ticket, now: float) -> None:
        ticket.serial, ticket.arrived, ticket.depth = ticket.serial or next(self._serials), now, self.room.depth
        self.price(ticket)
        ticket.denial = self.quotas.denial(ticket) or self.limiter.denial(ticket, now)
        if ticket.denial:
            ticket.state = State.DONE
            return
        self.tickets[ticket] = None
        self.room.add(ticket)
        self._admit(ticket, now)
        ticket.forecast = self.forecast(ticket, now)

    def recharge(self, ticket: Ticket, charges: list[Charge], now: float) -> None:
        """Put a held ticket under other limits."""
        if ticket.state is State.HELD:
            self._settle(ticket, None, now)
            ticket.charges = charges
            self.price(ticket)
            self._admit(ticket, now)

    def answered(self, ticket: Ticket, now: float, healthy: bool = True) -> None:
        """The upstream's answer has begun. From here on the ticket cannot run again."""
        ticket.answered = now
        if ticket.runner:
            self.gpu.answered(ticket, now)
            if healthy and self.breaker.is_troubled:
                self.upstream_is_back()

    def retry(self, ticket: Ticket, delay: float, now: float) -> None:
        """An attempt failed. After `delay` the ticket has its old place again, at no new charge."""
        self._take_back(ticket, now)
        ticket.state = State.RESTING
        self._resting.put(ticket, now + delay)

    def release(self, ticket: Ticket, now: float, report: Report | None = None) -> None:
        """End a ticket in any state; doing so twice is harmless. Without a report it is charged nothing."""
        state, ticket.state = ticket.state, State.DONE
        if state in (State.NEW, State.DONE):
            return
        del self.tickets[ticket]
        self._settle(ticket, report.prompt_tokens + report.output_tokens if report else None, now)
        if state is not State.RUNNING:
            self.room.remove(ticket)
        if state is State.HELD or not ticket.runner:
            return
        if state is State.QUEUED:
            self.dispatcher.queue.remove(ticket)
        elif state is State.RESTING:
            self._resting.discard(ticket)
        else:
            self._stop(ticket, now, report)
            self.forecaster.learn(ticket, self._oldest_waiting())
        self.dispatcher.exit(ticket, now)

    def observe(self, loaded: Set[str] | None) -> None:
        self.gpu.residency.observe(loaded, chain(*self.gpu.running.values()))

    def upstream_is_back(self) -> None:
        if self.breaker.away:  # it may have been restarted to change OLLAMA_NUM_PARALLEL
            self.gpu.slots.clear()
        self.breaker.close()

    def forecast(self, ticket: Ticket, now: float) -> float:
        """The wait still to come, for a ticket that is waiting or one that is only imagined."""
        held = self.limiter.wait(ticket, now) if ticket.admitted is None else 0.0
        if not ticket.runner or ticket.state in (State.RUNNING, State.DONE):
            return held
        if ticket.admitted is None:
            ticket.line = self.dispatcher.queue.line_for(ticket, ticket.runner)
            ticket.light = self.dispatcher.queue.is_light(ticket.line.flow, now)
            ticket.serial = ticket.serial or next(self._serials)
        queued, ahead = self.forecaster.wait(ticket, now)
        paced = max(0.0, self._pace.next_start - now) + ahead * self._pace.interval
        return max(held, queued, paced)

    def step(self, now: float) -> list[Ticket]:
        """Make the decisions that are due. Returns the tickets that were started, recalled or denied."""
        self.deadline = inf
        if self.room.depth:
            for ticket in self.limiter.release_due(now):
                self._enter(ticket, now)
            while self._resting and self._resting.first_rank() <= now:
                self._resting.discard(ticket := self._resting.first())
                self._requeue(ticket)
            expiry = self._expire(now)
            wake = self._dispatch(now)
            while surplus := self.room.surplus(self.policy.capacity, self.policy.max_bytes):
                self._deny(surplus, Denial(Reason.FULL, surplus.forecast), now)
            rested = self._resting.first_rank() if self._resting else inf
            self.deadline = min(expiry, wake, rested, self.limiter.next_deadline())
        changed, self._changed = self._changed, []
        return changed

    def price(self, ticket: Ticket) -> None:
        """Guess the LLM tokens that budgets and quotas are charged until the real count is known."""
        for charge in ticket.charges:
            if charge.limit.unit == "tokens":
                runner, costs = ticket.runner or Runner(""), self.gpu.costs
                habit = self.dispatcher.queue.line_for(ticket, runner).habit
                output = costs.output_tokens(Load(ticket.work), runner.weights, habit)
                charge.amount = costs.prompt_tokens(ticket.work, runner.weights) + round(output)

    def _admit(self, ticket: Ticket, now: float) -> None:
        ticket.state = State.HELD
        self.quotas.reserve(ticket)
        if self.limiter.admit(ticket, now):
            self._enter(ticket, now)

    def _settle(self, ticket: Ticket, tokens: int | None, now: float) -> None:
        self.quotas.settle(ticket, tokens)
        self.limiter.settle(ticket, tokens, now)

    def _enter(self, ticket: Ticket, now: float) -> None:
        ticket.admitted = now
        if ticket.runner:
            ticket.state = State.QUEUED
            self.dispatcher.enter(ticket, now)
        else:
            ticket.sent = ticket.started = now
            self._run(ticket)

    def _dispatch(self, now: float) -> float:
        """Start whatever can start, and say when more might."""
        while self.dispatcher.queue.lines:
            is_probe = self._is_in_outage()
            if is_probe and (self.breaker.probing or now < self.breaker.next_probe):
                return inf if self.breaker.probing else self.breaker.next_probe
            match self.dispatcher.choose(now):
                case Start(ticket, in_order):
                    if self._is_over_budget(ticket, now):
                        continue
                    if not self._pace.take(now):
                        return self._pace.next_start
                    if is_probe:
                        self._probe, self.breaker.probing = ticket, True
                    self.dispatcher.start(ticket, in_order, now)
                    self._run(ticket)
                case Recall(tickets):
                    for ticket in tickets:
                        ticket.interruptions += not ticket.spare
                        ticket.was_recalled = True
                        self._take_back(ticket, now)
                        self._requeue(ticket)
                        self._changed.append(ticket)
                case pause:
                    return pause.until
        return inf

    def _is_over_budget(self, ticket: Ticket, now: float) -> bool:
        """It was admitted on a guess. If those before it have used more, it is denied or waits out the debt."""
        if denial := self.quotas.denial(ticket):
            self._deny(ticket, denial, now)
            return True
        if (rest := min(self.limiter.debt_seconds(ticket, now), DEBT_RECHECK)) > 0.001:
            self.dispatcher.queue.remove(ticket)
            ticket.state, ticket.in_debt = State.RESTING, True
            ticket.debt_seconds += rest
            self._resting.put(ticket, now + rest)
        return rest > 0.001

    def _run(self, ticket: Ticket) -> None:
        ticket.state = State.RUNNING
        self.room.remove(ticket)
        self._changed.append(ticket)

    def _stop(self, ticket: Ticket, now: float, report: Report | None = None) -> None:
        self.dispatcher.stop(ticket, now, report)
        if ticket is self._probe:
            self._probe, self.breaker.probing = None, False

    def _take_back(self, ticket: Ticket, now: float) -> None:
        self._stop(ticket, now)
        self.dispatcher.queue.charge(ticket.line.flow, -ticket.gpu_seconds)
        ticket.wasted_seconds += ticket.gpu_seconds
        ticket.gpu_seconds, ticket.started = 0.0, None
        self.room.add(ticket)

    def _requeue(self, ticket: Ticket) -> None:
        ticket.state, ticket.in_debt = State.QUEUED, False
        self.dispatcher.queue.add(ticket)

    def _deny(self, ticket: Ticket, denial: Denial, now: float) -> None:
        ticket.denial = denial
        self.release(ticket, now)
        self._changed.append(ticket)

    def _is_in_outage(self) -> bool:
        """If nothing is to be held, each request may as well find the closed port for itself."""
        return self.breaker.holds(self.room.callers) and not (self.breaker.away and not self.policy.outage_wait)

    def _oldest_waiting(self) -> Ticket | None:
        return next((t for t in self.tickets if t.state is not State.RUNNING), None) if self.room.depth else None

    def _expire(self, now: float) -> float:
        """Deny those who have waited too long, and say when the next one will have."""
        max_wait, opened = self.policy.max_wait, self.breaker.opened
        in_outage = not self.breaker.probing and self._is_in_outage()
        if max_wait is None and not in_outage:
            return inf
        while oldest := self._oldest_waiting():
            due, reason = inf, Reason.MAX_WAIT
            if max_wait is not None:
                due = oldest.arrived + max_wait
            if in_outage and opened is not None:
                outage_due = max(oldest.arrived, opened) + self.policy.outage_wait
                if outage_due <= due:
                    due, reason = outage_due, Reason.OUTAGE
            if due > now or due == now == oldest.arrived:  # a newcomer first gets its chance to start
                return due
            self._deny(oldest, Denial(reason, self.forecast(oldest, now)), now)
        return inf
