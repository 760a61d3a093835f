"""The listening sockets."""

import socket

from sidecar.config.values import Address
from sidecar.service import systemd

BACKLOG = 4096


def bind(address: Address) -> list[socket.socket]:
    if inherited := systemd.listening_sockets():
        return inherited
    if address.host in ("", "::") and socket.has_dualstack_ipv6():
        return [socket.create_server(("::", address.port), family=socket.AF_INET6, dualstack_ipv6=True)]
    return [socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET)]


def address_of(sock: socket.socket) -> Address:
    """With no host if it takes both kinds of address, since a machine with IPv6 switched off has no ::1."""
    host, port = sock.getsockname()[:2]
    takes_both = host == "::" and not sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return Address("" if takes_both else host, port)
