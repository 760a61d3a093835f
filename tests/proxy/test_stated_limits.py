"""Past each stated limit the refusal is clear, with the sidecar's memory capped."""

import asyncio
import json

import pytest
import zstandard

from tests.support import needs, raw
from tests.support.process import chat, until, user
from tests.support.upstream import streams


@pytest.fixture
def capped(start):
    return lambda config="{}": start(config, wrapper=(needs.program("prlimit"), f"--data={500 << 20}"))


async def test_oversized_requests_are_refused_in_the_apis_shape(capped, ollama):
    sidecar = await capped()
    reader, _ = await raw.send(sidecar, raw.request(path="/v1/messages", length=10 << 30))
    assert b"413" in await reader.readuntil(b"\r\n\r\n")
    assert b'"type":"request_too_large"' in await reader.readuntil(b"}")

    async def endless():
        for _ in range(2000):
            yield bytes(1 << 20)

    async with sidecar.http.post("/api/chat", data=endless()) as response:
        assert response.status == 413
        assert "64 MB" in (await response.json())["error"]

    squeezer = zstandard.ZstdCompressor().compressobj()
    bomb = b"".join(squeezer.compress(bytes(1 << 20)) for _ in range(1000)) + squeezer.flush()
    assert (await sidecar.post(bomb, "/v1/responses", {"Content-Encoding": "zstd"})).status == 413
    nested = await sidecar.post(b'{"a":' + b"[" * (8 << 20))
    assert nested.status == 400
    assert "nested too deeply" in await nested.text()
    for headers in ({"X_Big": "x" * (33 << 10)}, {f"X_{n}": "1" for n in range(130)}):
        assert b" 400 " in await raw.exchange(sidecar, chat(), **headers)
    assert ollama.seen == []
    assert b"200 OK" in await raw.exchange(sidecar, chat(), X_Big="x" * (30 << 10), Connection="close, X-Big")


@pytest.mark.parametrize(
    "body",
    [
        lambda: b'{"MODEL":"qwen3:32b","x":[' + b"[]," * (20 << 20) + b"[]]}",
        lambda: b'{"model":"qwen3:32b","options":{"x":[' + b"[]," * (20 << 20) + b"[]]}}",
        lambda: b"{" + b"".join(b'"%x":0,' % n for n in range(4 << 20)) + b'"model":"qwen3:32b"}',
    ],
    ids=["odd", "options", "fields"],
)
async def test_a_body_of_millions_of_values_does_not_exhaust_memory(capped, ollama, body):
    sidecar = await capped()
    response = await sidecar.post(body())
    assert response.status == 413
    assert "values" in await response.text()
    assert (await sidecar.post()).status == 200


async def test_bytes_held_are_capped(capped, ollama):
    sidecar, go = await capped("queue: {slots: 1, maxBytes: 50MB}"), ollama.block()
    running, body = sidecar.send(), json.dumps(chat() | {"padding": "x" * (20 << 20)}).encode()
    await sidecar.reaches(1, 0)
    flood = [sidecar.send(body, headers=user("batch")) for _ in range(30)]
    await until(lambda: sum(task.done() for task in flood) >= 28, timeout=60)
    assert await sidecar.metric("sidecar_queue_bytes") <= 50 << 20
    go.set()
    assert {response.status for response in await asyncio.gather(running, *flood)} == {200, 503}


async def test_connections_past_the_limit_get_a_503(start):
    sidecar = await start("server: {maxConnections: 5}")
    idle = [await raw.send(sidecar, b"") for _ in range(5)]
    assert b"server.maxConnections" in await raw.exchange(sidecar, b"", "/api/tags", "GET")
    for _, writer in idle:
        writer.close()

    async def is_served():
        return b"200 OK" in await raw.exchange(sidecar, b"", "/api/tags", "GET")

    await until(is_served)


async def test_small_bodies_that_are_still_arriving_count_too_and_crowd_out_no_other_caller(capped):
    sidecar = await capped("queue: {maxBytes: 8MB}")
    before, unfinished = sidecar.memory(), raw.request(b" " * 400_000, length=400_001, X_User_ID="slow")
    connections = [await raw.send(sidecar, unfinished) for _ in range(300)]
    await until(lambda: every_surplus_is_refused(sidecar))
    assert sidecar.memory() - before < 50  # of the 114 MB that were sent

    request = raw.request(chat(text="x" * 400_000), X_User_ID="alice")
    reader, writer = await raw.send(sidecar, request)
    assert b"200 OK" in await reader.readline()
    for _, one in [*connections, (reader, writer)]:
        one.close()


async def every_surplus_is_refused(sidecar):
    return await sidecar.metric("sidecar_requests_total", outcome="queue_full") >= 280


async def test_bodies_on_their_way_to_the_cloud_count_too(capped, ollama):
    sidecar, ollama.always = await capped("queue: {maxBytes: 8MB}"), streams(then="hang")
    requests = [sidecar.send(chat(text="x" * (3 << 20), model="gpt-oss:120b-cloud")) for _ in range(2)]
    await until(lambda: ollama.inside == 2)
    assert (await sidecar.post(chat(text="x" * (3 << 20), model="gpt-oss:120b-cloud"))).status == 503
    for request in requests:
        request.cancel()
