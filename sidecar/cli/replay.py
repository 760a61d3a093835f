"""`replay`: the recorded traffic under the configuration in force and under another, beside what really happened."""

import gc
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from math import inf
from pathlib import Path
from textwrap import wrap
from typing import NamedTuple

import msgspec
from msgspec import Struct
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.progress import Progress

from sidecar.cli import Failure, local, recorded, text
from sidecar.cli.installer import paths
from sidecar.config.rules import Rulebook
from sidecar.config.settings import Settings
from sidecar.protocol.text import escaped
from sidecar.replay.figures import Ending, Figures, by_caller, figures_of, most_delay, recorded_ending
from sidecar.replay.parallel import replay_all
from sidecar.replay.recording import Recording
from sidecar.service.usage import events, history
from sidecar.service.usage.events import Kind

DEFAULT_DAYS = 7
WIDEST_NAME = 32
WIDEST_PARAGRAPH = 100
_HEADS = ("MEDIAN", "P95", "REFUSED")
_LATER = "LATER is the most by which one of the caller's requests ends later than under the configuration in force."
_ALWAYS_UNKNOWN = (
    "This is a simulation. It cannot know what callers would have done differently: who would have given up, tried "
    "again after a refusal, or sent more. It guesses from the times which clients wait for an answer before they ask "
    "again, and a request that never ran costs what one like it did."
)


class _Configuration(NamedTuple):
    settings: Settings
    origin: str


class _Row(Struct, frozen=True, rename="camel"):
    caller: str
    requests: int
    recorded: Figures
    in_force: Figures
    other: Figures | None = None
    most_delay: float | None = None  # under the other, against the one in force


class _Report(Struct, frozen=True, rename="camel"):
    since: date
    in_force: str
    other: str | None
    callers: list[_Row]
    caveats: list[str]


def run(arguments: Namespace) -> None:
    since = recorded.first_day(arguments.since, DEFAULT_DAYS)
    others = [_Configuration(local.load_settings(arguments.config), str(arguments.config))] if arguments.config else []
    path = recorded.find()
    in_force = _in_force()
    configurations = [configuration.settings for configuration in (in_force, *others)]
    start = datetime.combine(since, time()).timestamp()
    gc.disable()  # nearly all that is made is kept
    with recorded.opened(path) as file:
        entries = list(history.since(file.db, start))
        spans = events.overlapping(file.db, start, inf)
    rows = _replay(entries, spans, configurations) if entries else []
    caveats = _caveats(entries, spans, configurations) if entries else []
    report = _Report(since, in_force.origin, others[0].origin if others else None, rows, caveats)
    console = text.console()
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    elif rows:
        _print(report, console)
    else:
        print(f"No request was recorded since {since} in {path}, so there is nothing to replay.")


def _in_force() -> _Configuration:
    status = None
    with suppress(Failure):
        _, status = local.connect(None, 0)
    if status:
        file = Path(status["config"]) if status.get("config") else None
        origin = f"{file}, which the running sidecar reads" if file else "the defaults, on which the sidecar runs"
        return _Configuration(local.load_settings(file), origin)
    if paths.CONFIG.exists():
        return _Configuration(local.load_settings(paths.CONFIG), f"{paths.CONFIG}, the installed file")
    return _Configuration(Settings(), "the defaults, since no sidecar answers and no file is installed")


def _replay(entries: list[history.Entry], spans: list[events.Span], configurations: list[Settings]) -> list[_Row]:
    errors = Console(stderr=True)
    # With no thread of its own, since the replay forks.
    with Progress(console=errors, auto_refresh=False, transient=True, disable=not errors.is_terminal) as progress:
        bar = progress.add_task("Replaying", total=len(entries) * len(configurations))
        recording = Recording(entries, spans)
        try:
            replays = replay_all(
                recording, configurations, lambda ended: progress.update(bar, completed=ended, refresh=True)
            )
        except EOFError:
            raise Failure("the replay ended early; if memory ran out, try a later day in --since") from None
    calls = recording.calls
    columns = [by_caller(calls, endings) for endings in (list(map(recorded_ending, calls)), *replays)]
    rows = [_row(caller, *(column[caller] for column in columns)) for caller in columns[0]]
    return sorted(rows, key=lambda row: (-row.requests, row.caller))


def _row(caller: str, real: list[Ending], in_force: list[Ending], other: list[Ending] | None = None) -> _Row:
    of_other = (figures_of(other), most_delay(in_force, other)) if other else (None, None)
    return _Row(caller, len(real), figures_of(real), figures_of(in_force), *of_other)


def _caveats(entries: list[history.Entry], spans: list[events.Span], configurations: list[Settings]) -> list[str]:
    caveats = [_ALWAYS_UNKNOWN]
    first = min(entry.arrived for entry in entries)
    changes = [span.start for span in spans if span.kind in (Kind.STARTED, Kind.RELOADED) and span.start > first]
    if changes:
        when = f"{datetime.fromtimestamp(max(changes)):%Y-%m-%d %H:%M}"
        caveats.append(f"The sidecar was restarted or reloaded on {when}, and may have had other settings until then.")
    in_force, other = configurations[0], configurations[-1]
    if in_force.guards != other.guards:
        caveats.append("The guards differ, but each request is replayed as the guards of its time left it.")
    if other.queue.preempt and not in_force.queue.preempt:
        caveats.append("A stream that was recorded without preemption is never paused, as it may not be able to go on.")
    if in_force.queue.slots and (other.queue.slots or inf) > in_force.queue.slots:
        caveats.append("Ollama is taken to have no more slots than the history shows in use.")
    keys = {key for settings in configurations for key in Rulebook(settings.rate_limiting).keys}
    if keys - {"caller", "ip", "user_id"} - ({"api_key"} if other.auth.keys else set()):
        caveats.append("Headers are not recorded, so a limit that is counted by one is counted for each caller.")
    if any(settings.cluster.url for settings in configurations):
        caveats.append("What callers used on the cluster's other sidecars is left out.")
    return caveats


def _print(report: _Report, console: Console) -> None:
    total = text.counted(sum(row.requests for row in report.callers), "request")
    print(f"Waits and refusals of {total} since {report.since}.")
    print(f"In force: {escaped(report.in_force)}.")
    if report.other:
        print(f"Other:    {escaped(report.other)}.")
    print("", *_table(report.callers), sep="\n")
    for paragraph in (_LATER, *report.caveats) if report.other else report.caveats:
        print("", *wrap(paragraph, min(console.width, WIDEST_PARAGRAPH)), sep="\n")


def _table(rows: list[_Row]) -> Iterator[str]:
    shown = text.shortened([row.caller for row in rows], WIDEST_NAME)
    names = ["", "CALLER", *shown.values()]
    blocks = [
        _block("", ("REQUESTS",), [(f"{row.requests:,}",) for row in rows]),
        _block("recorded", _HEADS, [_cells(row.recorded) for row in rows]),
        _block("in force, simulated", _HEADS, [_cells(row.in_force) for row in rows]),
    ]
    if other := [(*_cells(row.other), text.duration(row.most_delay or 0.0)) for row in rows if row.other]:
        blocks.append(_block("other, simulated", (*_HEADS, "LATER"), other))
    width = max(map(cell_len, names))
    for name, *parts in zip(names, *blocks, strict=True):
        yield f"{set_cell_size(name, width)}  {' | '.join(parts)}".rstrip()


def _cells(figures: Figures) -> tuple[str, ...]:
    waits = ("-" if wait is None else text.duration(wait) for wait in (figures.median_wait, figures.p95_wait))
    return *waits, f"{figures.refused:,}"


def _block(title: str, heads: tuple[str, ...], rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(heads, *rows, strict=True)]
    lines = ["  ".join(map(str.rjust, cells, widths)) for cells in (heads, *rows)]
    return [title.ljust(len(lines[0])), *lines]
