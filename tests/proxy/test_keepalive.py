"""What a waiting client is sent, byte by byte, and what it is never sent."""

import asyncio
import json

import pytest
from aiohttp import web

from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.proxy.upstream.client import next_chunk
from sidecar.simulation.answers import shape_of, text
from sidecar.simulation.engine import Job
from sidecar.simulation.ollama import CHAT_MODEL
from tests.support import wire
from tests.support.process import chat

AFTER = 0.05
KEEP_ALIVE = f"queue: {{keepAliveAfter: {AFTER}}}"
NODE = {"User-Agent": "ollama-js/0.6.4 (x64 linux Node.js/v20.20.2)"}
RESPONSE = {"model": CHAT_MODEL, "input": "hello", "stream": True, "max_output_tokens": 3}


async def held(sidecar, ollama, body, path="/api/chat", headers=None, pieces=3):
    """The early response, the first records that it is sent while the upstream is silent, and then the rest."""
    go = ollama.block()
    response = await sidecar.http.post(path, json=body, headers=headers)
    early = [await next_chunk(response) for _ in range(pieces)]
    go.set()
    return response, early, await response.content.read()


async def test_a_queued_stream_gets_its_headers_with_the_forecast(start, ollama):
    sidecar, _ = await start(f"queue: {{slots: 1, keepAliveAfter: {AFTER}}}"), ollama.block()
    blocker = sidecar.send(chat(tokens=3000))
    await sidecar.reaches(1, 0)
    async with sidecar.http.post("/api/chat", json=chat(stream=True), headers={"Origin": "http://localhost"}) as early:
        assert early.status == 200
        assert early.content_type == "application/x-ndjson"
        assert int(early.headers["X-Queue-Remaining-Ms"]) > 0
        assert early.headers["X-Accel-Buffering"] == "no"
        assert early.headers.getall("Access-Control-Allow-Origin") == ["http://localhost"]
        await sidecar.reaches(1, 1)
    blocker.cancel()


async def test_filler_goes_on_while_the_model_loads_and_the_load_is_not_aborted(start, ollama):
    _, early, _ = await held(await start(KEEP_ALIVE), ollama, chat(stream=True), pieces=10)
    assert len(early) == 10
    assert [seen.hung_up for seen in ollama.seen] == [False]


async def test_a_reader_that_counts_only_json_records_is_kept_and_gets_the_same_text(start, ollama):
    """As OpenClaw does."""
    _, early, rest = await held(await start(KEEP_ALIVE), ollama, chat(stream=True))
    records = [json.loads(line) for line in (*early, *rest.splitlines())]
    assert "".join(record["message"]["content"] for record in records) == text(3)
    assert [record["done"] for record in records] == [False] * (len(records) - 1) + [True]


@pytest.mark.parametrize(
    ("headers", "filler"),
    [
        ({"User-Agent": "codex_cli_rs/0.98.0"}, b'data: {"type":"keepalive"}\n\n'),  # it counts only parsed events
        ({"originator": "codex_vscode"}, b'data: {"type":"keepalive"}\n\n'),
        ({"User-Agent": "OpenAI/Python 3.77.0"}, b": keepalive\n"),  # it rejects any before response.created
    ],
)
async def test_only_codex_gets_events_as_filler(start, ollama, headers, filler):
    _, early, rest = await held(await start(KEEP_ALIVE), ollama, RESPONSE, "/v1/responses", headers)
    assert early == [filler] * 3
    assert rest.replace(filler, b"").startswith(b"event: response.created\n")


def pauses(*pieces, **headers):
    """Sends the pieces, and is silent for several intervals after each."""

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": MODEL_ROUTES[request.path].api.stream_type} | headers)
        await response.prepare(request)
        for piece in pieces:
            await response.write(piece)
            await asyncio.sleep(6 * AFTER)
        return response

    return handler


@pytest.mark.parametrize("preempt", ["true", "false"])
@pytest.mark.parametrize(
    ("path", "mark"),
    [
        ("/api/chat", b'"content":""},"done":false}\n'),
        ("/v1/chat/completions", b": keepalive\n"),
        ("/v1/messages", b'"ping"}\n\n'),
    ],
)
async def test_silence_is_filled_between_records_but_not_inside_one_nor_after_the_last(
    start, ollama, path, mark, preempt
):
    shape = shape_of(path)(path, {}, Job(CHAT_MODEL))
    first, second, closing = shape.opening() + shape.piece("one"), shape.piece("two"), shape.closing()
    ollama.always = pauses(first, second[:-1], second[-1:] + closing)
    sidecar = await start(f"queue: {{keepAliveAfter: {AFTER}, preempt: {preempt}}}")
    stream = await (await sidecar.http.post(path, json=chat(stream=True))).read()
    assert stream.endswith(second + closing)
    assert stream.partition(first)[2].removesuffix(second + closing).endswith(mark)


async def test_no_blank_line_closes_an_event_without_data(start, ollama):
    """openai-go before 3.43 parses the data of every event as JSON."""
    _, early, rest = await held(await start(KEEP_ALIVE), ollama, chat(stream=True), "/v1/chat/completions")
    events = b"".join((*early, rest)).split(b"\n\n")[:-1]
    assert events[0].startswith(b": keepalive\n")
    assert all(event.rpartition(b"\n")[2].startswith(b"data: ") for event in events)


@pytest.mark.parametrize("headers", [{"Content-Length": "29"}, {"Content-Encoding": "br"}, {"Content-Type": "text/x"}])
async def test_an_answer_that_a_filler_would_spoil_gets_none(start, ollama, headers):
    records = b'{"done":false}\n', b'{"done":true}\n'
    ollama.always = pauses(*records, **headers)
    sidecar = await start(KEEP_ALIVE)
    unlisted = json.dumps(chat(stream=True, model="unlisted")).encode()  # so that no headers go early
    assert (await wire.exchange(sidecar.url, "POST", "/api/chat", unlisted)).body == b"".join(records)


async def first_status(sidecar, ollama, body, headers=None, version="1.1", path="/api/chat", silence=6 * AFTER):
    """The first status, interim or final, when the upstream is silent at first."""

    async def slow(request):
        await asyncio.sleep(silence)
        return await ollama.simulate(request)

    ollama.always = slow
    reader, writer = await wire.send(sidecar.url, "POST", path, json.dumps(body).encode(), headers, version)
    status, fields = await wire.read_head(reader)
    writer.close()
    return "early 200" if "x-queue-remaining-ms" in fields else status


async def test_only_a_directly_connected_node_gets_an_interim_status(start, ollama):
    sidecar = await start(KEEP_ALIVE)
    for headers in (NODE, {"User-Agent": "node"}, {"User-Agent": "OpenAI/JS 6.49.0", "X-Stainless-Runtime": "node"}):
        assert await first_status(sidecar, ollama, chat(), headers, silence=30) == 102, headers
    assert await first_status(sidecar, ollama, chat(), NODE, version="1.0") == 200
    for headers in (
        {},
        {"User-Agent": "python-requests/2.32.3"},
        {"User-Agent": "claude-cli/2.1.0", "X-Stainless-Runtime": "node"},
        NODE | {"X-Forwarded-For": "127.0.0.1"},
        NODE | {"Via": "1.1 proxy"},
        NODE | {"Forwarded": "for=127.0.0.1"},
    ):
        assert await first_status(sidecar, ollama, chat(), headers) == 200, headers

    behind_a_quiet_proxy = await start(KEEP_ALIVE + "\nserver: {trustedProxies: [127.0.0.1]}")
    assert await first_status(behind_a_quiet_proxy, ollama, chat(), NODE) == 200


async def test_headers_go_early_only_to_a_stream_whose_model_exists(start, ollama):
    sidecar = await start(KEEP_ALIVE)
    assert await first_status(sidecar, ollama, chat(stream=True), silence=30) == "early 200"
    assert await first_status(sidecar, ollama, chat(stream=True), version="1.0", silence=30) == "early 200"
    assert await first_status(sidecar, ollama, chat(stream=True, model="absent")) == 404


async def test_a_request_that_only_loads_a_model_gets_no_filler_before_its_one_object(start, ollama):
    sidecar = await start(KEEP_ALIVE)
    assert await first_status(sidecar, ollama, {"model": CHAT_MODEL}, path="/api/generate") == 200
