"""How long a request will wait for the GPU, worked out from the same counts that decide the order."""

from collections.abc import Iterable
from itertools import islice
from math import exp, floor

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.fairness import AGEING, Line
from sidecar.core.ticket import Runner, Ticket

# With more lines than this, a sample stands for all, so that a forecast costs the same at any depth.
SAMPLE = 16
# Callers that come and go are expected to keep the share of the GPU that they had over about this long.
MEMORY = 900.0
MOST_UNSEEN_SHARE = 0.75


class Forecaster:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._queue, self._gpu, self._turns = dispatcher.queue, dispatcher.gpu, dispatcher.turns
        # Fading sums over the time in which somebody waited: all of it, newcomers' visits, and their squares.
        self._contended = self._unseen = self._squares = 0.0

    def learn(self, ticket: Ticket, oldest: Ticket | None) -> None:
        """Note the GPU time of callers whom the oldest waiting request could not see when it arrived."""
        if oldest and oldest.admitted is not None:
            seconds, fade = ticket.gpu_seconds, exp(-ticket.gpu_seconds / MEMORY)
            flow = ticket.line.flow
            unseen = seconds if flow.came > oldest.admitted else 0.0
            self._contended = self._contended * fade + seconds
            self._unseen = self._unseen * fade + unseen
            self._squares = self._squares * fade + unseen * (2 * flow.visit_seconds + unseen)

    def wait(self, ticket: Ticket, now: float) -> tuple[float, float]:
        """The seconds until it starts, and the number of requests that start before it."""
        line, gpu, lines = ticket.line, self._gpu, self._queue.lines
        position = len(line.tickets)
        is_alone = not lines or (len(lines) == position == 1 and ticket in line.tickets)
        if is_alone and gpu.free_slots(line.runner) > 0 and not gpu.in_the_way(line.runner):
            return 0.0, 0.0
        seconds = self._backlog(line)
        if ticket in line.tickets:
            others = max(1, position - 1)
            position = min(position - 1, max(0, ticket.place - line.tickets.first().place))
            seconds = (seconds - gpu.costs.estimate(ticket).total) * position / others
        count = self._queue.count_of(line.flow) + seconds / ticket.weight

        sample = list(islice(lines, SAMPLE))
        scale = len(lines) / max(1, len(sample))
        requests, superiors, reloads = float(position), 0.0, set()
        for other in sample:
            if other is line or not self._competes(line.runner, other.runner):
                continue
            theirs, how_many = self._before(ticket, count, other)
            if other.flow.priority < ticket.priority:
                superiors += theirs * scale
            else:
                seconds += theirs * scale
            requests += how_many * scale
            if theirs and other.runner != line.runner:
                reloads.add(other.runner)

        if requests < gpu.free_slots(line.runner) and not reloads and not gpu.in_the_way(line.runner):
            return 0.0, requests
        seconds += min(superiors, (position + 1) * AGEING)
        seconds += self._reloading(line.runner, reloads, seconds) + self._running(ticket, requests, now)
        seconds = max(0.0, seconds)
        return seconds if ticket.light else seconds + self._for_newcomers(seconds), requests

    def _for_newcomers(self, seconds: float) -> float:
        """What callers that have yet to come will add to a wait."""
        if self._unseen < 1e-6 or not seconds:
            return 0.0
        share = min(MOST_UNSEEN_SHARE, self._unseen / self._contended)
        mean, lump = seconds * share / (1 - share), self._squares / self._unseen
        # They come in lumps, and most short waits meet none, so the likely addition is below the mean.
        return mean * mean / (mean + lump)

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
        blocking = gpu.in_the_way(runner)
        inside = [
            other for other in blocking or gpu.running.get(runner, []) if not other.spare or other.lane <= ticket.lane
        ]
        # A request that has outlived its estimate is given a little longer.
        left = [max(other.expected - (done := gpu.progress(other, now)), done / 4) for other in inside]
        slots = gpu.slot_count(runner)
        if not left or blocking or slots == 1:
            turns = [self._turn(other) for other in inside if not ticket.light and other.line is not ticket.line]
            return sum(left) + max(turns, default=0.0) / 2
        # It needs only one slot. By then the others are each about half-way through a request.
        typical = sum(other.expected for other in inside) / len(inside)
        return min(left) * slots if requests < 1 else sum(left) - typical * (slots - 1) / 2
