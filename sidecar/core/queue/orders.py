"""The fair order of each model."""

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS
from sidecar.core.queue.fair_order import FairOrder
from sidecar.core.request import Request
from sidecar.core.ticket import Ticket


class Orders:
    def __init__(self) -> None:
        self.backlogged: dict[str, FairOrder] = {}  # by weights: those in which somebody waits
        self._in_use: dict[str, FairOrder] = {}
        self._unused: Recent[str, FairOrder] = Recent(MOST_MODELS)
        self._empty = FairOrder()

    def __getitem__(self, weights: str) -> FairOrder:
        """For a model that nobody has joined, an empty one that must not be changed."""
        return self._in_use.get(weights) or self._unused.get(weights) or self._empty

    def __contains__(self, ticket: Ticket) -> bool:
        return ticket in self[ticket.entry.runner.weights]

    def join(self, ticket: Ticket, resumes: bool) -> None:
        weights = ticket.entry.runner.weights
        if weights not in self._in_use:
            self._in_use[weights] = self._unused.pop(weights) if weights in self._unused else FairOrder()
        self._in_use[weights].join(ticket, resumes)

    def leave(self, ticket: Ticket, seconds: float, now: float) -> None:
        weights = ticket.entry.runner.weights
        order = self._in_use[weights]
        order.leave(ticket, seconds, now)
        if not order.present:
            self._unused.remember(weights, self._in_use.pop(weights))

    def add(self, ticket: Ticket) -> None:
        weights = ticket.entry.runner.weights
        self._in_use[weights].add(ticket)
        self.backlogged[weights] = self._in_use[weights]

    def remove(self, ticket: Ticket) -> None:
        weights = ticket.entry.runner.weights
        self._in_use[weights].remove(ticket)
        if not self._in_use[weights].backlogged:
            del self.backlogged[weights]

    def heads(self) -> list[Ticket]:
        return [head for order in self.backlogged.values() if (head := order.head())]

    def charge_caller(self, request: Request, weights: str, seconds: float) -> None:
        if self[weights] is not self._empty:
            self[weights].charge_caller(request, seconds)
