"""Streams that report no usage are still charged, and only a true ending counts as one."""

import json

import aiohttp
import pytest

from sidecar.protocol.apis import OPENAI
from sidecar.protocol.meter import Meter
from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation.answers import shape_of
from sidecar.simulation.engine import Job
from sidecar.simulation.ollama import CHAT_MODEL
from tests.support.process import chat
from tests.support.upstream import streams

DONE = b"data: [DONE]\n\n"


def chunk(delta, reason=None):
    choice = {"index": 0, "delta": {"role": "assistant", "content": "", **delta}, "finish_reason": reason}
    return b"data: %b\n\n" % json.dumps({"id": "chatcmpl-1", "choices": [choice]}, separators=(",", ":")).encode()


def tool_call(arguments):
    function = {"name": "write_file", "arguments": arguments}
    return chunk({"tool_calls": [{"id": "call_12345678", "index": 0, "type": "function", "function": function}]})


def estimate(stream, piece):
    meter = Meter(OPENAI, streamed=True)
    for start in range(0, len(stream), piece):
        meter.feed(stream[start : start + piece])
    return meter.usage(True, 1, True).output_tokens


async def test_an_openai_stream_that_did_not_ask_for_usage_is_charged_and_gets_none(start, ollama):
    sidecar, body = await start(), json.dumps(chat(20, stream=True)).encode()
    assert b"usage" not in (await (await sidecar.post(body, "/v1/chat/completions")).text()).encode()
    assert ollama.seen[0].body == body
    line = await sidecar.logged()
    assert line["output_tokens"] == 20
    assert line["tokens_estimated"]
    assert line["prompt_tokens"] > 0


@pytest.mark.parametrize("path", ["/api/chat", "/v1/chat/completions", "/v1/messages"])
async def test_a_stream_that_is_cut_is_charged_for_what_it_sent(start, ollama, path):
    shape, api = shape_of(path)(path, {}, Job(CHAT_MODEL)), MODEL_ROUTES[path].api
    ollama.script.append(streams(shape.opening() + shape.piece("word") * 5, then="drop", content_type=api.stream_type))
    sidecar = await start()
    with pytest.raises(aiohttp.ClientPayloadError):
        await sidecar.post(chat(stream=True), path)
    line = await sidecar.logged()
    assert line["output_tokens"] == 5
    assert line["tokens_estimated"]


@pytest.mark.parametrize(
    ("path", "record"),
    [
        ("/api/chat", b'{"message":{"tool_calls":[{"function":{"arguments":{"done":true}}}]},"done":false}\n'),
        ("/v1/messages", b'event: content_block_delta\ndata: {"delta":{"text":"message_stop"}}\n\n'),
        ("/v1/responses", b'event: response.output_text.delta\ndata: {"delta":"response.completed"}\n\n'),
    ],
)
async def test_what_a_model_writes_does_not_pass_for_the_end_of_its_stream(start, ollama, path, record):
    ollama.script.append(streams(record, content_type=MODEL_ROUTES[path].api.stream_type))
    sidecar = await start()
    with pytest.raises(aiohttp.ClientPayloadError):
        await sidecar.post(chat(stream=True), path)
    assert (await sidecar.logged())["outcome"] == "upstream_failed"


def test_a_tool_call_in_one_record_is_charged_by_its_length_wherever_chunks_split():
    stream = chunk({"content": "word"}) * 10 + tool_call("word" * 21_000) * 2 + chunk({}, "tool_calls") + DONE
    estimates = {estimate(stream, piece) for piece in (1, 7, 4096, 65_537, len(stream))}
    assert len(estimates) == 1
    assert estimates.pop() == pytest.approx(42_000, rel=0.1)


def test_a_tool_call_sent_token_by_token_is_charged_by_its_records():
    piece = chunk({"tool_calls": [{"index": 0, "function": {"arguments": "word"}}]})
    assert estimate(piece * 1000 + chunk({}, "tool_calls") + DONE, 4096) == 1000


def test_a_stream_with_crlf_line_ends_is_counted():
    stream = chunk({"content": "word"}) * 10 + chunk({}, "stop") + DONE
    assert estimate(stream.replace(b"\n", b"\r\n"), 4096) == 10
