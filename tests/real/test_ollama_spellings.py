"""Whatever spelling a real Ollama would run meets the model's limit, a caller's list of models and a guard."""

import json
import re
from datetime import UTC, datetime, timedelta

import ollama
import pytest
import zstandard

from tests.support.process import until
from tests.support.real_ollama import EMBEDDER, TERSE
from tests.support.wire import exchange

pytestmark = pytest.mark.xdist_group("real")

ONE_REQUEST = "rate: 0.0001, burst: 1, key: ip, whenEmpty: reject"
LIMITED = f"rateLimiting: {{models: [{{name: minilm, {ONE_REQUEST}}}, {{name: terse, {ONE_REQUEST}}}]}}"
PLAIN = b'{"model":"minilm","input":"hi"}'
CHAT = b'"messages":[{"role":"user","content":"hi"}],"max_tokens":1,"options":{"num_predict":1}'


def embed(fields, path="/api/embed"):
    return path, b'{%b,"input":"hi"}' % fields, {}


RUN = {
    **{path: (path, PLAIN, {}) for path in ("/api/%65mbed", "/api%2Fembed", "/api%2fembed", "/api/embed?model=x")},
    "absolute target": ("http://localhost/api/embed", PLAIN, {}),
    "query": ("/v1/messages?beta=true", b'{"model":"terse",%b}' % CHAT, {}),
    "Model": embed(b'"Model":"minilm"'),
    "MODEL": embed(b'"MODEL":"minilm"'),
    "escaped key": embed(rb'"mod\u0065l":"minilm"'),
    "escaped name": embed(rb'"model":"min\u0069lm"'),
    "duplicate": embed(b'"model":"absent","model":"minilm"'),
    "duplicate in another case": embed(b'"model":"absent","MODEL":"minilm"'),
    "duplicate in the exact case last": embed(b'"MODEL":"absent","model":"minilm"'),
    "three duplicates": embed(b'"model":"absent","MODEL":"absent","model":"minilm"'),
    "null duplicate": embed(b'"model":"minilm","model":null'),
    "nested namesake": embed(b'"model":"minilm","x":{"model":"absent"}'),
    "junk after": ("/api/embed", PLAIN + b" junk\xff", {}),
    "second object": ("/api/embed", PLAIN + b'{"model":"absent"}', {}),
    "space before": ("/api/embed", b" \t\r\n" + PLAIN, {}),
    "invalid UTF-8 in a value": embed(b'"x":"\xff\xfe","model":"minilm"'),
    "invalid UTF-8 in a key": embed(b'"\xff":1,"model":"minilm"'),
    "lone surrogate in a value": embed(rb'"x":"\ud800","model":"minilm"'),
    "lone surrogate in a key": embed(rb'"\ud800":1,"model":"minilm"'),
    "5,000 digits": embed(b'"x":%b,"Model":"minilm"' % (b"9" * 5000)),
    "1e999": embed(b'"x":1e999,"Model":"minilm"'),
    "nested 400 deep": embed(b'"x":%b,"Model":"minilm"' % (b"[" * 400 + b"]" * 400)),
    "long s in stream": ("/api/chat", '{"model":"terse","\u017ftream":false,'.encode() + CHAT + b"}", {}),
    "long s in messages": ("/api/chat", b'{"model":"terse",%b}' % CHAT.replace(b"mess", "me\u017fs".encode()), {}),
    "Kelvin sign": embed('"model":"minilm","\u212aeep_alive":"5m"'.encode()),
    "messages, then none under a key that Go does not fold": (
        "/api/chat",
        b'{"model":"terse",%b,%b:[]}' % (CHAT, '"me\u00dfages"'.encode()),
        {},
    ),
    "null prompt": ("/api/generate", b'{"model":"terse","prompt":"hi","prompt":null,"options":{"num_predict":1}}', {}),
    "cloud name, local name and junk": ("/v1/embeddings", b'{"model":"a:cloud","MODEL":"minilm","input":"hi"} x', {}),
    "false gzip": ("/api/embed", PLAIN, {"Content-Encoding": "gzip"}),
    "false zstd": ("/api/embed", PLAIN, {"Content-Encoding": "zstd"}),
    "zstd": ("/v1/embeddings", zstandard.compress(PLAIN), {"Content-Encoding": "zstd"}),
    "text/plain": ("/api/embed", PLAIN, {"Content-Type": "text/plain"}),
    "false multipart": ("/api/embed", PLAIN, {"Content-Type": "multipart/form-data; boundary=x"}),
    **{
        name: embed(b'"model":%b' % json.dumps(name).encode())
        for name in (
            "minilm:latest",
            "MiniLM:LATEST",
            " minilm\n",
            "\u00a0minilm\u2003",
            "library/minilm",
            "registry.ollama.ai/library/minilm:latest",
            "REGISTRY.OLLAMA.AI/Library/minilm",
            "https://registry.ollama.ai/library/minilm",
            "minilm:local",
            "minilm:latest:LOCAL",
            "minilm: local",
        )
    },
}
REDIRECTED = {
    path: (path, PLAIN, {}) for path in ("/api/embed/", "//api/embed", "/api//embed", "/api/./embed", "/x/../api/embed")
}
NOT_RUN = {
    **{path: (path, PLAIN, {}) for path in ("/api/embed%2F", "/api/%2e/embed", "/API/embed")},
    **{path: (path, PLAIN, {}) for path in ("/api/%2565mbed", "/api/embed;x", "/api/%zz")},
    "legacy name": embed(b'"name":"minilm"'),
    "empty duplicate": embed(b'"model":"minilm","model":""'),
    "wrong type": embed(b'"model":1,"model":"minilm"'),
    "NaN": embed(b'"model":"minilm","x":NaN'),
    "BOM": ("/api/embed", b"\xef\xbb\xbf" + PLAIN, {}),
    "UTF-16": ("/api/embed", PLAIN.decode().encode("utf-16"), {}),
    "no tag after the colon": embed(b'"model":"minilm:"'),
    "space before the marker": embed(b'"model":"minilm :local"'),
    "two markers": embed(b'"model":"minilm:local:local"'),
    "a digest": embed(b'"model":"minilm@sha256-00"'),
}


async def statuses(url, requests):
    return {name: (await exchange(url, "POST", *request)).status for name, request in requests.items()}


async def stays_for(client, model, hours):
    """Waits until Ollama says so."""

    async def says_so():
        expiries = [loaded.expires_at for loaded in (await client.ps()).models if loaded.model == model]
        return [round((expiry - datetime.now(UTC)) / timedelta(hours=1)) for expiry in expiries] == [hours]

    await until(says_so)


@pytest.fixture
async def spent(start, real):
    """A sidecar whose buckets for both models are empty."""
    sidecar = await start(LIMITED, upstream=real.url)
    assert (await sidecar.post({"model": EMBEDDER, "input": "hi"}, "/api/embed")).status == 200
    assert (await sidecar.post(b'{"model":"%b",%b}' % (TERSE.encode(), CHAT))).status == 200
    return sidecar


async def test_every_spelling_that_ollama_runs_meets_the_limit(spent, real):
    assert await statuses(real.url, RUN) == dict.fromkeys(RUN, 200)
    assert await statuses(spent.url, RUN) == dict.fromkeys(RUN, 429)


async def test_a_path_that_ollama_redirects_is_served_and_meets_the_limit(start, spent, real):
    assert await statuses(real.url, REDIRECTED) == dict.fromkeys(REDIRECTED, 307)
    assert await statuses((await start(upstream=real.url)).url, REDIRECTED) == dict.fromkeys(REDIRECTED, 200)
    assert await statuses(spent.url, REDIRECTED) == dict.fromkeys(REDIRECTED, 429)


@pytest.mark.parametrize("prefix", ["", "/k/none/as/somebody/background"])
@pytest.mark.parametrize(("models", "status"), [('absent, "a:cloud"', 403), ("minilm, terse", 200)])
async def test_every_spelling_meets_a_list_of_models(start, real, models, status, prefix):
    """The first list has the names that the spellings use as decoys."""
    sidecar = await start(f'callers: [{{match: "*", models: [{models}]}}]', upstream=real.url)
    requests = {
        name: (path.replace("/", f"{prefix}/", 1) if path.startswith("/") else path, body, headers)
        for name, (path, body, headers) in (RUN | REDIRECTED).items()
    }
    assert await statuses(sidecar.url, requests) == dict.fromkeys(requests, status)


async def test_every_spelling_meets_a_guard(start, real):
    """Ollama is the judge: by when it will unload the model, and by how long its answer is."""
    guards = "guards: [{model: minilm, keepAlive: 9h}, {model: terse, keepAlive: 9h, maxTokens: 2}]"
    sidecar, client = await start(guards, upstream=real.url), ollama.AsyncClient(real.url)
    for name, (path, body, headers) in (RUN | REDIRECTED).items():
        model = TERSE if b"terse" in body else EMBEDDER
        longer = body.replace(b'"max_tokens":1', b'"max_tokens":5').replace(b'"num_predict":1', b'"num_predict":5')
        answer = await exchange(sidecar.url, "POST", path, longer, headers)
        assert answer.status == 200, name
        if model == TERSE:
            assert re.findall(rb'"(?:eval_count|output_tokens)":(\d+)', answer.body) == [b"2"], name
        if not path.startswith("/v1/"):  # which cannot carry keep_alive
            await stays_for(client, model, hours=9)
            await (client.generate if model == TERSE else client.embed)(model, keep_alive="5m")
            await stays_for(client, model, hours=0)


async def test_the_sidecar_does_not_turn_another_spelling_into_one_that_runs(start, real):
    sidecar, direct = await start(upstream=real.url), await statuses(real.url, NOT_RUN)
    assert 200 not in direct.values()
    assert await statuses(sidecar.url, NOT_RUN) == direct


async def test_a_fragment_which_the_sidecar_drops_does_not_escape(spent):
    assert (await exchange(spent.url, "POST", "/api/embed#x", PLAIN)).status == 429


async def test_nesting_that_ollama_runs_and_the_sidecar_cannot_read_does_not_escape(spent, real):
    deep = {"deep": embed(b'"model":"minilm","x":%b' % (b"[" * 9000 + b"]" * 9000))}
    assert await statuses(real.url, deep) == {"deep": 200}
    assert await statuses(spent.url, deep) == {"deep": 400}
