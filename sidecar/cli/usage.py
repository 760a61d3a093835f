"""`usage`: what was used, by day, caller and model or in total. It reads the file, so the service need not run."""

import csv
import gc
import re
import sys
from argparse import Namespace
from functools import cache
from operator import itemgetter
from typing import Any

import msgspec
from rich.cells import cell_len

from sidecar.cli import recorded
from sidecar.cli.text import duration
from sidecar.config.settings import spelled
from sidecar.protocol.text import escaped
from sidecar.service.usage import totals
from sidecar.service.usage.file import Row
from sidecar.service.usage.totals import Total

Rows = list[tuple[Any, ...]]  # in the order of the fields of a Row, or of a Total

DEFAULT_DAYS = 30
GAP = "  "
_NAMES = 3  # the day, the caller and the model come before the figures
_HEADS = ("DAY", "CALLER", "MODEL", "REQUESTS", "ESTIMATED", "TOKENS IN", "TOKENS OUT", "GPU s", "WAIT s", "COST")
_TOTALS_HEADS = (
    "REQUESTS",
    "UNSERVED",
    "TOKENS IN",
    "TOKENS OUT",
    "GPU TIME",
    "BUSY",
    "MEDIAN WAIT",
    "P95 WAIT",
    "COST",
)
_FIGURES = ("d", "d", "d", "d", ".1f", ".1f", ".4f")
# Where a cell begins with one of these, it is a formula. In some locales a semicolon begins a cell too.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def run(arguments: Namespace) -> None:
    since = recorded.first_day(arguments.since, DEFAULT_DAYS).isoformat()
    path = recorded.find()
    gc.disable()  # a year is some 100,000s of rows, and none of them is garbage
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=False, write_through=False)  # type: ignore[union-attr]
    with recorded.opened(path) as file:
        rows: Rows = [*totals.report(file.db, arguments.by, since)] if arguments.by else file.rows(since).fetchall()
        total = totals.overall(file.db, arguments.by, since) if arguments.by else None
    fields = (arguments.by, *Total._fields[1:]) if total else Row._fields
    if arguments.json:
        _as_json(fields, rows)
    elif arguments.csv:
        _as_csv(fields, rows)
    elif rows:
        if total:
            _totals_as_table(arguments.by, [*map(Total._make, rows), total])
        else:
            _as_table(rows)
        print(f"\nSince {since}, from {path}.")
    else:
        print(f"Nothing was used since {since}, according to {path}.")


def _as_json(fields: tuple[str, ...], rows: Rows) -> None:
    entry = msgspec.defstruct("Entry", fields, rename="camel")
    sys.stdout.buffer.write(msgspec.json.encode([entry(*row) for row in rows]))
    sys.stdout.buffer.write(b"\n")


def _as_csv(fields: tuple[str, ...], rows: Rows) -> None:
    inert = cache(lambda name: _FORMULA.sub(r"\1'", escaped(name)))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(spelled, fields))
    if fields != Row._fields:
        writer.writerows((inert(name), *(figure and round(figure, 6) for figure in figures)) for name, *figures in rows)
        return
    writer.writerows(
        (day, inert(caller), inert(model), requests, estimated, read, written, f"{gpu:.3f}", f"{wait:.3f}", f"{cost:f}")
        for day, caller, model, requests, estimated, read, written, gpu, wait, cost in rows
    )


def _as_table(rows: Rows) -> None:
    """With one format for all lines, because laying out each cell is far too slow for a year."""
    totals = tuple(sum(map(itemgetter(column), rows)) for column in range(_NAMES, len(_HEADS)))
    days, callers, models = (
        _padded({_HEADS[column], "total", "", *map(itemgetter(column), rows)}) for column in range(_NAMES)
    )
    heads = [
        head.rjust(len(format(total, kind)))
        for head, total, kind in zip(_HEADS[_NAMES:], totals, _FIGURES, strict=True)
    ]
    figures = GAP.join(f"%{len(head)}{kind}" for head, kind in zip(heads, _FIGURES, strict=True)) + "\n"
    print(days["DAY"] + callers["CALLER"] + models["MODEL"] + GAP.join(heads))
    sys.stdout.writelines(
        days[row[0]] + callers[row[1]] + models[row[2]] + figures % row[_NAMES:]
        for row in (*rows, ("total", "", "", *totals))
    )


def _totals_as_table(by: str, rows: list[Total]) -> None:
    names = _padded({by.upper(), *(row.name for row in rows)})
    lines = [_TOTALS_HEADS, *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    if not rows[-1].cost:
        widths.pop()
    for name, cells in zip((by.upper(), *(row.name for row in rows)), lines, strict=True):
        print(names[name] + GAP.join(cell.rjust(width) for cell, width in zip(cells, widths, strict=False)))


def _cells(row: Total) -> tuple[str, ...]:
    counts = (f"{count:,}" for count in (row.requests, row.unserved, row.prompt_tokens, row.output_tokens))
    waits = ("-" if wait is None else duration(wait) for wait in (row.median_wait, row.p95_wait))
    return *counts, duration(row.gpu_seconds), f"{row.busy:.1%}", *waits, f"{row.cost:,.2f}"


def _padded(names: set[str]) -> dict[str, str]:
    shown = {name: escaped(name) for name in names}
    width = max(map(cell_len, shown.values()))
    return {name: text + " " * (width - cell_len(text)) + GAP for name, text in shown.items()}
