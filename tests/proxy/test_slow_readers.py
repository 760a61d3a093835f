"""A client that reads slowly never keeps the GPU waiting. Here it reads nothing until the next caller is answered."""

import asyncio
import json
import socket
from contextlib import closing

from aiohttp import web

from sidecar.simulation.ollama import EMBEDDER
from tests.support import raw
from tests.support.process import chat, until, user
from tests.support.upstream import answers

EMBED = {"model": EMBEDDER, "input": "x"}
RECORD = b'{"message":{"content":"%b"},"done":false}\n' % (b"x" * 4000)
CLOSING = b'{"done":true,"prompt_eval_count":5,"eval_count":7}\n'


def sends_without_reading(sidecar, body, path):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    client.connect(("127.0.0.1", sidecar.port))
    client.sendall(raw.request(body, path, version="1.0", X_User_ID="slow"))
    return closing(client)


async def body_read_by(client):
    with client.makefile("rb") as reply:
        return (await asyncio.to_thread(reply.read)).partition(b"\r\n\r\n")[2]


def long_stream(records):
    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        for _ in range(records):
            await response.write(RECORD)
        await response.write_eof(CLOSING)
        return response

    return handler


async def test_an_answer_in_one_piece_frees_its_slot_and_is_counted_at_its_end(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    answer = json.dumps({"embeddings": [[0.123456] * 3_000_000], "prompt_eval_count": 5}).encode()
    ollama.script.append(answers(200, answer))
    with sends_without_reading(sidecar, EMBED, "/api/embed") as slow:
        await until(lambda: ollama.seen)
        assert (await sidecar.post(EMBED, "/api/embed", user("next"))).status == 200
        await asyncio.sleep(0.5)
        assert await body_read_by(slow) == answer

    line = await sidecar.logged(caller="slow")
    assert line["prompt_tokens"] == 5
    assert line["gpu_ms"] <= line["total_ms"] - 490


async def test_a_stream_is_read_ahead_and_reaches_its_client_whole(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    ollama.script.append(long_stream(8000))
    with sends_without_reading(sidecar, chat(stream=True), "/api/chat") as slow:
        await until(lambda: ollama.seen)
        assert (await sidecar.post(headers=user("next"))).status == 200
        assert await body_read_by(slow) == RECORD * 8000 + CLOSING
    assert (await sidecar.logged(caller="slow"))["output_tokens"] == 7


async def test_what_is_read_ahead_stays_within_max_bytes(start, ollama):
    sidecar = await start("{queue: {maxBytes: 4MB}, server: {clientTimeout: 1}}")
    ollama.script.append(long_stream(50_000))
    before = sidecar.memory("VmHWM")
    with sends_without_reading(sidecar, chat(stream=True), "/api/chat"):
        await sidecar.logged(outcome="client_stalled")
    assert sidecar.memory("VmHWM") - before < 30  # of 190 MB
