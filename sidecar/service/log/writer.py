"""Writes the log from a thread of its own, so that a reader that is stuck never stalls a request."""

import os
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from structlog.processors import add_log_level
from structlog.typing import EventDict, Processor

from sidecar.service import systemd
from sidecar.service.log import formats

BACKLOG = 20_000
# Of one warning, this many are written in each window, and the rest are counted.
FLOOD_LINES = 20
FLOOD_WINDOW = 10.0


class LogWriter:
    def __init__(self, fd: int = 1) -> None:
        self._fd = fd
        self._journal: socket.socket | None = None
        self._format = formats.TERMINAL if os.isatty(fd) else formats.JSON
        if systemd.is_journal(fd):
            self._journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            self._format = formats.JOURNAL
        self.stampers: list[Processor] = [add_log_level, self._format.time_stamper]
        self._events: deque[EventDict] = deque()
        self._dropped = 0
        self._reported_dropped = 0
        self._warnings: Counter[str] = Counter()
        self._window_ends = 0.0
        self._wake = threading.Event()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def write(self, **event: Any) -> None:
        if len(self._events) >= BACKLOG:
            self._dropped += 1
            return
        self._events.append(event)
        if not self._wake.is_set():
            self._wake.set()

    info = warning = error = write  # what structlog calls

    def close(self) -> None:
        self._is_closing = True
        self._wake.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        while True:
            self._wake.wait(FLOOD_WINDOW if self._warnings else None)
            self._wake.clear()
            is_last = self._is_closing
            entries = [self._render(event) for event in self._batch(is_last)]
            if self._journal:
                self._send_to_journal(self._journal, entries)
            else:
                self._write_lines(entries)
            if is_last:
                return

    def _batch(self, is_last: bool) -> Iterator[EventDict]:
        if time.monotonic() >= self._window_ends:
            yield from self._summaries()
        for _ in range(len(self._events)):
            event = self._events.popleft()
            if event["level"] == "info" or self._count_warning(event) <= FLOOD_LINES:
                yield event
        lost = self._dropped - self._reported_dropped
        if lost:
            self._reported_dropped += lost
            yield self._warning("log lines were dropped: the log is not read fast enough", count=lost)
        if is_last:
            yield from self._summaries()

    def _count_warning(self, event: EventDict) -> int:
        if not self._warnings:
            self._window_ends = time.monotonic() + FLOOD_WINDOW
        kind = str(event.get("outcome") or event["event"])
        self._warnings[kind] += 1
        return self._warnings[kind]

    def _summaries(self) -> Iterator[EventDict]:
        for kind, count in self._warnings.items():
            if count > FLOOD_LINES:
                yield self._warning("more of the same warning were left out", kind=kind, count=count - FLOOD_LINES)
        self._warnings.clear()

    def _warning(self, text: str, **fields: Any) -> EventDict:
        return self._format.time_stamper(None, "warning", {"event": text, "level": "warning", **fields})

    def _render(self, event: EventDict) -> bytes:
        try:
            return self._format.render(event)
        except Exception as error:  # one line must not cost the others, or the thread
            return self._format.render(self._warning("a log line could not be written", kind=type(error).__name__))

    def _send_to_journal(self, journal: socket.socket, entries: list[bytes]) -> None:
        for entry in entries:
            with suppress(OSError):  # too large for a datagram, or the journal has gone
                journal.sendto(entry, systemd.JOURNAL_SOCKET)

    def _write_lines(self, lines: list[bytes]) -> None:
        rest = memoryview(b"".join(lines))
        with suppress(OSError):  # the reader has gone
            while rest:
                rest = rest[os.write(self._fd, rest) :]
