"""What is refused before a request's body is read: loops, foreign hosts and origins, and missing rights."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from sidecar.containers.recent import Recent
from sidecar.protocol import hosts
from sidecar.protocol.routes import Kind
from sidecar.protocol.text import printable
from sidecar.proxy.caller import has_tried_key, no_valid_key
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.upstream.client import QUERY_TIMEOUT, Upstream
from sidecar.proxy.upstream.headers import has_passed

ORIGIN_MEMORY = 60.0


class _Verdict(NamedTuple):
    """The upstream's on one web origin."""

    status: int | None  # None if it could not be asked
    readable_by: str | None
    expires: float = 0.0


class Access:
    def __init__(self, upstream: Upstream, clock: Callable[[], float]) -> None:
        self.is_closed = False  # while no configuration says who may be served
        self._upstream = upstream
        self._clock = clock
        self._own_name = socket.gethostname().lower()
        self._verdicts: Recent[str, _Verdict] = Recent(256)

    async def check(self, exchange: Exchange) -> None:
        if self.is_closed:
            message = "the sidecar's configuration has a fault; `sudo ollama-sidecar status` on the server names it"
            raise Refusal(503, Outcome.INTERNAL_ERROR, message, 30.0)
        headers = exchange.http.headers
        if has_passed(headers, self._upstream.via):
            message = f"the sidecar is pointed at itself through {self._upstream.url}; give it Ollama's address"
            raise Refusal(508, Outcome.LOOP, message, is_final=True)
        origin = headers.get("Origin", "")
        if origin and origin.partition("://")[2] != headers.get("Host"):
            if exchange.http.method == "OPTIONS":  # Ollama answers a preflight by its origin alone
                return
            await self._check_origin(exchange, origin)
        if exchange.settings.auth.reads_keys:
            _check_key(exchange)
        if _is_served_without_key(exchange):  # a page that rebinds a name has no key
            self._check_host(exchange)
        if exchange.route.kind is Kind.MANAGES:
            check_management(exchange)

    def _check_host(self, exchange: Exchange) -> None:
        host = exchange.http.headers.get("Host", "")
        if hosts.is_allowed(host, (self._own_name, *exchange.settings.server.allowed_hosts)):
            return
        name = hosts.host_name(host)
        own_address = exchange.http.get_extra_info("sockname")
        if not own_address or name != own_address[0].removeprefix("::ffff:"):
            variable = "SIDECAR_ALLOWED_HOSTS if that is set"
            message = f"the host name {printable(name)} is not allowed; add it to server.allowedHosts, or to {variable}"
            raise Refusal(403, Outcome.FORBIDDEN, message)

    async def _check_origin(self, exchange: Exchange, origin: str) -> None:
        verdict = await self._verdict(origin)
        if verdict.status == 403:
            message = f"the origin {printable(origin)} is not allowed; add it to Ollama's OLLAMA_ORIGINS"
            raise Refusal(403, Outcome.FORBIDDEN, message)
        # A service that trusts any origin with a key, or a fallback, would let any page spend the sidecar's key.
        if _is_served_without_key(exchange) and not _is_local(origin):
            if self._upstream.has_our_key:
                message = f"a page on {printable(origin)} needs a key; list one in auth.keys"
                raise Refusal(403, Outcome.FORBIDDEN, message)
            if verdict.status is None:
                message = f"the upstream cannot be asked whether it allows {printable(origin)}; try again later"
                raise Refusal(503, Outcome.UPSTREAM_AWAY, message, 5.0)
        exchange.readable_by = verdict.readable_by

    async def _verdict(self, origin: str) -> _Verdict:
        """Ollama alone knows which origins it allows, so it is asked, as a browser would ask."""
        known = self._verdicts.get(origin)
        if known and self._clock() < known.expires:
            return known
        with suppress(Refusal, TimeoutError):
            async with asyncio.timeout(QUERY_TIMEOUT):
                preflight = {"Origin": origin, "Access-Control-Request-Method": "POST"}
                response, _ = await self._upstream.fetch("OPTIONS", "/api/chat", None, **preflight)
            readable_by = response.headers.get("Access-Control-Allow-Origin")
            known = self._verdicts.remember(
                origin, _Verdict(response.status, readable_by, self._clock() + ORIGIN_MEMORY)
            )
        return known or _Verdict(None, origin if _is_local(origin) else None)


def _is_served_without_key(exchange: Exchange) -> bool:
    return not exchange.caller.key and not exchange.settings.auth.needs_key


def _check_key(exchange: Exchange) -> None:
    if exchange.caller.key or exchange.route.kind is Kind.OPEN:
        return
    if exchange.settings.auth.required or has_tried_key(exchange.http.headers, exchange.prefix.key):
        raise no_valid_key(exchange.http.headers, exchange.prefix.key)


def check_management(exchange: Exchange) -> None:
    key = exchange.caller.key
    is_ordinary = exchange.settings.auth.keys and not (key and key.manage_models)
    if not exchange.route.is_known and (is_ordinary or exchange.caller.rights.model_lists):
        message = "the sidecar does not know this path, and it is not open to you; check the client's base URL"
        raise Refusal(404, Outcome.UNKNOWN_PATH, message, is_final=True)
    if is_ordinary:
        who = f"the key {key.name}" if key else "a caller without a key"
        message = f"{who} may not change the server; that takes a key with manageModels: true"
        raise Refusal(403, Outcome.FORBIDDEN, message)


def _is_local(origin: str) -> bool:
    """Ollama always allows these."""
    try:
        return origin.isascii() and urlsplit(origin).hostname in ("localhost", "127.0.0.1")
    except ValueError:
        return False
