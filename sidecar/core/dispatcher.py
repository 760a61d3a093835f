"""Who goes next: the fair order, bent by turns, as far as the GPU, the breakers and the leak rate allow."""

from math import inf

from msgspec import Struct

from sidecar.core.breakers import Breaker, Breakers
from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu, callers_of
from sidecar.core.gpu.preemption import make_way
from sidecar.core.policy import Policy
from sidecar.core.queue.fair_order import FairOrder, lane_of
from sidecar.core.queue.holds import Hold, Holds
from sidecar.core.queue.leak_rate import LeakRate
from sidecar.core.request import Runner, Usage
from sidecar.core.snapshot import WaitReason
from sidecar.core.ticket import Attempt, Entry, Ticket
from sidecar.core.warmth.turns import Claim, Turns


class Choice(Struct, eq=False):
    """One ticket to start, or attempts to recall, or neither. Whoever waits has a hold that says why."""

    start: Ticket | None = None
    is_in_order: bool = True
    is_aged: bool = False
    recall: list[Attempt] = []
    holds: dict[str, Hold] = {}  # by weights
    claims: list[Claim] = []
    choose_again_at: float = inf

    def look_again(self, at: float) -> None:
        self.choose_again_at = min(self.choose_again_at, at)


class Dispatcher:
    def __init__(self) -> None:
        self.costs = Costs()
        self.order = FairOrder()
        self.gpu = Gpu(self.costs)
        self.turns = Turns(self.order, self.gpu, self.costs)
        self.holds = Holds()
        self.breakers = Breakers()
        self.leak_rate = LeakRate()
        self._holds_while_away = True

    def configure(self, policy: Policy) -> None:
        self.gpu.fixed_slots = policy.slots
        self.turns.max_turn = policy.max_turn
        self.order.slack = policy.max_turn
        self.leak_rate.interval = 1 / policy.leak_rate if policy.leak_rate else 0.0
        # If nothing is to be held, each request may as well find the closed port for itself.
        self._holds_while_away = policy.outage_wait > 0

    def join(self, ticket: Ticket, runner: Runner, now: float) -> None:
        """The ticket wants this GPU, from now until `leave`. It gets its entry here."""
        flow = self.order.flow_for(ticket.request)
        longest_gap = self.turns.join(ticket, runner, now)
        resumes = flow.left is not None and now - flow.left < longest_gap
        is_light = not resumes and self.order.is_light(flow, now)
        ticket.entry = Entry(runner, now, is_light, lane_of(flow.priority, is_light))
        self.order.join(ticket, resumes, now)

    def leave(self, ticket: Ticket, gpu_seconds: float, now: float) -> None:
        self.turns.leave(ticket, now)
        self.order.leave(ticket, gpu_seconds, now)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        self.order.add(ticket)
        self.turns.add(ticket)
        self.holds.add(ticket, now)

    def dequeue(self, ticket: Ticket) -> None:
        self.order.remove(ticket)
        self.turns.remove(ticket)
        self.holds.remove(ticket)

    def abide_by(self, choice: Choice, now: float) -> None:
        """Note what a choice means for those who go on waiting."""
        for claim in choice.claims:
            self.turns.keep(claim, now)
        self.holds.record(choice.holds, now)
        if any(hold.reason is WaitReason.LEAK_RATE for hold in choice.holds.values()):
            self.leak_rate.note_waiter()

    def start(self, ticket: Ticket, choice: Choice, now: float) -> Attempt:
        """The ticket is not in the queue, or no longer."""
        attempt = self.gpu.start(ticket, choice.is_aged, self.turns.is_warm(ticket), now)
        self.order.start(ticket, attempt.expected_seconds, choice.is_in_order)
        self.turns.start(attempt, choice.is_in_order, now)
        self.leak_rate.start(ticket.request.caller, now)
        breaker = self.breaker_on(attempt.runner.weights)
        if breaker:
            breaker.probe = attempt
        return attempt

    def stop(self, attempt: Attempt, is_whole: bool, now: float) -> None:
        """Free the attempt's slot, and replace the guess that was charged with the time that it took."""
        self.gpu.stop(attempt, now)
        self.turns.stop(attempt, is_whole)
        self.order.charge(attempt.ticket.request, attempt.gpu_seconds - attempt.expected_seconds)
        self.order.age(attempt.ticket.entry.lane, attempt.gpu_seconds)

    def refund(self, attempt: Attempt) -> None:
        """The attempt was stopped and has come to nothing, through no fault of its caller's."""
        self.order.charge(attempt.ticket.request, -attempt.gpu_seconds)

    def learn(self, attempt: Attempt, usage: Usage) -> None:
        """The attempt was stopped with a whole answer, which shows what part of its time was its own."""
        charged = attempt.gpu_seconds
        self.gpu.learn(attempt, usage, is_contended=bool(self.order.backlogged))
        self.turns.learn(attempt, usage)  # after the GPU, which works out how long the load took
        if attempt.gpu_seconds != charged:
            self.order.charge(attempt.ticket.request, attempt.gpu_seconds - charged)
        if attempt.load and attempt.load.payer:
            self.order.charge(attempt.load.payer, attempt.load_seconds)

    # Queries

    def breaker_on(self, weights: str) -> Breaker | None:
        """The open breaker that holds the model's requests, if any."""
        if not self.breakers.have_failures:
            return None
        if self.breakers.upstream:
            return self.breakers.upstream if self._holds_while_away else None
        breaker = self.breakers.of_model(weights)
        return breaker if breaker and breaker.holds(self.holds.callers_waiting_for(weights)) else None

    def choose(self, now: float) -> Choice:
        choice = Choice()
        promised: list[Ticket] = []  # heads further up, which nothing below may get in the way of
        for head in self.order.heads():
            runner = head.entry.runner
            hold = self._outage(runner, choice, now) or self._promise(runner, promised)
            if not hold:
                hold = self._try_to_serve(head, choice, now)
                promised.append(head)
            if not hold:
                break
            choice.holds[runner.weights] = hold
        return choice

    def choose_alone(self, ticket: Ticket, now: float) -> Choice | None:
        """A start for a ticket that has just joined, if nobody waits and nothing is in its way. Most have one."""
        if self.order.backlogged or self.breakers.have_failures:
            return None
        choice = Choice()
        self._try_to_serve(ticket, choice, now)
        return choice if choice.start and not choice.claims else None

    def _outage(self, runner: Runner, choice: Choice, now: float) -> Hold | None:
        breaker = self.breaker_on(runner.weights)
        if not breaker:
            return None
        if not breaker.is_probing:
            if now >= breaker.next_probe:
                return None
            choice.look_again(breaker.next_probe)
        return Hold(WaitReason.UPSTREAM_AWAY)

    def _promise(self, runner: Runner, promised: list[Ticket]) -> Hold | None:
        for ticket in promised:
            if self.gpu.residency.clash(runner, ticket.entry.runner):
                running = self.gpu.running.get(ticket.entry.runner) or self.gpu.running.get(runner)
                return Hold(WaitReason.ANOTHER_MODEL, callers_of(running) if running else (ticket.request.caller,))
        return None

    def _try_to_serve(self, head: Ticket, choice: Choice, now: float) -> Hold | None:
        """Fill in a start or a recall, or else say why the head has to wait."""
        ticket = head
        claims = self.turns.claims_against(head, now)
        if claims and not self.breaker_on(claims[0].holder.attempt.runner.weights):
            choice.claims += claims
            if claims[0].sequel:
                ticket = claims[0].sequel
            elif self.turns.leave_no_room(claims, head):
                return self._warm_turn(claims, choice)

        is_aged = self.order.is_overdue(ticket.entry.lane)
        # A ticket that is here by ageing, or was recalled before, would only be recalled.
        hold = self.gpu.hold_on(ticket, may_be_spare=not is_aged and not ticket.was_recalled)
        if hold:
            preemption = make_way(self.gpu, self.costs, ticket, now)
            choice.recall = preemption.give_way
            choice.look_again(preemption.ask_again_at)
            return None if choice.recall else hold
        if now < self.leak_rate.next_start:
            choice.look_again(self.leak_rate.next_start)
            return Hold(WaitReason.LEAK_RATE, (self.leak_rate.last_caller,), ticket.entry.runner)
        choice.start = ticket
        choice.is_in_order = ticket is head
        choice.is_aged = is_aged
        return None

    def _warm_turn(self, claims: list[Claim], choice: Choice) -> Hold:
        choice.look_again(min(claim.until for claim in claims))
        holders = [claim.holder.attempt for claim in claims]
        is_idle = all(attempt.ended is not None for attempt in holders)
        reason = WaitReason.WARM_TURN if is_idle else WaitReason.OTHER_CALLERS
        return Hold(reason, callers_of(holders), holders[0].runner)
