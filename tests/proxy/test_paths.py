"""Paths, addresses and preflights as clients and proxies write them, and routes that the sidecar does not know."""

import json

from sidecar.service.log.request_line import sentence
from sidecar.simulation.ollama import CHAT_MODEL, OTHER_MODEL
from tests.support.process import bearer, chat, key_entry
from tests.support.upstream import answers
from tests.support.wire import exchange

KEYS = f"""
auth:
  keys:
    - {key_entry("alice")}
    - {key_entry("limited", f'models: ["{CHAT_MODEL}"]')}
    - {key_entry("ops", "manageModels: true")}
"""
ALICE, LIMITED, OPS = (bearer(f"{name}-secret") for name in ("alice", "limited", "ops"))
COMPACT = "/v1/responses/compact"


async def test_a_slash_too_many_is_served_and_queued_once(start, ollama):
    sidecar = await start(f"{KEYS}rateLimiting: {{global: {{requestsPerDay: 3}}}}")
    paths = ("/api/chat/", "//api/chat", "//k/alice-secret//api/chat/?a=1", "/api//chat")
    sent = [await exchange(sidecar.url, "POST", path, json.dumps(chat()).encode(), ALICE) for path in paths]
    assert [answer.status for answer in sent] == [200, 200, 200, 429]
    assert [seen.target for seen in ollama.seen] == ["/api/chat", "/api/chat", "/api/chat?a=1"]


async def test_an_unknown_path_is_refused_as_unknown_and_the_log_names_it(start, ollama):
    sidecar, ollama.always = await start(KEYS), answers()
    refused = [
        await sidecar.post({"events": []}, "/api/event_logging/batch", ALICE),
        await sidecar.post({"model": CHAT_MODEL}, "/api/something-new", ALICE),
        await sidecar.post(chat(), "/slots/0?action=erase", ALICE),
        await sidecar.http.get("/v1/alice-secret/chat?key=ops-secret", headers=ALICE),
    ]
    for response in refused:
        assert response.status == 404
        assert "manageModels" not in await response.text()
    assert ollama.seen == []
    assert "GET /v1/*/chat, unknown path" in sentence(await sidecar.logged(method="GET"))
    assert (await sidecar.logged(path="/api/event_logging/batch"))["route"] == "(unknown)"
    assert "secret" not in str(sidecar.log)

    assert (await sidecar.post({"events": []}, "/api/event_logging/batch", OPS)).status == 200
    assert ollama.seen[0].body == b'{"events": []}'
    assert "wait_ms" not in await sidecar.logged(caller="ops")


async def test_a_prompt_does_not_open_a_routers_management(start, ollama):
    sidecar = await start(KEYS)
    for path in ("/models/load", "/models/unload", "/models/%u0075nload", "//models/unload/"):
        assert (await exchange(sidecar.url, "POST", path, json.dumps(chat()).encode(), ALICE)).status == 403
    assert ollama.seen == []


async def test_an_unknown_route_that_runs_a_model_is_queued_limited_and_counted(start, ollama):
    sidecar = await start(f"{KEYS}queue: {{slots: 1}}\nrateLimiting: {{global: {{requestsPerDay: 2}}}}")
    go, ollama.always = ollama.block(), answers(body=b'{"usage":{"input_tokens":70,"output_tokens":7}}')
    first = sidecar.send(headers=ALICE)
    await sidecar.reaches(1, 0)
    unknown = sidecar.send({"model": CHAT_MODEL, "input": "hi"}, COMPACT, ALICE)
    await sidecar.reaches(1, 1)
    go.set()
    assert [(await first).status, (await unknown).status] == [200, 200]
    line = await sidecar.logged(path=COMPACT)
    assert (line["model"], line["prompt_tokens"], line["output_tokens"]) == (CHAT_MODEL, 70, 7)
    assert (await sidecar.post(chat(), COMPACT, ALICE)).status == 429


async def test_an_unknown_route_meets_a_list_of_models_and_a_guard(start, ollama):
    sidecar, ollama.always = await start(f'{KEYS}guards: [{{model: "{CHAT_MODEL}", maxTokens: 5}}]'), answers()
    assert (await sidecar.post(chat(model=OTHER_MODEL), COMPACT, LIMITED)).status == 403
    assert (await sidecar.post({"input": "hi"}, COMPACT, LIMITED)).status == 403
    assert ollama.seen == []
    await sidecar.post({"model": OTHER_MODEL, "MODEL": CHAT_MODEL, "Input": "hi"}, COMPACT, LIMITED)
    sent = json.loads(ollama.seen[0].body)
    assert (sent["model"], sent["max_output_tokens"]) == (CHAT_MODEL, 5)


async def test_a_preflight_allows_an_sdks_headers_to_an_origin_that_is_allowed(start, ollama):
    sidecar = await start(KEYS)
    allowing = answers(204, b"", Access_Control_Allow_Origin="http://localhost", Access_Control_Allow_Headers="Accept")
    ollama.script.extend([allowing, answers(403)])
    asked = {"Origin": "http://localhost", "Access-Control-Request-Headers": "x-api-key,anthropic-version"}
    allowed, refused = [await exchange(sidecar.url, "OPTIONS", "//v1/messages", headers=asked) for _ in range(2)]
    assert allowed.headers["access-control-allow-headers"] == "x-api-key, anthropic-version"
    assert "access-control-allow-headers" not in refused.headers
    assert ollama.seen[0].target == "/v1/messages"


async def test_forwarded_addresses_are_read_as_proxies_write_them(start):
    sidecar = await start("server: {trustedProxies: [127.0.0.1, 10.1.0.0/16]}")
    for address, headers in (
        ("10.0.0.7", {"X-Forwarded-For": "10.9.9.9, 10.0.0.7:4711, 10.1.0.1:443"}),
        ("2001:db8::7", {"X-Forwarded-For": "[2001:db8::7]:4711, ::ffff:10.1.0.1", "X-Real-IP": "10.9.9.9"}),
        ("2001:db8::8", {"Forwarded": 'for=10.9.9.9, for="[2001:db8::8]:4711";proto=https'}),
        ("10.0.0.9", {"X-Real-IP": "10.0.0.9"}),
    ):
        response = await sidecar.post(headers=headers | {"User-Agent": "curl/8"})
        assert (await sidecar.logged(id=response.headers["X-Request-Id"]))["caller"] == f"{address}/curl"
