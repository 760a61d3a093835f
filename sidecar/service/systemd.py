"""systemd's three small protocols: sd_notify(3), sd_listen_fds(3) and the journal's native one."""

import os
import socket
import struct
import time
from collections.abc import Mapping
from contextlib import suppress

JOURNAL_SOCKET = "/run/systemd/journal/socket"
_FIRST_FD = 3


def notify(*states: str) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            address = "\0" + path[1:] if path.startswith("@") else path
            manager.sendto("\n".join(states).encode(), socket.MSG_DONTWAIT, address)


def notify_reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def inherited_sockets() -> list[socket.socket]:
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return []
    return [socket.socket(fileno=_FIRST_FD + n) for n in range(int(os.environ.get("LISTEN_FDS", "0")))]


def is_journal(fd: int) -> bool:
    stream = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def journal_entry(fields: Mapping[str, object]) -> bytes:
    """Every value goes with its length, so that none can pass for another field."""
    values = ((name.upper().encode(), str(value).encode(errors="replace")) for name, value in fields.items())
    return b"".join(b"%b\n%b%b\n" % (name, struct.pack("<Q", len(value)), value) for name, value in values)
