"""Who still comes without a key, while a team moves to them."""

from collections.abc import Callable
from typing import NamedTuple

from sidecar.containers.recent import Recent
from sidecar.protocol.text import Json
from sidecar.proxy.record import Record

MOST_SOURCES = 200


class _Visits(NamedTuple):
    requests: int
    last: float


class Keyless:
    """By source, since that is where the key has to be put. One that sends a key is off the list again."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sources: Recent[str, _Visits] = Recent(MOST_SOURCES)

    def add(self, record: Record) -> None:
        if record.lacks_key:
            earlier = self._sources.get(record.source)
            self._sources.remember(record.source, _Visits(earlier.requests + 1 if earlier else 1, self._clock()))
        elif record.queue:
            self._sources.pop(record.source, None)

    def rows(self) -> list[Json]:
        """The latest first."""
        return [
            {"source": source, "requests": visits.requests, "secondsAgo": round(self._clock() - visits.last)}
            for source, visits in reversed(self._sources.items())
        ]
