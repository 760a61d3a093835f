"""`top`: the status, live."""

import os
import select
import signal
import sys
import termios
import tty
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console, Group
from rich.control import Control
from rich.text import Text

from sidecar.cli import Failure, local, text, view

REFRESH_SECONDS = 1.0


def run(arguments: Namespace) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Failure("top needs a terminal; use `status` or `status --json`", 2)
    console = text.console()
    lines = _frame(arguments.config, console)  # with no sidecar at the start, it fails as `status` does
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with _single_keys(), console.screen() as screen:
        while True:
            gap = [Text()] * (console.height - 1 - len(lines))
            console.control(Control.home())
            screen.update(Group(*lines, *gap, text.plain("q quits; `ollama-sidecar cancel ID` ends a request", "dim")))
            if _wants_to_quit(REFRESH_SECONDS):
                return
            try:
                lines = _frame(arguments.config, console)
            except Failure as failure:
                lines = [text.plain("Lost the sidecar; trying again every second.", "bold red")]
                for line in str(failure).splitlines():
                    lines += text.plain(line).wrap(console, console.width)


def _frame(config: Path | None, console: Console) -> list[Text]:
    columns, rows = os.get_terminal_size()  # rich would believe $COLUMNS, which does not follow a resize
    console.size = columns or 80, rows or 24
    # Found anew each time: a restart may change its address and its token.
    service, status = local.connect(config, console.height)
    return view.render(service.address, status, console, max(1, console.height - 1))


@contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _wants_to_quit(seconds: float) -> bool:
    if not select.select([sys.stdin], [], [], seconds)[0]:
        return False
    typed = os.read(sys.stdin.fileno(), 1024)
    return not typed or b"q" in typed.lower()
