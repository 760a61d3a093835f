"""The order in which each model's queue is expected to be served."""

from collections import deque
from collections.abc import Iterator
from heapq import merge
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.dispatcher import Dispatcher
from sidecar.core.estimates.work_sum import Prices, WorkSum
from sidecar.core.gpu.residency import Need
from sidecar.core.queue.flows import Flow, count_for, order_within_flow
from sidecar.core.request import Request, Runner, TicketId
from sidecar.core.ticket import Entry

# A ticket, and the seconds that go before it on its model. Unlike a class, a plain tuple is no work for the collector.
Ranked = tuple[TicketId, float]


class _KindCopy(NamedTuple):
    seconds_had: float
    prices: Prices
    tickets: list[tuple[TicketId, Entry, Request]]


class _FlowCopy(NamedTuple):
    seconds_had: float
    weight: float
    kinds: list[_KindCopy]


class _Item(Struct, frozen=True, order=True, gc=False):
    rank: tuple[float, float, int]
    ticket: TicketId
    entry: Entry
    seconds: float


class _ModelCopy:
    def __init__(self, weights: str, dispatcher: Dispatcher, now: float) -> None:
        costs = dispatcher.costs
        residency = dispatcher.gpu.residency
        order = dispatcher.orders[weights]
        self._spares = [(spare.ticket.id, spare.expected_seconds) for spare in dispatcher.gpu.spares(weights)]
        self._flows: list[_FlowCopy] = []
        self._to_copy = (_copy(flow, weights, dispatcher) for flow in list(order.backlogged))
        self._warm = {runner for runner in order.runners() if residency.need(runner) is Need.NOTHING}
        self._load_seconds = costs.load_seconds(weights)
        self._turn = dispatcher.turns.lengths.to_pay_back(self._load_seconds)
        loaded = residency.loaded.get(weights)
        self._turn_left = loaded.since + self._turn - now if loaded else 0.0

    def copy_flows(self) -> Iterator[None]:
        for flow in self._to_copy:
            self._flows.append(flow)
            yield

    def first_to_last(self) -> list[Ranked]:
        ranked = []
        ahead = 0.0
        for ticket, seconds in (*self._spares, *self._in_turns(sorted(self._items()))):
            ranked.append((ticket, ahead))
            ahead += seconds
        return ranked

    def _items(self) -> Iterator[_Item]:
        for flow in self._flows:
            count = flow.seconds_had
            for item in merge(*map(_kind_items, flow.kinds)):
                rank = (item.entry.lane, count_for(item.entry, count), item.ticket)
                yield _Item(rank, item.ticket, item.entry, item.seconds)
                count += item.seconds / flow.weight

    def _in_turns(self, items: list[_Item]) -> Iterator[Ranked]:
        """Requests that differ in their options are served in groups, to save reloads."""
        groups: dict[Runner | None, deque[_Item]] = {}
        for item in items:
            groups.setdefault(self._group_of(item), deque()).append(item)
        served: set[TicketId] = set()
        current: Runner | None = None
        turn_left = self._turn_left
        for rival in items:
            while rival.ticket not in served:
                own = groups.get(current)
                has_claim = own and own[0].entry.lane <= rival.entry.lane and turn_left > 0
                load_seconds = 0.0
                if not has_claim and self._group_of(rival) != current:
                    current = self._group_of(rival)
                    load_seconds = self._load_seconds
                    turn_left = self._turn
                item = groups[current].popleft()
                served.add(item.ticket)
                turn_left -= load_seconds + item.seconds
                yield item.ticket, load_seconds + item.seconds

    def _group_of(self, item: _Item) -> Runner | None:
        return None if item.entry.runner in self._warm else item.entry.runner


class FrozenOrder:
    """A copy of the queue. It can be made in steps, and the sorting may then be left to another thread."""

    def __init__(self, dispatcher: Dispatcher, now: float) -> None:
        self.leak_interval = dispatcher.leak_rate.interval  # the least time between two starts
        in_demand = dict.fromkeys((*dispatcher.gpu.models, *dispatcher.orders.backlogged))
        self._models = [_ModelCopy(weights, dispatcher, now) for weights in in_demand]

    def copy_in_steps(self) -> Iterator[None]:
        """One flow at each step. The scheduler may go on between them, since this is only a forecast."""
        for model in self._models:
            yield from model.copy_flows()

    def for_each_model(self) -> list[list[Ranked]]:
        """Each first to last, once `copy_in_steps` has ended."""
        return list(filter(None, (model.first_to_last() for model in self._models)))


def _copy(flow: Flow, weights: str, dispatcher: Dispatcher) -> _FlowCopy:
    kinds = [
        _KindCopy(
            queue.count,
            dispatcher.costs.prices(queue.waiting.first().request, weights),
            [(ticket.id, ticket.entry, ticket.request) for ticket in queue.waiting],
        )
        for queue in flow.kinds.values()
        if queue.waiting
    ]
    return _FlowCopy(flow.count, flow.weight, kinds)


def _kind_items(kind: _KindCopy) -> Iterator[_Item]:
    count = kind.seconds_had
    for ticket, entry, request in sorted(kind.tickets):
        seconds = kind.prices.estimate(WorkSum(request.work)).total
        yield _Item(order_within_flow(ticket, entry, request, count), ticket, entry, seconds)
        count += seconds
