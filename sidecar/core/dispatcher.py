"""Keeps the queue, the GPU and the turns in step as tickets come, start and go."""

from msgspec.structs import replace

from sidecar.core.breakers import Breakers
from sidecar.core.choice import Choice, Start
from sidecar.core.chooser import Chooser
from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.gpu.preemption import Preemption
from sidecar.core.policy import Policy
from sidecar.core.queue.holds import Holds
from sidecar.core.queue.lanes import lane_of
from sidecar.core.queue.leak_rate import LeakRate
from sidecar.core.queue.orders import Orders
from sidecar.core.request import Priority, Request, Runner, Usage
from sidecar.core.snapshot import WaitReason
from sidecar.core.ticket import Attempt, Entry, Ticket
from sidecar.core.warmth.model_turns import ModelTurns
from sidecar.core.warmth.turns import Holder, TurnLengths, Turns


class Dispatcher:
    def __init__(self) -> None:
        self.costs = Costs()
        self.orders = Orders()
        self.gpu = Gpu(self.costs)
        self.turns = Turns(self.orders, self.gpu, self.costs)
        self.model_turns = ModelTurns(self.orders, self.gpu, self.costs, self.turns)
        self.preemption = Preemption(self.gpu, self.costs)
        self.holds = Holds()
        self.breakers = Breakers()
        self.leak_rate = LeakRate()
        self.chooser = Chooser(
            self.orders,
            self.gpu,
            self.costs,
            self.turns,
            self.model_turns,
            self.preemption,
            self.holds,
            self.breakers,
            self.leak_rate,
        )
        self._finished: dict[Ticket, Holder] = {}  # whose answers are still to be learned from

    def configure(self, policy: Policy) -> None:
        self.gpu.set_most_slots(policy.slots)
        self.turns.lengths = TurnLengths(policy.max_turn)
        self.preemption.is_on = policy.preempts
        self.leak_rate.interval = 1 / policy.leak_rate if policy.leak_rate else 0.0
        # If nothing is to be held, each request may as well find the closed port for itself.
        self.breakers.holds_while_away = policy.outage_wait > 0

    def join(self, ticket: Ticket, runner: Runner, now: float) -> None:
        """The ticket wants this GPU, from now until `leave`. It gets its entry here."""
        resumes = self.turns.join(ticket, runner.weights, now)
        if ticket.has_delivered:  # it is what it was
            ticket.entry = replace(ticket.entry, runner=runner, at=now)
        else:
            ticket.entry = self._entry(ticket.request, runner, resumes, now)
        self.orders.join(ticket, resumes)

    def _entry(self, request: Request, runner: Runner, resumes: bool, now: float) -> Entry:
        flow = self.orders[runner.weights].flow_for(request)
        is_light = not resumes and not request.is_proof and flow.is_light(request, now)
        is_chat = is_light and request.priority is Priority.NORMAL and not flow.is_machine(request, now)
        is_person = is_chat or request.priority is Priority.INTERACTIVE
        return Entry(runner, now, is_light, lane_of(request.priority, is_light), is_person)

    def leave(self, ticket: Ticket, seconds: float, now: float) -> None:
        self._finished.pop(ticket, None)
        self.turns.leave(ticket)
        self.orders.leave(ticket, seconds, now)

    def enqueue(self, ticket: Ticket, now: float) -> None:
        self.orders.add(ticket)
        self.holds.add(ticket, now)

    def dequeue(self, ticket: Ticket) -> None:
        self.orders.remove(ticket)
        self.holds.remove(ticket)

    def abide_by(self, choice: Choice, now: float) -> None:
        """Note what a choice means for those who go on waiting."""
        for claim in choice.claims:
            self.turns.keep(claim, now)
        self.holds.record(choice.holds, now)
        if choice.found_full:
            self.gpu.note_full(choice.found_full)
        if any(hold.reason is WaitReason.LEAK_RATE for hold in choice.holds.values()):
            self.leak_rate.note_waiter()

    def start(self, start: Start, now: float) -> Attempt:
        """The ticket is not in the queue, or no longer."""
        ticket = start.ticket
        weights = ticket.entry.runner.weights
        self.model_turns.start(ticket, now)
        attempt = self.gpu.start(ticket, start.rank, now)
        self.orders[weights].start(ticket, attempt.expected_seconds, start.is_in_order, now)
        self.turns.start(attempt, now)
        self.leak_rate.start(ticket.request.caller, now)
        breaker = self.chooser.breaker_on(weights)
        if breaker:
            breaker.probe = attempt
        return attempt

    def stop(self, attempt: Attempt, is_whole: bool, now: float) -> None:
        """Free the attempt's slot, and replace the guess that was charged with the time that it took."""
        ticket = attempt.ticket
        weights = attempt.runner.weights
        sent_ahead = [spare.ticket for spare in self.gpu.spares(weights)]
        had_slot = not attempt.is_spare
        self.gpu.stop(attempt, now)
        holder = self.turns.stop(attempt, is_whole, now)
        if holder and is_whole:
            self._finished[ticket] = holder
        self.orders[weights].stop(ticket, attempt.expected_seconds, attempt.seconds)
        if had_slot:
            self.preemption.note_work(attempt)
            self.orders[weights].age(ticket.entry.lane, attempt.seconds, sent_ahead)
            for other, order in self.orders.backlogged.items():
                if self.gpu.residency.is_in_the_way(weights, other):
                    order.age(ticket.entry.lane, attempt.seconds, ())

    def answered(self, attempt: Attempt, now: float) -> None:
        self.gpu.answered(attempt, False, now)
        if attempt.ticket.has_delivered:
            attempt.reread_seconds = self.gpu.gpu_seconds(attempt, now)
            self.preemption.note_rereading(attempt)
            self.preemption.note_waste(attempt.reread_seconds)
            self._write_off(attempt, attempt.reread_seconds)

    def give_up(self, attempt: Attempt, is_interrupted: bool) -> None:
        """The attempt was stopped, through no fault of its caller's. Only what its client has of it is charged."""
        ticket = attempt.ticket
        kept = 0.0
        lost = attempt.gpu_seconds
        if attempt.is_delivering:
            unsent = attempt.report.unsent_seconds / attempt.concurrency if is_interrupted else 0.0
            kept = max(0.0, attempt.gpu_seconds - attempt.reread_seconds - unsent)
            lost -= kept + attempt.reread_seconds
            ticket.kept_seconds += kept
            ticket.has_delivered = True
        self._write_off(attempt, lost)
        if is_interrupted:
            self.preemption.note_waste(lost)
            ticket.interruptions += 1
            ticket.setbacks += attempt.gpu_seconds > 2 * kept
            # It must not go before the person whom it gave way to.
            ticket.entry = replace(ticket.entry, is_light=False, lane=lane_of(ticket.request.priority, is_light=False))
        if ticket.has_delivered:
            ticket.entry = replace(ticket.entry, is_paused=True)

    def _write_off(self, attempt: Attempt, gpu_seconds: float) -> None:
        attempt.ticket.wasted_seconds += gpu_seconds
        seconds = gpu_seconds / attempt.gpu_share if attempt.gpu_share else 0.0
        self.orders[attempt.runner.weights].charge(attempt.ticket, -seconds)

    def learn(self, attempt: Attempt, usage: Usage, now: float) -> None:
        """The attempt was stopped with a whole answer, which shows what part of its time was its own."""
        weights = attempt.runner.weights
        if attempt.ticket.has_delivered:
            self.costs.learn_length(attempt.ticket.request, weights, usage)
            return
        charged = attempt.seconds
        self.gpu.learn(attempt, usage, now)
        holder = self._finished.get(attempt.ticket)
        if holder:  # after the GPU, which works out when it started and how long the load took
            attempt.reread_seconds = self.turns.learn(holder, usage)
        if attempt.seconds != charged:
            self.orders[weights].charge(attempt.ticket, attempt.seconds - charged)
        if attempt.load and attempt.load.payer:
            self.orders.charge_caller(attempt.load.payer, weights, attempt.load_seconds)
