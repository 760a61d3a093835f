"""The table `requests`: one row for each request that was queued. It never has a prompt, an answer or a key."""

import sqlite3
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from sidecar.core.snapshot import Wait

DAYS_KEPT = 90
MOST_ROWS = 1_000_000
_PAGE = 10_000


class Entry(NamedTuple):
    id: str
    arrived: float  # Unix time
    ended: float
    caller: str
    source: str
    priority: str
    route: str
    model: str  # the one that ran
    status: int
    outcome: str
    prompt_tokens: int
    output_tokens: int
    gpu_seconds: float
    wait_own_limit: float  # these five are the fields of a Wait
    wait_own_requests: float
    wait_other_callers: float
    wait_upstream: float
    wait_operator: float
    load_seconds: float  # for which it waited too
    waited_for: str | None  # the other caller who was most in its way
    runs: str  # in JSON: when each of its attempts got a slot and gave it up, in seconds since it arrived
    interruptions: int = 0
    evicted: bool = False  # its load pushed out another model, or the same one with other options
    unloaded_by: str | None = None  # the caller who made its load needful
    fallback_from: str | None = None
    fallback_url: str | None = None

    # What a replay needs besides.
    key_name: str | None = None
    user: str | None = None
    asked_priority: int = 0  # the highest that it wanted
    kind: int = 0  # the same for requests with the same route and fields, until a restart
    body_bytes: int = 0
    prompt_bytes: int = 0
    shares_with: str | None = None  # the id of an earlier request whose prompt began as this one's
    shared_bytes: int = 0
    max_tokens: int | None = None
    has_tools: bool = False
    streams: bool = False
    is_pausable: bool = False
    unloads: bool = False
    weights: int = 0  # the same for every copy and variant of its model; 0 on another server
    options: str | None = None  # in JSON: those that its model had to be loaded with
    output_ms: int | None = None  # spent generating, if that could be told apart
    wasted_ms: int = 0  # GPU time that is not in `gpu_seconds`
    upstream_stops_reading: bool = False
    ticket: int = 0  # its number, which counts up until a restart

    @property
    def wait(self) -> Wait:
        waits = (self.wait_own_requests, self.wait_other_callers, self.wait_upstream, self.wait_operator)
        return Wait(self.wait_own_limit, *waits)

    @property
    def waited(self) -> float:
        return self.wait.total + self.load_seconds

    @property
    def stretches(self) -> list[tuple[float, float]]:
        """On the GPU, in Unix time."""
        return [(self.arrived + start, self.arrived + end) for start, end in msgspec.json.decode(self.runs)]


TABLE = f"requests ({', '.join(Entry._fields)})"
INDEXES = ("requests_by_id ON requests (id)", "requests_by_time ON requests (ended, arrived)")
_INSERT = f"INSERT INTO requests VALUES ({','.join('?' * len(Entry._fields))})"


def add(db: sqlite3.Connection, entries: Iterable[Entry]) -> None:
    db.executemany(_INSERT, entries)
    db.execute("DELETE FROM requests WHERE rowid <= (SELECT max(rowid) FROM requests) - ?", (MOST_ROWS,))


def with_id(db: sqlite3.Connection, id: str, most: int) -> list[Entry]:
    """Newest first. Clients choose their ids, so there may be several."""
    found = db.execute("SELECT * FROM requests WHERE id = ? ORDER BY rowid DESC LIMIT ?", (id, most))
    return list(map(Entry._make, found))


def overlapping(db: sqlite3.Connection, start: float, end: float, most: int) -> list[Entry]:
    """Those that were waiting or running at some time between the two. Of too many, those that ended last."""
    query = "SELECT * FROM requests WHERE ended >= ? AND arrived <= ? ORDER BY ended DESC LIMIT ?"
    return list(map(Entry._make, db.execute(query, (start, end, most))))


def first_arrival(db: sqlite3.Connection) -> float | None:
    earliest = db.execute("SELECT arrived FROM requests ORDER BY ended LIMIT 1000")
    return min((float(arrived) for (arrived,) in earliest), default=None)


def since(db: sqlite3.Connection, start: float) -> Iterator[Entry]:
    """Those that arrived since then, as they were written. It reads in pages, between which the service can write."""
    (row,) = db.execute(
        "SELECT min(rowid) FROM requests INDEXED BY requests_by_time WHERE ended >= ?", (start,)
    ).fetchone()
    (last_row,) = db.execute("SELECT max(rowid) FROM requests").fetchone()
    query = "SELECT * FROM requests WHERE rowid >= ? AND rowid < ? AND arrived >= ?"
    for first in range(row, last_row + 1, _PAGE) if row else ():
        yield from map(Entry._make, db.execute(query, (first, first + _PAGE, start)).fetchall())
