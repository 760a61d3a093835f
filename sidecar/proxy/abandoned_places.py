"""The places of requests whose clients gave up. A client that timed out sends its request again, and gets it back."""

from bisect import insort

from sidecar.containers.recent import Recent
from sidecar.core.request import Request, TicketId

KEPT_SECONDS = 120.0  # longer than any SDK pauses before it tries again
MOST_KEPT = 1024


class AbandonedPlaces:
    """Requests count as the same if their caller, model, size, kind and the checksums of their prompts are."""

    def __init__(self) -> None:
        self._places: Recent[tuple[Request, str], list[tuple[TicketId, float]]] = Recent(MOST_KEPT)

    def keep(self, request: Request, model: str, ticket: TicketId, now: float) -> None:
        key = (request, model)
        places = self._places.remember(key, self._places.get(key, []))
        insort(places, (ticket, now + KEPT_SECONDS))
        del places[MOST_KEPT:]

    def take(self, request: Request, model: str, now: float) -> TicketId | None:
        places = self._places.get((request, model)) if self._places else None
        while places:
            ticket, kept_until = places.pop(0)
            if now <= kept_until:
                return ticket
        return None
