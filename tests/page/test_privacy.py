"""What somebody without the admin token can learn. Everything that is another's has `hidden` in its name."""

import asyncio
from pathlib import Path
from unittest.mock import Mock

import aiohttp
import pytest

from sidecar.protocol import routes
from sidecar.service.admin import urls
from sidecar.service.admin.endpoints import Endpoints
from sidecar.service.page.routes import Page
from sidecar.simulation.ollama import CHAT_MODEL, OTHER_MODEL
from tests.support.process import bearer, chat, key_entry, until, user

CONFIG = """
queue: {slots: 1, maxWait: null}
server: {trustedProxies: [127.0.0.1]}
callers: [{match: "*hidden-slow", group: hidden-group}]
rateLimiting:
  global: {requestsPerDay: 1000}
  groups: [{name: hidden-group, rate: 0.001, burst: 1, requestsPerDay: 10}]
"""
KEYS = f"keys: [{key_entry('me')}, {key_entry('hidden-key', 'forwardsUsers: true')}]"
ELSEWHERE = {"X-Forwarded-For": "10.9.9.9", "User-Agent": "hidden-program"}
QUERY = {"caller": "*", "seconds": "300", "days": "7", "model": CHAT_MODEL, "fold": ""}


def own_paths():
    """From the real table, so that a new path is tried too."""
    endpoints = Endpoints(**dict.fromkeys(Endpoints.__dataclass_fields__, Mock()))
    for route in endpoints.routes() + Page(endpoints, Path()).routes():
        path = "/as/me/sidecar/queue" if route.path.startswith("/{prefix") else route.path
        yield route.method, path.format(id="job", name="main.js")


async def fill(sidecar, ollama, theirs):
    """Other callers have a history and advice. They run, wait, are held by a limit, are paused, and name a model."""
    for number in range(6):
        await sidecar.post(chat(num_ctx=1024 * (1 + number % 2)), headers=theirs | user(f"hidden-reloads{number % 2}"))
    await sidecar.post(headers=theirs | user("hidden-slow"))
    for caller in ("*hidden-paused", "hidden-nobody"):
        await sidecar.http.put(urls.PAUSES, params={"caller": caller}, headers=sidecar.admin)
    go, sent = ollama.block(), []
    for waiting, name in enumerate(("hidden-runs", "hidden-waits", "hidden-slow", "hidden-paused")):
        body = chat(model="hidden-model" if name == "hidden-paused" else CHAT_MODEL)
        sent.append(sidecar.send(body, headers=theirs | user(name) | {"X-Request-Id": f"{name}-id"}))
        await sidecar.reaches(1, waiting)
    assert "hidden" in str((await sidecar.status())["advice"])
    return go, sent


async def everything_in(response):
    return f"{response.reason} {response.raw_headers} {await response.text()}"


async def view_of(sidecar, headers=None):
    return await (await sidecar.http.get(urls.VIEW, headers=headers)).json()


@pytest.mark.parametrize(
    ("auth", "mine", "theirs"),
    [
        ("{}", {}, ELSEWHERE),
        (f"{{{KEYS}}}", bearer("me-secret"), bearer("hidden-key-secret")),
        (f"{{{KEYS}}}", {}, bearer("hidden-key-secret")),
        (f"{{required: false, {KEYS}}}", {}, bearer("hidden-key-secret")),  # from the visitor's own Unix user
    ],
    ids=["no keys", "with a key", "without the key", "optional keys"],
)
async def test_no_path_tells_a_visitor_another_callers_name(start, ollama, auth, mine, theirs):
    sidecar = await start(f"{CONFIG}auth: {auth}")
    go, sent = await fill(sidecar, ollama, theirs)
    sidecar.config.write_text("hidden-fault: 1")
    assert "hidden" in await (await sidecar.http.post(urls.RELOAD, headers=sidecar.admin)).text()
    assert "hidden" in str(await view_of(sidecar, sidecar.admin))

    async def learn(method, path, **options):
        return await everything_in(await sidecar.http.request(method, path, **{"headers": mine} | options))

    learnt = [await learn(method, path, params=QUERY) for method, path in own_paths()]
    learnt += [await learn(method, path, params=QUERY, headers=bearer("wrong")) for method, path in own_paths()]
    learnt += [await learn("GET", path) for path in routes._KNOWN]
    behind_them = [asyncio.create_task(learn("POST", path, json=chat())) for path in routes.OLLAMA_MODEL_ROUTES]
    await asyncio.sleep(0.3)
    learnt += [await learn("GET", path) for path in (urls.VIEW, "/sidecar/queue")]
    go.set()
    learnt += await asyncio.gather(*behind_them)
    await ollama.down()
    learnt += [await learn("GET", path) for path in ("/sidecar/ready", urls.VIEW, "/api/tags")]

    assert [text for text in learnt if "hidden" in text or "10.9.9.9" in text] == []
    assert len((await sidecar.status())["pauses"]) == 2
    for task in sent:
        task.cancel()


async def test_public_status_gives_the_names_and_nothing_else(start, ollama):
    sidecar = await start(CONFIG)
    _, sent = await fill(sidecar, ollama, ELSEWHERE)
    assert [row["caller"] for row in (await view_of(sidecar))["waiting"]] == [None] * 3

    await sidecar.reconfigure(f"{CONFIG}admin: {{publicStatus: true}}")
    view = await view_of(sidecar)
    assert view["running"][0]["caller"] == "hidden-runs"
    assert {"hidden-waits", "hidden-reloads1"} < {row["caller"] for row in view["callers"]}
    for row in view["running"] + view["waiting"] + view["callers"]:
        del row["caller"]
    assert "hidden" not in str(view)
    assert (await sidecar.http.get("/sidecar/timeline?seconds=300")).status == 401
    for task in sent:
        task.cancel()


async def test_taking_anothers_name_shows_nothing_of_theirs(start, ollama):
    sidecar = await start(CONFIG)
    await sidecar.post(headers=ELSEWHERE | user("alice"))
    await sidecar.post(chat(5), headers=user("alice"))
    ollama.block()
    sent = [sidecar.send(headers=ELSEWHERE | user("alice")) for _ in range(3)]
    await sidecar.reaches(1, 2)

    async def has_use():
        view = await view_of(sidecar, user("alice"))
        return view["you"]["use"][-1]["requests"] and view

    view = await until(has_use)
    assert view["you"]["use"][-1]["requests"] == 1
    assert [row["isOwn"] for row in view["running"] + view["waiting"]] == [False, False]
    assert [quota["used"] for quota in view["you"]["quotas"]] == [1]
    for task in sent:
        task.cancel()


async def test_behind_a_proxy_that_is_not_trusted_nothing_is_ones_own(start, ollama):
    sidecar = await start()
    ollama.block()
    running = sidecar.send(headers=ELSEWHERE | user("hidden"))
    await sidecar.reaches(1, 0)
    view = await view_of(sidecar, {"X-Forwarded-For": "10.0.0.2"})
    assert view["you"] is None
    assert "hidden" not in str(view)
    running.cancel()


async def test_another_loopback_address_is_another_visitor(start, ollama):
    sidecar = await start()
    ollama.block()
    running = sidecar.send(headers=user("hidden"))
    await sidecar.reaches(1, 0)
    assert (await view_of(sidecar))["running"][0]["caller"] == "hidden"
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=("127.0.0.2", 0))) as other:
        assert (await (await other.get(sidecar.url + urls.VIEW)).json())["running"][0]["caller"] is None
    running.cancel()


async def test_a_model_that_the_visitor_may_not_use_has_no_name(start, ollama):
    limited = key_entry("me", f'models: ["{OTHER_MODEL}"]')
    sidecar = await start(f"auth: {{keys: [{limited}, {key_entry('other')}]}}")
    await sidecar.post(headers=bearer("other-secret"))
    ollama.block()
    running = sidecar.send(headers=bearer("other-secret"))
    await sidecar.reaches(1, 0)
    assert CHAT_MODEL in str(await view_of(sidecar, bearer("other-secret")))
    assert CHAT_MODEL not in str(await view_of(sidecar, bearer("me-secret")))
    running.cancel()


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example"},
        {"Origin": "http://localhost:3000"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
async def test_a_foreign_page_is_refused(start, headers):
    sidecar = await start()
    response = await sidecar.http.get(urls.VIEW, headers=headers)
    assert response.status == 403
    assert "Access-Control-Allow-Origin" not in response.headers


async def test_the_quota_of_a_model_that_the_visitor_may_not_use_is_left_out(start):
    quotas = ", ".join(f'{{name: "{model}", requestsPerDay: 5}}' for model in (CHAT_MODEL, OTHER_MODEL))
    limited = key_entry("me", f'models: ["{OTHER_MODEL}"]')
    sidecar = await start(f"auth: {{keys: [{limited}]}}\nrateLimiting: {{models: [{quotas}]}}")
    view = await view_of(sidecar, bearer("me-secret"))
    queue = await (await sidecar.http.get("/sidecar/queue", headers=bearer("me-secret"))).json()
    for quotas in (view["you"]["quotas"], queue["quotas"]):
        assert [quota["rule"] for quota in quotas] == [f"model:{OTHER_MODEL}"]


async def test_a_key_that_is_named_after_an_address_keeps_its_users_from_that_address(start):
    key = key_entry("10.9.9.9", "forwardsUsers: true")
    sidecar = await start(f"{CONFIG}auth: {{required: false, keys: [{key}]}}")
    await sidecar.post(headers=bearer("10.9.9.9-secret") | user("hidden"))
    assert "hidden" in str(await view_of(sidecar, bearer("10.9.9.9-secret")))
    assert "hidden" not in str(await view_of(sidecar, {"X-Forwarded-For": "10.9.9.9"}))
