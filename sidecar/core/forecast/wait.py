"""How long a request will wait for the GPU, worked out from the same counts that decide the order."""

from itertools import islice
from math import floor

from msgspec import Struct

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.gpu.residency import Need
from sidecar.core.queue.fair_order import SAMPLE
from sidecar.core.queue.flows import Flow, KindQueue
from sidecar.core.queue.lanes import AGEING
from sidecar.core.ticket import Attempt, Ticket


class Ahead(Struct, frozen=True):
    """What goes before a request."""

    seconds: float = 0.0
    requests: float = 0.0


class Forecaster:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._orders = dispatcher.orders
        self._gpu = dispatcher.gpu
        self._costs = dispatcher.costs
        self._turns = dispatcher.turns
        self._preemption = dispatcher.preemption
        self._model_turns = dispatcher.model_turns

    def ahead_of(self, ticket: Ticket, now: float) -> Ahead:
        weights = ticket.entry.runner.weights
        inside = self._gpu.inside(weights)
        if ticket.attempt in inside:  # a spare
            before = self._staying(inside[: inside.index(ticket.attempt)], ticket, now)
            return Ahead(self._with_newcomers(ticket, self._until_slot(ticket, before, 0, now)))
        queued = self._in_the_queue(ticket)
        before = self._staying(inside, ticket, now)
        seconds = 0.0
        if queued.requests + len(before) >= self._gpu.slot_count(weights):
            seconds = queued.seconds + self._until_slot(ticket, before, queued.requests, now)
        seconds = self._with_other_models(ticket, self._with_newcomers(ticket, seconds), now)
        return Ahead(max(0.0, seconds), queued.requests)

    def _with_newcomers(self, ticket: Ticket, seconds: float) -> float:
        if ticket.entry.is_light:
            return seconds
        return seconds + self._orders[ticket.entry.runner.weights].newcomers.added_to(max(0.0, seconds))

    def _staying(self, attempts: list[Attempt], ticket: Ticket, now: float) -> list[Attempt]:
        """Those that would neither be recalled for the ticket nor give way to it."""
        lane = ticket.entry.lane
        staying = [attempt for attempt in attempts if not attempt.is_spare or attempt.ticket.entry.lane <= lane]
        if not ticket.entry.is_person:
            return staying
        return [attempt for attempt in staying if not self._preemption.is_likely(attempt, ticket, now)]

    def _in_the_queue(self, ticket: Ticket) -> Ahead:
        """Of the requests that wait for the same model."""
        weights = ticket.entry.runner.weights
        order = self._orders[weights]
        flow = order.flow_for(ticket.request)
        own = self._own_backlog(ticket, flow, order.queue_of(ticket))
        count = order.count_of(flow) + own.seconds / ticket.request.weight
        seconds = own.seconds
        requests = own.requests
        superiors_seconds = 0.0
        sample = list(islice(order.backlogged, SAMPLE))
        for other in sample:
            if other is flow:
                continue
            theirs = self._before(ticket, count, other)
            scale = len(order.backlogged) / len(sample)
            requests += theirs.requests * scale
            if other.priority < ticket.request.priority:
                superiors_seconds += theirs.seconds * scale
            else:
                seconds += theirs.seconds * scale
        return Ahead(seconds + min(superiors_seconds, (own.requests + 1) * AGEING), requests)

    def _own_backlog(self, ticket: Ticket, flow: Flow, queue: KindQueue) -> Ahead:
        weights = ticket.entry.runner.weights
        seconds = self._backlog(queue, weights)
        requests = len(queue.waiting)
        if ticket in queue.waiting:
            others = requests - 1
            requests = min(others, max(0, queue.numbers[ticket] - queue.numbers[queue.waiting.first()]))
            seconds = (seconds - self._cost(ticket)) * requests / max(1, others)
        # Each of its caller's other kinds has as much time meanwhile.
        other_kinds = (self._backlog(other, weights) for other in flow.kinds.values() if other is not queue)
        return Ahead(seconds + sum(min(seconds, backlog) for backlog in other_kinds), requests)

    def _before(self, ticket: Ticket, count: float, other: Flow) -> Ahead:
        """The part of another flow that goes before a ticket which starts at `count`."""
        head = other.head
        weights = ticket.entry.runner.weights
        if not head or other.priority > ticket.request.priority:
            return Ahead()
        backlog = sum(self._backlog(queue, weights) for queue in other.kinds.values())
        waiting = sum(len(queue.waiting) for queue in other.kinds.values())
        if other.priority < ticket.request.priority:
            return Ahead(backlog, waiting)
        allowance = (count - other.count) * other.weight
        if ticket.entry.is_light or allowance < 0:
            goes_first = head.entry.is_light and (not ticket.entry.is_light or head.id < ticket.id)
            return Ahead(self._cost(head), 1) if goes_first else Ahead()
        mean = backlog / waiting
        requests = floor(allowance / mean) + 1 if mean else waiting
        if not any(queue.refills for queue in other.kinds.values()):
            requests = min(requests, waiting)
        seconds = self._cost(head) if requests == 1 else requests * mean
        return Ahead(max(seconds, self._turns.expected_turn(head.request, weights)), requests)

    def _until_slot(self, ticket: Ticket, before: list[Attempt], queued: float, now: float) -> float:
        """The rest of what is inside the upstream before it."""
        weights = ticket.entry.runner.weights
        slots = self._gpu.slot_count(weights)
        if not before or len(before) + queued < slots:
            return 0.0
        left = self._left(before, now)
        if slots == 1:
            rivals = [other.ticket.request for other in before if other.ticket.request.caller != ticket.request.caller]
            turns = (self._turns.expected_turn(rival, weights) for rival in rivals if not ticket.entry.is_light)
            return sum(left) + max(turns, default=0.0) / 2
        if len(before) + queued < slots + 1:
            return min(left) * slots
        # It needs only one slot. By then the others are each about half-way through a request.
        typical = sum(attempt.expected_seconds for attempt in before) / len(before)
        return sum(left) - typical * (slots - 1) / 2

    def _with_other_models(self, ticket: Ticket, seconds: float, now: float) -> float:
        """Adds the turn of what is loaded in its way, and those of the models that wait for its own to go."""
        runner = ticket.entry.runner
        residency = self._gpu.residency
        need = residency.need(runner)
        total = seconds
        for weights in residency.loaded if need in (Need.LOAD, Need.RELOAD) else ():
            if weights == runner.weights:
                total = max(total, self._until_gone(weights, ticket, now))
            elif residency.is_in_the_way(weights, runner.weights):
                total += self._until_gone(weights, ticket, now)
        for weights, order in islice(self._orders.backlogged.items(), SAMPLE):
            rival = order.head()
            if not rival or weights == runner.weights or not residency.clash(weights, runner.weights):
                continue
            if rival.entry.lane > ticket.entry.lane - ticket.entry.is_light:
                continue
            own_turn = self._model_turns.length(runner.weights, ticket, rival)
            turns = (seconds // own_turn if own_turn else 1) + (rival.entry.lane < ticket.entry.lane)
            if weights not in residency.loaded and need is Need.LOAD and rival.id < ticket.id:
                turns += 1
            theirs = self._model_turns.length(weights, rival, ticket)
            switches = 2 * self._model_turns.switch_seconds(weights, runner.weights)
            if turns:
                own_load = switches / 2 if need is Need.LOAD or ticket.entry.is_light else 0.0  # which is no wait
                total += min(self._model_backlog(weights) + switches, turns * (theirs + switches)) - own_load
        return total

    def _until_gone(self, weights: str, ticket: Ticket, now: float) -> float:
        left = self._left(self._gpu.inside(weights), now)
        draining = max(left, default=0.0) * self._gpu.slot_count(weights)
        stay = self._model_turns.stay(weights, ticket, ticket.entry.lane, now)
        if not stay or stay.pauses:
            return draining
        return max(draining, min(stay.until - now, sum(left) + self._model_backlog(weights)))

    def _left(self, attempts: list[Attempt], now: float) -> list[float]:
        return [attempt.expected_seconds if attempt.is_spare else self._rest(attempt, now) for attempt in attempts]

    def _rest(self, attempt: Attempt, now: float) -> float:
        """One that is overdue gets a little longer."""
        done = self._gpu.progress(attempt, now)
        return max(attempt.expected_seconds - done, done / 4)

    def _cost(self, ticket: Ticket) -> float:
        return self._costs.estimate(ticket.request, ticket.entry.runner.weights).total

    def _model_backlog(self, weights: str) -> float:
        flows = self._orders[weights].backlogged
        sample = list(islice(flows, SAMPLE))
        seconds = sum(self._backlog(queue, weights) for flow in sample for queue in flow.kinds.values())
        return seconds * len(flows) / len(sample) if sample else 0.0

    def _backlog(self, queue: KindQueue, weights: str) -> float:
        if not queue.waiting:
            return 0.0
        return self._costs.prices(queue.waiting.first().request, weights).estimate(queue.work).total
