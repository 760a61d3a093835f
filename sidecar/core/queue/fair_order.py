"""The fair order on one model: whoever has used the least of its time goes next.

This is start-time fair queueing (Goyal, Vin and Cheng, 1996), with GPU seconds in the place of bytes. Each model has
an order of its own, so work on one that fits beside another changes nothing for that other.

Counts. Each caller has a count: the seconds that it has used, divided by its weight. Nobody knows a request's cost
before it runs, so the count grows by a guess at the start, and the guess is corrected at the end.

    A sends requests of 10 s and B requests of 4 s, and both counts are 0. A came first.
        A runs   A 10, B 0
        B runs   A 10, B 4
        B runs   A 10, B 8
        B runs   A 10, B 12
        A runs   A 20, B 12
    Each gets half of the time, though B gets more requests. With a weight of 2, A's count would grow by 5.

The floor. If C now came with a count of 0, it would have the GPU to itself until it had caught up. So a caller
that was away starts from the floor: the count with which the last request started, here 10, less any guesses in it.
Idleness earns no credit.

Kinds. A caller's unlike requests, such as a chat and a batch, share its time by the same rule. See flows.py.

Lanes come before counts. See lanes.py.
"""

from collections.abc import Iterable, Iterator
from itertools import islice

from sidecar.containers.ranking import Ranking
from sidecar.containers.recent import Recent
from sidecar.core.queue.flows import Flow, KindQueue, count_for
from sidecar.core.queue.lanes import AGEING, LANES, LaneOrder, lane_of
from sidecar.core.queue.newcomers import Newcomers
from sidecar.core.request import Priority, Request, Runner
from sidecar.core.ticket import Rank, Ticket

REMEMBERED = 2048  # of anything that callers can make more of
SAMPLE = 16  # with more than this to compare, so many stand for all, and no step costs more in a long queue


class FairOrder:
    def __init__(self) -> None:
        self.backlogged: dict[Flow, None] = {}  # the flows in which somebody waits
        self.last_start = 0.0
        self.newcomers = Newcomers()
        self._present: dict[tuple[str, Priority], Flow] = {}
        self._absent: Recent[tuple[str, Priority], Flow] = Recent(REMEMBERED)
        self._places: dict[Ticket, tuple[Flow, KindQueue]] = {}
        self._floors = [0.0 for _ in Priority]
        self._lanes: list[Ranking[Flow]] = [Ranking() for _ in LANES]
        self._lane_order = LaneOrder()
        self._by_runner: dict[Runner, dict[KindQueue, Ranking[Ticket]]] = {}

    def join(self, ticket: Ticket, resumes: bool) -> None:
        """Count a ticket as present, from now until `leave`, however often it is added and removed.

        `resumes`: its caller was away only for the moment between two requests, which is not idleness.
        """
        request = ticket.request
        flow = self.flow_for(request)
        flow.count = self.count_of(flow, resumes)
        if ticket.entry.is_light:  # it may have been served ahead of its share again and again
            flow.count = min(flow.count, self._floors[flow.priority] + AGEING * bool(flow.head))
        flow.weight = request.weight
        if not flow.present:
            flow.came = ticket.entry.at
            flow.visit_seconds = 0.0
            self._absent.pop(_key(request), None)
            self._present[_key(request)] = flow
        self._places[ticket] = flow, flow.join(ticket)

    def leave(self, ticket: Ticket, seconds: float, now: float) -> None:
        flow, queue = self._places.pop(ticket)
        if self.backlogged:
            oldest = min(other.head.entry.at for other in islice(self.backlogged, SAMPLE) if other.head)
            self.newcomers.note(seconds, flow.came > oldest, flow.visit_seconds)
        flow.leave(ticket, queue, seconds, now)
        if not flow.present:
            del self._present[_key(ticket.request)]
            self._absent.remember(_key(ticket.request), flow)

    def add(self, ticket: Ticket) -> None:
        flow, queue = self._places[ticket]
        queue.waiting.put(ticket, ticket.id)
        queue.work.add(ticket.request.work)
        for_runner = self._by_runner.setdefault(ticket.entry.runner, {})
        if queue not in for_runner:
            for_runner[queue] = Ranking()
        for_runner[queue].put(ticket, ticket.id)
        self._rank(flow)

    def remove(self, ticket: Ticket) -> None:
        flow, queue = self._places[ticket]
        queue.waiting.discard(ticket)
        queue.work.remove(ticket.request.work)
        for_runner = self._by_runner[ticket.entry.runner]
        for_runner[queue].discard(ticket)
        if not for_runner[queue]:
            del for_runner[queue]
        if not for_runner:
            del self._by_runner[ticket.entry.runner]
        self._rank(flow)

    def start(self, ticket: Ticket, guess: float, is_in_order: bool, now: float) -> None:
        """Charge the seconds that a ticket is expected to take. It has been removed."""
        flow = self._places[ticket][0]
        floor = self._floors[flow.priority]
        flow.count = max(flow.count, floor - AGEING)
        overtakes = ticket.entry.is_light and self._lanes[ticket.entry.lane + 1]
        if is_in_order and not overtakes and not ticket.entry.is_paused:
            self._floors[flow.priority] = max(floor, flow.count - flow.guessed / flow.weight)
        self._lane_order.start(ticket.entry.lane)
        self.last_start = now
        flow.guessed += guess
        self.charge(ticket, guess)

    def stop(self, ticket: Ticket, guess: float, seconds: float) -> None:
        self._places[ticket][0].guessed -= guess
        self.charge(ticket, seconds - guess)

    def charge(self, ticket: Ticket, seconds: float) -> None:
        flow, queue = self._places[ticket]
        queue.count += seconds
        self._charge(flow, seconds)

    def charge_caller(self, request: Request, seconds: float) -> None:
        """For something other than a request that is here."""
        flow = self.flow_for(request)
        if not flow.present:
            self._absent.remember(_key(request), flow)
        self._charge(flow, seconds)

    def age(self, served_lane: int, seconds: float, sent_ahead: Iterable[Ticket]) -> None:
        """Note time that went to one lane, here or on a model in this one's way."""
        waiting = {ticket.entry.lane for ticket in sent_ahead}
        if self.backlogged:
            waiting.update(lane for lane in LANES if self._lanes[lane])
        self._lane_order.age(served_lane, seconds, waiting)

    # Queries

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self._places

    @property
    def present(self) -> int:
        """How many tickets wait or run."""
        return len(self._places)

    @property
    def weight(self) -> float:
        """Of all the callers that are here."""
        sample = [flow.weight for flow in islice(self._present.values(), SAMPLE)]
        return sum(sample) * len(self._present) / len(sample) if sample else 1.0

    def flow_for(self, request: Request) -> Flow:
        """The caller's flow, or one that it would get."""
        key = _key(request)
        return self._present.get(key) or self._absent.get(key) or Flow(request)

    def queue_of(self, ticket: Ticket) -> KindQueue:
        """Where the ticket belongs, or would belong."""
        if ticket in self._places:
            return self._places[ticket][1]
        return self.flow_for(ticket.request).queue_for(ticket.request)

    def count_of(self, flow: Flow, resumes: bool = False) -> float:
        """The count with which the flow competes."""
        floor = self._floors[flow.priority]
        return max(flow.count, floor - AGEING if resumes or flow.head else floor)

    def is_light(self, request: Request, now: float) -> bool:
        return self.flow_for(request).is_light(request, now)

    def owes_busy_lane(self, priority: Priority) -> bool:
        return self._lane_order.owes(lane_of(priority, is_light=False))

    def lead(self, ticket: Ticket, rival: Ticket) -> float:
        """The seconds by which one's caller is ahead of the other's. Counts of two priorities cannot be compared."""
        own = self.flow_for(ticket.request)
        other = self.flow_for(rival.request)
        return (own.count - other.count) * own.weight if own.priority == other.priority else 0.0

    def rank_of(self, ticket: Ticket) -> Rank:
        count = count_for(ticket.entry, self._places[ticket][0].count)
        return Rank(self._precedence(ticket.entry.lane), count, ticket.id)

    def head(self) -> Ticket | None:
        """The ticket that is next."""
        if not self.backlogged:
            return None
        lane = min((lane for lane in LANES if self._lanes[lane]), key=self._precedence)
        return self._lanes[lane].first().head

    def runners(self) -> Iterator[Runner]:
        """A sample of those that somebody waits for."""
        return islice(self._by_runner, SAMPLE)

    def next_for(self, runner: Runner) -> Ticket | None:
        rankings = islice(self._by_runner.get(runner, {}).values(), SAMPLE)
        return min((ranking.first() for ranking in rankings), key=self.rank_of, default=None)

    def _precedence(self, lane: int) -> float:
        """Lower goes first."""
        came_first = True
        if self._lane_order.owes(lane) and self._lanes[lane] and self._lanes[lane - 1]:
            busy = self._lanes[lane].first().head
            light = self._lanes[lane - 1].first().head
            came_first = bool(busy and light and busy.id < light.id)
        return self._lane_order.precedence(lane, came_first)

    def _charge(self, flow: Flow, seconds: float) -> None:
        flow.count += seconds / flow.weight
        if flow.head:
            self._rank(flow)

    def _rank(self, flow: Flow) -> None:
        """Put the flow where its next ticket belongs."""
        before = flow.head
        head = flow.head = flow.next_ticket()
        if before and (not head or head.entry.lane != before.entry.lane):
            self._lanes[before.entry.lane].discard(flow)
        if head:
            self._lanes[head.entry.lane].put(flow, (count_for(head.entry, flow.count), head.id))
            self.backlogged[flow] = None
        else:
            self.backlogged.pop(flow, None)


def _key(request: Request) -> tuple[str, Priority]:
    return request.caller, request.priority
