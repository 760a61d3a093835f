"""A real Ollama is killed and started again under a full queue."""

import asyncio
import os
import signal

import aiohttp
import pytest

from tests.support.process import until, user
from tests.support.real_ollama import EMBEDDER, TERSE, RealOllama

WAITING = 200
MANY_NUMBERS = {"type": "array", "items": {"type": "integer"}, "minItems": 1000}
ENDLESS = {"model": TERSE, "prompt": "Count.", "format": MANY_NUMBERS, "options": {"num_predict": 4000}}


def embed(sidecar, index):
    return sidecar.send({"model": EMBEDDER, "input": "word " * (index % 10 + 1)}, "/api/embed", user(f"u{index % 7}"))


async def test_every_request_that_had_received_nothing_gets_its_answer_once(start, tmp_path):
    with RealOllama() as real, (tmp_path / "ollama.log").open("w") as log:
        sidecar = await start(upstream=real.url)
        await sidecar.post({"model": TERSE}, "/api/generate")  # loads it
        shortest = (await (await embed(sidecar, 0)).json())["prompt_eval_count"]
        stream = await sidecar.http.post("/api/generate", json=ENDLESS)
        os.killpg(real.process.pid, signal.SIGSTOP)  # so that nothing finishes while the queue fills
        requests = [embed(sidecar, index) for index in range(1 + WAITING)]
        await sidecar.reaches(2, WAITING)  # the stream, and one embedding that Ollama has been sent

        real.kill()
        await sidecar.logged("circuit breaker open")
        await asyncio.to_thread(real.start, log)
        responses = await asyncio.gather(*requests)

        def runs():
            return (tmp_path / "ollama.log").read_text().count('"/api/embed"')

        await until(lambda: runs() >= len(requests))

    assert runs() == len(requests)
    assert [response.status for response in responses] == [200] * len(requests)
    counts = [(await response.json())["prompt_eval_count"] for response in responses]
    assert counts == [shortest + index % 10 for index in range(len(requests))]  # each got its own answer
    with pytest.raises(aiohttp.ClientPayloadError):  # it had begun, so it is neither replayed nor passed off as whole
        await stream.read()
