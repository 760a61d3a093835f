import asyncio
import gzip
import hashlib
import json
import re
from pathlib import Path

import pytest
from aiohttp import web

from sidecar.simulation.answers import text
from tests.support import needs, raw
from tests.support.process import chat, command, until
from tests.support.upstream import answers, streams

OURS = re.compile("x-queue-|x-ratelimit-|x-request-id|server-timing|x-accel-buffering", re.IGNORECASE)
FIRST, LAST = b'{"done":false}\n', b'{"done":true}\n'


async def test_a_request_and_its_answer_pass_unchanged(start, ollama):
    sidecar, packed = await start(), gzip.compress(b"an answer")
    ollama.script.append(answers(201, packed, Content_Encoding="gzip", Set_Cookie="a=b", Keep_Alive="1", Server="s"))
    body = b'{ "model" : "qwen3:32b", "n": 1.50 } junk'
    sent = {"Authorization": "Bearer ollama", "Content_Encoding": "gzip", "X_Hop": "1", "Connection": "close, X-Hop"}

    head, _, received = (await raw.exchange(sidecar, body, "/api%2Fchat?a=%2f+b&a", **sent)).partition(b"\r\n\r\n")

    (first,) = ollama.seen
    assert first.target == "/api%2Fchat?a=%2f+b&a"
    assert first.body == body
    assert received == packed
    assert set(first.headers) == {"Host", "Content-Length", "Authorization", "Content-Encoding", "Via"}
    status, *lines = head.decode().split("\r\n")
    names = {line.partition(":")[0] for line in lines if not OURS.match(line)}
    assert status == "HTTP/1.1 201 Created"
    assert names == {"Content-Type", "Content-Encoding", "Content-Length", "Set-Cookie", "Server", "Date", "Connection"}


async def test_redirects_heads_and_odd_targets_are_passed_on_and_not_followed(start, ollama):
    sidecar = await start()
    ollama.script.append(answers(307, b"", Location="/api/chat"))
    assert b"307 Temporary Redirect" in await raw.exchange(sidecar, chat(), "/api/moved")
    assert (await raw.exchange(sidecar, b"", "/", "HEAD")).endswith(b"\r\n\r\n")
    assert b"w0 w1 w2" in await raw.exchange(sidecar, chat(), "http://elsewhere.invalid/api/chat")
    assert b"404 page not found" in await raw.exchange(sidecar, b"", "/a%0Ab", "GET")
    assert [seen.target for seen in ollama.seen] == ["/api/moved", "/", "/api/chat", "/a%0Ab"]


async def test_each_chunk_is_passed_on_as_it_comes(start, ollama):
    sidecar, has_first = await start(), asyncio.Event()

    async def withholding(request):
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        await response.write(FIRST)
        await has_first.wait()
        await response.write(LAST)
        return response

    ollama.script.append(withholding)
    async with sidecar.http.post("/api/chat", json=chat(stream=True)) as response:
        assert await response.content.readline() == FIRST
        has_first.set()
        assert await response.read() == LAST
        assert response.headers["X-Accel-Buffering"] == "no"


async def test_an_http_1_0_client_gets_the_end_of_its_stream(start):
    received = await raw.exchange(await start(), chat(stream=True), version="1.0", Connection="keep-alive")
    assert json.loads(received.splitlines()[-1])["done"]


async def test_only_what_runs_on_this_gpu_waits(start, ollama):
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    running = sidecar.send()
    await sidecar.reaches(1, 0)
    ollama.always = answers()
    for method, path, body in [
        ("GET", "/api/tags", None),
        ("GET", "/api/ps", None),
        ("GET", "/v1/models", None),
        ("OPTIONS", "/api/chat", None),
        ("POST", "/api/show", chat()),
        ("POST", "/api/pull", chat()),
        ("DELETE", "/api/delete", chat()),
        ("POST", "/api/generate", {"model": "qwen3:32b", "keep_alive": 0}),
        ("POST", "/api/chat", chat(model="gpt-oss:120b-cloud")),
    ]:
        async with sidecar.http.request(method, path, json=body) as response:
            assert response.status == 200
            assert "X-Queue-Depth" not in response.headers
            assert ollama.seen[-1].body == (json.dumps(body).encode() if body else b"")
    go.set()
    assert (await running).status == 200


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory use from /proc")
async def test_a_blob_streams_through_in_flat_memory(start, ollama):
    sidecar, block = await start(), bytes(1 << 20)

    async def count(request):
        return web.json_response(sum([len(chunk) async for chunk in request.content.iter_any()]))

    async def blob():
        for _ in range(300):
            yield block

    ollama.script.append(count)
    before = sidecar.memory("VmHWM")
    async with sidecar.http.post("/api/blobs/sha256:0", data=blob()) as response:
        assert await response.json() == 300 << 20
    assert sidecar.memory("VmHWM") - before < 20


async def test_a_20_mb_chat_passes_unchanged(start, ollama):
    body = json.dumps(chat() | {"images": [hashlib.sha256(b"").hexdigest() * (20 << 14)]}).encode()
    response = await (await start()).post(body)
    assert (await response.json())["message"]["content"] == text(3)
    assert ollama.seen[0].body == body


@pytest.mark.parametrize(
    ("path", "upstream", "last_line"),
    [
        ("/api/chat", streams(FIRST, then="drop"), b'{"error":"the upstream stopped'),
        ("/api/chat", streams(FIRST, b'{"hal', then="drop"), b'{"error":"the upstream stopped'),
        ("/api/chat", streams(FIRST), b'{"error":"the upstream stopped'),
        (
            "/v1/chat/completions",
            streams(b'data: {"finish_reason":null}\n\n', content_type="text/event-stream"),
            b'data: {"error":{',
        ),
        (
            "/v1/messages",
            streams(b"event: content_block_delta\ndata: {}\n\n", content_type="text/event-stream"),
            b'data: {"type":"error"',
        ),
        ("/api/chat", streams(b'{"hal', then="drop", content_type="application/json"), b'{"hal'),
    ],
)
async def test_an_upstream_that_fails_mid_answer_never_looks_finished(start, ollama, path, upstream, last_line):
    sidecar = await start()
    ollama.script.append(upstream)
    reader, _ = await raw.send(sidecar, raw.request(chat(stream=True), path))
    received = await reader.read()

    assert not received.endswith(b"0\r\n\r\n")
    assert received.strip().splitlines()[-1].startswith(last_line)
    assert (await sidecar.logged(outcome="upstream_failed"))["status"] == 502
    assert (await sidecar.post()).status == 200


async def test_a_compressed_stream_is_not_taken_for_a_cut_one(start, ollama):
    ollama.script.append(
        answers(200, gzip.compress(LAST), Content_Type="application/x-ndjson", Content_Encoding="gzip")
    )
    assert await (await (await start()).post(chat(stream=True))).read() == LAST


async def test_the_upstreams_own_error_record_is_left_alone(start, ollama):
    ollama.script.append(streams(FIRST, b'{"error":"out of memory"}\n'))
    response = await (await start()).post(chat(stream=True))
    assert await response.read() == FIRST + b'{"error":"out of memory"}\n'


async def test_an_upstream_that_is_down_gives_a_502_that_names_it(start):
    address = f"127.0.0.1:{needs.free_port()}"
    sidecar = await start("upstream: {outageWait: 0}", upstream=address)
    for response in (await sidecar.http.get("/api/tags"), await sidecar.post(), await sidecar.post()):
        assert response.status == 502
        assert address in (await response.json())["error"]
    assert (await sidecar.http.get("/sidecar/health")).status == 200


async def test_a_sidecar_pointed_at_itself_says_so(start):
    port = needs.free_port()
    code, _, error = await command("serve", "--listen", port, "--upstream", f"localhost:{port}")
    assert code == 2
    assert "pointed at itself" in error

    other = await start(upstream=f"127.0.0.1:{port}")
    response = await (await start(upstream=other.url, listen=str(port))).post()
    assert response.status == 508
    assert "pointed at itself" in await response.text()


async def test_hosts_are_checked_as_ollama_checks_them(start, ollama):
    sidecar = await start("server: {allowedHosts: [GPU.example.test]}")
    refused = await sidecar.post(headers={"Host": "evil.test"})
    assert refused.status == 403
    assert "server.allowedHosts" in await refused.text()
    assert ollama.seen == []

    same_origin = {"Host": "gpu.example.test:80", "Origin": "http://gpu.example.test:80"}
    assert (await sidecar.post(headers=same_origin)).status == 200
    assert ollama.seen[0].headers["Host"] == f"127.0.0.1:{ollama.port}"
    assert "Origin" not in ollama.seen[0].headers


async def test_browsers_can_read_our_headers_and_errors_from_allowed_origins_only(start, ollama):
    sidecar = await start("rateLimiting: {global: {rate: 0.001, whenEmpty: reject}}")
    origin = "http://localhost:3000"
    ollama.script.append(answers(Access_Control_Allow_Origin=origin))
    for status in (200, 429):
        response = await sidecar.post(headers={"Origin": origin})
        assert response.status == status
        assert response.headers.getall("Access-Control-Allow-Origin") == [origin]
        exposed = response.headers["Access-Control-Expose-Headers"].lower().split(", ")
        assert {name.lower() for name in response.headers if OURS.match(name) or "etry" in name} <= set(exposed)

    foreign = await sidecar.post(headers={"Origin": "https://evil.test"})
    assert foreign.status == 403
    assert "Access-Control-Allow-Origin" not in foreign.headers
    assert len(ollama.seen) == 1


async def test_there_is_no_hidden_queue_in_front_of_the_upstream(start, ollama):
    sidecar, ollama.always = await start(), streams(then="hang")
    pulls = [sidecar.send(path="/api/pull") for _ in range(150)]
    await until(lambda: ollama.inside == 150)
    for pull in pulls:
        pull.cancel()


async def test_one_callers_cookie_never_reaches_anothers_request(start, ollama):
    sidecar = await start(upstream=f"localhost:{ollama.port}")  # aiohttp keeps no cookies for an IP address anyway
    ollama.script.append(answers(Set_Cookie="session=alice"))
    assert (await sidecar.post()).headers["Set-Cookie"] == "session=alice"
    await sidecar.post()
    assert "Cookie" not in ollama.seen[1].headers


async def test_a_client_that_leaves_stops_the_gpu_and_its_retries_do_not_pile_up(start, ollama):
    sidecar, _ = await start("queue: {slots: 1}"), ollama.block()
    running = sidecar.send()
    await until(lambda: ollama.seen)
    for _ in range(3):
        retry = sidecar.send()
        await sidecar.reaches(1, 1)
        retry.cancel()
        await sidecar.reaches(1, 0)
    running.cancel()

    await until(lambda: ollama.seen[0].hung_up)
    assert (await sidecar.post()).status == 200
    assert len(ollama.seen) == 2
    await until(lambda: len(sidecar.lines(outcome="client_left")) == 4)


async def test_a_large_waiting_request_is_seen_to_leave(start, ollama):
    sidecar, _ = await start("queue: {slots: 1}"), ollama.block()
    tasks = [sidecar.send(), sidecar.send(chat(text="x " * (2 << 20)))]
    await sidecar.reaches(1, 1)
    for task in tasks:
        task.cancel()
    await sidecar.reaches(0, 0)
