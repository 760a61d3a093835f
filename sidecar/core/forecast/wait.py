"""How long a request will wait for the GPU, worked out from the same counts that decide the order."""

from itertools import islice
from math import exp, floor

from msgspec import Struct

from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.queue.fair_order import AGEING, FairOrder, FlowQueue
from sidecar.core.request import Runner
from sidecar.core.ticket import Ticket
from sidecar.core.warmth.turns import Turns

# With more queues than this, a sample stands for all, so that a forecast costs the same at any depth.
SAMPLE = 16
# Callers that come and go are expected to keep the share of the GPU that they had over about this long.
MEMORY = 900.0
MOST_UNSEEN_SHARE = 0.75


class Ahead(Struct, frozen=True):
    """What goes before a request."""

    seconds: float = 0.0
    requests: float = 0.0


class Forecaster:
    def __init__(self, order: FairOrder, gpu: Gpu, costs: Costs, turns: Turns) -> None:
        self._order = order
        self._gpu = gpu
        self._costs = costs
        self._turns = turns
        # GPU time that was used while somebody waited. Each sum fades over MEMORY seconds.
        self._contended = 0.0
        self._unseen = 0.0  # the part of it that went to callers who came later than the one who waited
        self._unseen_squares = 0.0  # of their visits, which tells how long a typical visit is

    def learn(self, ticket: Ticket, gpu_seconds: float, oldest_entered: float) -> None:
        """Note the GPU time of callers whom the oldest waiting request could not see when it arrived."""
        flow = self._order.flow_for(ticket.request)
        unseen = gpu_seconds if flow.visit_began > oldest_entered else 0.0
        fade = exp(-gpu_seconds / MEMORY)
        self._contended = self._contended * fade + gpu_seconds
        self._unseen = self._unseen * fade + unseen
        self._unseen_squares = self._unseen_squares * fade + unseen * (2 * flow.visit_seconds + unseen)

    def ahead_of(self, ticket: Ticket, now: float) -> Ahead:
        runner = ticket.entry.runner
        queue = self._order.queue_for(ticket.request, runner.weights)
        free_slots = 0 if self._gpu.in_the_way(runner) else self._gpu.free_slots(runner)
        backlogged = self._order.backlogged
        is_alone = not backlogged or (len(backlogged) == len(queue.waiting) == 1 and ticket in queue.waiting)
        if is_alone and free_slots > 0:
            return Ahead()

        own = self._own_backlog(ticket, queue)
        count = self._order.count_of(queue.flow) + own.seconds / ticket.request.weight
        seconds = own.seconds
        requests = own.requests
        superiors_seconds = 0.0
        other_runners = set()
        sample = list(islice(backlogged, SAMPLE))
        for other in sample:
            head = other.waiting.first()
            if other is queue or not self._competes(runner, head.entry.runner):
                continue
            theirs = self._before(ticket, count, other)
            scale = len(backlogged) / len(sample)
            if other.flow.priority < ticket.request.priority:
                superiors_seconds += theirs.seconds * scale
            else:
                seconds += theirs.seconds * scale
            requests += theirs.requests * scale
            if theirs.seconds and head.entry.runner != runner:
                other_runners.add(head.entry.runner)

        if requests < free_slots and not other_runners:
            return Ahead(0.0, requests)
        seconds += min(superiors_seconds, (own.requests + 1) * AGEING)
        seconds += self._switching(runner, other_runners, seconds)
        seconds = max(0.0, seconds + self._running(ticket, requests, now))
        if not ticket.entry.is_light:
            seconds += self._for_newcomers(seconds)
        return Ahead(seconds, requests)

    def _own_backlog(self, ticket: Ticket, queue: FlowQueue) -> Ahead:
        if ticket not in queue.waiting:
            return Ahead(self._backlog(queue), len(queue.waiting))
        others = len(queue.waiting) - 1
        before = queue.numbers[ticket] - queue.numbers[queue.waiting.first()]
        before = min(others, max(0, before))
        return Ahead((self._backlog(queue) - self._cost(ticket)) * before / max(1, others), before)

    def _before(self, ticket: Ticket, count: float, other: FlowQueue) -> Ahead:
        """The part of another queue that goes before a ticket which starts at `count`."""
        head = other.waiting.first()
        waiting = len(other.waiting)
        if head.request.priority > ticket.request.priority:
            return Ahead()
        if head.request.priority < ticket.request.priority:
            return Ahead(self._backlog(other), waiting)
        allowance = (count - other.flow.count) * other.flow.weight
        if ticket.entry.is_light or allowance < 0:
            goes_first = head.entry.is_light and (not ticket.entry.is_light or head.id < ticket.id)
            return Ahead(self._cost(head), 1) if goes_first else Ahead()
        mean = self._backlog(other) / waiting or 1e-6
        requests = floor(allowance / mean) + 1
        if not other.refills:
            requests = min(requests, waiting)
        seconds = self._cost(head) if requests == 1 else requests * mean
        return Ahead(max(seconds, self._turns.expected_turn(head)), requests)

    def _switching(self, own: Runner, others: set[Runner], seconds: float) -> float:
        """Each other runner is loaded once, and again for every turn that fits into the wait."""
        total = 0.0
        for other in others:
            cost = self._turns.switch_cost(own, other)
            turn = self._turns.length(cost)
            total += cost * (1 + (seconds // turn if turn else 0))
        return total

    def _running(self, ticket: Ticket, requests: float, now: float) -> float:
        """The rest of what is inside the upstream, less the spares that would be recalled."""
        entry = ticket.entry
        in_the_way = self._gpu.in_the_way(entry.runner)
        inside = [
            attempt
            for attempt in in_the_way or self._gpu.running.get(entry.runner, [])
            if not attempt.is_spare or attempt.ticket.entry.lane <= entry.lane
        ]
        if not inside:
            return 0.0
        left = []
        for attempt in inside:
            done = self._gpu.progress(attempt, now)
            left.append(max(attempt.expected_seconds - done, done / 4))  # one that is overdue gets a little longer

        slots = self._gpu.slot_count(entry.runner)
        if in_the_way or slots == 1:
            rivals = [attempt.ticket for attempt in inside if attempt.ticket.request.caller != ticket.request.caller]
            turn = 0.0 if entry.is_light else max(map(self._turns.expected_turn, rivals), default=0.0)
            return sum(left) + turn / 2
        if requests < 1:
            return min(left) * slots
        # It needs only one slot. By then the others are each about half-way through a request.
        typical = sum(attempt.expected_seconds for attempt in inside) / len(inside)
        return sum(left) - typical * (slots - 1) / 2

    def _for_newcomers(self, seconds: float) -> float:
        """What callers that have yet to come will add to a wait."""
        if self._unseen < 1e-6 or not seconds:
            return 0.0
        share = min(MOST_UNSEEN_SHARE, self._unseen / self._contended)
        mean = seconds * share / (1 - share)
        visit = self._unseen_squares / self._unseen
        # They come in lumps, and most short waits meet none, so the likely addition is below the mean.
        return mean * mean / (mean + visit)

    def _competes(self, one: Runner, other: Runner) -> bool:
        return one == other or self._gpu.residency.clash(one, other)

    def _cost(self, ticket: Ticket) -> float:
        return self._costs.estimate(ticket.request, ticket.entry.runner.weights).total

    def _backlog(self, queue: FlowQueue) -> float:
        if not queue.waiting:
            return 0.0
        caller = queue.waiting.first().request.caller
        return self._costs.prices(caller, queue.weights).estimate(queue.work).total
