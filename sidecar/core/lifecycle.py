"""Takes tickets through their states. Each state has a container, and `move` keeps the two in step."""

from collections import OrderedDict
from collections.abc import Iterator
from math import inf

from msgspec.structs import replace

from sidecar.containers.ranking import Ranking
from sidecar.containers.room import Room
from sidecar.core.choice import Start
from sidecar.core.deadlines import Deadlines
from sidecar.core.dispatcher import Dispatcher
from sidecar.core.elsewhere import Elsewhere
from sidecar.core.gpu.occupants import Occupants
from sidecar.core.limits.bill import Bill
from sidecar.core.limits.debtors import Debtors
from sidecar.core.limits.quotas import Quotas
from sidecar.core.limits.rate_limits import RateLimits
from sidecar.core.request import Target, TicketId
from sidecar.core.snapshot import Denial, DenialReason, State, Wait
from sidecar.core.ticket import WAITING, Ticket


class Lifecycle:
    def __init__(self, dispatcher: Dispatcher, rate_limits: RateLimits, quotas: Quotas) -> None:
        self.tickets: OrderedDict[TicketId, Ticket] = OrderedDict()  # all that are not done, as they arrived
        self.room: Room[Ticket] = Room()  # those that wait, for whatever reason
        self.proofs: set[Ticket] = set()  # the sidecar's own tickets, which are not counted as waiting or running
        self.debtors = Debtors(rate_limits)
        self.elsewhere = Elsewhere()
        self.occupants = Occupants()
        self.deadlines = Deadlines(dispatcher, self.elsewhere)
        self.decided: list[TicketId] = []  # started, recalled or denied, and not yet told
        self._dispatcher = dispatcher
        self._rate_limits = rate_limits
        self._quotas = quotas
        self._backoffs: Ranking[Ticket] = Ranking()

    def admit(self, ticket: Ticket, now: float) -> None:
        """Take an unplaced ticket through its limits, and on to its target if they let it."""
        self._quotas.reserve(ticket.bill)
        if self._rate_limits.pay(ticket.bill, now):
            self.enter(ticket, now)
        else:
            self.move(ticket, State.HELD, now)

    def enter(self, ticket: Ticket, now: float) -> None:
        """The ticket has paid its buckets."""
        if ticket.is_suspended:
            self.move(ticket, State.SUSPENDED, now)
            return
        if not ticket.target.runner:
            self._enter_elsewhere(ticket, now)
            return
        self._dispatcher.join(ticket, ticket.target.runner, now)
        start = self._dispatcher.chooser.choose_alone(ticket, now)
        if start:
            self.start(start, now)
        else:
            self.move(ticket, State.QUEUED, now)

    def start(self, start: Start, now: float) -> None:
        """Start it, unless the requests before it have used more than the guesses on which it was admitted."""
        ticket = start.ticket
        denial = None if ticket.has_begun else self._quotas.denial(ticket.bill)
        debt = None if ticket.has_begun else self._rate_limits.debt(ticket.bill, now)
        if denial:
            self.deny(ticket, denial, now)
        elif debt:
            self.move(ticket, State.IN_DEBT, now)
            self.debtors.add(ticket.bill, ticket.entry.runner.weights, ticket.request.priority, debt, now)
        else:
            has_slot = self._dispatcher.gpu.free_slots(ticket.entry.runner.weights) > 0
            self._send(ticket, State.RUNNING if has_slot else State.SENT_AHEAD, now)
            ticket.attempt = self._dispatcher.start(start, now)

    def recall(self, ticket: Ticket, now: float) -> None:
        assert ticket.attempt
        self.wait_again(ticket, now, is_interrupted=not ticket.attempt.is_spare)
        self.decided.append(ticket.id)

    def wait_again(self, ticket: Ticket, now: float, is_interrupted: bool = False) -> None:
        """In its old place. A suspended ticket leaves the queue, where it would stand in the way of others."""
        self.take_back(ticket, State.SUSPENDED if ticket.is_suspended else State.QUEUED, now, is_interrupted)
        if ticket.is_suspended:
            self.leave_target(ticket, now)

    def set_suspended(self, ticket: Ticket, is_suspended: bool, now: float) -> None:
        """One that is held goes on earning its token, but from now on its wait has another cause."""
        if ticket.state is State.HELD:
            ticket.wait = self.wait(ticket, now)
            ticket.since = now
        ticket.is_suspended = is_suspended
        if ticket.state in WAITING and not ticket.request.is_proof:
            self.deadlines.watch(ticket)

    def back_off(self, ticket: Ticket, delay: float, now: float) -> None:
        if ticket.is_suspended:
            self.wait_again(ticket, now)
            return
        self.take_back(ticket, State.BACKING_OFF, now)
        self._backoffs.put(ticket, now + delay)

    def take_back(self, ticket: Ticket, state: State, now: float, is_interrupted: bool = False) -> None:
        """Give up the ticket's attempt, if it has one. This is how a recall, a retry and a fallback all begin."""
        self.stop_attempt(ticket, False, now)
        if ticket.attempt:
            self._dispatcher.give_up(ticket.attempt, is_interrupted)
            ticket.runs += ticket.attempt.runs
        if ticket.state is not state:
            self.move(ticket, state, now)
        ticket.attempt = None

    def stop_attempt(self, ticket: Ticket, is_whole: bool, now: float) -> None:
        attempt = ticket.attempt
        if attempt and attempt.ended is None:
            self._dispatcher.stop(attempt, is_whole, now)
            ticket.evicted |= bool(attempt.load and attempt.load.evicts)
            self.follow_promotions(now)

    def follow_promotions(self, now: float) -> None:
        """Due after anything that may have given a spare a slot."""
        promoted = self._dispatcher.gpu.promoted
        while promoted:
            self.move(promoted.pop().ticket, State.RUNNING, now)

    def deny(self, ticket: Ticket, denial: Denial, now: float) -> None:
        if ticket.state in (State.HELD, State.IN_DEBT):
            denial = replace(denial, by_own_limit=True)
        ticket.denial = denial
        self.take_back(ticket, State.UNPLACED, now)
        self.decided.append(ticket.id)

    def change_target(self, ticket: Ticket, target: Target, now: float) -> None:
        """The ticket is unplaced afterwards. It keeps its id, and so its place among its caller's requests."""
        self.take_back(ticket, State.UNPLACED, now)
        self.leave_target(ticket, now)
        if ticket.denial and ticket.denial.reason is DenialReason.MAX_WAIT:
            # Or its fallback could not make it wait at all.
            ticket.excused_wait = ticket.wait.total - ticket.wait.operator
        ticket.denial = None
        ticket.target = target

    def leave_target(self, ticket: Ticket, now: float) -> None:
        if ticket in self._dispatcher.orders:
            self._dispatcher.leave(ticket, ticket.attempt.seconds if ticket.attempt else 0.0, now)

    def replace_bill(self, ticket: Ticket, bill: Bill, now: float) -> None:
        self.settle(ticket, None, now)
        ticket.bill = bill

    def settle(self, ticket: Ticket, tokens: int | None, now: float) -> None:
        """`tokens` is None for a request that never ran."""
        self._quotas.settle(ticket.bill, tokens)
        self._rate_limits.settle(ticket.bill, tokens, now)

    def queue_those_due(self, now: float) -> None:
        """Queue those whose token has come, whose pause is over, or whose debt is paid."""
        for id in self._rate_limits.take_due(now):
            self.enter(self.tickets[id], now)
        while self._backoffs and self._backoffs.first_rank() <= now:
            self.move(self._backoffs.first(), State.QUEUED, now)
        for id in self.debtors.take_due(now):
            self.move(self.tickets[id], State.QUEUED, now)

    def fill_other_servers(self, most: int, now: float) -> bool:
        """True if anybody was given a slot there."""
        has_given = False
        for ticket in self.elsewhere.take_turns(most):
            has_given = True
            if ticket.state is State.QUEUED_ELSEWHERE:
                self._start_elsewhere(ticket, now)
            else:
                self.deny(ticket, Denial(DenialReason.FALLBACK_DUE), now)
        return has_given

    def move(self, ticket: Ticket, state: State, now: float) -> None:
        before = ticket.state
        is_same_attempt = before is State.SENT_AHEAD and state is State.RUNNING  # whose wait is added at its end
        wait = ticket.wait if is_same_attempt else self.wait(ticket, now)
        if before in (State.QUEUED, State.SENT_AHEAD):
            self.occupants.blame(ticket, ticket.since, now)
        ticket.move(state, now)
        ticket.wait = wait

        if before is State.QUEUED:
            self._dispatcher.dequeue(ticket)
        elif before is State.HELD:
            self._rate_limits.stop_waiting(ticket.bill)
        elif before is State.BACKING_OFF:
            self._backoffs.discard(ticket)

        if state is State.QUEUED:
            self._dispatcher.enqueue(ticket, now)
        else:
            self.debtors.forget(ticket.bill, now)

        self.elsewhere.stop_waiting(ticket)
        if state is not State.UNPLACED and not (state is State.RUNNING and ticket.target.server):
            self.elsewhere.give_back(ticket)

        if ticket.request.is_proof:  # it takes nobody's room, and has time
            return
        if state in WAITING:
            if before not in WAITING and ticket.has_begun:
                self.room.add_to_stay(ticket, ticket.request.size)
            elif before not in WAITING:
                self.room.add(ticket, ticket.request.caller, ticket.id, ticket.request.size)
            self.deadlines.watch(ticket)
        elif before in WAITING:
            self.room.discard(ticket)
            self.deadlines.forget(ticket)

    def _enter_elsewhere(self, ticket: Ticket, now: float) -> None:
        server = ticket.target.server
        if not server or self.elsewhere.try_to_take(ticket, server):
            self._start_elsewhere(ticket, now)
        else:
            self.move(ticket, State.QUEUED_ELSEWHERE, now)
            self.elsewhere.wait(ticket, server)

    def _start_elsewhere(self, ticket: Ticket, now: float) -> None:
        denial = self._quotas.denial(ticket.bill)
        if denial:
            self.deny(ticket, denial, now)
        else:
            self._send(ticket, State.RUNNING, now)

    def _send(self, ticket: Ticket, state: State, now: float) -> None:
        self.move(ticket, state, now)
        self.decided.append(ticket.id)

    # Queries

    @property
    def next_due(self) -> float:
        backoff = self._backoffs.first_rank() if self._backoffs else inf
        return min(backoff, self._rate_limits.deadline, self.debtors.deadline)

    def waiting(self) -> Iterator[Ticket]:
        """As they arrived."""
        return (ticket for ticket in self.tickets.values() if ticket.state in WAITING and not ticket.request.is_proof)

    def wait(self, ticket: Ticket, now: float) -> Wait:
        """All its time without a slot so far."""
        attempt = ticket.attempt
        if attempt and ticket.state in (State.RUNNING, State.SENT_AHEAD):
            has_waited = attempt.is_spare or attempt.started > attempt.sent
            return ticket.wait.plus(attempt.wait_inside(now)) if has_waited else ticket.wait
        seconds = now - ticket.since
        if not seconds:
            return ticket.wait
        match ticket.state:
            case State.QUEUED:
                return ticket.wait.plus(self._dispatcher.holds.wait(ticket, now))
            case State.HELD if ticket.is_suspended:
                return ticket.wait.plus(Wait(operator=seconds))
            case State.HELD | State.IN_DEBT:
                return ticket.wait.plus(Wait(own_limit=seconds))
            case State.BACKING_OFF:
                return ticket.wait.plus(Wait(upstream=seconds))
            case State.QUEUED_ELSEWHERE:
                return ticket.wait.plus(Wait(other_callers=seconds))
            case State.SUSPENDED:
                return ticket.wait.plus(Wait(operator=seconds))
        return ticket.wait
