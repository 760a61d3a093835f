"""The headers that the sidecar adds to an answer."""

import re
import time
from math import ceil

from aiohttp import web
from multidict import CIMultiDict, istr

from sidecar.core.policy import REQUESTS
from sidecar.core.snapshot import BucketReading, TicketView
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream.headers import Headers

_EXPOSED = (
    "X-Queue-Depth, X-Queue-Wait-Ms, X-Queue-Estimated-Wait-Ms, X-Queue-Remaining-Ms, X-RateLimit-Limit, "
    "X-RateLimit-Remaining, X-RateLimit-Reset, x-ratelimit-limit-tokens, x-ratelimit-remaining-tokens, "
    "x-ratelimit-reset-tokens, X-Request-Id, X-Fallback-Model, Server-Timing, Retry-After, retry-after-ms, "
    "x-should-retry"
)
_HEADER_NAME = re.compile(r"[\w-]+", re.ASCII)
# aiohttp 3.14 adds these if they are absent, and has no switch for it. So a mark holds their place until it has looked.
_DEFAULTED = (istr("Server"), istr("Content-Type"))
_ABSENT = "(absent)"


def add_general(headers: Headers, exchange: Exchange) -> None:
    for name in _DEFAULTED:
        headers.setdefault(name, _ABSENT)
    if "Access-Control-Allow-Origin" in headers:
        headers.add("Access-Control-Expose-Headers", _EXPOSED)
        # An origin that is allowed may send any header: each SDK has its own, and Ollama lists only some.
        asked = _HEADER_NAME.findall(exchange.http.headers.get("Access-Control-Request-Headers", ""))
        if asked:
            headers["Access-Control-Allow-Headers"] = ", ".join(asked)
    if exchange.prefix.text and headers.get("Location", "").startswith("/"):
        headers["Location"] = exchange.prefix.text + headers["Location"]


def add_queue(headers: Headers, exchange: Exchange, ticket: TicketView, now: float) -> None:
    waited = str(round(ticket.wait.total * 1000))
    headers["X-Request-Id"] = exchange.id
    headers["X-Queue-Depth"] = str(ticket.depth)
    headers["X-Queue-Wait-Ms"] = waited
    if ticket.forecast is not None:
        headers["X-Queue-Estimated-Wait-Ms"] = str(round(ticket.forecast * 1000))
    headers.add("Server-Timing", f"queue;dur={waited}")
    if exchange.info.streams:
        headers["X-Accel-Buffering"] = "no"
    for bucket in ticket.buckets:
        _add_bucket(headers, bucket, max(0.0, bucket.full_at - now))


def _add_bucket(headers: Headers, bucket: BucketReading, full_in: float) -> None:
    if bucket.limit.unit == REQUESTS:
        headers["X-RateLimit-Limit"] = str(int(bucket.limit.capacity))
        headers["X-RateLimit-Remaining"] = str(int(bucket.remaining))
        headers["X-RateLimit-Reset"] = str(ceil(time.time() + full_in))
    else:
        minutes, seconds = divmod(round(full_in, 3), 60)
        headers["x-ratelimit-limit-tokens"] = str(int(bucket.limit.capacity))
        headers["x-ratelimit-remaining-tokens"] = str(int(bucket.remaining))
        headers["x-ratelimit-reset-tokens"] = f"{minutes:.0f}m{seconds:g}s".removeprefix("0m")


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
    if refusal.is_final:
        headers["x-should-retry"] = "false"
    if refusal.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return headers


async def drop_defaults(http: web.Request, response: web.StreamResponse) -> None:
    for name in _DEFAULTED:
        if response.headers.get(name) == _ABSENT:
            del response.headers[name]
