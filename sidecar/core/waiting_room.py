"""Everyone who waits, for whatever reason, and who has to go when there are too many."""

from collections.abc import KeysView

from sidecar.core.containers import Ranking
from sidecar.core.ticket import Ticket


class WaitingRoom:
    def __init__(self) -> None:
        self.depth = 0
        self.bytes = 0
        self._tickets: dict[str, dict[Ticket, None]] = {}
        self._bytes: dict[str, int] = {}
        # Callers by how much they have waiting, brought up to date only when the room is full.
        self._most_tickets: Ranking[str] = Ranking()
        self._most_bytes: Ranking[str] = Ranking()
        self._unranked: set[str] = set()

    @property
    def callers(self) -> KeysView[str]:
        return self._tickets.keys()

    def add(self, ticket: Ticket) -> None:
        self._tickets.setdefault(ticket.caller, {})[ticket] = None
        self._bytes[ticket.caller] = self._bytes.get(ticket.caller, 0) + ticket.size
        self._unranked.add(ticket.caller)
        self.depth += 1
        self.bytes += ticket.size

    def remove(self, ticket: Ticket) -> None:
        caller = ticket.caller
        self.depth -= 1
        self.bytes -= ticket.size
        del self._tickets[caller][ticket]
        if self._tickets[caller]:
            self._bytes[caller] -= ticket.size
            self._unranked.add(caller)
        else:
            del self._tickets[caller], self._bytes[caller]
            self._unranked.discard(caller)
            self._most_tickets.discard(caller)
            self._most_bytes.discard(caller)

    def surplus(self, capacity: int, max_bytes: float) -> Ticket | None:
        """If the room is over its limit, the newest ticket of the caller with the most waiting."""
        if self.depth <= capacity and self.bytes <= max_bytes:
            return None
        for caller in self._unranked:
            newest = next(reversed(self._tickets[caller])).serial
            self._most_tickets.put(caller, (-len(self._tickets[caller]), -newest))
            self._most_bytes.put(caller, (-self._bytes[caller], -newest))
        self._unranked.clear()
        ranking = self._most_tickets if self.depth > capacity else self._most_bytes
        return next(reversed(self._tickets[ranking.first()]))
