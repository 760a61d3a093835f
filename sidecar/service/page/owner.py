"""Whose a request is, as far as the page goes. A browser is another caller than the programs beside it."""

from typing import NamedTuple

from sidecar.protocol.clients import came_through_proxy
from sidecar.proxy.caller import Caller
from sidecar.proxy.exchange import Exchange


class Owner(NamedTuple):
    """A key with all its users. Without a key, an address, and on loopback a Unix user."""

    name: str
    has_key: bool

    def has_id(self, caller_id: str) -> bool:
        return caller_id == self.name or caller_id.startswith(f"{self.name}/")


def owner_of(caller: Caller) -> Owner:
    return Owner(caller.key.name, True) if caller.key else Owner(caller.source.rpartition("/")[0], False)


def owner_of_visit(visit: Exchange) -> Owner | None:
    """None if all that is known of the visitor is a proxy's address, which everybody behind it shares."""
    has_proxys_address = visit.caller.address == (visit.http.remote or "").removeprefix("::ffff:")
    if not visit.caller.key and has_proxys_address and came_through_proxy(visit.http.headers):
        return None
    return owner_of(visit.caller)
