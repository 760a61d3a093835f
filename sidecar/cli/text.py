"""Text for a terminal. Callers choose their own names, so nothing here reads markup or passes a control character."""

import io
import sys
from collections.abc import Container, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from sidecar.protocol.text import escaped

CUT = "…"
_PIPED_WIDTH = 240


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(escaped(text), style, no_wrap=True)


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def table(
    heads: Sequence[str], rows: Sequence[Sequence[Text]], console: Console, right: Container[int] = ()
) -> list[Text]:
    """One line for the heads and one for each row. Where they do not fit, the widest columns are cut."""
    grid = Table(box=None, pad_edge=False, header_style="bold dim")
    for index, head in enumerate(heads):
        grid.add_column(plain(head), justify="right" if index in right else "left")
    for cells in rows:
        grid.add_row(*cells)
    lines = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in console.render_lines(grid)]
    for line in lines:
        line.rstrip()
    return lines
