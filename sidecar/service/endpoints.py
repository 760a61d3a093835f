"""The paths that the sidecar answers itself."""

import asyncio
from collections.abc import Callable
from hmac import compare_digest
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.protocol.routes import MODEL_ROUTES, Kind
from sidecar.proxy import headers
from sidecar.proxy.handler import Proxy
from sidecar.proxy.identity import digest
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.relay import refuse
from sidecar.service import metrics, paths
from sidecar.service.recorder import Recorder
from sidecar.service.reload import Reloader
from sidecar.service.status import Status


class Endpoints:
    def __init__(
        self,
        proxy: Proxy,
        status: Status,
        meters: metrics.Metrics,
        recorder: Recorder,
        reloader: Reloader,
        token: str,
        extras: Callable[[], dict[str, Any]],
    ) -> None:
        self._proxy, self._status, self._metrics, self._extras = proxy, status, meters, extras
        self._recorder, self._reloader = recorder, reloader
        self._token_digest = digest(token)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sidecar/health", self._health),
            web.get("/sidecar/ready", self._ready),
            web.get("/sidecar/queue", self._queue),
            web.get("/k/{key}/sidecar/queue", self._queue),
            web.get("/metrics", self._scrape),
            web.get(paths.STATUS, self._for_admin(self._overview)),
            web.delete(paths.REQUESTS + "/{id}", self._for_admin(self._cancel)),
            web.post(paths.RELOAD, self._for_admin(self._reload)),
        ]

    async def _health(self, request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def _ready(self, request: web.Request) -> web.Response:
        proxy, breaker = self._proxy, self._proxy.gate.scheduler.breaker
        await proxy.catalog.look()
        # Once a probe is due we are ready for one: a load balancer would otherwise never send it.
        is_failing = breaker.open_for_all and proxy.gate.clock() < breaker.next_probe
        is_ready = proxy.catalog.answers and not is_failing and not proxy.is_draining
        state = "ready" if is_ready else "stopping" if proxy.is_draining else "upstream away"
        return _json({"status": state, "breaker": breaker.state}, 200 if is_ready else 503)

    async def _queue(self, request: web.Request) -> web.StreamResponse:
        asker = self._proxy.identify(request)
        asker.route = MODEL_ROUTES["/api/chat"]._replace(kind=Kind.READS)  # the forecast is for a chat
        try:
            await self._proxy.guard.check(asker)
        except Refusal as refusal:
            return await refuse(asker, refusal)
        body = msgspec.json.encode(await self._status.own_queue(asker))
        return web.Response(body=body, headers=headers.own(asker, "application/json"))

    async def _scrape(self, request: web.Request) -> web.StreamResponse:
        if not self._proxy.settings.admin.public_metrics and not self._is_admin(request):
            return _unauthorized()
        self._recorder.flush()
        return web.Response(body=self._metrics.render(), headers={"Content-Type": metrics.CONTENT_TYPE})

    async def _overview(self, request: web.Request) -> web.Response:
        limit = request.query.get("limit", "")
        if limit and not (limit.isdecimal() and len(limit) < 10):
            return _json({"error": "limit must be a whole number"}, 400)
        self._recorder.flush()
        return _json(await self._status.overview(int(limit) if limit else None) | self._extras())

    async def _cancel(self, request: web.Request) -> web.Response:
        if self._proxy.cancel(request.match_info["id"]):
            return _json({"cancelled": request.match_info["id"]})
        return _json({"error": "no request has that id; it may have ended"}, 404)

    async def _reload(self, request: web.Request) -> web.Response:
        problem = await asyncio.shield(self._reloader.reload())  # a client that leaves must not stop it half-way
        return _json({"error": problem}, 409) if problem else _json({"status": "in force"})

    def _for_admin(self, handler: Handler) -> Handler:
        async def guarded(request: web.Request) -> web.StreamResponse:
            return await handler(request) if self._is_admin(request) else _unauthorized()

        return guarded

    def _is_admin(self, request: web.Request) -> bool:
        sent = request.headers.get("Authorization", "").rpartition(" ")[2]
        return compare_digest(digest(sent), self._token_digest)


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(content), content_type="application/json")


def _unauthorized() -> web.Response:
    message = "send the admin token as 'Authorization: Bearer TOKEN'; it is in the state folder, or in admin.tokenEnv"
    response = _json({"error": message}, 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
