"""The Unix user at the other end of a loopback connection, from Linux's sock_diag(7)."""

import asyncio
import pwd
import socket
import struct
import sys

from sidecar.containers.recent import Recent

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_EVERY_STATE = _NO_COOKIE = 0xFFFFFFFF
_STATE_OFFSET = 17
_UID_OFFSET = 80
_ESTABLISHED = 1


def peer_uid(peer: tuple[str, int], own: tuple[str, int]) -> int | None:
    """One exact lookup in the kernel's hash table, so its cost does not grow with the number of sockets."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in peer[0] else socket.AF_INET
    try:
        ends = socket.inet_pton(family, peer[0]), socket.inet_pton(family, own[0])
        query = (
            struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _EVERY_STATE)
            + struct.pack("!HH16s16s", peer[1], own[1], *ends)
            + struct.pack("=III", 0, _NO_COOKIE, _NO_COOKIE)
        )
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(struct.pack("=IHHII", 16 + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)
    except OSError:
        return None
    # A socket that has been closed no longer has an owner, and would pass for root's.
    if struct.unpack_from("=H", reply, 4)[0] != _SOCK_DIAG_BY_FAMILY or reply[_STATE_OFFSET] != _ESTABLISHED:
        return None
    return int(struct.unpack_from("=I", reply, _UID_OFFSET)[0])


class UserNames:
    """A name may come from a directory on the network, so it is looked up once, in a thread."""

    def __init__(self) -> None:
        self._lookups: Recent[int, asyncio.Task[str]] = Recent(1024)

    async def of(self, uid: int) -> str:
        if uid not in self._lookups:
            self._lookups.remember(uid, asyncio.create_task(asyncio.to_thread(_user_name, uid)))
        return await asyncio.shield(self._lookups[uid])


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OSError):
        return f"uid{uid}"
