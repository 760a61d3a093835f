"""Which requests are a visitor's own. A browser is another caller than the programs beside it."""

from sidecar.protocol.clients import came_through_proxy
from sidecar.proxy.exchange import Exchange


def owner_of(visit: Exchange) -> str | None:
    """None if all that is known of the visitor is a proxy's address, which everybody behind it shares."""
    has_proxys_address = visit.caller.address == (visit.http.remote or "").removeprefix("::ffff:")
    if not visit.caller.key and has_proxys_address and came_through_proxy(visit.http.headers):
        return None
    return visit.caller.owner
