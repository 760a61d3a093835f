import asyncio
import base64
import getpass
import json
import os
import re
import sys

import pytest

from tests.support import needs, raw
from tests.support.process import bearer, chat, command, key_entry, until, user
from tests.support.upstream import answers

KEYS = f"""
auth:
  keys:
    - {key_entry("alice")}
    - {key_entry("tester", "group: testers, priority: background")}
    - {key_entry("webui", "forwardsUsers: true")}
    - {key_entry("ops", "manageModels: true")}
"""
CONFIG = (
    KEYS
    + """
rateLimiting:
  global: {rate: 0.001, burst: 4, key: user_id, whenEmpty: reject}
  groups: [{name: testers, rate: 1, burst: 50}]
"""
)
ALICE = bearer("alice-secret")


async def caller_of(sidecar, headers):
    response = await sidecar.post(headers=headers)
    return (await sidecar.logged(id=response.headers["X-Request-Id"]))["caller"]


async def test_a_key_is_accepted_in_three_forms_and_goes_no_further(start, ollama):
    sidecar = await start(CONFIG)
    forms = [
        ("/api/chat", ALICE),
        ("/v1/messages", {"x-api-key": "alice-secret", **bearer("ollama")}),
        ("/k/alice-secret/api/chat", {}),
    ]
    assert [(await sidecar.post(path=path, headers=headers)).status for path, headers in forms] == [200] * 3
    await sidecar.http.get("/K/alice-secret/api/tags?key=alice-secret")
    await raw.exchange(sidecar, chat(), "/k/alice-secret/api/chat", **{"Bad Header": "alice-secret"})
    await sidecar.logged("not valid HTTP")

    assert (
        "secret" not in f"{[(seen.target, seen.headers) for seen in ollama.seen]}{sidecar.log}{await sidecar.status()}"
    )
    assert "hello" not in str(sidecar.log)
    assert "w0" not in str(sidecar.log)


async def test_a_wrong_key_is_refused_before_the_body_is_read(start, ollama):
    sidecar = await start(CONFIG)
    reader, _ = await raw.send(sidecar, raw.request(length=1 << 20, Expect="100-continue", Authorization="Bearer no"))
    received = await reader.readuntil(b"}")
    assert received.startswith(b"HTTP/1.1 401")
    assert b"not valid" in received
    assert b"Authorization: Bearer KEY" in received

    reader, _writer = await raw.send(sidecar, raw.request(length=2, Expect="100-continue", **ALICE))
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert (await sidecar.post(headers={"User-Agent": "ollama/0.24.0"})).status == 403
    assert ollama.seen == []


async def test_only_manage_models_may_change_the_server(start, ollama):
    sidecar, ollama.always = await start(CONFIG), answers()
    paths = [
        "pull",
        "push",
        "create",
        "copy",
        "delete",
        "blobs/sha256:0",
        "signout",
        "user/keys/k",
        "%70ull",
        "tags/../pull/",
    ]
    for key, status in (("alice", 403), ("ops", 200)):
        assert {
            (await sidecar.post(path=f"/api/{path}", headers=bearer(f"{key}-secret"))).status for path in paths
        } == {status}
    assert len(ollama.seen) == len(paths)
    assert [(await sidecar.http.get("/api/tags", headers=headers)).status for headers in (ALICE, {})] == [200, 401]
    assert (await sidecar.http.options("/api/chat")).status == 200


async def test_invented_users_and_addresses_gain_nothing_unless_the_key_is_trusted(start):
    sidecar = await start(CONFIG)
    for key, statuses in (("alice", [200] * 4 + [429]), ("webui", [200] * 5)):
        invented = (bearer(f"{key}-secret") | user(f"u{n}") | {"X-Forwarded-For": f"10.0.0.{n}"} for n in range(5))
        assert [(await sidecar.post(headers=headers)).status for headers in invented] == statuses
    assert await caller_of(sidecar, bearer("webui-secret") | user("alice")) == "webui/alice"


async def test_a_group_has_its_own_limit_and_a_key_its_priority(start):
    sidecar = await start(CONFIG)
    response = await sidecar.post(headers=bearer("tester-secret") | {"X-Priority": "interactive"})
    assert response.headers["X-RateLimit-Limit"] == "50"
    assert (await sidecar.logged())["priority"] == "background"


async def test_only_a_trusted_proxy_is_believed_and_only_for_its_own_hop(start):
    headers = {"X-Forwarded-For": "10.9.9.9, 10.0.0.7", "User-Agent": "curl/8"}
    assert await caller_of(await start("server: {trustedProxies: [127.0.0.0/8]}"), headers) == "10.0.0.7/curl"
    assert "localhost/curl" in await caller_of(await start(), headers)


async def test_open_webui_users_are_told_apart_and_hostile_names_stay_text(start):
    sidecar = await start()
    claims = base64.urlsafe_b64encode(json.dumps({"sub": "abcdef123", "name": "Zoë"}).encode()).decode().rstrip("=")
    assert await caller_of(sidecar, {"X-OpenWebUI-User-Jwt": f"h.{claims}.s"}) == "Zoë#abcdef"
    assert (
        await caller_of(sidecar, {"X-OpenWebUI-User-Id": "1", "X-OpenWebUI-User-Name": "a%0A%1B[2J"}) == r"a\n\x1b[2J#1"
    )
    assert len(await caller_of(sidecar, user("x" * 8000))) == 64
    assert b"200 OK" in await raw.exchange(sidecar, chat(), X_User_ID="\udcff", X_Request_Id="a b", User_Agent="\udcfe")
    assert re.fullmatch("[0-9a-f]{12}", (await sidecar.logged(caller=r"\udcff"))["id"])


@pytest.mark.skipif(sys.platform != "linux", reason="the owner of a socket is known only on Linux")
async def test_two_unix_users_with_the_same_script_get_separate_shares(start, ollama):
    if os.geteuid():
        needs.missing("root, to run a client as another user")
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    curl = [
        needs.program("curl"),
        "-so",
        "/dev/null",
        "--noproxy",
        "*",
        "-d",
        json.dumps(chat()),
        f"{sidecar.url}/api/chat",
    ]
    clients = [await asyncio.create_subprocess_exec(*curl) for _ in range(4)]
    await sidecar.reaches(1, 3)
    clients.append(await asyncio.create_subprocess_exec(*curl, user="nobody"))
    await sidecar.reaches(1, 4)
    go.set()
    await asyncio.gather(*(client.wait() for client in clients))

    await until(lambda: len(sidecar.lines(outcome="ok")) == 5)
    order = [line["caller"].removesuffix("@localhost/curl") for line in sidecar.lines(outcome="ok")]
    assert order == [getpass.getuser(), "nobody", *[getpass.getuser()] * 3]


async def test_keygen_prints_a_key_and_the_entry_that_admits_it(start):
    _, output, _ = await command("keygen", "no")
    sidecar = await start(output[output.index("auth:") :])
    assert await caller_of(sidecar, bearer(re.search(r"osk_\w+", output)[0])) == "no"
    assert (await command("keygen", "a\nb"))[0] == 2


async def test_a_token_budget_is_reported_and_settled(start):
    sidecar = await start("rateLimiting: {global: {tokensPerMinute: 60}}")
    first = await sidecar.post(chat(150))
    assert first.status == 200
    assert first.headers["x-ratelimit-limit-tokens"] == "60"
    assert first.headers["x-ratelimit-remaining-tokens"] == "0"
    assert re.fullmatch(r"\dm[\d.]+s", first.headers["x-ratelimit-reset-tokens"])

    held = sidecar.send()
    status = await sidecar.reaches(0, 1)
    (bucket,) = (bucket for bucket in status["buckets"] if bucket["unit"] == "tokens")
    assert 60 - 159 <= bucket["tokens"] < -80
    held.cancel()


async def test_a_burst_cannot_overshoot_a_quota(start):
    sidecar = await start("rateLimiting: {global: {requestsPerDay: 5}}")
    responses = await asyncio.gather(*(sidecar.post() for _ in range(20)))
    assert sorted(response.status for response in responses) == [200] * 5 + [429] * 15
    refused = await sidecar.post()
    assert refused.headers["x-should-retry"] == "false"
    assert 0 < int(refused.headers["Retry-After"]) <= 25 * 3600
    assert re.search(r"resets at \d{4}-\d\d-\d\d 00:00", await refused.text())
