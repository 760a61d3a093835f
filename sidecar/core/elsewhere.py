"""The slots of the fallbacks' servers, and who is next for them.

A ticket whose fallback is due keeps its place here while it waits for such a slot, and takes whichever comes first.
"""

from collections.abc import Iterator

from sidecar.containers.ranking import Ranking
from sidecar.core.request import OtherServer
from sidecar.core.ticket import Ticket


class Elsewhere:
    def __init__(self) -> None:
        self._queues: dict[OtherServer, Ranking[Ticket]] = {}
        self._wanted: dict[Ticket, OtherServer] = {}
        self._taken: dict[str, int] = {}  # slots, by URL
        self._holders: dict[Ticket, str] = {}  # that run there, or are on their way

    def wait(self, ticket: Ticket, server: OtherServer) -> None:
        """Harmless when repeated."""
        if ticket not in self._wanted:
            self._wanted[ticket] = server
            rank = (ticket.request.priority, not ticket.entry.is_person, ticket.id)
            self._queues.setdefault(server, Ranking()).put(ticket, rank)

    def stop_waiting(self, ticket: Ticket) -> None:
        server = self._wanted.pop(ticket, None)
        if server:
            self._queues[server].discard(ticket)
            if not self._queues[server]:
                del self._queues[server]

    def take_turns(self, most: int) -> Iterator[Ticket]:
        """Gives slots that are free to those who are next."""
        for _ in range(most):
            server = next(filter(self._has_room, self._queues), None)
            if not server:
                return
            ticket = self._queues[server].first()
            self.stop_waiting(ticket)
            self._take(ticket, server)
            yield ticket

    def try_to_take(self, ticket: Ticket, server: OtherServer) -> bool:
        """True if the ticket has a slot there now."""
        if self._holders.get(ticket) != server.url and self._has_room(server) and server not in self._queues:
            self._take(ticket, server)
        return self._holders.get(ticket) == server.url

    def give_back(self, ticket: Ticket) -> None:
        url = self._holders.pop(ticket, None)
        if url:
            self._taken[url] -= 1

    def _take(self, ticket: Ticket, server: OtherServer) -> None:
        self.give_back(ticket)
        self._holders[ticket] = server.url
        self._taken[server.url] = self._taken.get(server.url, 0) + 1

    def _has_room(self, server: OtherServer) -> bool:
        return self._taken.get(server.url, 0) < server.slots
