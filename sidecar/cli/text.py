"""Text for a terminal. Callers choose their own names, so nothing here reads markup or passes a control character."""

import io
import sys
from collections.abc import Container, Sequence

from rich.console import Console
from rich.text import Text

from sidecar.protocol.text import escaped

GAP = "  "
CUT = "…"
_PIPED_WIDTH = 240


def console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPED_WIDTH)


def plain(text: str, style: str = "") -> Text:
    return Text(escaped(text), style)


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def table(heads: Sequence[str], rows: Sequence[Sequence[Text]], width: int, right: Container[int] = ()) -> list[Text]:
    """One line for the heads and one for each row. Where they do not fit, the widest columns are cut."""
    lines = [[plain(head, "bold dim") for head in heads], *rows]
    widths = [min(width, max(cell.cell_len for cell in column)) for column in zip(*lines, strict=True)]
    for _ in range(sum(widths) + len(GAP) * (len(widths) - 1) - width):
        widths[widths.index(max(widths))] = max(1, max(widths) - 1)
    joined = []
    for cells in lines:
        for index, cell in enumerate(cells):
            cell.truncate(widths[index], overflow="ellipsis")
            cell.align("right" if index in right else "left", widths[index])
        joined.append(line := Text(GAP).join(cells))
        line.rstrip()
    return joined
