"""A stream's chunks stay as the upstream cut them, and a stream that is garbled ends at once."""

import asyncio
import json

import aiohttp
import pytest

from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation.answers import shape_of
from sidecar.simulation.engine import Job
from sidecar.simulation.ollama import CHAT_MODEL
from tests.support import wire
from tests.support.process import chat
from tests.support.upstream import answers, streams

PATHS = ["/api/chat", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
STREAM = chat(stream=True) | {"input": "hello"}


def records_of(path, words="word"):
    shape, separator = shape_of(path)(path, {}, Job(CHAT_MODEL)), MODEL_ROUTES[path].api.separator
    stream = shape.opening() + shape.piece(words) * 3 + shape.closing()
    return [record + separator for record in stream.split(separator)[:-1]]


def framed(*chunks):
    return b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)


def writes(path, *packets):
    """Sends a stream's headers and then these bytes as they are, with a pause before each."""

    async def handler(request):
        head = f"HTTP/1.1 200 OK\r\nContent-Type: {MODEL_ROUTES[path].api.stream_type}\r\nTransfer-Encoding: chunked"
        request.transport.write(f"{head}\r\nConnection: close\r\n\r\n".encode())
        for packet in packets:
            await asyncio.sleep(0.05)
            request.transport.write(packet)
        await asyncio.Event().wait()

    return handler


async def chunks_through(sidecar, path):
    reader, writer = await wire.send(sidecar.url, "POST", path, json.dumps(STREAM).encode())
    try:
        await wire.read_head(reader)
        return await wire.read_chunks(reader)
    finally:
        writer.close()


async def start_continuing(start, ollama, config="{}"):
    ollama.profile.continues = True
    sidecar = await start(config)
    await sidecar.post(STREAM)
    await sidecar.logged("a model's answers can be paused")
    return sidecar


@pytest.mark.parametrize("can_be_paused", [True, False])
async def test_chunks_are_neither_merged_nor_split(start, ollama, can_be_paused):
    sidecar = await (start_continuing(start, ollama) if can_be_paused else start("queue: {preempt: false}"))
    for path in PATHS:
        records = records_of(path)
        for chunks in (records, [b"".join(records[:-1]), records[-1]] if path == "/api/chat" else [b"".join(records)]):
            stream = framed(*chunks, b"")
            for packets in ([stream], [stream[:20], stream[20:-20], stream[-20:]]):
                ollama.script.append(writes(path, *packets))
                assert await chunks_through(sidecar, path) == chunks, path


async def test_a_record_that_is_longer_than_any_buffer_stays_one_chunk(start, ollama):
    records = records_of("/api/chat", "x" * 900_000)
    ollama.script.append(writes("/api/chat", framed(*records, b"")))
    assert await chunks_through(await start(), "/api/chat") == records


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_a_continuation_has_one_record_in_each_chunk(start, ollama, path):
    sidecar = await start_continuing(start, ollama)
    shape, api = shape_of(path)(path, {}, Job(CHAT_MODEL)), MODEL_ROUTES[path].api
    ollama.script.append(streams(shape.opening() + shape.piece("w0 "), then="drop", content_type=api.stream_type))
    _, *rest = await chunks_through(sidecar, path)
    assert len(rest) >= 3
    assert {chunk.count(api.separator) for chunk in rest} == {1}


async def test_a_stream_whose_length_was_announced_is_not_continued(start, ollama):
    sidecar = await start_continuing(start, ollama)
    beginning = shape_of("/api/chat")("/api/chat", {}, Job(CHAT_MODEL)).piece("w0 ")
    ollama.script.append(answers(200, beginning, Content_Type="application/x-ndjson"))
    assert (await wire.exchange(sidecar.url, "POST", "/api/chat", json.dumps(STREAM).encode())).body == beginning
    assert len(ollama.seen) == 2  # with the one that set off the proof


async def test_garbled_framing_ends_a_stream_at_once_and_frees_its_slot(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    ollama.script.append(writes("/api/chat", framed(records_of("/api/chat")[0]), b"ZZ\r\n"))
    async with asyncio.timeout(20):
        with pytest.raises(aiohttp.ClientPayloadError):
            await sidecar.post(STREAM)
        assert (await sidecar.logged())["outcome"] == "upstream_failed"
        assert (await sidecar.post()).status == 200


async def test_framing_that_is_garbled_before_the_first_byte_is_retried(start, ollama):
    sidecar = await start()
    ollama.script.append(writes("/api/chat", b"ZZ\r\n"))
    async with asyncio.timeout(20):
        assert (await sidecar.post(STREAM)).status == 200
    assert len(ollama.seen) == 2


@pytest.mark.parametrize("record", [b"not JSON\n", b'{"message":5}\n'])
async def test_a_garbled_continuation_is_the_upstreams_failure(start, ollama, record):
    sidecar = await start_continuing(start, ollama)
    beginning = shape_of("/api/chat")("/api/chat", {}, Job(CHAT_MODEL)).piece("w0 ")
    counts_tokens = [ollama.simulate] * 2
    ollama.script += [streams(beginning, then="drop"), *counts_tokens, streams(record, then="hang")]
    async with sidecar.http.post("/api/chat", json=STREAM) as response:
        assert await response.content.readline() == beginning
        assert "cannot be read" in json.loads(await response.content.readline())["error"]
    assert await sidecar.logged(outcome="upstream_failed")
