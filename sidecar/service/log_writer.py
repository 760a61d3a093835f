"""Writes the log from a thread of its own, so that a reader that is stuck never stalls a request."""

import os
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from sidecar.service import log_formats, systemd
from sidecar.service.log_formats import Event

BACKLOG = 20_000
# Of one warning, this many are written in each window, and the rest are counted.
FLOOD_LINES, FLOOD_WINDOW = 20, 10.0


class LogWriter:
    def __init__(self, fd: int = 1) -> None:
        self._fd = fd
        self._events: deque[Event] = deque()
        self._dropped = self._reported = 0
        self._wake = threading.Event()
        self._closing = False
        self._warnings: Counter[str] = Counter()
        self._window_ends = 0.0
        self._journal = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) if systemd.is_journal(fd) else None
        in_colour = os.isatty(fd)
        self._format = log_formats.as_colour if in_colour else log_formats.as_json
        self._thread = threading.Thread(target=self._run, name="log", daemon=True)
        self._thread.start()

    def write(self, event: Event) -> None:
        if len(self._events) >= BACKLOG:
            self._dropped += 1
            return
        self._events.append(event)
        if not self._wake.is_set():
            self._wake.set()

    info = warning = error = write  # what structlog calls

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        self._thread.join(timeout=2)

    def _run(self) -> None:
        while True:
            self._wake.wait(FLOOD_WINDOW if self._warnings else None)
            self._wake.clear()
            closing = self._closing
            with suppress(OSError):  # the reader has gone
                self._send(list(self._batch(closing)))
            if closing:
                return

    def _batch(self, closing: bool) -> Iterator[Event]:
        if time.monotonic() >= self._window_ends:
            yield from self._summaries()
        for _ in range(len(self._events)):
            event = self._events.popleft()
            if event["level"] != "info":
                if not self._warnings:
                    self._window_ends = time.monotonic() + FLOOD_WINDOW
                kind = event.get("outcome") or event["event"]
                self._warnings[kind] += 1
                if self._warnings[kind] > FLOOD_LINES:
                    continue
            yield event
        if lost := self._dropped - self._reported:
            self._reported += lost
            yield _warning("log lines were dropped: the log is not read fast enough", count=lost)
        if closing:
            yield from self._summaries()

    def _summaries(self) -> Iterator[Event]:
        for kind, count in self._warnings.items():
            if count > FLOOD_LINES:
                yield _warning("more of the same warning were left out", kind=kind, count=count - FLOOD_LINES)
        self._warnings.clear()

    def _send(self, events: list[Event]) -> None:
        if self._journal:
            for event in events:
                self._journal.sendto(log_formats.as_journal(event), systemd.JOURNAL_SOCKET)
            return
        lines = memoryview(b"".join(map(self._format, events)))
        while lines:
            lines = lines[os.write(self._fd, lines) :]


def _warning(event: str, **fields: Any) -> Event:
    return {"event": event, "level": "warning", "timestamp": time.time(), **fields}
