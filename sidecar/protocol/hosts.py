"""Hosts as headers write them, and Ollama's rule for Host, which keeps web pages from reaching it by DNS rebinding.

The upstream is sent its own name as Host, so the rule has to be applied here.
"""

from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_LOCAL_NETWORKS = [
    ip_network(network)
    for network in ("127.0.0.0/8", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "0.0.0.0/32", "::/127", "fc00::/7")
]
_LOCAL_NAMES = ("", "localhost", "*.localhost", "*.local", "*.internal")


def host_name(header: str) -> str:
    """A Host header without its port."""
    header = header.lower()
    return header[1:].partition("]")[0] if header.startswith("[") else header.partition(":")[0]


def parse_address(text: str) -> IPv4Address | IPv6Address | None:
    """As proxies write one: bare, with a port, in brackets, with a zone, or as IPv4 within IPv6."""
    is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    try:
        address = ip_address((text if is_bare_ipv6 else host_name(text)).partition("%")[0])
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


@lru_cache(maxsize=256)
def is_allowed(header: str, also: tuple[str, ...]) -> bool:
    name = host_name(header)
    if any(fnmatchcase(name, pattern) for pattern in (*_LOCAL_NAMES, *also)):
        return True
    try:
        address = ip_address(name)
    except ValueError:
        return False
    return any(address in network for network in _LOCAL_NETWORKS)
