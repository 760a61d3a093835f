"""A real llama-server as the upstream: with one model, and as a router."""

import asyncio
import json
import re

import openai
import pytest

from tests.support.llama_server import LlamaServer
from tests.support.process import bearer, key_entry, until
from tests.support.real_ollama import TERSE
from tests.support.wire import exchange

pytestmark = pytest.mark.xdist_group("real")

KEYS = f"""
auth:
  keys:
    - {key_entry("alice")}
    - {key_entry("bob")}
    - {key_entry("limited", "models: [a]")}
"""
ALICE, BOB, LIMITED = (bearer(f"{name}-secret") for name in ("alice", "bob", "limited"))
HELLO = [{"role": "user", "content": "Tell a long story."}]
ANY_API = {"prompt": "1 2 3", "messages": HELLO, "input": "Tell a long story.", "ignore_eos": True}
ENDLESS = {"prompt": "1 2 3", "n_predict": 4000, "ignore_eos": True, "stream": True}
FORM = b'--B\r\nContent-Disposition: form-data; name="model"\r\n\r\nb\r\n--B--\r\n'
AS_FORM = {"Content-Type": "multipart/form-data; boundary=B"}


@pytest.fixture(scope="module")
def single(real):
    with LlamaServer(real.weights_file(TERSE), "--alias", "smol", "--embeddings", "--pooling", "mean") as server:
        yield server


@pytest.fixture
def router(real, tmp_path):
    """It has room for one of its two models, and gives an answer a second to end before it kills the model."""
    settings = f"model = {real.weights_file(TERSE)}\nstop-timeout = 1"
    (presets := tmp_path / "presets.ini").write_text(f"[a]\n{settings}\n[b]\n{settings}\nalias = bee\n")
    with LlamaServer(None, "--models-preset", presets, "--models-max", 1) as server:
        yield server


def client(sidecar, key):
    return openai.AsyncOpenAI(base_url=f"{sidecar.url}/v1", api_key=key, max_retries=0)


async def post(server, path, body, headers=None):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    return await exchange(server.url, "POST", path, body, headers)


def output_tokens(answer):
    return int(re.search(rb'"(?:tokens_predicted|completion_tokens|output_tokens)":(\d+)', answer.body)[1])


@pytest.mark.parametrize("is_held", [False, True])
async def test_the_openai_client_works_with_keys_and_quotas(start, single, is_held):
    config = f"{KEYS}queue: {{slots: 1, keepAliveAfter: 0.1}}\nrateLimiting: {{global: {{requestsPerDay: 4}}}}"
    sidecar = await start(config, upstream=f"{single.url}/v1")
    question = {"model": "smol", "messages": HELLO, "max_tokens": 4, "temperature": 0}
    async with client(sidecar, "alice-secret") as alice, client(sidecar, "wrong") as stranger:
        assert [model.id async for model in alice.models.list()] == ["smol"]
        if is_held:
            blocker = await sidecar.http.post("/completion", json=ENDLESS, headers=BOB)
            await blocker.content.readline()
        calls = asyncio.gather(
            alice.chat.completions.create(**question),
            alice.embeddings.create(model="smol", input="hi"),
        )
        # These return with their headers, which a held stream is sent before it has run.
        chunks = await alice.chat.completions.create(**question, stream=True)
        events = await alice.responses.create(model="smol", input="Tell a story.", max_output_tokens=4, stream=True)
        if is_held:
            await sidecar.reaches(1, 4)
            blocker.close()

        whole, embedding = await calls
        assert whole.usage.completion_tokens == 4
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])
        assert text == whole.choices[0].message.content
        assert [event.type async for event in events][-1] == "response.completed"
        assert len(embedding.data[0].embedding) == 576
        with pytest.raises(openai.RateLimitError, match="daily quota"):
            await alice.chat.completions.create(**question)
        with pytest.raises(openai.AuthenticationError):
            await stranger.chat.completions.create(**question)

    await until(lambda: len(sidecar.lines(caller="alice", outcome="ok", model="smol:latest")) == 4)
    chats = sidecar.lines(route="/v1/chat/completions", outcome="ok")
    assert [(line["prompt_tokens"], line["output_tokens"]) for line in chats] == [(whole.usage.prompt_tokens, 4)] * 2


@pytest.mark.parametrize("suffix", ["/v1", ""])
async def test_its_own_routes_are_open_to_a_key_and_are_limited_and_counted(start, single, suffix):
    sidecar = await start(f"{KEYS}rateLimiting: {{global: {{requestsPerDay: 5}}}}", upstream=single.url + suffix)
    body = ANY_API | {"n_predict": 3}
    running = ("/completion", "/completions", "/chat/completions", "/responses", "/embedding")
    assert [(await post(sidecar, path, body, ALICE)).status for path in running] == [200] * 5
    line = await sidecar.logged(route="/completion")
    assert (line["model"], line["output_tokens"], line["tokens_estimated"]) == ("smol:latest", 3, False)

    for path in (*running, "/embeddings", "/infill", "/rerank", "/%u0063ompletion"):
        assert (await post(single, path, body)).status in (200, 501)  # this model cannot fill in or rank
        assert (await post(sidecar, path, body | {"model": "a:cloud"}, ALICE)).status == 429
    for path in ("/tokenize", "/detokenize", "/apply-template", "/v1/messages/count_tokens"):
        assert (await post(sidecar, path, body, ALICE)).status == 200
    for path in ("/health", "/props", "/models"):
        assert (await sidecar.http.get(path, headers=ALICE)).status == 200
    assert (await sidecar.http.get("/slots", headers=ALICE)).status == 404


async def test_it_runs_its_one_model_under_any_name_and_so_do_guards_and_lists(start, single):
    sidecar = await start(f"{KEYS}guards: [{{model: smol, maxTokens: 2}}]", upstream=f"{single.url}/v1")
    long = ANY_API | {"max_tokens": 5, "max_output_tokens": 5}
    paths = ("/completion", "/v1/completions", "/chat/completions", "/v1/responses", "/v1/messages")
    for path in paths:
        for more in ({}, {"model": "a"}, {"n_predict": 5}, {"max_completion_tokens": 5}, {"MAX_TOKENS": 1}):
            assert output_tokens(await post(single, path, long | more)) == 5
            assert output_tokens(await post(sidecar, path, long | more, ALICE)) <= 2
        assert (await post(sidecar, path, long | {"model": "a"}, LIMITED)).status == 403

    with_mark = b"\xef\xbb\xbf" + json.dumps(long).encode()
    assert output_tokens(await post(single, "/completion", with_mark)) == 5
    assert (await post(sidecar, "/completion", with_mark, ALICE)).status == 400
    listing = await (await sidecar.http.get("/models", headers=LIMITED)).json()
    assert listing["data"] == listing["models"] == []


async def test_alone_the_router_kills_a_running_answer(router):
    running = asyncio.create_task(post(router, "/v1/completions", ENDLESS | {"model": "a"}))
    await until(lambda: is_answering(router))
    assert (await post(router, "/tokenize", {"model": "b", "content": "hi"})).status == 200
    assert b"[DONE]" not in (await running).body


async def is_answering(router):
    return b'"is_processing":true' in (await exchange(router.url, "GET", "/slots?model=a&autoload=false")).body


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", b'{"model":"b","prompt":"hi","max_tokens":1}'),
        ("/tokenize", b'{"model":"bee","content":"hi"}'),
    ],
)
async def test_another_model_waits_for_the_routers_running_answer(start, router, path, body):
    sidecar = await start(KEYS, upstream=f"{router.url}/v1")
    running = await sidecar.http.post("/v1/completions", json=ENDLESS | {"model": "a"}, headers=ALICE)
    other = sidecar.send(body, path, BOB)
    await sidecar.reaches(1, 1)
    async with asyncio.timeout(60):
        for _ in range(400):  # for longer than the router would have spared it
            assert await running.content.readline()
    assert [model["name"] for model in (await sidecar.reaches(1, 1))["models"]] == ["a:latest"]
    assert (await post(sidecar, "/tokenize", {"model": "a", "content": "hi"}, BOB)).status == 200  # with no wait
    running.close()
    assert (await other).status == 200
    assert (await sidecar.logged(caller="bob", model="b:latest"))["wait_others_ms"] > 0


async def test_no_spelling_makes_the_router_load_a_model_that_is_not_on_the_list(start, router):
    async def loaded():
        listing = json.loads((await exchange(router.url, "GET", "/models")).body)
        return [model["id"] for model in listing["data"] if model["status"]["value"] != "unloaded"]

    sidecar = await start(KEYS, upstream=f"{router.url}/v1")
    rest = b'"prompt":"hi","n_predict":1}'
    spellings = [
        ("/completion", b'{"model":"bee",' + rest, {}),
        ("/completion?model=a", b'{"model":"b",' + rest, {}),
        ("/completion", b'{"model":"b","MODEL":"a",' + rest, {}),
        ("/tokenize", b'{"model":"b","MODEL":"a"}', {}),
        ("/v1/messages/count_tokens", b'{"model":"b","MODEL":"a"}', {}),
        ("/completion", b'{"model":"a",' + rest + b"\r\n" + FORM, AS_FORM),
        ("/audio/transcriptions?model=a", FORM, AS_FORM),
        ("/v1/audio/transcriptions?model=a", b'{"model":"b"}', {}),
        ("/models/load", b'{"model":"b",' + rest, {}),
    ]
    for path, body, headers in spellings:
        await post(sidecar, path, body, headers | LIMITED)
        assert "b" not in await loaded(), (path, body)
    await sidecar.http.get("/props?model=b", headers=LIMITED)
    assert "b" not in await loaded()
    listing = await (await sidecar.http.get("/v1/models", headers=LIMITED)).json()
    assert [model["id"] for model in listing["data"]] == ["a"]

    for path, body, headers in spellings:  # each does load it without the sidecar
        await post(router, "/tokenize", {"model": "a"})
        await post(router, path, body, headers)
        assert await loaded() == ["b"], (path, body)
    await exchange(router.url, "GET", "/props?model=a")
    assert await loaded() == ["a"]
