"""What is on the GPU now, and whose time it is."""

from sidecar.core.containers import Recent
from sidecar.core.costs import Costs
from sidecar.core.residency import Residency
from sidecar.core.slots import Slots
from sidecar.core.ticket import Report, Runner, Ticket


class Gpu:
    def __init__(self) -> None:
        self.fixed_slots: int | None = None
        self.running: dict[Runner, list[Ticket]] = {}  # in the order sent, spares last
        self.residency = Residency()
        self.costs = Costs()
        self.slots: Recent[str, Slots] = Recent(256)
        self.busy_seconds = 0.0
        self._accounted = 0.0
        self._abandoned = False

    def slot_count(self, runner: Runner) -> int:
        return self.fixed_slots or (slots.count if (slots := self.slots.get(runner.weights)) else 1)

    def free_slots(self, runner: Runner) -> int:
        return self.slot_count(runner) - len(self.running.get(runner, ()))

    def in_the_way(self, runner: Runner) -> list[Ticket]:
        """The requests for other runners that must end before this one can be loaded."""
        return [t for other, ts in self.running.items() if self.residency.clash(runner, other) for t in ts]

    def progress(self, ticket: Ticket, now: float) -> float:
        """How far a running request has come, in the same seconds as its `expected`."""
        return 0.0 if ticket.spare else (now - (ticket.started or 0.0)) / self.slot_count(ticket.line.runner)

    def has_room(self, ticket: Ticket, may_be_spare: bool) -> bool:
        runner, loading = ticket.line.runner, self.residency.loading
        if loading and loading.line.runner != runner and runner.weights in self.residency.installed:
            # While the load waits for another model's answer, one that is loaded and idle is not in its way.
            is_idle = runner not in self.running and not self.residency.needs_load(runner)
            if not is_idle or not self.running.keys() - {loading.line.runner}:
                return False
        if not self.running:
            return True
        if self.in_the_way(runner):
            return False
        if self.free_slots(runner) > 0:
            return True
        inside, slots = self.running[runner], self.slots.get(runner.weights)
        if not may_be_spare or self.fixed_slots or not slots or any(other.lane > ticket.lane for other in inside):
            return False
        return slots.takes_spare(len(inside), sum(t.expected for t in inside), ticket.light)

    def account(self, now: float) -> None:
        """Split the time since the last call evenly between the requests that hold a slot."""
        elapsed, self._accounted = now - self._accounted, now
        if elapsed and self.running:
            working = [ticket for tickets in self.running.values() for ticket in tickets if not ticket.spare]
            self.busy_seconds += elapsed
            for ticket in working:
                ticket.gpu_seconds += elapsed / len(working)

    def start(self, ticket: Ticket, now: float) -> None:
        self.account(now)
        runner = ticket.line.runner
        ticket.spare = self.free_slots(runner) <= 0
        if ticket.spare:
            self.slots[runner.weights].spare_sent()
        inside = self.running.setdefault(runner, [])
        inside.append(ticket)
        ticket.sent = ticket.started = now
        ticket.crowd = len(inside)
        ticket.tainted, self._abandoned = self._abandoned, False
        self.residency.start(ticket)
        ticket.expected = self.costs.estimate(ticket).total
        if ticket.loads:
            ticket.expected += self.costs.speed(runner.weights).reload.value

    def answered(self, ticket: Ticket, now: float) -> None:
        if ticket.spare:  # it needed nobody's slot, so its time so far went to the others' account
            self.account(now)
            ticket.spare, ticket.tainted = False, True
        self.residency.heard_from(ticket)

    def stop(self, ticket: Ticket, now: float, report: Report | None, contended: bool) -> None:
        self.account(now)
        runner = ticket.line.runner
        inside = self.running[runner]
        inside.remove(ticket)
        if not inside:
            del self.running[runner]
        for next_in in inside[: self.slot_count(runner)]:
            if next_in.spare:
                next_in.spare, next_in.started = False, now
        self.residency.heard_from(ticket)

        if report and report.whole:
            self._learn(ticket, report, now, contended)
        elif ticket.answered is None and not ticket.spare:
            self._abandoned = True  # Ollama goes on reading its prompt, and the next request waits for that
        ticket.spare = False

    def _learn(self, ticket: Ticket, report: Report, now: float, contended: bool) -> None:
        if ticket.tainted:
            ticket.gpu_seconds = min(ticket.gpu_seconds, self.costs.own_seconds(ticket, report, now))
        self.costs.learn(ticket, report, now, self.slot_count(ticket.line.runner))
        if ticket.conversation:
            ticket.conversation.learn(ticket, report, now)
        if not self.fixed_slots:
            weights = ticket.line.runner.weights
            (self.slots.get(weights) or self.slots.remember(weights, Slots())).learn(ticket, report, now, contended)
