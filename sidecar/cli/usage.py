"""`usage`: what was used, for each day, caller and model. It reads the file, so the service need not run."""

import csv
import gc
import re
import sqlite3
import sys
from argparse import Namespace
from contextlib import closing
from datetime import date, timedelta
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

import msgspec
from rich.cells import cell_len

from sidecar.cli import Failure, local
from sidecar.config.settings import spelled
from sidecar.protocol.text import escaped
from sidecar.service import state_folder
from sidecar.service.usage.file import Row, UsageFile

Rows = list[tuple[Any, ...]]  # in the order of Row's fields

DEFAULT_DAYS = 30
GAP = "  "
_NAMES = 3  # the day, the caller and the model come before the figures
_HEADS = ("DAY", "CALLER", "MODEL", "REQUESTS", "ESTIMATED", "TOKENS IN", "TOKENS OUT", "GPU s", "WAIT s", "COST")
_FIGURES = ("d", "d", "d", "d", ".1f", ".1f", ".4f")
# Where a cell begins with one of these, it is a formula. In some locales a semicolon begins a cell too.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@\uff0d\uff1d\uff0b\uff20])')


def run(arguments: Namespace) -> None:
    since, path = _first_day(arguments.since), _find_file()
    gc.disable()  # a year is some 100,000s of rows, and none of them is garbage
    try:
        with closing(UsageFile(path, writable=False)) as file:
            rows = file.rows(since).fetchall()
    except sqlite3.Error as error:
        raise Failure(f"{path} cannot be read: {error}") from None
    sys.stdout.reconfigure(encoding="utf-8", line_buffering=False, write_through=False)  # type: ignore[union-attr]
    if arguments.json:
        _as_json(rows)
    elif arguments.csv:
        _as_csv(rows)
    elif rows:
        _as_table(rows)
        print(f"\nSince {since}, from {path}.")
    else:
        print(f"Nothing was used since {since}, according to {path}.")


def _first_day(text: str | None) -> str:
    try:
        return (date.today() - timedelta(days=DEFAULT_DAYS) if text is None else date.fromisoformat(text)).isoformat()
    except ValueError:
        raise Failure(f"--since: expected a day such as {date.today()}", 2) from None


def _find_file() -> Path:
    for folder in local.folders():
        try:
            (folder / state_folder.USAGE).stat()
        except PermissionError:
            raise local.not_readable(folder) from None
        except OSError:
            continue
        return folder / state_folder.USAGE
    raise Failure(f"there is no {state_folder.USAGE} in {' or '.join(map(str, local.folders()))}; `serve` makes it")


def _as_json(rows: Rows) -> None:
    entry = msgspec.defstruct("Entry", Row._fields, rename="camel")
    sys.stdout.buffer.write(msgspec.json.encode([entry(*row) for row in rows]))
    sys.stdout.buffer.write(b"\n")


def _as_csv(rows: Rows) -> None:
    inert = cache(lambda name: _FORMULA.sub(r"\1'", escaped(name)))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(spelled, Row._fields))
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


def _padded(names: set[str]) -> dict[str, str]:
    shown = {name: escaped(name) for name in names}
    width = max(map(cell_len, shown.values()))
    return {name: text + " " * (width - cell_len(text)) + GAP for name, text in shown.items()}
