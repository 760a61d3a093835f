"""The paths that the sidecar answers itself."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from hmac import compare_digest
from math import inf
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from sidecar.config import values
from sidecar.protocol import prefixes
from sidecar.protocol.routes import MODEL_ROUTES, Kind
from sidecar.protocol.text import Json, digest
from sidecar.proxy.handler import Proxy
from sidecar.proxy.outbound import headers
from sidecar.proxy.pauses import Selection
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.admin import urls
from sidecar.service.admin.metrics import CONTENT_TYPE, LiveMetrics
from sidecar.service.admin.pausing import Pausing
from sidecar.service.admin.status import Status
from sidecar.service.recorder import Recorder
from sidecar.service.reload import Reloader

T = TypeVar("T")

# Whoever asks for the queue needs the rights of a reader, and is told the wait of a chat.
QUEUE_ROUTE = MODEL_ROUTES["/api/chat"]._replace(kind=Kind.READS)


@dataclass
class Endpoints:
    proxy: Proxy
    driver: SchedulerDriver
    status: Status
    metrics: LiveMetrics
    recorder: Recorder
    reloader: Reloader
    pausing: Pausing
    token_digest: str
    chores_status: Callable[[], Json]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(urls.HEALTH, self._health),
            web.get("/sidecar/ready", self._ready),
            web.get("/sidecar/queue", self._queue),
            web.get(f"/{{prefix:{prefixes.AFTER_FIRST_SLASH}}}/sidecar/queue", self._queue),
            web.get("/metrics", self._scrape),
            web.get(urls.STATUS, self.for_admin(self._overview)),
            web.delete(urls.REQUESTS + "/{id}", self.for_admin(self._cancel)),
            web.delete(urls.REQUESTS, self.for_admin(self._cancel_callers)),
            web.get(urls.PAUSES, self.for_admin(self._pauses)),
            web.put(urls.PAUSES, self.for_admin(self._pause)),
            web.delete(urls.PAUSES, self.for_admin(self._resume)),
            web.post(urls.RELOAD, self.for_admin(self._reload)),
        ]

    async def _health(self, http: web.Request) -> web.Response:
        return json_response({"status": "ok"})

    async def _ready(self, http: web.Request) -> web.Response:
        """A model that fails does not make it unready, or a load balancer would keep the other models idle."""
        await self.proxy.health.poll()
        breaker = self.driver.views.snapshot(self.driver.clock()).breaker
        if self.proxy.drain.has_begun:
            self.proxy.drain.return_to_balancer(http.remote)
            return json_response({"status": "stopping", "breaker": breaker}, 503)
        if self.proxy.access.is_closed:
            return json_response({"status": "configuration refused", "breaker": breaker}, 503)
        if not self.proxy.health.answers:
            return json_response({"status": "upstream away", "breaker": breaker}, 503)
        return json_response({"status": "ready", "breaker": breaker})

    async def _queue(self, http: web.Request) -> web.StreamResponse:
        asker = await self.proxy.identify(http, QUEUE_ROUTE)
        try:
            await self.proxy.access.check(asker)
        except Refusal as refusal:
            return await self.proxy.replies.refuse(asker, refusal)
        body = msgspec.json.encode(await self.status.own_queue(asker))
        return web.Response(body=body, headers=headers.own(asker, "application/json"))

    async def _scrape(self, http: web.Request) -> web.StreamResponse:
        if not self.proxy.settings.admin.public_metrics and not self.is_admin(http):
            return _unauthorized()
        self.recorder.flush()
        return web.Response(body=self.metrics.render(), headers={"Content-Type": CONTENT_TYPE})

    async def _overview(self, http: web.Request) -> web.Response:
        limit = http.query.get("limit", "")
        if limit and not (limit.isdecimal() and len(limit) < 10):
            return json_response({"error": "limit must be a whole number"}, 400)
        self.recorder.flush()
        overview = await self.status.overview(int(limit) if limit else None, "fold" in http.query)
        return json_response(overview | {"pauses": await self.pausing.rows()} | self.chores_status())

    async def _cancel(self, http: web.Request) -> web.Response:
        if self.proxy.exchanges.cancel(http.match_info["id"]):
            return json_response({"cancelled": http.match_info["id"]})
        return json_response({"error": "no request has that id; it may have ended"}, 404)

    async def _cancel_callers(self, http: web.Request) -> web.Response:
        return json_response({"cancelled": await self.proxy.exchanges.cancel_callers(_selection(http))})

    async def _pauses(self, http: web.Request) -> web.Response:
        return json_response({"pauses": await self.pausing.rows(), "problem": self.pausing.problem})

    async def _pause(self, http: web.Request) -> web.Response:
        seconds = _parameter(http, "for", values.positive_duration) if "for" in http.query else inf
        await self.pausing.pause(_selection(http), seconds)
        return await self._pauses(http)

    async def _resume(self, http: web.Request) -> web.Response:
        return json_response(await self.pausing.resume(_selection(http)) | {"problem": self.pausing.problem})

    async def _reload(self, http: web.Request) -> web.Response:
        problem = await self.reloader.reload()
        return json_response({"error": problem}, 409) if problem else json_response({"status": "in force"})

    def for_admin(self, handler: Handler) -> Handler:
        async def guarded(http: web.Request) -> web.StreamResponse:
            if not self.is_admin(http):
                return _unauthorized()
            return await asyncio.shield(handler(http))  # a client that leaves must not stop it half-way

        return guarded

    def is_admin(self, http: web.Request) -> bool:
        sent = http.headers.get("Authorization", "").rpartition(" ")[2]
        return compare_digest(digest(sent), self.token_digest)


def _selection(http: web.Request) -> Selection:
    text = _parameter(http, "caller", values.caller_pattern)
    return Selection(text, "*" in text and "exact" not in http.query)


def _parameter(http: web.Request, name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(http.query.get(name, ""))
    except ValueError as expected:
        error = msgspec.json.encode({"error": f"{name}: expected {expected}"})
        raise web.HTTPBadRequest(text=error.decode(), content_type="application/json") from None


def json_response(content: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(content), content_type="application/json")


def _unauthorized() -> web.Response:
    message = "send the admin token as 'Authorization: Bearer TOKEN'; it is in the state folder, or in admin.tokenEnv"
    response = json_response({"error": message}, 401)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response
