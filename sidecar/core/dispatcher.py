"""Who goes next: the fair order, bent by turns, as far as the GPU has room."""

from math import inf
from typing import NamedTuple

from sidecar.core.conversations import Conversations
from sidecar.core.fairness import FairQueue
from sidecar.core.gpu import Gpu
from sidecar.core.interruption import make_way
from sidecar.core.ticket import Report, Runner, Ticket
from sidecar.core.turns import Pause, Turns


class Start(NamedTuple):
    ticket: Ticket
    in_order: bool


class Recall(NamedTuple):
    tickets: list[Ticket]


class Dispatcher:
    def __init__(self) -> None:
        self.queue = FairQueue()
        self.gpu = Gpu()
        self.turns = Turns(self.queue, self.gpu)
        self._conversations = Conversations()

    def enter(self, ticket: Ticket, now: float) -> None:
        assert ticket.runner
        ticket.line = self.queue.line_for(ticket, ticket.runner)
        ticket.conversation = self._conversations.find(ticket.caller, ticket.runner, ticket.work.marks)
        if ticket.conversation:
            ticket.conversation.rhythm.arrive(now)
        reload = self.gpu.costs.speed(ticket.runner.weights).reload.value
        awaited = ticket.line.rhythm.patience(reload)
        left = ticket.line.flow.left
        resumes = left is not None and now - left < max(self.turns.saving(ticket), awaited)
        ticket.light = not resumes and self.queue.is_light(ticket.line.flow, now)
        self.queue.join(ticket, resumes, now)
        self.queue.add(ticket)

    def exit(self, ticket: Ticket, now: float) -> None:
        if ticket.conversation:
            ticket.conversation.rhythm.leave(now)
        self.queue.leave(ticket, now)

    def choose(self, now: float) -> Start | Recall | Pause:
        heads = self.queue.heads()
        promised: list[Runner] = []  # to tickets further up, which nothing below may get in the way of
        until = inf
        for runner, head in heads.items():
            if any(self.gpu.residency.clash(runner, other) for other in promised):
                continue
            choice = self.turns.instead_of(head, heads, now) or head
            if isinstance(choice, Pause):
                until = min(until, choice.until)
            # A ticket that is here by ageing, or was recalled before, would only be recalled.
            elif self.gpu.has_room(choice, not choice.was_recalled and not self.queue.is_overdue(choice.lane)):
                return Start(choice, choice is head)
            else:
                give_way, look_again = make_way(self.gpu, choice, now)
                if give_way:
                    return Recall(give_way)
                until = min(until, look_again)
            promised.append(runner)
        return Pause(until)

    def start(self, ticket: Ticket, in_order: bool, now: float) -> None:
        self.gpu.start(ticket, now)
        self.queue.start(ticket, in_order)
        self.turns.start(ticket, in_order, now)

    def stop(self, ticket: Ticket, now: float, report: Report | None = None) -> None:
        """Free the ticket's slot, and replace the guess that was charged with the time it took."""
        self.gpu.stop(ticket, now, report, contended=bool(self.queue.lines))
        self.turns.stop(ticket, bool(report and report.whole), now)
        self.queue.charge(ticket.line.flow, ticket.gpu_seconds - ticket.expected)
        self.queue.age(ticket.lane, ticket.gpu_seconds)
