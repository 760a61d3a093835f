"""Text for a terminal. Callers choose their own names, so nothing here reads markup or passes a control character."""

import io
import sys
from collections.abc import Collection, Container, Sequence
from itertools import accumulate
from os.path import commonprefix

from rich.cells import cell_len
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


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def whom(caller: str, is_pattern: bool = True) -> str:
    """A pause's callers. A caller may have taken `*` as its own name."""
    return "everybody" if caller == "*" and is_pattern else escaped(caller)


def shortened(names: Collection[str], width: int) -> dict[str, str]:
    """Each within so many cells, and keeping a part that tells it from the others."""
    shown = {name: escaped(name) for name in names}
    return {name: _shortened(text, set(shown.values()) - {text}, width) for name, text in shown.items()}


def _shortened(name: str, others: set[str], width: int) -> str:
    if cell_len(name) <= width:
        return name
    room = width - 1
    for head_cells in sorted(range(room + 1), key=lambda cells: abs(cells - room / 3)):
        head = _first_cells(name, head_cells)
        tail = _first_cells(name[::-1], room - cell_len(head))[::-1]
        if not any(other.startswith(head) and other.endswith(tail) for other in others):
            return head + CUT + tail
    differs_at = max(len(commonprefix((name, other))) for other in others)
    return CUT + _first_cells(name[max(0, differs_at - room // 4) :], room - 1) + CUT


def _first_cells(text: str, cells: int) -> str:
    return text[: sum(total <= cells for total in accumulate(map(cell_len, text)))]


def table(
    heads: Sequence[str], rows: Sequence[Sequence[Text]], console: Console, right: Container[int] = ()
) -> list[Text]:
    """A line for the heads and one for each row. To fit, the widest columns are cut, except that of callers."""
    grid = Table(box=None, pad_edge=False, header_style="bold dim")
    for index, head in enumerate(heads):
        grid.add_column(plain(head), justify="right" if index in right else "left", no_wrap=head == "CALLER")
    for cells in rows:
        grid.add_row(*cells)
    lines = [Text.assemble(*((part.text, part.style or "") for part in line)) for line in console.render_lines(grid)]
    for line in lines:
        line.rstrip()
    return lines
