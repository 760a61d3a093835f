"""Any number of sockets, each with the bytes that were read from it, packed into one file descriptor.

It is one end of a pair of Unix sockets. A file in memory, and then the sockets, wait in it as messages that nobody has
read yet. So systemd stores one descriptor, nothing touches the disk, and all of it is gone once it has been unpacked.
"""

import os
import socket
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from sidecar.protocol.fields import Body
from sidecar.proxy.inheritance import Inheritance

_MOST_IN_A_MESSAGE = 250  # Linux allows 253 descriptors


class Client(NamedTuple):
    descriptor: int
    inheritance: Inheritance | None = None  # None between two requests
    request: Sequence[Body] = ()  # in parts


class _Label(msgspec.Struct):
    """The next release reads it, so a field that is added needs a default."""

    inheritance: Inheritance | None
    size: int


def pack(clients: list[Client]) -> socket.socket:
    ours, parcel = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours, os.fdopen(os.memfd_create("requests"), "wb") as file:
        for client in clients:
            label = _Label(client.inheritance, sum(map(len, client.request)))
            file.writelines((msgspec.json.encode(label), b"\n", *client.request))
        file.seek(0)
        ours.setblocking(False)  # nobody reads before this process has ended
        descriptors = [file.fileno(), *(client.descriptor for client in clients)]
        for start in range(0, len(descriptors), _MOST_IN_A_MESSAGE):
            socket.send_fds(ours, [b"."], descriptors[start : start + _MOST_IN_A_MESSAGE])
    return parcel


def unpack(parcel: socket.socket) -> Iterator[Client]:
    descriptors: list[int] = []
    with parcel:
        while more := socket.recv_fds(parcel, 1, _MOST_IN_A_MESSAGE)[1]:
            descriptors += more
    if not descriptors:  # a process has unpacked it, and ended before it could tell systemd
        return
    with os.fdopen(descriptors[0], "rb") as file:
        for descriptor in descriptors[1:]:
            label = msgspec.json.decode(file.readline(), type=_Label)
            yield Client(descriptor, label.inheritance, (file.read(label.size),))
