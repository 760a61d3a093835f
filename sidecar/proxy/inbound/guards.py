"""Applies the operator's guards. Only they, and a fallback, change what a client asked for."""

from functools import partial

from sidecar.config.rules import pins_for
from sidecar.protocol.fields import Body, decompress, with_model
from sidecar.protocol.guards import Pins, Rewritten, rewrite
from sidecar.protocol.peek import Options, RequestInfo, is_compressed, peek
from sidecar.protocol.routes import Route
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.inbound.body import Bodies
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.upstream.catalog import Catalog

_NO_PINS = Pins()


class Guards:
    def __init__(self, catalog: Catalog, bodies: Bodies) -> None:
        self._catalog = catalog
        self._bodies = bodies

    async def apply(self, exchange: Exchange) -> None:
        """A body that two parsers could read apart is also written anew, where much hangs on the model's name."""
        info = exchange.info
        route = exchange.route
        is_guarded = exchange.settings.guards and route.runs_model
        needs_plain_body = route.names_model and (exchange.caller.rights.model_lists or self._catalog.offers.is_router)
        if route.multipart or not (is_guarded or (needs_plain_body and not info.is_plain)):
            return
        if not info.has_fields and not info.is_plain:
            raise Refusal(400, Outcome.BAD_REQUEST, "the body is not a JSON object that names a model")
        await self._catalog.resolve(info.model)
        pins = self._pins(exchange, info.model)
        if info.only_unloads:
            _check_unload(exchange, pins)
            pins = _NO_PINS
        if pins == _NO_PINS and info.is_plain:
            return
        is_packed = is_compressed(route, exchange.http.headers.get("Content-Encoding", ""))
        work = partial(_guarded, route, exchange.body, is_packed, pins, self._cap(info.model))
        (exchange.body, changes), info = await self._bodies.work_on(exchange, work)
        exchange.info = self._catalog.offers.as_run(info)
        exchange.guarded += changes
        exchange.was_decompressed = is_packed

    async def for_fallback(self, exchange: Exchange, name: str, model: str) -> Body:
        """The same request for another model, under that one's guards too. `model` is the name's canonical form."""
        work = partial(_for_model, exchange.route, exchange.body, name, self._pins(exchange, model), self._cap(model))
        body, changes = await self._bodies.work_on(exchange, work)
        exchange.guarded = tuple(dict.fromkeys(exchange.guarded + changes))
        return body

    def options_for_fallback(self, exchange: Exchange, model: str) -> Options:
        num_ctx = self._pins(exchange, model).num_ctx if exchange.route.native else None
        options = exchange.info.options
        return tuple(sorted((dict(options) | {"num_ctx": num_ctx}).items())) if num_ctx else options

    def _pins(self, exchange: Exchange, model: str) -> Pins:
        """Copies and variants are loaded as one, so they have each other's value wherever they lack their own."""
        guards = exchange.settings.guards
        if not guards:
            return _NO_PINS
        own = pins_for(guards, (model,))
        shared = pins_for(guards, self._catalog.with_same_weights(model))
        return Pins(*(theirs if value is None else value for value, theirs in zip(own, shared, strict=True)))

    def _cap(self, model: str) -> int | None:
        variant = self._catalog.variant(model)
        return variant.cap if variant else None


def _check_unload(exchange: Exchange, pins: Pins) -> None:
    key = exchange.caller.key
    if pins.keep_alive and not (key and key.manage_models):
        message = f"a guard keeps {exchange.info.model} loaded; to unload it takes a key with manageModels: true"
        raise Refusal(403, Outcome.FORBIDDEN, message, is_final=True)


def _guarded(route: Route, body: Body, is_packed: bool, pins: Pins, cap: int | None) -> tuple[Rewritten, RequestInfo]:
    rewritten = rewrite(route, decompress(body) if is_packed else body, pins, cap)
    return rewritten, peek(route, rewritten.body)


def _for_model(route: Route, body: Body, name: str, pins: Pins, cap: int | None) -> Rewritten:
    body = with_model(body, name)
    return Rewritten(body, ()) if pins == _NO_PINS else rewrite(route, body, pins, cap)
