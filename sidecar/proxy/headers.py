"""Which headers pass, and the ones that the sidecar adds."""

import time
from math import ceil

from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy, istr

from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Refusal

Headers = CIMultiDict[str]

_HOP_BY_HOP = tuple(
    map(
        istr,
        (
            "Connection",
            "Proxy-Connection",
            "Keep-Alive",
            "Proxy-Authenticate",
            "Proxy-Authorization",
            "TE",
            "Trailer",
            "Transfer-Encoding",
            "Upgrade",
        ),
    )
)
# Another server learns what the request says, and nothing of who sent it.
_FOR_STRANGERS = ("Content-Type", "Accept", "User-Agent", "anthropic-version", "anthropic-beta")
_EXPOSED = (
    "X-Queue-Depth, X-Queue-Wait-Ms, X-Queue-Estimated-Wait-Ms, X-Queue-Remaining-Ms, X-RateLimit-Limit, "
    "X-RateLimit-Remaining, X-RateLimit-Reset, x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, "
    "x-ratelimit-reset-tokens, X-Request-Id, X-Fallback-Model, Server-Timing, Retry-After, retry-after-ms, "
    "x-should-retry"
)
_ACCEPTED = "x-api-key, X-User-ID, X-Class-ID, X-Priority, X-Request-Id"
# aiohttp adds these if they are absent, so a mark holds their place until it has looked.
_DEFAULTED = (istr("Server"), istr("Content-Type"))
_ABSENT = "(absent)"


def end_to_end(headers: CIMultiDictProxy[str]) -> Headers:
    kept = headers.copy()
    for listed in headers.getall("Connection", ()):
        for name in listed.split(","):
            kept.popall(name.strip(), None)
    for name in _HOP_BY_HOP:
        kept.popall(name, None)
    return kept


def for_upstream(exchange: Exchange) -> Headers:
    headers = end_to_end(exchange.request.headers)
    host = headers.popone("Host", "")
    headers.popall("Expect", None)
    # Ollama lets a page call its own origin. It cannot see that once Host is replaced.
    if headers.get("Origin") in (f"http://{host}", f"https://{host}"):
        del headers["Origin"]
    if exchange.settings.auth.keys:
        for name in ("Authorization", "x-api-key", "Referer"):  # a page's address may hold /k/KEY/
            headers.popall(name, None)
    return headers


def for_stranger(exchange: Exchange) -> Headers:
    sent = exchange.request.headers
    return CIMultiDict((name, sent[name]) for name in _FOR_STRANGERS if name in sent)


def for_client(exchange: Exchange, headers: Headers, now: float) -> Headers:
    """Add the sidecar's headers to an answer's."""
    for name in _DEFAULTED:
        headers.setdefault(name, _ABSENT)
    if "Access-Control-Allow-Origin" in headers:
        headers.add("Access-Control-Expose-Headers", _EXPOSED)
        if allowed := headers.get("Access-Control-Allow-Headers"):
            headers["Access-Control-Allow-Headers"] = f"{allowed}, {_ACCEPTED}"
    if exchange.path_key and headers.get("Location", "").startswith("/"):
        headers["Location"] = f"/k/{exchange.path_key}{headers['Location']}"
    if not (ticket := exchange.ticket):
        return headers

    waited = str(round(exchange.waited(now) * 1000))
    headers["X-Request-Id"] = exchange.id
    headers["X-Queue-Depth"] = str(ticket.depth)
    headers["X-Queue-Wait-Ms"] = waited
    headers["X-Queue-Estimated-Wait-Ms"] = str(round(ticket.forecast * 1000))
    headers.add("Server-Timing", f"queue;dur={waited}")
    if exchange.ask.streams:
        headers["X-Accel-Buffering"] = "no"
    if exchange.fallback_from:
        headers["X-Fallback-Model"] = exchange.model
    if charge := exchange.bucket("requests"):
        headers["X-RateLimit-Limit"] = str(int(charge.limit.capacity))
        headers["X-RateLimit-Remaining"] = str(int(charge.remaining))
        headers["X-RateLimit-Reset"] = str(ceil(time.time() + max(0.0, charge.full_at - now)))
    if charge := exchange.bucket("tokens"):
        headers["x-ratelimit-limit-tokens"] = str(int(charge.limit.capacity))
        headers["x-ratelimit-remaining-tokens"] = str(int(charge.remaining))
        minutes, seconds = divmod(round(max(0.0, charge.full_at - now), 3), 60)
        headers["x-ratelimit-reset-tokens"] = f"{minutes:.0f}m{seconds:g}s".removeprefix("0m")
    return headers


def own(exchange: Exchange, content_type: str) -> Headers:
    """For an answer that the upstream had no part in."""
    headers = CIMultiDict({"Content-Type": content_type, "X-Request-Id": exchange.id})
    if exchange.readable_by:
        headers.update({"Access-Control-Allow-Origin": exchange.readable_by, "Vary": "Origin"})
    return headers


def for_refusal(exchange: Exchange, refusal: Refusal) -> Headers:
    headers = own(exchange, "application/json; charset=utf-8")
    if refusal.retry_after is not None:
        headers["Retry-After"] = str(ceil(refusal.retry_after))
        headers["retry-after-ms"] = str(ceil(refusal.retry_after * 1000))
    if refusal.final:
        headers["x-should-retry"] = "false"
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers


async def drop_defaults(request: web.Request, response: web.StreamResponse) -> None:
    for name in _DEFAULTED:
        if response.headers.get(name) == _ABSENT:
            del response.headers[name]
