"""An upstream's error that comes after the headers have gone out keeps what a client acts on."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.process import chat

TOO_LONG = {"type": "exceed_context_size_error", "code": "context_length_exceeded", "message": "a secret", "n_ctx": 8}
CODEX = {"User-Agent": "codex_exec/0.177.4"}


async def late_error(start, ollama, path, body, headers=None):
    """The record that the client gets. The upstream's body comes in two pieces."""
    go = asyncio.Event()

    async def fails(request):
        await go.wait()
        response = web.StreamResponse(status=400)
        await response.prepare(request)
        for piece in (body[:9], body[9:]):
            await response.write(piece)
            await asyncio.sleep(0.05)
        return response

    ollama.script.append(fails)
    sidecar = await start("queue: {keepAliveAfter: 0.05}")
    async with sidecar.http.post(path, json=chat(stream=True), headers=headers) as response:
        assert response.status == 200
        go.set()
        while b'"error":' not in (line := await response.content.readline()):
            pass
    assert (await sidecar.logged())["status"] == 400
    assert "secret" not in str(sidecar.log)
    return json.loads(line.removeprefix(b"data: "))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
async def test_it_keeps_its_type_and_code(start, ollama, path):
    record = await late_error(start, ollama, path, json.dumps({"error": TOO_LONG}).encode())
    assert TOO_LONG.items() <= record["error"].items()
    assert record.get("code") == (TOO_LONG["code"] if path == "/v1/responses" else None)


@pytest.mark.parametrize(("code", "read_as"), [(TOO_LONG["code"], TOO_LONG["code"]), (400, TOO_LONG["type"])])
async def test_codex_gets_it_as_a_failed_response_whose_code_is_text(start, ollama, code, read_as):
    body = json.dumps({"error": TOO_LONG | {"code": code}}).encode()
    record = await late_error(start, ollama, "/v1/responses", body, CODEX)
    assert record["type"] == "response.failed"
    assert (TOO_LONG | {"code": read_as}).items() <= record["response"]["error"].items()


async def test_on_chat_completions_codex_gets_the_usual_record(start, ollama):
    record = await late_error(start, ollama, "/v1/chat/completions", json.dumps({"error": TOO_LONG}).encode(), CODEX)
    assert TOO_LONG.items() <= record["error"].items()


async def test_on_ollamas_api_it_is_text_as_its_clients_expect(start, ollama):
    record = await late_error(start, ollama, "/api/chat", json.dumps({"error": TOO_LONG}).encode())
    assert record == {"error": "a secret"}


@pytest.mark.parametrize(
    ("body", "message"), [(b'{"error":"a secret"}', "a secret"), (b"<h1>Bad request</h1>", "the upstream answered 400")]
)
async def test_one_without_a_type_gets_that_of_its_status(start, ollama, body, message):
    error = (await late_error(start, ollama, "/v1/chat/completions", body))["error"]
    assert (error["type"], error["message"]) == ("invalid_request_error", message)
