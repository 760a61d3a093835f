"""The page's paths, and who may read each."""

from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.proxy.refusal import Refusal
from sidecar.service.admin import urls
from sidecar.service.admin.endpoints import QUEUE_ROUTE, Endpoints, json_response
from sidecar.service.page.files import GUARDING_HEADERS, serve_file
from sidecar.service.page.own_use import OwnUse
from sidecar.service.page.reader import Reader
from sidecar.service.page.view import View


class Page:
    def __init__(self, endpoints: Endpoints, usage_file: Path) -> None:
        self._endpoints = endpoints
        self._proxy = endpoints.proxy
        self._reader = Reader(usage_file)
        self._view = View(endpoints, OwnUse(self._reader))

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sidecar", _add_slash),
            web.get("/sidecar/", serve_file),
            web.get("/sidecar/static/{name}", serve_file),
            web.get(urls.VIEW, _for_own_origin(self._now)),
        ]

    async def _now(self, http: web.Request) -> web.StreamResponse:
        visit = await self._proxy.identify(http, QUEUE_ROUTE)
        if self._endpoints.is_admin(http):
            return json_response(await self._view.for_operator(visit))
        try:
            await self._proxy.access.check(visit)
        except Refusal as refusal:
            return await self._proxy.replies.refuse(visit, refusal)
        return json_response(await self._view.for_visitor(visit))


async def _add_slash(http: web.Request) -> web.Response:
    return web.Response(status=308, headers={"Location": "sidecar/"})  # relative, for a reverse proxy's sub-path


def _for_own_origin(handler: Handler) -> Handler:
    """Even for origins that Ollama allows. A browser sends no Origin with a GET from the page itself."""

    async def guarded(http: web.Request) -> web.StreamResponse:
        is_foreign = "Origin" in http.headers or http.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
        response = (
            json_response({"error": "only the page itself may ask this"}, 403) if is_foreign else await handler(http)
        )
        response.headers.update(GUARDING_HEADERS | {"Cache-Control": "no-store"})
        return response

    return guarded
