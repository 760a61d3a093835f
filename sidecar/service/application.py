"""The HTTP server's settings, and which handler gets which path."""

from collections.abc import Iterable
from typing import Any

from aiohttp import web

from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.proxy.handler import Proxy
from sidecar.proxy.inbound.body import defer_continue
from sidecar.proxy.outbound.headers import drop_defaults

CONNECTION_SETTINGS: dict[str, Any] = {
    "auto_decompress": False,
    "access_log": None,
    "keepalive_timeout": 120,  # longer than Go's 90 s, so that the client is the one to close
    "max_line_size": 32 << 10,
    "max_field_size": 32 << 10,
    "max_headers": 128,
}
HANDLER_ARGS = CONNECTION_SETTINGS | {"handler_cancellation": True}  # a client that leaves frees its place at once


def application(proxy: Proxy, own_routes: Iterable[web.RouteDef] = ()) -> web.Application:
    app = web.Application(handler_args=HANDLER_ARGS)
    app.add_routes(own_routes)
    for path in (*MODEL_ROUTES, "/{path:(?s:.*)}"):  # the last takes all; the others are only found faster
        app.router.add_route("*", path, proxy.handle, expect_handler=defer_continue)
    app.on_response_prepare.append(drop_defaults)
    return app
