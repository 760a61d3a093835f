"""What is refused before a request's body is read: loops, foreign hosts and origins, and missing rights."""

import asyncio
import socket
import time
from contextlib import suppress
from urllib.parse import urlsplit

from sidecar.core.containers import Recent
from sidecar.protocol import hosts
from sidecar.protocol.routes import Kind
from sidecar.proxy.catalog import LOOK_TIMEOUT
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.identity import no_valid_key, printable
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream import Upstream

ORIGIN_MEMORY = 60.0


class Guard:
    def __init__(self, via: str, upstream: Upstream) -> None:
        self._via = via
        self._upstream = upstream
        self._own_name = socket.gethostname().lower()
        self._origins: Recent[str, tuple[float, int, str | None]] = Recent(256)

    async def check(self, exchange: Exchange) -> None:
        request, key, kind = exchange.request, exchange.caller.key, exchange.route.kind
        if any(self._via in via for via in request.headers.getall("Via", ())):
            message = f"the sidecar is pointed at itself through {self._upstream.url}; give it Ollama's address"
            raise Refusal(508, "loop", message, final=True)
        origin = request.headers.get("Origin", "")
        if origin and origin.partition("://")[2] != request.headers.get("Host"):
            if request.method == "OPTIONS":  # Ollama answers a preflight by its origin alone
                return
            await self._check_origin(exchange, origin)
        if not exchange.settings.auth.keys:
            self._check_host(exchange)  # with keys there is no need: a page that rebinds a name has none
        elif not key and kind is not Kind.OPEN:
            raise no_valid_key(request, exchange.path_key)
        elif key and kind is Kind.MANAGES and not key.manage_models:
            message = f"the key {key.name} may not change the server or use this path; that takes manageModels: true"
            raise Refusal(403, "forbidden", message)

    def _check_host(self, exchange: Exchange) -> None:
        host, allowed = exchange.request.headers.get("Host", ""), exchange.settings.server.allowed_hosts
        if hosts.is_allowed(host, (self._own_name, *allowed)):
            return
        name, own = hosts.host_name(host), exchange.request.get_extra_info("sockname")
        if not own or name != own[0].removeprefix("::ffff:"):
            message = f"the host name {printable(name)} is not allowed; add it to server.allowedHosts"
            raise Refusal(403, "forbidden", message)

    async def _check_origin(self, exchange: Exchange, origin: str) -> None:
        """Ollama alone knows which origins it allows, so it is asked, as a browser would ask."""
        expires, status, readable_by = self._origins.get(origin) or (0.0, 0, _if_local(origin))
        if expires < time.monotonic():
            with suppress(Refusal, TimeoutError):
                async with asyncio.timeout(LOOK_TIMEOUT):
                    preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                    answer, _ = await self._upstream.fetch("OPTIONS", "/api/chat", None, **preflight)
                status, readable_by = (
                    answer.response.status,
                    answer.response.headers.get("Access-Control-Allow-Origin"),
                )
                self._origins.remember(origin, (time.monotonic() + ORIGIN_MEMORY, status, readable_by))
        if status == 403:
            message = f"the origin {printable(origin)} is not allowed; add it to Ollama's OLLAMA_ORIGINS"
            raise Refusal(403, "forbidden", message)
        # A service that trusts any origin with a key, or a fallback, would let any page spend the sidecar's key.
        if not exchange.settings.auth.keys and not _if_local(origin):
            if self._upstream.has_our_key:
                raise Refusal(403, "forbidden", f"a page on {printable(origin)} needs a key; list one in auth.keys")
            if not status:
                message = f"the upstream cannot be asked whether it allows {printable(origin)}; try again later"
                raise Refusal(503, "upstream_away", message, 5.0)
        exchange.readable_by = readable_by


def _if_local(origin: str) -> str | None:
    """While Ollama cannot be asked: the origins that it always allows."""
    with suppress(ValueError):
        if origin.isascii() and urlsplit(origin).hostname in ("localhost", "127.0.0.1"):
            return origin
    return None
