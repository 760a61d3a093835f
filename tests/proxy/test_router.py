"""A router that kills a model to make room for another. tests/real/test_llama_server.py has the real one."""

import asyncio

import pytest
from aiohttp import web

from tests.support.process import chat, user

PATH = "/v1/chat/completions"


class Router:
    """It swaps in no time, and its list is out of date by the time it arrives."""

    def __init__(self, room, tells_room):
        self.room, self.tells_room = room, tells_room
        self.loaded = []  # the one that was asked for longest ago comes first
        self.running = []
        self.most_running = self.killed = 0

    async def handle(self, request):
        if request.path == "/props":
            return web.json_response({"max_instances": self.room}, status=200 if self.tells_room else 404)
        if request.method == "GET":
            data = [
                {"id": name, "status": {"value": "loaded" if name in self.loaded else "unloaded"}} for name in "abc"
            ]
            await asyncio.sleep(0.02)
            return web.json_response({"data": data})
        model = (await request.json())["model"]
        self.loaded = [*(name for name in self.loaded if name != model), model][-self.room :]
        self.killed += len(set(self.running) - set(self.loaded))
        self.running.append(model)
        self.most_running = max(self.most_running, len(set(self.running)))
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            await response.prepare(request)
            await response.write(b'data: {"choices":[]}\n\n')
            await asyncio.sleep(0.1)
        finally:
            self.running.remove(model)
        await response.write(b"data: [DONE]\n\n")
        return response


@pytest.mark.parametrize(("room", "tells_room"), [(1, True), (1, False), (2, True), (3, True)])
async def test_as_many_models_run_at_once_as_fit_and_none_is_killed(start, ollama, room, tells_room):
    router = Router(room, tells_room)
    ollama.simulate = router.handle
    sidecar = await start("queue: {maxTurn: 0.3}", upstream=f"{ollama.url}/v1")

    async def ask(model):
        return [(await sidecar.post(chat(model=model, stream=True), PATH, user(model))).status for _ in range(6)]

    assert await asyncio.gather(*map(ask, "abc")) == [[200] * 6] * 3
    assert (router.killed, router.most_running) == (0, room)
    assert await sidecar.metric("sidecar_slots") > 0
    async with sidecar.http.get("/metrics", headers=sidecar.admin) as response:
        assert "\nsidecar_model_on_gpu_ratio" not in await response.text()  # a 0 would set off an alert


async def test_models_that_are_never_idle_together_still_make_room(start, ollama):
    router = Router(2, tells_room=True)
    ollama.simulate = router.handle
    sidecar = await start("queue: {maxTurn: 0.3}", upstream=f"{ollama.url}/v1")

    async def flood(model, delay):
        await asyncio.sleep(delay)
        while True:
            await sidecar.post(chat(model=model, stream=True), PATH, user(model))

    floods = [asyncio.create_task(flood(model, n * 0.025)) for n, model in enumerate("abab")]
    await asyncio.sleep(1)
    try:
        before = len(ollama.seen)
        assert (await asyncio.wait_for(sidecar.post(chat(model="c", stream=True), PATH), 20)).status == 200
        assert len(ollama.seen) - before < 40
        assert router.killed == 0
    finally:
        for task in floods:
            task.cancel()
