"""The page's paths, and who may read each."""

from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.protocol.text import Json
from sidecar.proxy.refusal import Refusal
from sidecar.service.admin import urls
from sidecar.service.admin.endpoints import QUEUE_ROUTE, Endpoints, json_response
from sidecar.service.page.charts import charts
from sidecar.service.page.files import GUARDING_HEADERS, serve_file
from sidecar.service.page.reader import Reader
from sidecar.service.page.timeline import timeline
from sidecar.service.page.view import View
from sidecar.service.usage.file import UsageFile

# Only these, so that all viewers ask the same few questions.
TIMELINE_SECONDS = ("300", "3600", "21600", "86400")
CHART_DAYS = ("1", "7", "30")


class Page:
    def __init__(self, endpoints: Endpoints, usage_file: Path) -> None:
        self._endpoints = endpoints
        self._proxy = endpoints.proxy
        self._reader = Reader(usage_file)
        self._view = View(endpoints, self._reader)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sidecar", _add_slash),
            web.get("/sidecar/", serve_file),
            web.get("/sidecar/static/{name}", serve_file),
            web.get(urls.VIEW, _for_own_origin(self._now)),
            web.get("/sidecar/timeline", self._history(timeline, "seconds", TIMELINE_SECONDS)),
            web.get("/sidecar/totals", self._history(charts, "days", CHART_DAYS)),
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

    def _history(self, question: Callable[[UsageFile, int], Json], parameter: str, choices: tuple[str, ...]) -> Handler:
        async def answer(http: web.Request) -> web.Response:
            choice = http.query.get(parameter, "")
            if choice not in choices:
                return json_response({"error": f"{parameter}: expected one of {', '.join(choices)}"}, 400)
            found = await self._reader.read(question, int(choice))
            return json_response(found) if found else json_response({"error": "the usage file cannot be read"}, 503)

        return _for_own_origin(self._endpoints.for_admin(answer))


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
