"""The table `events`: what happened to the service as a whole, and explains a wait that no caller does."""

import sqlite3
from collections.abc import Iterable
from enum import StrEnum, auto
from math import inf
from typing import NamedTuple

MOST_ROWS = 20_000
TABLE = "events (at, kind, name)"


class Kind(StrEnum):
    STARTED = auto()  # which ends whatever was going on
    RELOADED = auto()  # the configuration
    PAUSED = auto()
    RESUMED = auto()
    FAILING = auto()
    RECOVERED = auto()


_ENDINGS = {Kind.RESUMED: Kind.PAUSED, Kind.RECOVERED: Kind.FAILING}


class Event(NamedTuple):
    at: float  # Unix time
    kind: Kind
    name: str = ""  # of a pause, its callers; of an outage, its cause


class Span(NamedTuple):
    """A pause or an outage from its start to its end, or a start or a reload, which takes no time."""

    kind: Kind
    name: str
    start: float
    end: float  # infinite if none is recorded


def add(db: sqlite3.Connection, events: Iterable[Event]) -> None:
    db.executemany("INSERT INTO events VALUES (?,?,?)", events)
    db.execute("DELETE FROM events WHERE rowid <= (SELECT max(rowid) FROM events) - ?", (MOST_ROWS,))


def overlapping(db: sqlite3.Connection, start: float, end: float) -> list[Span]:
    """As they began."""
    spans: list[Span] = []
    going_on: dict[tuple[str, str], int] = {}  # where each is in `spans`
    for at, kind, name in db.execute("SELECT * FROM events ORDER BY rowid").fetchall():
        ended = list(going_on) if kind == Kind.STARTED else [(_ENDINGS.get(kind, ""), name)]
        for index in (going_on.pop(key) for key in ended if key in going_on):
            spans[index] = spans[index]._replace(end=at)
        if kind in _ENDINGS.values():
            going_on[kind, name] = len(spans)
            spans.append(Span(Kind(kind), name, at, inf))
        elif kind not in _ENDINGS:
            spans.append(Span(Kind(kind), name, at, at))
    return [span for span in spans if span.end >= start and span.start <= end]
