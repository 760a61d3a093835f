"""How long a request will wait for the GPU, worked out from the same counts that decide the order."""

from collections.abc import Iterable
from itertools import islice
from math import exp, floor

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.fairness import Line
from sidecar.core.ticket import Runner, Ticket

# With more lines than this, a sample stands for all, so that a forecast costs the same at any depth.
SAMPLE = 16
# Callers that come and go are expected to keep the share of the GPU that they had over about this long.
MEMORY = 600.0
MOST_VISITOR_SHARE = 0.75


class Forecaster:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._queue, self._gpu, self._turns = dispatcher.queue, dispatcher.gpu, dispatcher.turns
        self._visitor_seconds = self._all_seconds = 0.0

    def learn(self, ticket: Ticket) -> None:
        """Note who overtakes: a request that was its caller's only one, and ran while others waited."""
        if self._queue.lines:
            fade = exp(-ticket.gpu_seconds / MEMORY)
            self._all_seconds = self._all_seconds * fade + ticket.gpu_seconds
            self._visitor_seconds *= fade
            if ticket.light or ticket.line.flow.present == 1:
                self._visitor_seconds += ticket.gpu_seconds

    def wait(self, ticket: Ticket, now: float) -> tuple[float, float]:
        """The seconds until it starts, and the number of requests that start before it."""
        line, gpu = ticket.line, self._gpu
        own = len(line.tickets)
        if ticket in line.tickets:
            position = min(own - 1, max(0, ticket.place - line.tickets.first().place))
            if len(self._queue.lines) == 1 and not position and not gpu.running:
                return 0.0, 0.0
            seconds = (self._backlog(line) - gpu.costs.estimate(ticket).total) * position / max(1, own - 1)
        else:
            position, seconds = own, self._backlog(line)
        own_seconds, requests = seconds, float(position)
        count = self._queue.count_of(line.flow) + seconds / ticket.weight

        sample = list(islice(self._queue.lines, SAMPLE))
        scale = len(self._queue.lines) / max(1, len(sample))
        reloads = set()
        for other in sample:
            if other is not line and self._competes(line.runner, other.runner):
                theirs, how_many = self._before(ticket, count, other)
                seconds += theirs * scale
                requests += how_many * scale
                if theirs and other.runner != line.runner:
                    reloads.add(other.runner)

        free = gpu.free_slots(line.runner)
        if requests < free and not reloads and not gpu.in_the_way(line.runner):
            return 0.0, requests
        seconds += self._reloading(line.runner, reloads, seconds) + self._running(ticket, requests, now)
        if not ticket.light and self._all_seconds:
            visitors = min(MOST_VISITOR_SHARE, self._visitor_seconds / self._all_seconds)
            seconds += own_seconds * visitors / (1 - visitors)
        return seconds, requests

    def lineup(self, tickets: Iterable[Ticket]) -> list[tuple[Ticket, float]]:
        """Queued tickets, given as they arrived, in the order expected, each with the GPU seconds before it."""
        counts: dict[Line, float] = {}
        ranked = []
        for ticket in tickets:
            line, cost = ticket.line, self._gpu.costs.estimate(ticket).total
            count = counts.get(line, line.flow.used)
            counts[line] = count + cost / ticket.weight
            ranked.append((ticket.lane, 0.0 if ticket.light else count, ticket.serial, cost, ticket))
        ranked.sort()
        ahead: dict[str, float] = {}
        lineup = []
        for *_, cost, ticket in ranked:
            weights = ticket.line.runner.weights
            lineup.append((ticket, ahead.get(weights, 0.0)))
            ahead[weights] = ahead.get(weights, 0.0) + cost
        return lineup

    def _competes(self, one: Runner, other: Runner) -> bool:
        return one == other or self._gpu.residency.clash(one, other)

    def _backlog(self, line: Line) -> float:
        return self._gpu.costs.price(line.load, line.runner.weights, line.habit).total

    def _before(self, ticket: Ticket, count: float, other: Line) -> tuple[float, float]:
        """The seconds and requests of another line that go before a ticket which starts at `count`."""
        head, waiting = other.tickets.first(), len(other.tickets)
        if head.priority > ticket.priority:
            return 0.0, 0
        backlog = self._backlog(other)
        if head.priority < ticket.priority:
            return backlog, waiting
        allowance = (count - other.flow.used) * other.flow.weight
        if ticket.light or allowance < 0:
            goes_first = head.light and (not ticket.light or head.serial < ticket.serial)
            return (self._gpu.costs.estimate(head).total, 1) if goes_first else (0.0, 0)
        mean = backlog / waiting or 1e-6
        requests = floor(allowance / mean) + 1
        if not other.refills:
            requests = min(requests, waiting)
        seconds = self._gpu.costs.estimate(head).total if requests == 1 else requests * mean
        return max(seconds, self._turn(head)), requests

    def _turn(self, ticket: Ticket) -> float:
        """The turn that the ticket's conversation is likely to get."""
        saving = self._turns.saving(ticket)
        returns = ticket.conversation and ticket.conversation.rhythm.patience(saving)
        return self._turns.length(saving) if returns else 0.0

    def _reloading(self, own: Runner, others: set[Runner], seconds: float) -> float:
        """Each other runner is loaded once, and again for every turn that fits into the wait."""
        costs = [self._turns.reload_cost(own, other) for other in others]
        return sum(cost * (1 + seconds // (self._turns.length(cost) or 1e9)) for cost in costs)

    def _running(self, ticket: Ticket, requests: float, now: float) -> float:
        gpu, runner = self._gpu, ticket.line.runner
        gpu.account(now)
        blocking = gpu.in_the_way(runner)
        inside = blocking or gpu.running.get(runner, [])
        # A request that has outlived its estimate is given a little longer.
        left = sorted(
            max(other.expected - other.gpu_seconds, other.gpu_seconds / 5)
            for other in inside
            if not (other.spare and other.lane > ticket.lane)
        )
        slots = gpu.slot_count(runner)
        if not left or blocking or slots == 1:
            turns = [self._turn(other) for other in inside if not ticket.light and other.line is not ticket.line]
            return sum(left) + max(turns, default=0.0) / 2
        # It needs only one of the slots: the others will still be half-way through a request.
        return left[0] * len(left) if requests < 1 else max(left[0] * len(left), sum(left)) - left[0]
