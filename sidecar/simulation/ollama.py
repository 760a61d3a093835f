"""Ollama's HTTP API in front of the simulated GPU."""

import json
from contextlib import aclosing
from typing import Any

from aiohttp import web

from sidecar.protocol.models import parse_model
from sidecar.protocol.routes import MODEL_ROUTES, Kind, Route
from sidecar.simulation import answers
from sidecar.simulation.engine import Engine, Job, Profile

CHAT_MODEL, OTHER_MODEL, EMBEDDER = "qwen3:32b", "qwen3:8b", "nomic-embed-text:latest"
DEFAULT_TOKENS = 8


class SimulatedOllama:
    def __init__(self, profile: Profile) -> None:
        profile.small_models += (EMBEDDER,)
        self.engine = Engine(profile)
        self.models = [CHAT_MODEL, OTHER_MODEL, EMBEDDER]
        self.share_on_gpu = 1.0

    def application(self) -> web.Application:
        app = web.Application(client_max_size=0, handler_args={"handler_cancellation": True})
        app.router.add_route("*", "/{path:(?s:.*)}", self.handle)
        return app

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method == "POST" and (route := MODEL_ROUTES.get(request.path)):
            try:
                return await self._infer(request, route)
            except ConnectionError:  # the client left
                return web.Response(status=499)
        match request.path:
            case "/":
                return web.Response(text="Ollama is running")
            case "/api/version":
                return web.json_response({"version": "0.24.0"})
            case "/api/tags":
                return web.json_response({"models": [self._model(name) for name in self.models]})
            case "/api/ps":
                return web.json_response({"models": [self._model(name) for name in self.engine.runners]})
            case "/api/show":
                return web.json_response({"capabilities": ["completion"], "model_info": {}})
        return web.Response(status=404, text="404 page not found")

    def _model(self, name: str) -> dict[str, Any]:
        size = 20 << 30
        return {"name": name, "model": name, "digest": name, "size": size, "size_vram": int(size * self.share_on_gpu)}

    async def _infer(self, request: web.Request, route: Route) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
            job = job_for(route, body)
        except (ValueError, KeyError, TypeError, AttributeError):
            return web.json_response(route.api.error(400, "invalid request", ""), status=400)
        if job.model not in self.models:
            return web.json_response(route.api.error(404, f"model '{job.model}' not found", ""), status=404)

        shape, stream = answers.shape_of(route.name)(route.name, body, job), body.get("stream")
        if route.kind is Kind.EMBEDS or not (route.native if stream is None else stream):
            async for _ in self.engine.run(job, step=16):
                pass
            return web.json_response(shape.whole())

        response = web.StreamResponse(headers={"Content-Type": route.api.stream_type})
        async with aclosing(self.engine.run(job)) as tokens:
            index = 0
            async for _ in tokens:
                if not index:  # as in Ollama, nothing is sent before the first token
                    await response.prepare(request)
                await response.write((b"" if index else shape.opening()) + shape.piece(answers.word(index)))
                index += 1
        await response.write_eof(shape.closing())
        return response


def job_for(route: Route, body: dict[str, Any]) -> Job:
    options = body.get("options") or {}
    cap = body.get(route.cap) if route.cap else options.get("num_predict")
    prompt = "".join(json.dumps(body[field]).rstrip('"]') for field in route.prompt if field in body)
    tokens = 0 if route.kind is Kind.EMBEDS else max(cap or DEFAULT_TOKENS, 1)
    return Job(parse_model(body["model"]).name, prompt, tokens, options.get("num_ctx"))
