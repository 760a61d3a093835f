"""`top`: the status, live, with keys that act on a caller."""

import os
import re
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

from sidecar.cli import Failure, resume, text, view, visitor
from sidecar.service.admin import urls

REFRESH_SECONDS = 1.0
_HELP = "q quits; ↑ ↓ choose a caller; p pauses it, r resumes it, c cancels its requests"
_VISITORS_HELP = "q quits; run it with sudo to see every caller, and to pause or cancel"
_KEY = re.compile(rb"\x1b[\[O][0-9;]*.|.", re.DOTALL)
_STEPS = {b"\x1b[A": -1, b"\x1bOA": -1, b"k": -1, b"\x1b[B": 1, b"\x1bOB": 1, b"j": 1}


class _Top:
    def __init__(self, config: Path | None, console: Console) -> None:
        self.message = ""
        self.help = _HELP
        self._config = config
        self._console = console
        self._callers: list[str] = []
        self._selected: str | None = None  # by name, since the rows move
        self._is_cancelling = False

    def frame(self) -> list[Text]:
        columns, rows = os.get_terminal_size()  # rich would believe $COLUMNS, which does not follow a resize
        self._console.size = columns or 80, rows or 24
        height = self._console.height
        # Found anew each time: a restart may change its address and its token.
        self._service, status = visitor.connect(self._config, height, is_folded=True)
        is_visitor = view.is_for_visitor(status)
        self.help = _VISITORS_HELP if is_visitor else _HELP
        self._callers = [] if is_visitor else [caller["caller"] for caller in status["callers"]]
        return view.render(self._service.address, status, self._console, max(1, height - 1), self._selected)

    def press(self, key: bytes) -> None:
        is_confirmed = self._is_cancelling and key in (b"c", b"y")
        self._is_cancelling = False
        self.message = ""
        if key in _STEPS and self._callers:
            at = self._callers.index(self._selected) + _STEPS[key] if self._selected in self._callers else 0
            self._selected = self._callers[min(max(at, 0), len(self._callers) - 1)]
        elif self._selected in self._callers:
            self._act(key, self._selected, is_confirmed)

    def _act(self, key: bytes, caller: str, is_confirmed: bool) -> None:
        query = {"caller": caller, "exact": ""}
        if is_confirmed:
            count = self._service.act("DELETE", urls.REQUESTS, query)["cancelled"]
            self.message = f"Cancelled {text.counted(count, 'request')} of {caller}."
        elif key == b"c":
            self._is_cancelling = True
            self.message = f"Press c again to end every request of {caller}."
        elif key == b"p":
            self._service.act("PUT", urls.PAUSES, query)
            self.message = f"Paused {caller}; r resumes it."
        elif key == b"r":
            self.message = resume.report(caller, self._service.act("DELETE", urls.PAUSES, query))


def run(arguments: Namespace) -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise Failure("top needs a terminal; use `status` or `status --json`", 2)
    console = text.console()
    top = _Top(arguments.config, console)
    lines = top.frame()  # with no sidecar at the start, it fails as `status` does
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is put back
    with _single_keys(), console.screen() as screen:
        while True:
            gap = [Text()] * (console.height - 1 - len(lines))
            console.control(Control.home())
            screen.update(Group(*lines, *gap, text.plain(top.message or top.help, "dim")))
            keys = _keys_within(REFRESH_SECONDS)
            if b"q" in keys or b"Q" in keys:
                return
            try:
                for key in keys:
                    top.press(key)
                lines = top.frame()
            except Failure as failure:
                lines = [text.plain("Lost the sidecar; trying again every second.", "bold red")]
                for line in str(failure).splitlines():
                    lines += text.plain(line).wrap(console, console.width)


@contextmanager
def _single_keys() -> Iterator[None]:
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSAFLUSH, before)


def _keys_within(seconds: float) -> list[bytes]:
    if not select.select([sys.stdin], [], [], seconds)[0]:
        return []
    return _KEY.findall(os.read(sys.stdin.fileno(), 1024) or b"q")  # nothing comes from a terminal that is gone
