import asyncio
import json
import socket
import time

import pytest
from aiohttp import web

from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER, OTHER_MODEL
from tests.support import needs, raw
from tests.support.process import bearer, chat, command, key_entry, until, user
from tests.support.upstream import ScriptedOllama, answers, streams

STINGY = "rateLimiting: {global: {rate: 0.0001, burst: 10}}\n"


@pytest.fixture
async def elsewhere():
    async with ScriptedOllama(Profile(prompt_rate=1e9, output_rate=1000, load_seconds=0)) as other:
        yield other


async def tokens_used(sidecar):
    return {b["rule"]: round(b["capacity"] - b["tokens"]) for b in (await sidecar.reaches(0, 0))["buckets"]}


async def test_requests_are_held_in_order_through_a_restart(start, ollama):
    sidecar, _ = await start(STINGY + "queue: {slots: 1}"), ollama.block()
    held = []
    for index in range(5):
        held.append(sidecar.send(chat(text=str(index))))
        await sidecar.reaches(1, index)
    await ollama.down()
    await sidecar.logged("circuit breaker open")
    assert [(await sidecar.http.get(path)).status for path in ("/api/ps", "/sidecar/ready")] == [502, 503]
    assert (await sidecar.status())["upstream"]["breaker"] != "closed"
    assert await sidecar.metric("sidecar_breaker_open") == 1

    await ollama.up()
    assert [(await response).status for response in held] == [200] * 5
    assert [json.loads(seen.body)["messages"][0]["content"] for seen in ollama.seen] == list("001234")
    await sidecar.logged("circuit breaker closed")
    assert (await sidecar.http.get("/sidecar/ready")).status == 200
    assert await tokens_used(sidecar) == {"global": 5}


async def test_after_outage_wait_a_503_names_the_cause_and_nothing_is_charged(start, ollama):
    sidecar = await start(STINGY + "upstream: {outageWait: 0.5}")
    await ollama.down()
    response = await sidecar.post()
    assert response.status == 503
    assert "Retry-After" in response.headers
    assert f"{ollama.url} cannot be reached (Connection refused)" in await response.text()
    assert await tokens_used(sidecar) == {"global": 0}


async def test_failures_before_the_first_byte_are_retried_at_no_second_charge(start, ollama):
    sidecar = await start(STINGY)
    ollama.script.extend([streams(then="drop"), answers(503), answers(429, Retry_After="1")])
    began = time.monotonic()
    assert (await sidecar.post()).status == 200
    assert len(ollama.seen) == 4
    assert time.monotonic() - began > 1
    assert (await sidecar.logged())["retries"] == 3
    assert await tokens_used(sidecar) == {"global": 1}


@pytest.mark.parametrize(
    ("config", "upstream", "status", "attempts"),
    [
        ("retries: 1", answers(503), 503, 2),
        ("retries: 1", answers(500), 500, 1),
        ("retries: 1, retryOn: [500]", answers(500), 500, 2),
        ("retries: 1", answers(404), 404, 1),
        ("retries: 1", answers(429, Retry_After="3600"), 429, 1),
        ("retries: 99", streams(then="drop"), 502, 3),
    ],
)
async def test_retries_are_bounded_and_leak_no_slot(start, ollama, config, upstream, status, attempts):
    sidecar, ollama.always = await start(f"upstream: {{{config}}}"), upstream
    assert (await sidecar.post()).status == status
    assert len(ollama.seen) == attempts
    ollama.always = None
    assert (await sidecar.post()).status == 200


async def test_a_failing_model_shows_in_the_status_and_leaves_the_sidecar_ready_for_the_others(start, ollama):
    sidecar, ollama.always = await start("upstream: {retries: 0}"), answers(503)
    await asyncio.gather(*(sidecar.post(headers=user(f"caller{index}")) for index in range(5)))
    upstream = (await sidecar.status())["upstream"]
    assert upstream["breaker"] == "open"
    assert upstream["cause"] == f"for qwen3:32b, the upstream at {ollama.url} answers 503"
    assert (await sidecar.http.get("/sidecar/ready")).status == 200

    ollama.always = None
    assert (await sidecar.post()).status == 200
    assert await sidecar.metric("sidecar_breaker_open") == 0


@pytest.mark.parametrize("chunks", [(), (b'{"done":false}\n',)])
async def test_a_silent_upstream_loses_its_slot(start, ollama, chunks):
    sidecar = await start("upstream: {silenceTimeout: 0.5}")
    ollama.script.append(streams(*chunks, then="hang"))
    assert b"the upstream sent nothing" in await raw.exchange(sidecar, chat(stream=True))
    await sidecar.logged(outcome="upstream_silent")
    await until(lambda: ollama.seen[0].hung_up)
    assert (await sidecar.post(chat(120, stream=True))).status == 200  # slow, but never silent


async def test_an_endless_answer_ends_at_max_run(start):
    received = await raw.exchange(await start("queue: {maxRun: 0.3}"), chat(10**6, stream=True))
    assert b"queue.maxRun" in received
    assert b'"done":true' not in received


async def test_a_client_that_stops_reading_or_sending_loses_its_place(start, ollama):
    sidecar = await start("server: {clientTimeout: 0.5}\nqueue: {slots: 1}")
    ollama.script.append(streams(*[b" " * (8 << 20)] * 8, then="hang"))
    with socket.create_connection(("127.0.0.1", sidecar.port)) as deaf:
        deaf.sendall(raw.request(chat(stream=True)))
        reader, _writer = await raw.send(sidecar, raw.request(b"{", length=100))
        assert b"408" in await reader.readline()
        await until(lambda: len(sidecar.lines(outcome="client_stalled")) == 2)
    assert (await sidecar.post()).status == 200


def fallback(url="null", after="0.3", extra=""):
    return f'fallbacks: [{{model: "qwen3:32b", to: "{OTHER_MODEL}", afterWait: {after}, url: {url}, {extra}}}]\n'


async def test_a_long_wait_goes_to_the_fallback_with_its_key_and_not_the_callers(start, ollama, elsewhere):
    rules = ", ".join(f'{{name: "{name}", rate: 0.0001, burst: 9}}' for name in ("qwen3:32b", OTHER_MODEL))
    limits = f"rateLimiting: {{models: [{rules}]}}\n"
    config = fallback(elsewhere.url, extra="apiKeyEnv: OTHER_KEY") + limits + "queue: {slots: 1}"
    sidecar, go = await start(config, env={"OTHER_KEY": "theirs"}), ollama.block()
    running = sidecar.send()
    await sidecar.reaches(1, 0)
    response = await sidecar.post(headers=bearer("mine") | {"Cookie": "a=b"})
    go.set()
    await running

    assert response.headers["X-Fallback-Model"] == OTHER_MODEL
    assert (await response.json())["model"] == OTHER_MODEL
    assert elsewhere.seen[0].headers["Authorization"] == "Bearer theirs"
    assert "Cookie" not in elsewhere.seen[0].headers
    assert "Authorization" not in ollama.seen[0].headers
    assert len(ollama.seen) == 1
    assert (await sidecar.logged(fallback_from="qwen3:32b"))["model"] == OTHER_MODEL
    assert await tokens_used(sidecar) == {"model:qwen3:32b": 1, f"model:{OTHER_MODEL}": 1}


@pytest.mark.parametrize("failure", [answers(500), streams(then="hang")])
async def test_a_model_that_fails_falls_back_to_a_smaller_one_here(start, ollama, failure):
    sidecar = await start(fallback(after="null") + "upstream: {silenceTimeout: 0.3}")
    ollama.script.append(failure)
    assert (await sidecar.post(chat(stream=True))).headers["X-Fallback-Model"] == OTHER_MODEL
    assert json.loads(ollama.seen[1].body) == chat(model=OTHER_MODEL, stream=True)


async def test_an_open_breaker_sends_to_a_service_only_what_it_speaks_and_never_embeddings(start, ollama, elsewhere):
    both = fallback(f"{elsewhere.url}/v1", "1h").replace(
        "}]", f'}}, {{model: "{EMBEDDER}", to: b, url: "{elsewhere.url}"}}]'
    )
    sidecar = await start(both + "upstream: {outageWait: 0.5}")
    await ollama.down()
    sent = [(chat(), "/v1/chat/completions"), (chat(), "/api/chat"), ({"model": EMBEDDER, "input": "x"}, "/api/embed")]
    assert [response.status for response in await asyncio.gather(*(sidecar.post(*one) for one in sent))] == [
        200,
        503,
        503,
    ]
    assert [seen.target for seen in elsewhere.seen] == ["/v1/chat/completions"]


async def test_a_fallback_that_is_down_loses_no_request(start, ollama, elsewhere):
    sidecar, go = await start(fallback(elsewhere.url, "0") + "queue: {slots: 1}"), ollama.block()
    elsewhere.always = streams(then="drop")
    requests = [sidecar.send(), sidecar.send()]
    await until(lambda: elsewhere.seen)
    await sidecar.reaches(1, 1)
    go.set()
    for response in await asyncio.gather(*requests):
        assert response.status == 200
        assert "X-Fallback-Model" not in response.headers
    assert len(await until(lambda: [line for line in sidecar.log if "fallback failed" in line.get("detail", "")])) == 1


async def test_two_sidecars_that_are_each_others_fallback_do_not_pass_a_request_round(start, ollama):
    ollama.always, ports = answers(500), (needs.free_port(), needs.free_port())
    config = 'fallbacks: [{model: "qwen3:32b", to: "qwen3:32b", url: "127.0.0.1:%d"}]'
    first, second = [await start(config % other, listen=str(own)) for own, other in (ports, ports[::-1])]
    assert (await first.post(headers={"Via": "1.1 office-proxy"})).status == 500
    assert len(ollama.seen) == 2
    assert "office-proxy" not in str(ollama.seen[1].headers.getall("Via"))
    assert "fallback_from" not in await second.logged()


async def test_a_fallback_that_leads_back_to_the_same_sidecar_is_a_loop(start, ollama):
    ollama.always, port = answers(500), needs.free_port()
    behind = await start(upstream=f"127.0.0.1:{port}")
    sidecar = await start(fallback(behind.url), listen=str(port))
    await until(lambda: behind.metric("sidecar_upstream_up"))
    assert (await sidecar.post()).status == 508
    assert len(ollama.seen) == 1


async def test_an_openai_upstream_gets_our_key_and_its_401_is_not_the_callers(start, ollama):
    config = f"upstream: {{apiKeyEnv: UPSTREAM_KEY}}\nauth: {{keys: [{key_entry('alice')}]}}"
    sidecar = await start(config, upstream=f"{ollama.url}/v1", env={"UPSTREAM_KEY": "ours"})
    ollama.script.extend([ollama.simulate, answers(401)])
    good, refused = [await sidecar.post(path="/v1/chat/completions", headers=bearer("alice-secret")) for _ in range(2)]
    assert good.status == 200
    assert ollama.seen[0].headers["Authorization"] == "Bearer ours"
    assert refused.status == 502
    assert "the sidecar's own key, not yours" in await refused.text()

    code, _, error = await command("serve", "--config", sidecar.config)
    assert code == 2
    assert "UPSTREAM_KEY is not set" in error


@pytest.mark.parametrize("away", [streams(then="drop"), answers(502)], ids=["tunnel", "reverse proxy"])
async def test_an_upstream_that_is_away_behind_an_open_port_costs_no_retries(start, ollama, away):
    sidecar, simulate = await start("upstream: {retries: 1}"), ollama.simulate
    ollama.simulate = away
    held = [sidecar.send(headers=user(name)) for name in "ab"]
    await until(lambda: len(ollama.seen) >= 4)
    ollama.simulate = simulate
    assert [(await response).status for response in held] == [200, 200]


async def test_the_fallback_is_no_way_around_a_callers_own_limit(start, elsewhere):
    limit = 'rateLimiting: {models: [{name: "qwen3:32b", rate: 0.001}]}\nqueue: {maxWait: 0.7}'
    sidecar = await start(fallback(elsewhere.url) + limit)
    assert [(await sidecar.post()).status for _ in range(2)] == [200, 503]
    assert elsewhere.seen == []


async def test_no_web_page_can_spend_the_upstreams_key(start, ollama):
    ollama._preflight = lambda request: web.Response(headers={"Access-Control-Allow-Origin": "*"})
    sidecar = await start("upstream: {apiKeyEnv: UPSTREAM_KEY}", env={"UPSTREAM_KEY": "ours"})
    origins = ("https://other.test", "http://localhost:3000")
    assert [(await sidecar.post(headers={"Origin": origin})).status for origin in origins] == [403, 200]


async def test_a_model_that_an_openai_upstream_lists_gets_keep_alive_whatever_its_name(start, ollama):
    ollama.simulate = answers(200, b'{"data":[{"id":"/models/Q@4.gguf"}]}')
    ollama.always = streams(then="hang")
    sidecar = await start("queue: {keepAliveAfter: 0.1}", upstream=f"{ollama.url}/v1")
    async with sidecar.http.post("/v1/chat/completions", json=chat(model="/models/Q@4.gguf", stream=True)) as response:
        assert await response.content.readline() == b": keepalive\n"
