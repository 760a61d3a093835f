"""Who had the GPU and who waited, as spans of time that are no finer than a screen can show."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from math import inf

import msgspec

from sidecar.protocol.text import Json
from sidecar.service.usage import events
from sidecar.service.usage.file import UsageFile

MOST_ENTRIES = 10_000
MOST_LANES = 8  # beside the one that all other callers share
MOST_EVENTS = 100
STEPS = 1500

_Span = tuple[float, float]


class _Entry(msgspec.Struct, array_like=True, gc=False):
    """The columns of the history that are drawn."""

    caller: str
    arrived: float
    ended: float
    gpu_seconds: float
    load_seconds: float
    interruptions: int
    runs: list[_Span]


# One row of JSON is quicker to read than many, and a reader keeps the writer out.
_QUERY = """SELECT json_group_array(
    json_array(caller, arrived, ended, gpu_seconds, load_seconds, interruptions, json(runs))
) FROM (
    SELECT * FROM requests WHERE ended >= ? AND arrived <= ? AND fallback_url IS NULL ORDER BY ended DESC LIMIT ?
)"""


def timeline(file: UsageFile, seconds: int) -> Json:
    end = time.time()
    start = end - seconds
    (found,) = file.db.execute(_QUERY, (start, end, MOST_ENTRIES)).fetchone()
    entries = msgspec.json.decode(found, type=list[_Entry])
    happened = events.overlapping(file.db, start, end)[-MOST_EVENTS:]
    return {
        "start": start,
        "end": end,
        "completeSince": min(entry.ended for entry in entries) if len(entries) == MOST_ENTRIES else None,
        "lanes": [_lane(caller, own, seconds / STEPS) for caller, own in _by_lane(entries).items()],
        "events": [event._asdict() | {"end": event.end if event.end < inf else None} for event in happened],
    }


def _by_lane(entries: list[_Entry]) -> dict[str | None, list[_Entry]]:
    gpu_seconds: dict[str, float] = defaultdict(float)
    for entry in entries:
        gpu_seconds[entry.caller] += entry.gpu_seconds
    busiest = dict(Counter(gpu_seconds).most_common(MOST_LANES))
    lanes: dict[str | None, list[_Entry]] = defaultdict(list)
    for entry in entries:
        lanes[entry.caller if entry.caller in busiest else None].append(entry)
    return lanes


def _lane(caller: str | None, entries: list[_Entry], step: float) -> Json:
    runs: list[_Span] = []
    waits: list[_Span] = []
    loads: list[_Span] = []
    gave_way: list[_Span] = []
    for entry in entries:
        stretches = [(entry.arrived + start, entry.arrived + end) for start, end in entry.runs]
        runs += stretches
        waits += _waits(entry, stretches, step)
        if entry.load_seconds and stretches:
            loads.append((stretches[-1][0], stretches[-1][0] + entry.load_seconds))
        if entry.interruptions:
            gave_way += [(end, end) for _, end in stretches[:-1]]
    return {
        "caller": caller,
        "runs": _joined(runs, step),
        "waits": _joined(waits, step),
        "loads": _joined(loads, step),
        "gaveWay": [moment for moment, _ in _joined(gave_way, step)],
    }


def _waits(entry: _Entry, stretches: list[_Span], shortest: float) -> Iterator[_Span]:
    since = entry.arrived
    for start, end in stretches or [(entry.ended, entry.ended)]:
        if start - since > shortest:
            yield since, start
        since = end


def _joined(spans: Iterable[_Span], gap: float) -> list[_Span]:
    joined: list[_Span] = []
    for start, end in sorted(spans):
        if joined and start - joined[-1][1] < gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return [(round(start, 2), round(end, 2)) for start, end in joined]
