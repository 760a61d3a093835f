"""Rules for callers, lists of models, guards and keys that are optional, through the real command."""

import base64
import json

import pytest
import zstandard

from sidecar.simulation.ollama import CHAT_MODEL, OTHER_MODEL, Modelfile
from tests.support.process import bearer, chat, key_entry, user
from tests.support.upstream import answers

RULES = """
callers:
  - {match: "boss*", priority: interactive}
  - {match: "*/vip", priority: interactive}
  - {match: "night*", priority: background}
"""
KEYS = f"""
  keys:
    - {key_entry("alice")}
    - {key_entry("nightly", "priority: normal")}
    - {key_entry("boss", "forwardsUsers: true")}
    - {key_entry("ops", "manageModels: true")}
"""
LIMITED = 'callers: [{match: "*", models: ["QWEN3:3*"]}]'
GUARDED = f'guards: [{{model: "{CHAT_MODEL}", numCtx: 4096, keepAlive: 1h, maxTokens: 5}}]\n'


async def logged(sidecar, headers=None, prefix="", body=None):
    response = await sidecar.post(body, f"{prefix}/api/chat", headers)
    line = await sidecar.logged(id=response.headers["X-Request-Id"])
    assert line["status"] == 200
    return line


async def test_a_rule_or_the_base_url_sets_name_and_priority(start, ollama):
    sidecar = await start(RULES)
    assert (await logged(sidecar, user("night-1")))["priority"] == "background"
    assert (await logged(sidecar, {"User-Agent": "vip/1"}))["priority"] == "interactive"
    assert (await logged(sidecar, prefix="/as/boss"))["priority"] == "interactive"
    lowered = await logged(sidecar, prefix="/k/unused/background/as/boss%20man")
    assert lowered["caller"] == "boss man"
    assert lowered["priority"] == "background"
    assert {seen.target for seen in ollama.seen} == {"/api/chat"}
    assert "depth" in await (await sidecar.http.get("/as/boss/background/sidecar/queue")).json()


async def test_with_keys_a_chosen_name_can_only_cost_and_a_keys_own_settings_win(start):
    sidecar = await start(f"{RULES}auth:\n  required: false{KEYS}")
    for claim in (user("boss"), {"User-Agent": "vip/1"}):
        assert (await logged(sidecar, claim))["priority"] == "normal"
        assert (await logged(sidecar, claim | bearer("alice-secret")))["priority"] == "normal"
    assert (await logged(sidecar, prefix="/as/night"))["priority"] == "background"
    assert (await logged(sidecar, bearer("nightly-secret")))["priority"] == "normal"
    assert (await logged(sidecar, bearer("boss-secret") | user("ann")))["priority"] == "interactive"


async def test_optional_keys_refuse_a_wrong_one_and_show_who_has_none(start, ollama):
    sidecar = await start(f"auth:\n  required: false{KEYS}")
    script = {"User-Agent": "script/1"}
    assert (await sidecar.post(headers=script | bearer("ollama"))).status == 200
    assert (await sidecar.post(headers=script | bearer("mistyped"))).status == 401
    assert (await sidecar.post(headers=script | {"Host": "rebound.example.com"})).status == 403
    assert (await sidecar.post(path="/api/delete", headers=script)).status == 403
    (keyless,) = (await sidecar.status())["withoutKey"]
    assert keyless["source"].endswith("/script")

    basic = {"Authorization": "Basic " + base64.b64encode(b"anybody:alice-secret").decode()}
    assert (await logged(sidecar, script | basic))["caller"] == "alice"
    assert "Authorization" not in ollama.seen[-1].headers
    assert (await sidecar.status())["withoutKey"] == []
    assert (await sidecar.post(headers={"Authorization": "Basic !"})).status == 401
    assert (await logged(sidecar, script | user("alice")))["caller"].endswith("/script/alice")


async def test_a_list_of_models_holds_on_every_route_and_in_the_lists(start, ollama):
    sidecar = await start(LIMITED)
    assert (await sidecar.post(chat(model="registry.ollama.ai/library/Qwen3:32B"))).status == 200
    ollama.seen.clear()
    forbidden = [
        *((path, chat(model=OTHER_MODEL)) for path in ("/api/chat", "/v1/messages", "/api%2Fembed", "/as/x/api/chat")),
        ("/api/chat", {"messages": []}),
        ("/api/generate", {"model": OTHER_MODEL, "keep_alive": 0}),
        ("/api/show", {"name": OTHER_MODEL}),
        ("/api/show", b'{"NAME":"qwen3:8b","name":null}'),
        ("/api/pull", {"model": OTHER_MODEL}),
        ("/api/copy", {"source": OTHER_MODEL, "destination": CHAT_MODEL}),
        ("/api/create", {"model": CHAT_MODEL, "from": OTHER_MODEL}),
    ]
    assert {(await sidecar.post(body, path)).status for path, body in forbidden} == {403}
    assert (await sidecar.http.get(f"/v1/models/{OTHER_MODEL}")).status == 403
    assert ollama.seen == []

    assert [model["name"] for model in (await (await sidecar.http.get("/api/tags")).json())["models"]] == [CHAT_MODEL]
    assert [model["id"] for model in (await (await sidecar.http.get("/v1/models")).json())["data"]] == [CHAT_MODEL]


async def test_a_limited_callers_body_leaves_no_room_for_a_second_reading(start, ollama):
    sidecar, ollama.always = await start(LIMITED), answers()
    await sidecar.post(b'{"model":"secret:cloud","MODEL":"qwen3:32b"}', "/v1/chat/completions")
    assert ollama.seen[-1].body == b'{"model":"qwen3:32b"}'
    form = b'--B\r\nContent-Disposition: form-data; name="model"\r\n\r\nqwen3:32b\r\n--B--\r\n'
    await sidecar.post(form, "/v1/audio/transcriptions?a=1", {"Content-Type": "multipart/form-data; boundary=B"})
    assert ollama.seen[-1].target == "/v1/audio/transcriptions?model=qwen3%3A32b&a=1"


async def test_a_guard_reaches_copies_and_compressed_bodies_and_the_log_says_what_it_changed(start, ollama):
    ollama.models["copy:latest"] = Modelfile(CHAT_MODEL)
    sidecar = await start(GUARDED)
    line = await logged(sidecar, body=chat(50, model="copy", num_ctx=128_000))
    assert line["guarded"] == "num_ctx 128000 -> 4096; num_predict 50 -> 5; keep_alive unset -> 3600"
    assert line["output_tokens"] == 5

    packed = zstandard.compress(json.dumps(chat(50)).encode())
    answer = await (await sidecar.post(packed, "/v1/chat/completions", {"Content-Encoding": "zstd"})).json()
    assert answer["usage"]["completion_tokens"] == 5
    assert "Content-Encoding" not in ollama.seen[-1].headers
    untouched = json.dumps(chat(9, model=OTHER_MODEL), indent=1).encode()
    assert "guarded" not in await logged(sidecar, body=untouched)
    assert ollama.seen[-1].body == untouched


async def test_a_guard_for_every_model_does_not_free_a_copy_from_the_pins_of_its_original(start, ollama):
    ollama.models["copy:latest"] = Modelfile(CHAT_MODEL)
    sidecar = await start(
        f'guards: [{{model: "{CHAT_MODEL}", numCtx: 2048, keepAlive: 1h}}, {{model: "*", maxTokens: 5}}]'
    )
    assert "num_ctx 3000 -> 2048" in (await logged(sidecar, body=chat(model="copy", num_ctx=3000)))["guarded"]
    assert (await sidecar.post({"model": "copy", "keep_alive": 0}, "/api/generate")).status == 403


async def test_a_fallback_meets_the_guard_of_the_model_that_runs(start, ollama):
    sidecar = await start(f'{GUARDED}fallbacks: [{{model: "{OTHER_MODEL}", to: "{CHAT_MODEL}"}}]')
    ollama.script.append(answers(500))
    assert (await logged(sidecar, body=chat(50, model=OTHER_MODEL, num_ctx=9000)))["output_tokens"] == 5
    assert json.loads(ollama.seen[-1].body)["options"]["num_ctx"] == 4096


async def test_only_manage_models_unloads_a_pinned_model_and_the_log_says_so(start, ollama):
    sidecar, unload = await start(f"{GUARDED}auth:{KEYS}"), {"model": CHAT_MODEL, "keep_alive": 0}
    assert (await sidecar.post(unload, "/api/generate", bearer("alice-secret"))).status == 403
    assert (await sidecar.post(unload, "/api/generate", bearer("ops-secret"))).status == 200
    assert json.loads(ollama.seen[-1].body) == unload
    assert (await sidecar.logged(caller="ops", unloaded=True))["model"] == CHAT_MODEL


async def test_a_caller_sees_what_is_left_of_its_quotas(start):
    limits = '{global: {requestsPerDay: 4, rate: 10/min, burst: 5}, models: [{name: "qwen3:8b", tokensPerDay: 900}]}'
    sidecar = await start(f"rateLimiting: {limits}")
    await sidecar.post(headers=user("alice"))
    for name, left in (("alice", 3), ("bob", 4)):
        quotas = (await (await sidecar.http.get("/sidecar/queue", headers=user(name))).json())["quotas"]
        assert {quota["rule"]: quota["remaining"] for quota in quotas} == {"global": left, "model:qwen3:8b": 900}
    status = await sidecar.status()
    assert [quota["used"] for quota in status["quotas"]] == [1]
    assert status["buckets"][0]["refillRate"] == pytest.approx(10 / 60)


async def test_while_ollama_is_away_lists_are_answered_from_what_was_last_seen(start, ollama):
    sidecar = await start(LIMITED)
    await sidecar.post()
    await ollama.down()
    assert (await sidecar.http.head("/")).status == 200
    assert [model["name"] for model in (await (await sidecar.http.get("/api/tags")).json())["models"]] == [CHAT_MODEL]
    assert "capabilities" in await (await sidecar.post({"name": CHAT_MODEL}, "/api/show")).json()
    assert (await sidecar.post({"name": "qwen3:30b"}, "/api/show")).status == 502  # a 404 would set off a pull
