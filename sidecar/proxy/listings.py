"""Answers about models that the sidecar writes itself.

A caller with a list of models is shown only those. And while the upstream is away, the questions that clients ask
before they send a request are answered from what was last seen, so that the request can come and wait.
"""

import msgspec
from aiohttp import web

from sidecar.config.rights import Rights
from sidecar.protocol.models import parse_model
from sidecar.proxy.exchange import Ending, Exchange
from sidecar.proxy.outbound import headers
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.upstream.catalog import Catalog
from sidecar.proxy.upstream.client import Answer, Upstream
from sidecar.proxy.upstream.headers import Headers, end_to_end

_JSON = "application/json; charset=utf-8"
_LISTS = (("models", "name"), ("data", "id"))  # in Ollama's and OpenAI's answers, with the field that names an item
_ANSWERED_WHILE_AWAY = ("/api/version", "/api/tags", "/v1/models")


class Listings:
    def __init__(self, upstream: Upstream, catalog: Catalog) -> None:
        self._upstream = upstream
        self._catalog = catalog

    async def filtered(self, exchange: Exchange, answer: Answer) -> web.Response:
        fields = end_to_end(answer.response.headers)
        fields.popall("Content-Length", None)
        return _reply(exchange, await self._upstream.read(answer), fields, None)

    def last_seen(self, exchange: Exchange) -> web.Response | None:
        name = exchange.route.name
        method = exchange.http.method
        seen = self._upstream.last_seen
        detail = "the upstream is away, so this is what was last seen"
        # The ollama command shows no message if its heartbeat fails, but does for its next request.
        if name == "/" and (method == "HEAD" or (method == "GET" and ("/api/version", "") in seen)):
            return _reply(exchange, b"Ollama is running", headers.own(exchange, "text/plain; charset=utf-8"), detail)
        body = None
        if name in _ANSWERED_WHILE_AWAY and method in ("GET", "HEAD"):
            body = seen.get((name, ""))
        elif name == "/api/show" and method == "POST":
            body = seen.get((name, self._catalog.digest(exchange.info.model)))
        return _reply(exchange, body, headers.own(exchange, _JSON), detail) if body else None


def needs_filter(exchange: Exchange) -> bool:
    return exchange.route.lists_models and bool(exchange.caller.rights.model_lists)


def _reply(exchange: Exchange, body: bytes, fields: Headers, detail: str | None) -> web.Response:
    if body and needs_filter(exchange):
        body = _only_allowed(body, exchange.caller.rights)
    headers.add_general(fields, exchange)
    exchange.reply.ending = Ending(200, Outcome.OK, detail)
    return web.Response(body=body, headers=fields)


def _only_allowed(body: bytes, rights: Rights) -> bytes:
    try:
        listing = msgspec.json.decode(body, type=dict)
        for field, label in _LISTS:
            if listing.get(field):
                listing[field] = [item for item in listing[field] if rights.allows(parse_model(item[label]).full)]
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Refusal(502, Outcome.UPSTREAM_FAILED, "the upstream's list of models cannot be read") from None
    return msgspec.json.encode(listing)
