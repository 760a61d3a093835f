"""An upstream that answers at once, so that only the proxy is measured. Argument: PORT.

The query shapes the answer: `chunks` streams that many, `gap` seconds apart, and `vectors` is an embedding's size.
"""

import asyncio
import json
import sys
from functools import cache

import uvloop
from aiohttp import web

from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation.answers import shape_of
from sidecar.simulation.engine import Job, Profile
from sidecar.simulation.ollama import CHAT_MODEL, SimulatedOllama

JOB = Job(CHAT_MODEL, "x" * 100, 8, load_seconds=1e-5, prompt_seconds=1e-5, output_seconds=1e-5)
OLLAMA = SimulatedOllama(Profile(1e9, 1e9, load_seconds=0, continues=True))


@cache
def whole(path, vectors):
    answer = shape_of(path)(path, {}, JOB).whole()
    return json.dumps(answer | {"embeddings": [[0.123456789] * 1024] * vectors} if vectors else answer).encode()


async def load_model(app):
    async for _ in OLLAMA.engine.run(Job(CHAT_MODEL)):
        pass


async def handle(request):
    if request.headers.get("User-Agent") == "ollama-sidecar":  # so the model is proved, and its streams are kept
        return await OLLAMA.handle(request)
    async for _ in request.content.iter_any():
        pass
    if request.path.startswith("/api/blobs/"):
        return web.Response(status=201)
    if request.path not in MODEL_ROUTES:
        return await OLLAMA.handle(request)
    if not (chunks := int(request.query.get("chunks", 0))):
        body = whole(request.path, int(request.query.get("vectors", 0)))
        return web.Response(body=body, content_type="application/json")
    shape, gap = shape_of(request.path)(request.path, {}, JOB), float(request.query.get("gap", 0))
    response = web.StreamResponse(headers={"Content-Type": MODEL_ROUTES[request.path].api.stream_type})
    await response.prepare(request)
    await response.write(shape.opening())
    piece = shape.piece("word ")
    for _ in range(chunks):
        await response.write(piece)
        await asyncio.sleep(gap)
    await response.write_eof(shape.closing())
    return response


if __name__ == "__main__":
    app = web.Application()
    app.on_startup.append(load_model)
    app.router.add_route("*", "/{path:.*}", handle)
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]), access_log=None, loop=uvloop.new_event_loop())
