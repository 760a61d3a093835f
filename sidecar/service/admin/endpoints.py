"""The paths that the sidecar answers itself."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from hmac import compare_digest

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.protocol.routes import MODEL_ROUTES, Kind
from sidecar.protocol.text import Json, digest
from sidecar.proxy.handler import Proxy
from sidecar.proxy.outbound import headers
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.admin import urls
from sidecar.service.admin.metrics import CONTENT_TYPE, LiveMetrics
from sidecar.service.admin.status import Status
from sidecar.service.recorder import Recorder
from sidecar.service.reload import Reloader

# Whoever asks for the queue needs the rights of a reader, and is told the wait of a chat.
_QUEUE_ROUTE = MODEL_ROUTES["/api/chat"]._replace(kind=Kind.READS)


@dataclass
class Endpoints:
    proxy: Proxy
    driver: SchedulerDriver
    status: Status
    metrics: LiveMetrics
    recorder: Recorder
    reloader: Reloader
    token_digest: str
    chores_status: Callable[[], Json]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/sidecar/health", self._health),
            web.get("/sidecar/ready", self._ready),
            web.get("/sidecar/queue", self._queue),
            web.get("/k/{key}/sidecar/queue", self._queue),
            web.get("/metrics", self._scrape),
            web.get(urls.STATUS, self._for_admin(self._overview)),
            web.delete(urls.REQUESTS + "/{id}", self._for_admin(self._cancel)),
            web.post(urls.RELOAD, self._for_admin(self._reload)),
        ]

    async def _health(self, http: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def _ready(self, http: web.Request) -> web.Response:
        """A model that fails does not make it unready, or a load balancer would keep the other models idle."""
        await self.proxy.health.poll()
        breaker = self.driver.views.snapshot(self.driver.clock()).breaker
        if self.proxy.exchanges.is_draining:
            return _json({"status": "stopping", "breaker": breaker}, 503)
        if not self.proxy.health.answers:
            return _json({"status": "upstream away", "breaker": breaker}, 503)
        return _json({"status": "ready", "breaker": breaker})

    async def _queue(self, http: web.Request) -> web.StreamResponse:
        asker = await self.proxy.identify(http, _QUEUE_ROUTE)
        try:
            await self.proxy.access.check(asker)
        except Refusal as refusal:
            return await self.proxy.replies.refuse(asker, refusal)
        body = msgspec.json.encode(await self.status.own_queue(asker))
        return web.Response(body=body, headers=headers.own(asker, "application/json"))

    async def _scrape(self, http: web.Request) -> web.StreamResponse:
        if not self.proxy.settings.admin.public_metrics and not self._is_admin(http):
            return _unauthorized()
        self.recorder.flush()
        return web.Response(body=self.metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    async def _overview(self, http: web.Request) -> web.Response:
        limit = http.query.get("limit", "")
        if limit and not (limit.isdecimal() and len(limit) < 10):
            return _json({"error": "limit must be a whole number"}, 400)
        self.recorder.flush()
        return _json(await self.status.overview(int(limit) if limit else None) | self.chores_status())

    async def _cancel(self, http: web.Request) -> web.Response:
        if self.proxy.exchanges.cancel(http.match_info["id"]):
            return _json({"cancelled": http.match_info["id"]})
        return _json({"error": "no request has that id; it may have ended"}, 404)

    async def _reload(self, http: web.Request) -> web.Response:
        problem = await asyncio.shield(self.reloader.reload())  # a client that leaves must not stop it half-way
        return _json({"error": problem}, 409) if problem else _json({"status": "in force"})

    def _for_admin(self, handler: Handler) -> Handler:
        async def guarded(http: web.Request) -> web.StreamResponse:
            return await handler(http) if self._is_admin(http) else _unauthorized()

        return guarded

    def _is_admin(self, http: web.Request) -> bool:
        sent = http.headers.get("Authorization", "").rpartition(" ")[2]
        return compare_digest(digest(sent), self.token_digest)


def _json(content: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(content), content_type="application/json")


def _unauthorized() -> web.Response:
    message = "send the admin token as 'Authorization: Bearer TOKEN'; it is in the state folder, or in admin.tokenEnv"
    response = _json({"error": message}, 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
