"""systemd's three small protocols: sd_notify(3), sd_listen_fds(3) and the journal's native one."""

import os
import signal
import socket
import struct
import time
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain, repeat

JOURNAL_SOCKET = "/run/systemd/journal/socket"
_FIRST_FD = 3
_STORED = "clients"


def notify(*states: str) -> None:
    with suppress(OSError):
        _send(states, (), socket.MSG_DONTWAIT)


def notify_reloading() -> None:
    notify("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")


def holds_socket() -> bool:
    return os.environ.get("LISTEN_PID") == str(os.getpid())


def listening_sockets() -> list[socket.socket]:
    return [socket.socket(fileno=descriptor) for descriptor, name in _inherited() if name != _STORED]


def is_restart(stop_signal: int) -> bool:
    """The unit asks for a signal of its own at a restart. After a stop, systemd would throw away what it has stored."""
    return stop_signal == signal.SIGINT and holds_socket() and bool(os.environ.get("NOTIFY_SOCKET"))


def store(stored: socket.socket) -> None:
    # If systemd polled it, it would drop it as soon as its other end was closed.
    _send(("FDSTORE=1", f"FDNAME={_STORED}", "FDPOLL=0"), (stored.fileno(),))


def take_stored() -> socket.socket | None:
    for descriptor, name in _inherited():
        if name == _STORED:
            _send(("FDSTOREREMOVE=1", f"FDNAME={_STORED}"), ())
            return socket.socket(fileno=descriptor)
    return None


def _inherited() -> list[tuple[int, str]]:
    if not holds_socket():
        return []
    descriptors = range(_FIRST_FD, _FIRST_FD + int(os.environ.get("LISTEN_FDS", "0")))
    names = chain(os.environ.get("LISTEN_FDNAMES", "").split(":"), repeat(""))
    return list(zip(descriptors, names, strict=False))


def _send(states: Sequence[str], descriptors: Sequence[int], flags: int = 0) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            address = "\0" + path[1:] if path.startswith("@") else path
            manager.sendmsg(["\n".join(states).encode()], rights, flags, address)


def is_journal(fd: int) -> bool:
    stream = os.fstat(fd)
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


def journal_entry(fields: Mapping[str, object]) -> bytes:
    """Every value goes with its length, so that none can pass for another field."""
    values = ((name.upper().encode(), str(value).encode(errors="replace")) for name, value in fields.items())
    return b"".join(b"%b\n%b%b\n" % (name, struct.pack("<Q", len(value)), value) for name, value in values)
