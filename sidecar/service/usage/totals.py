"""The table `totals`: each day's sums for each caller, model and hour. Reports read it, and never the requests."""

import sqlite3
import time
from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta
from operator import add as plus
from typing import Any, Literal, NamedTuple

from sidecar.service.usage import waits

By = Literal["caller", "model", "day", "hour"]
Key = tuple[str, str, str]  # what it is a total by, the day, and the name of the caller, model or hour


class Sums(NamedTuple):
    requests: int = 0  # that ran
    unserved: int = 0  # that were refused, or whose clients left first
    prompt_tokens: int = 0
    output_tokens: int = 0
    gpu_seconds: float = 0.0
    cost: float = 0.0
    waits: int = 0  # of those that ran, as waits.py counts them

    def plus(self, more: Iterable[Any]) -> "Sums":
        return Sums._make(map(plus, self, more))


class Total(NamedTuple):
    name: str
    requests: int
    unserved: int
    prompt_tokens: int
    output_tokens: int
    gpu_seconds: float
    busy: float  # the share of the time for which it had the GPU
    median_wait: float | None
    p95_wait: float | None
    cost: float


_FIGURES = Sums._fields[:-1]
TABLE = f"totals (by, day, name, {', '.join(Sums._fields)}, PRIMARY KEY (by, day, name))"
# Format 1 has sums for each caller and model, though not their hours or their waits.
FROM_FORMAT_1 = "".join(
    f"""INSERT INTO totals SELECT '{by}', day, {by}, sum(requests), 0, sum(prompt_tokens), sum(output_tokens),
    sum(gpu_seconds), sum(cost), x'' FROM usage GROUP BY day, {by};"""
    for by in ("caller", "model")
)
_ADD = (
    "INSERT INTO totals VALUES (?,?,?,?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET waits = joined(waits, excluded.waits), "
    + ", ".join(f"{column} = {column} + excluded.{column}" for column in _FIGURES)
)


def add(db: sqlite3.Connection, sums: Mapping[Key, Sums]) -> None:
    db.executemany(_ADD, ((*key, *each[:-1], waits.packed(each.waits)) for key, each in sums.items()))


def report(db: sqlite3.Connection, by: By, since: str, name: str | None = None) -> list[Total]:
    """Callers and models come with the busiest first. Days and the hours of the day come in their order."""
    stored_by = "model" if by == "day" else by
    query = f"""SELECT {"day" if by == "day" else "name"}, {", ".join(Sums._fields)} FROM totals
        WHERE by = ? AND day >= ? AND (?3 IS NULL OR name = ?3)"""
    groups: dict[str, list[tuple[Any, ...]]] = {}
    for row in db.execute(query, (stored_by, since, name)).fetchall():
        groups.setdefault(row[0], []).append(row)
    first_day = _first_day(db, stored_by, since)
    totals = [_total(group, _summed(rows), _seconds_in(by, group, first_day)) for group, rows in groups.items()]
    return sorted(totals, key=lambda total: (-total.gpu_seconds if by in ("caller", "model") else 0.0, total.name))


def overall(db: sqlite3.Connection, by: By, since: str) -> Total:
    """Of all the rows of that report."""
    stored_by = "hour" if by == "hour" else "model"
    query = f"SELECT name, {', '.join(Sums._fields)} FROM totals WHERE by = ? AND day >= ?"
    rows = db.execute(query, (stored_by, since)).fetchall()
    return _total("total", _summed(rows), _seconds_in("model", "", _first_day(db, stored_by, since)))


def of_owner(db: sqlite3.Connection, day: str, owner: str) -> Sums:
    """What the page shows a visitor as their own. A caller's name would not do, since anybody can take it."""
    query = f"SELECT name, {', '.join(Sums._fields)} FROM totals WHERE (by, day, name) = ('owner', ?, ?)"
    return _summed(db.execute(query, (day, owner)).fetchall())


def _first_day(db: sqlite3.Connection, stored_by: str, since: str) -> str:
    """The time before anything was recorded is not idle time."""
    (first,) = db.execute("SELECT min(day) FROM totals WHERE by = ?", (stored_by,)).fetchone()
    return max(since, str(first or since))


def _summed(rows: list[tuple[Any, ...]]) -> Sums:
    if not rows:
        return Sums()
    _, *figures, stored_waits = zip(*rows, strict=True)
    return Sums._make((*map(sum, figures), sum(map(waits.unpacked, stored_waits))))


def _total(name: str, sums: Sums, seconds: float) -> Total:
    busy = min(1.0, sums.gpu_seconds / seconds) if seconds > 0 else 0.0
    median, p95 = waits.percentiles(sums.waits, 0.5, 0.95)
    return Total(name, *sums[:5], busy, median, p95, sums.cost)


def _seconds_in(by: By, name: str, first_day: str) -> float:
    """The time that a total covers, up to now."""
    now = time.time()
    if by == "day":
        start = datetime.fromisoformat(name)
        return min(now, (start + timedelta(days=1)).timestamp()) - start.timestamp()
    start = datetime.fromisoformat(first_day)
    if by != "hour":
        return now - start.timestamp()
    by_the_clock = datetime.fromtimestamp(now) - start  # as the hours are named, with daylight saving
    return by_the_clock.days * 3600 + min(3600, max(0, by_the_clock.seconds - int(name[:2]) * 3600))
