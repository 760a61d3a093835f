import socket

import pytest

from sidecar.config import values
from sidecar.service import listener

needs_ipv6 = pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="the kernel has no IPv6")


@pytest.mark.parametrize("listen", [":0", "0.0.0.0:0", "127.0.0.1:0", pytest.param("[::]:0", marks=needs_ipv6)])
def test_a_socket_that_takes_ipv4_is_reached_without_ipv6(listen):
    (sock,) = listener.bind(values.address(listen))
    with sock, socket.create_connection(listener.address_of(sock).reachable) as client:
        assert client.getpeername()[0] == "127.0.0.1"


@needs_ipv6
def test_a_socket_that_takes_only_ipv6_is_reached_through_that():
    with socket.create_server(("::", 0), family=socket.AF_INET6) as sock:
        assert listener.address_of(sock).reachable.host == "::1"
