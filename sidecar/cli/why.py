"""`why`: what a request waited for, or what the GPU was doing at some time. It reads the usage file."""

import sqlite3
import textwrap
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator, Sequence
from math import inf
from operator import attrgetter

from sidecar.cli import Failure, recorded
from sidecar.cli.invocation import PROGRAM_AS_RUN
from sidecar.cli.text import console, counted, duration, whom
from sidecar.protocol.text import escaped
from sidecar.service.usage import events, history
from sidecar.service.usage.events import Kind, Span
from sidecar.service.usage.history import Entry

AROUND_SECONDS = 300.0  # on each side of a time, since nobody remembers the second
MOST_READ = 50_000
MOST_NAMED = 4
_NOTICEABLE = 0.05
_WIDTH = 100
_ENDINGS = {
    "client_left": "its client gave up",
    "rate_limited": "it was refused by its caller's rate limit",
    "quota_spent": "it was refused because its caller's daily quota was spent",
    "queue_full": "it was refused because the queue was full",
    "waited_too_long": "it was refused for waiting longer than queue.maxWait",
    "upstream_away": "it was refused because the upstream was away",
    "cancelled": "an operator cancelled it",
    "shutdown": "it was ended because the sidecar stopped",
}


def run(arguments: Namespace) -> None:
    at = recorded.moment(" ".join(arguments.at)) if arguments.at else None
    with recorded.opened(recorded.find()) as file:
        sentences = list(_about_request(file.db, arguments.id) if at is None else _about_time(file.db, at))
    width = min(console().width, _WIDTH)
    for sentence in sentences:
        print(textwrap.fill(escaped(sentence), width, break_on_hyphens=False, break_long_words=False))


def _about_request(db: sqlite3.Connection, typed_id: str) -> Iterator[str]:
    id = escaped(typed_id).strip("[] ").partition("~")[0]  # as the log and `status` write it
    found = history.with_id(db, id, 2)
    if not found:
        raise Failure(
            f"no request that has ended has the id {id}. If it still waits or runs, see `{PROGRAM_AS_RUN} status`. "
            f"Only requests that reach the queue are recorded, and for {history.DAYS_KEPT} days."
        )
    entry = found[0]
    if len(found) > 1:
        yield "Clients have used this id more than once, and this is the last time."
    model = entry.fallback_from or entry.model
    yield f"{entry.caller} asked {model} {_on_day(entry.arrived)}, with {entry.priority} priority."
    yield _wait_of(entry)
    if entry.wait.own_requests + entry.wait.other_callers >= _NOTICEABLE:
        last_start = entry.stretches[-1][0] if entry.stretches else entry.ended
        others = [other for other in history.overlapping(db, entry.arrived, last_start, MOST_READ) if other != entry]
        yield from _use_of_gpu("Meanwhile", others, entry.arrived, last_start)
    if entry.waited >= _NOTICEABLE:
        yield from map(_event, events.overlapping(db, entry.arrived, entry.ended)[:MOST_NAMED])
    yield from _run_of(entry)


def _wait_of(entry: Entry) -> str:
    mostly = f" (mostly {entry.waited_for})" if entry.waited_for else ""
    unloaded = f", which {entry.unloaded_by} had unloaded" if entry.unloaded_by else ""
    causes = {
        "for its caller's own rate limit": entry.wait.own_limit,
        "behind its caller's other requests": entry.wait.own_requests,
        f"behind other callers{mostly}": entry.wait.other_callers,
        "for the upstream to recover": entry.wait.upstream,
        "for an operator's pause or a restart": entry.wait.operator,
        f"for the loading of its model{unloaded}": entry.load_seconds,
    }
    noticed = [(cause, seconds) for cause, seconds in Counter(causes).most_common() if seconds >= _NOTICEABLE]
    if not noticed:
        return "It did not wait."
    if len(noticed) == 1:
        return f"It waited {duration(entry.waited)} {noticed[0][0]}."
    return f"It waited {duration(entry.waited)}: {_listed([f'{duration(each)} {cause}' for cause, each in noticed])}."


def _run_of(entry: Entry) -> Iterator[str]:
    if entry.evicted:
        yield "Its load pushed out another model, or the same one with other options."
    if entry.interruptions:
        yield f"It gave way to other requests {counted(entry.interruptions, 'time')}."
    if entry.fallback_from:
        yield f"It fell back to {entry.model}{f' at {entry.fallback_url}' if entry.fallback_url else ''}."
    if entry.stretches:
        seconds = sum(end - start for start, end in entry.stretches) - entry.load_seconds
        tokens = f"read {counted(entry.prompt_tokens, 'token')} and wrote {entry.output_tokens:,}"
        yield f"It ran for {duration(max(0.0, seconds))}, in which the model {tokens}."
    how = "it was answered" if entry.outcome == "ok" else _ENDINGS.get(entry.outcome)
    how = how or f"it ended as {entry.outcome.replace('_', ' ')}, with status {entry.status}"
    yield f"At {_clock(entry.ended)}, after {duration(entry.ended - entry.arrived)}, {how}."


def _about_time(db: sqlite3.Connection, at: float) -> Iterator[str]:
    if at > time.time():
        raise Failure(f"--at: the time {_on_day(at)} is still to come", 2)
    first = history.first_arrival(db)
    if first is None or at + AROUND_SECONDS < first:
        yield f"Nothing was recorded by then{f'; the history begins {_on_day(first)}' if first else ''}."
        return
    start = at - AROUND_SECONDS
    end = min(at + AROUND_SECONDS, time.time())
    around = history.overlapping(db, start, end, MOST_READ)
    present = history.overlapping(db, at, at, MOST_READ)
    running = [entry for entry in present if any(began <= at < ended for began, ended in entry.stretches)]
    here = (entry for entry in present if not entry.fallback_url or at < entry.arrived + entry.wait.total)
    waiting = Counter(entry.caller for entry in here) - Counter(entry.caller for entry in running)
    doing = _listed([f"{entry.caller} ({entry.model}, request {entry.id})" for entry in running])
    when = _on_day(at)
    yield f"{when[0].upper()}{when[1:]}, the GPU was {f'working for {doing}' if running else 'idle'}."
    queue = _listed([f"{count:,} from {caller}" for caller, count in waiting.most_common()])
    yield f"The queue had {counted(waiting.total(), 'request')}: {queue}." if waiting else "Nobody was waiting."
    yield from map(_event, events.overlapping(db, start, end)[-MOST_NAMED:])
    yield from _use_of_gpu(f"From {_clock(start)} to {_clock(end)}", around, start, end)
    yield from _longest_waits(around)
    if end > time.time() - AROUND_SECONDS:
        yield f"Requests that have not ended yet are left out; `{PROGRAM_AS_RUN} status` shows them."


def _use_of_gpu(when: str, entries: list[Entry], start: float, end: float) -> Iterator[str]:
    """Requests that ran side by side share the time, as they do in `usage`."""
    seconds: dict[str, float] = {}
    for entry in entries:
        stretches = entry.stretches
        inside = sum(max(0.0, min(end, ended) - max(start, began)) for began, ended in stretches)
        if inside:
            share = min(1.0, entry.gpu_seconds / sum(ended - began for began, ended in stretches))
            seconds[entry.caller] = seconds.get(entry.caller, 0.0) + inside * share
    parts = [f"{duration(used)} for {caller}" for caller, used in Counter(seconds).most_common()]
    if parts:
        yield f"{when}, the GPU worked {_listed(parts)}."
    if len(entries) >= MOST_READ - 1:
        yield f"There were more requests than the {MOST_READ:,} that this counts."


def _longest_waits(entries: list[Entry]) -> Iterator[str]:
    worst = {entry.caller: entry for entry in sorted(entries, key=attrgetter("waited")) if entry.waited >= 1}
    ranked = sorted(worst.values(), key=attrgetter("waited"), reverse=True)
    if ranked:
        parts = [f"{duration(entry.waited)} for {entry.caller} (request {entry.id})" for entry in ranked]
        yield f"The longest waits were {_listed(parts)}. `{PROGRAM_AS_RUN} why ID` explains one."


def _event(span: Span) -> str:
    until = f"to {_clock(span.end, span.start)}" if span.end < inf else "on"
    match span.kind:
        case Kind.PAUSED:
            return f"An operator had paused {whom(span.name)}, from {_clock(span.start, span.end)} {until}."
        case Kind.FAILING:
            return f"There was an outage from {_clock(span.start, span.end)} {until}: {span.name}."
        case Kind.STARTED:
            return f"The sidecar started at {_clock(span.start)}."
    return f"The configuration changed at {_clock(span.start)}."


def _listed(parts: Sequence[str]) -> str:
    if len(parts) > MOST_NAMED + 1:
        parts = [*parts[:MOST_NAMED], f"so on for {len(parts) - MOST_NAMED:,} more"]
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else "".join(parts)


def _on_day(moment: float) -> str:
    return time.strftime("on %A %Y-%m-%d at %H:%M:%S", time.localtime(moment))


def _clock(moment: float, beside: float | None = None) -> str:
    """With its day, if the time beside it is on another."""
    is_same_day = beside is None or time.localtime(moment)[:3] == time.localtime(min(beside, time.time()))[:3]
    return time.strftime("%H:%M:%S" if is_same_day else "%Y-%m-%d %H:%M:%S", time.localtime(moment))
