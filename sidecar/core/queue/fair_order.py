"""The fair order: whoever has used the least GPU time goes next.

This is start-time fair queueing (Goyal, Vin and Cheng, 1996), with GPU seconds in the place of bytes.

Counts. Each caller has a count: the GPU seconds that it has used, divided by its weight. Nobody knows a request's
cost before it runs, so the count grows by a guess at the start, and the guess is corrected at the end.

    A sends requests of 10 s and B requests of 4 s, and both counts are 0. A came first.
        A runs   A 10, B 0
        B runs   A 10, B 4
        B runs   A 10, B 8
        B runs   A 10, B 12
        A runs   A 20, B 12
    Each gets half of the time, though B gets more requests. With a weight of 2, A's count would grow by 5.

The floor. If C now came with a count of 0, it would have the GPU to itself until it had caught up. So a caller
that was away starts from the floor: the count with which the last request started, here 10. Idleness earns
no credit.

Lanes. Lanes come before counts. Each priority has one lane for light callers, such as a person in a chat, and
after it one for busy callers. In a light lane the order is first come, first served.

Ageing. A lane that has been passed over for AGEING GPU seconds goes first once, so nothing starves.
"""

from collections.abc import Collection
from itertools import islice

from sidecar.containers.ranking import Ranking
from sidecar.containers.recent import Recent
from sidecar.core.estimates.work_sum import WorkSum
from sidecar.core.request import Priority, Request, Runner, TicketId
from sidecar.core.ticket import Ticket

AGEING = 60.0
LANES = range(2 * len(Priority))
ABSENT_FLOWS = 2048
# To choose for one runner, only so many callers are compared. The others have their turn in the fair order.
MOST_COMPARED = 16


def lane_of(priority: Priority, is_light: bool) -> int:
    return 2 * priority + (0 if is_light else 1)


def rank_in_lane(is_light: bool, count: float, ticket: TicketId) -> tuple[float, TicketId]:
    """Lower goes first."""
    return (0.0 if is_light else count, ticket)


class Flow:
    """One caller at one priority."""

    __slots__ = ("count", "last_cost", "left", "priority", "queues", "visit_began", "visit_seconds", "weight")

    def __init__(self, request: Request) -> None:
        self.priority = request.priority
        self.weight = request.weight
        self.count = 0.0
        self.queues: dict[str, FlowQueue] = {}  # by weights, for each model that it has requests for
        self.visit_began = 0.0  # a visit lasts until it has no request left
        self.visit_seconds = 0.0
        self.left: float | None = None  # when its last request ended
        self.last_cost = 0.0


class FlowQueue:
    """A flow's requests for one model, first come, first served."""

    __slots__ = ("flow", "joined", "lane", "numbers", "refills", "served", "waiting", "weights", "work")

    def __init__(self, flow: Flow, weights: str) -> None:
        self.flow = flow
        self.weights = weights
        self.numbers: dict[Ticket, int] = {}  # for each that waits or runs, how many joined before it
        self.waiting: Ranking[Ticket] = Ranking()
        self.work = WorkSum()  # of those that wait
        self.lane: int | None = None  # where it is ranked, while any wait
        self.joined = 0
        self.served = 0  # since the last arrival
        self.refills = False  # its requests arrive as others leave, so there are more than can be seen


class FairOrder:
    def __init__(self) -> None:
        self.slack = 0.0  # how far a count may stray from the floor before that is held against it
        self.backlogged: dict[FlowQueue, None] = {}  # the queues in which somebody waits
        self._present: dict[tuple[str, Priority], Flow] = {}
        self._absent: Recent[tuple[str, Priority], Flow] = Recent(ABSENT_FLOWS)
        self._queues: dict[Ticket, FlowQueue] = {}
        self._floors = [0.0 for _ in Priority]
        self._lanes: list[dict[str, Ranking[FlowQueue]]] = [{} for _ in LANES]  # each by weights
        self._passed_over = [0.0 for _ in LANES]
        self._by_runner: dict[Runner, dict[FlowQueue, Ranking[Ticket]]] = {}

    def join(self, ticket: Ticket, resumes: bool, now: float) -> None:
        """Count a ticket as present, from now until `leave`, however often it is added and removed.

        `resumes`: its caller was away only for the moment between two requests, which is not idleness.
        """
        request = ticket.request
        queue = self.queue_for(request, ticket.entry.runner.weights)
        flow = queue.flow
        flow.count = self.count_of(flow, resumes)
        flow.weight = request.weight
        if not flow.queues:
            self._absent.pop(_key(request), None)
            self._present[_key(request)] = flow
            flow.visit_began = now
            flow.visit_seconds = 0.0
        flow.queues[queue.weights] = queue
        self._queues[ticket] = queue
        queue.numbers[ticket] = queue.joined
        queue.joined += 1
        queue.refills = queue.served > 0
        queue.served = 0

    def leave(self, ticket: Ticket, gpu_seconds: float, now: float) -> None:
        queue = self._queues.pop(ticket)
        del queue.numbers[ticket]
        queue.served += 1
        if queue.served > 2:  # more than a pool's workers would be late with their next
            queue.refills = False
        flow = queue.flow
        flow.visit_seconds += gpu_seconds
        flow.left = now
        flow.last_cost = gpu_seconds
        if not queue.numbers:
            del flow.queues[queue.weights]
        if not flow.queues:
            del self._present[_key(ticket.request)]
            self._absent.remember(_key(ticket.request), flow)

    def add(self, ticket: Ticket) -> None:
        queue = self._queues[ticket]
        queue.waiting.put(ticket, ticket.id)
        queue.work.add(ticket.request.work)
        for_runner = self._by_runner.setdefault(ticket.entry.runner, {})
        if queue not in for_runner:
            for_runner[queue] = Ranking()
        for_runner[queue].put(ticket, ticket.id)
        self._rank(queue)

    def remove(self, ticket: Ticket) -> None:
        queue = self._queues[ticket]
        queue.waiting.discard(ticket)
        queue.work.remove(ticket.request.work)
        for_runner = self._by_runner[ticket.entry.runner]
        for_runner[queue].discard(ticket)
        if not for_runner[queue]:
            del for_runner[queue]
        if not for_runner:
            del self._by_runner[ticket.entry.runner]
        self._rank(queue)

    def start(self, ticket: Ticket, expected_seconds: float, is_in_order: bool) -> None:
        """Charge the guess of what a ticket will cost. It has been removed."""
        flow = self._queues[ticket].flow
        lane = ticket.entry.lane
        floor = self._floors[flow.priority]
        flow.count = max(flow.count, floor - self.slack)
        overtakes_the_busy = ticket.entry.is_light and self._lanes[lane + 1]
        if is_in_order and not overtakes_the_busy:
            self._floors[flow.priority] = max(floor, flow.count)
        self._passed_over[lane] = 0.0
        self._charge(flow, expected_seconds)

    def charge(self, request: Request, seconds: float) -> None:
        flow = self.flow_for(request)
        if not flow.queues:
            self._absent.remember(_key(request), flow)
        self._charge(flow, seconds)

    def age(self, served_lane: int, seconds: float) -> None:
        """Note GPU time that went to one lane while later ones waited."""
        if self.backlogged:
            for lane in LANES[served_lane + 1 :]:
                if self._lanes[lane]:
                    self._passed_over[lane] += seconds

    # Queries

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._queues

    def flow_for(self, request: Request) -> Flow:
        """The caller's flow, or one that it would get."""
        key = _key(request)
        return self._present.get(key) or self._absent.get(key) or Flow(request)

    def queue_for(self, request: Request, weights: str) -> FlowQueue:
        """Where the request belongs, or would belong."""
        flow = self.flow_for(request)
        return flow.queues.get(weights) or FlowQueue(flow, weights)

    def count_of(self, flow: Flow, resumes: bool = False) -> float:
        """The count with which the flow competes."""
        floor = self._floors[flow.priority]
        is_waiting = resumes or any(queue.waiting for queue in flow.queues.values())
        return max(flow.count, floor - self.slack if is_waiting else floor)

    def is_light(self, flow: Flow, now: float) -> bool:
        """Light: it has nothing else here, was away for longer than it last ran, and is not far over its share."""
        return (
            not flow.queues
            and (flow.left is None or now - flow.left >= flow.last_cost)
            and flow.count - self._floors[flow.priority] <= self.slack
        )

    def is_overdue(self, lane: int) -> bool:
        return self._passed_over[lane] >= AGEING

    def precedence(self, lane: int) -> float:
        """Lower goes first. Of the overdue lanes, that is the one passed over for longest."""
        return -self._passed_over[lane] if self.is_overdue(lane) else lane

    def heads(self) -> Collection[Ticket]:
        """The next ticket for each model, the most deserving first."""
        firsts = [
            (self.precedence(lane), ranking.first_rank(), ranking.first())
            for lane, rankings in enumerate(self._lanes)
            if rankings
            for ranking in rankings.values()
        ]
        firsts.sort()
        heads: dict[str, Ticket] = {}
        for _, _, queue in firsts:
            heads.setdefault(queue.weights, queue.waiting.first())
        return heads.values()

    def next_for(self, runner: Runner) -> Ticket | None:
        """The most deserving ticket that the runner could serve without being loaded again."""
        rankings = islice(self._by_runner.get(runner, {}).values(), MOST_COMPARED)
        return min((ranking.first() for ranking in rankings), key=self._order_of, default=None)

    def _order_of(self, ticket: Ticket) -> tuple[float, tuple[float, TicketId]]:
        count = self._queues[ticket].flow.count
        return self.precedence(ticket.entry.lane), rank_in_lane(ticket.entry.is_light, count, ticket.id)

    def _charge(self, flow: Flow, seconds: float) -> None:
        flow.count += seconds / flow.weight
        for queue in flow.queues.values():
            if queue.lane is not None:
                self._rank(queue)

    def _rank(self, queue: FlowQueue) -> None:
        """Put the queue where its first ticket belongs."""
        head = queue.waiting.first() if queue.waiting else None
        lane = head.entry.lane if head else None
        if queue.lane is not None and queue.lane != lane:
            self._leave_lane(queue, queue.lane)
        queue.lane = lane
        if not head:
            self.backlogged.pop(queue, None)
            return
        rankings = self._lanes[head.entry.lane]
        if queue.weights not in rankings:
            rankings[queue.weights] = Ranking()
        rankings[queue.weights].put(queue, rank_in_lane(head.entry.is_light, queue.flow.count, head.id))
        self.backlogged[queue] = None

    def _leave_lane(self, queue: FlowQueue, lane: int) -> None:
        rankings = self._lanes[lane]
        rankings[queue.weights].discard(queue)
        if not rankings[queue.weights]:
            del rankings[queue.weights]
        if not rankings:
            self._passed_over[lane] = 0.0


def _key(request: Request) -> tuple[str, Priority]:
    return request.caller, request.priority
