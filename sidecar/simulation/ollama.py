"""Ollama's HTTP API in front of the simulated GPU."""

import json
from contextlib import aclosing
from typing import NamedTuple

from aiohttp import web

from sidecar.protocol.models import parse_model
from sidecar.protocol.routes import OLLAMA_MODEL_ROUTES, Kind, Route
from sidecar.protocol.text import Json, digest
from sidecar.simulation import answers
from sidecar.simulation.engine import Engine, Job, Profile

CHAT_MODEL = "qwen3:32b"
OTHER_MODEL = "qwen3:8b"
EMBEDDER = "nomic-embed-text:latest"
DEFAULT_TOKENS = 8


class Modelfile(NamedTuple):
    weights: str  # the name of the model that they came with
    num_ctx: int | None = None


class SimulatedOllama:
    def __init__(self, profile: Profile) -> None:
        profile.small_models += (EMBEDDER,)
        self.engine = Engine(profile)
        self.models = {name: Modelfile(name) for name in (CHAT_MODEL, OTHER_MODEL, EMBEDDER)}
        self.tokens_in_a_chunk = 1
        self.share_on_gpu = 1.0

    def application(self) -> web.Application:
        app = web.Application(client_max_size=0, handler_args={"handler_cancellation": True})
        app.router.add_route("*", "/{path:(?s:.*)}", self.handle)
        return app

    async def handle(self, request: web.Request) -> web.StreamResponse:
        if request.method == "POST" and (route := OLLAMA_MODEL_ROUTES.get(request.path)):
            try:
                return await self._infer(request, route)
            except ConnectionError:  # the client left
                return web.Response(status=499)
        match request.path:
            case "/":
                return web.Response(text="Ollama is running")
            case "/api/version":
                return web.json_response({"version": "0.33.0" if self.engine.profile.has_llama_server else "0.24.0"})
            case "/api/tags":
                return web.json_response({"models": [self._model(name) for name in self.models]})
            case "/v1/models":
                models = [{"id": name, "object": "model", "created": 0, "owned_by": "library"} for name in self.models]
                return web.json_response({"object": "list", "data": models})
            case "/api/ps":
                loaded = self.engine.listed().items()
                models = [self._model(name) | {"context_length": runner.context} for name, runner in loaded]
                return web.json_response({"models": models})
            case "/api/show":
                asked = json.loads(await request.read())
                return self._show(parse_model(asked.get("model") or asked.get("name", "")).name)
        return web.Response(status=404, text="404 page not found")

    def job_for(self, route: Route, body: Json) -> Job | None:
        """None if there is no such model."""
        modelfile = self.models.get(parse_model(body["model"]).name)
        if not modelfile:
            return None
        options = (body.get("options") if route.native else None) or {}
        cap = body.get(route.cap) if route.cap else options.get("num_predict")
        asked, said = _without_answer(route, body)
        prompt = "".join(json.dumps(asked[field]).rstrip('"]') for field in ("tools", *route.prompt) if field in body)
        tokens = 0 if route.kind is Kind.EMBEDS else max(cap or DEFAULT_TOKENS - said, 1)
        unloads = route.native and body.get("keep_alive") == 0
        return Job(modelfile.weights, prompt, tokens, options.get("num_ctx") or modelfile.num_ctx, unloads, said)

    def _model(self, name: str) -> Json:
        size = 20 << 30
        sizes = {"size": size, "size_vram": int(size * self.share_on_gpu)}
        return {"name": name, "model": name, "digest": digest(repr(self.models[name])), **sizes}

    def _show(self, name: str) -> web.Response:
        if name not in self.models:
            return web.json_response({"error": f"model '{name}' not found"}, status=404)
        weights, num_ctx = self.models[name]
        files = {
            "modelfile": f"FROM /blobs/sha256-{digest(weights)}",
            "parameters": f"num_ctx {num_ctx}" * bool(num_ctx),
        }
        return web.json_response({"capabilities": ["completion"], "model_info": {}, **files})

    def _rendered(self, messages: list[Json]) -> str:
        turns = "".join(f"<end><{message['role']}>{message['content']}" for message in messages)
        is_open = self.engine.profile.continues and messages[-1:] and messages[-1]["role"] == "assistant"
        return turns if is_open else f"{turns}<end><assistant>"

    async def _infer(self, request: web.Request, route: Route) -> web.StreamResponse:
        try:
            body = json.loads(await request.read())
            job = self.job_for(route, body)
        except (ValueError, KeyError, TypeError, AttributeError):
            return _error(route, 400, "invalid request")
        if not job:
            return _error(route, 404, f"model '{body['model']}' not found")

        if body.get("_debug_render_only"):
            return web.json_response({"_debug_info": {"rendered_template": self._rendered(body.get("messages", []))}})

        shape = answers.shape_of(route.name)(route.name, body, job)
        stream = body.get("stream")
        if route.kind is Kind.EMBEDS or not (route.native if stream is None else stream):
            async for _ in self.engine.run(job, step=max(16, self.tokens_in_a_chunk)):
                pass
            return web.json_response(shape.whole())

        response = web.StreamResponse(headers={"Content-Type": route.api.stream_type})
        async with aclosing(self.engine.run(job, self.tokens_in_a_chunk)) as chunks:
            sent = 0
            async for tokens in chunks:
                if not sent:  # as in Ollama, nothing is sent before the first token
                    await response.prepare(request)
                words = answers.text(tokens, job.said + sent)
                await response.write((b"" if sent else shape.opening()) + shape.piece(words))
                sent += tokens
        await response.write_eof(shape.closing())
        return response


def _error(route: Route, status: int, message: str) -> web.Response:
    return web.json_response(route.api.error(status, {"message": message}, ""), status=status)


def _without_answer(route: Route, body: Json) -> tuple[Json, int]:
    """The request without any beginning of the answer at its end, and the tokens of that."""
    name = route.prompt[-1] if route.prompt else ""
    match body.get(name):
        case str(prompt):
            prompt, said = answers.split_answer(prompt)
            return body | {name: prompt}, said
        case [*earlier, {"role": "assistant", "content": str(content)}] if answers.split_answer(content)[1]:
            return body | {name: earlier}, answers.split_answer(content)[1]
    return body, 0
