"""The order in which the queue is expected to be served."""

from typing import NamedTuple

from sidecar.core.estimates.costs import Costs
from sidecar.core.estimates.work_sum import Prices, WorkSum
from sidecar.core.queue.fair_order import FairOrder, FlowQueue, rank_in_lane
from sidecar.core.request import TicketId, Work
from sidecar.core.ticket import Entry

# A ticket, its model's weights, and the GPU seconds that go before it on that model.
# Unlike a class, a plain tuple is no work for the garbage collector.
Ranked = tuple[TicketId, str, float]


class _QueueCopy(NamedTuple):
    flow_count: float
    weight: float
    prices: Prices
    tickets: list[tuple[TicketId, Entry, Work]]


class FrozenOrder:
    """A copy of the queue. Copying is quick; the sorting is not, and may be left to another thread."""

    def __init__(self, order: FairOrder, costs: Costs, leak_interval: float) -> None:
        self.leak_interval = leak_interval  # the least time between two starts
        self._queues = [_copy(queue, costs) for queue in order.backlogged]

    def first_to_last(self) -> list[Ranked]:
        ranked = []
        for count, weight, prices, tickets in self._queues:
            for id, entry, work in sorted(tickets):
                seconds = prices.estimate(WorkSum(work)).total
                ranked.append((entry.lane, *rank_in_lane(entry.is_light, count, id), entry.runner.weights, seconds))
                count += seconds / weight
        ranked.sort()

        ahead: dict[str, float] = {}
        order = []
        for _, _, id, weights, seconds in ranked:
            order.append((id, weights, ahead.get(weights, 0.0)))
            ahead[weights] = ahead.get(weights, 0.0) + seconds
        return order


def _copy(queue: FlowQueue, costs: Costs) -> _QueueCopy:
    prices = costs.prices(queue.waiting.first().request.caller, queue.weights)
    tickets = [(ticket.id, ticket.entry, ticket.request.work) for ticket in queue.waiting]
    return _QueueCopy(queue.flow.count, queue.flow.weight, prices, tickets)
