"""conf/haproxy.cfg on a real HAProxy, in front of three real sidecars with a simulated GPU each."""

import asyncio
import base64
import hashlib
import json
from contextlib import AsyncExitStack, suppress

import aiohttp
import pytest

from sidecar.simulation.engine import Profile
from tests.support.haproxy import BEHIND_HAPROXY, RealHaproxy
from tests.support.process import bearer, chat, until, user
from tests.support.upstream import ScriptedOllama, answers, pauses

KEYS = [f"osk_{hashlib.sha256(bytes([index])).hexdigest()[:48]}" for index in range(12)]
STREAM = chat(3, stream=True)


@pytest.fixture
async def gpus():
    async with AsyncExitStack() as stack:
        profiles = (Profile(prompt_rate=1e9, output_rate=1000, load_seconds=0) for _ in range(3))
        yield [await stack.enter_async_context(ScriptedOllama(profile)) for profile in profiles]


@pytest.fixture
async def balance(start, gpus, tmp_path_factory):
    async with AsyncExitStack() as stack:

        async def balance(config=""):
            sidecars = await asyncio.gather(*(start(BEHIND_HAPROXY + config, gpu.url) for gpu in gpus))
            return await stack.enter_async_context(RealHaproxy(tmp_path_factory.mktemp("lb"), sidecars)), sidecars

        yield balance


async def machine(haproxy, gpus, headers=None, path="/api/chat"):
    """Which one answers such a request."""
    before = [len(gpu.seen) for gpu in gpus]
    assert (await haproxy.post(chat(1), path, headers)).status == 200
    return next(index for index, gpu in enumerate(gpus) if len(gpu.seen) > before[index])


async def test_a_caller_stays_on_one_machine_and_no_key_is_logged(balance, gpus):
    haproxy, _ = await balance()

    async def home(*forms):
        (only,) = {await machine(haproxy, gpus, *form) for form in forms * 2}
        return only

    def jwt(subject, issued):
        claims = base64.urlsafe_b64encode(json.dumps({"sub": subject, "iat": issued}).encode()).decode().rstrip("=")
        return {"X-OpenWebUI-User-Jwt": f"e30.{claims}.c2ln"}

    by_key, by_user, by_program = set(), set(), set()
    for index, key in enumerate(KEYS):
        beside_a_placeholder = bearer("ollama") | {"x-api-key": key, "User-Agent": "another"}
        by_key.add(await home([bearer(key)], [beside_a_placeholder], [None, f"/k/{key}/api/chat"]))
        name = f"user{index}"
        forms = user(name), {"X-OpenWebUI-User-Id": name}, jwt(name, 1), jwt(name, 2)
        by_user.add(await home(*([bearer(KEYS[0]) | form] for form in forms)))
        program = {"User-Agent": f"program{index}/1"}
        by_program.add(await home([program], [program | bearer("ollama")]))
    assert by_key == by_user == by_program == {0, 1, 2}

    last = await haproxy.post(path=f"/k/{KEYS[0]}/api/chat")
    await until(lambda: last.headers["X-Request-Id"] in haproxy.log)
    assert "osk_" not in haproxy.log


async def test_it_spills_over_from_a_busy_machine_and_skips_one_that_is_not_ready(balance, gpus):
    haproxy, _ = await balance()
    home = await machine(haproxy, gpus)
    go = gpus[home].block()
    running = haproxy.send()
    await until(lambda: gpus[home].inside)
    assert await machine(haproxy, gpus) != home
    go.set()
    await running

    async def home_is(status):
        return (await haproxy.servers("status"))[home] == status

    assert await machine(haproxy, gpus) == home
    await gpus[home].down()
    await until(lambda: home_is("DOWN"))
    assert await machine(haproxy, gpus) != home
    await gpus[home].up()
    await until(lambda: home_is("UP"))
    assert await machine(haproxy, gpus) == home


async def test_streams_holds_refusals_and_hang_ups_pass_untouched(balance, gpus):
    haproxy, sidecars = await balance("queue: {keepAliveAfter: 0.2}\nupstream: {retries: 0}")
    home = await machine(haproxy, gpus)
    gpu, go = gpus[home], asyncio.Event()

    gpu.script.append(pauses(go))
    async with haproxy.http.post("/api/chat", json=STREAM) as response:
        while await response.content.readline() != b'{"done":false}\n':  # it comes before the next is made
            assert not response.content.at_eof()
        go.set()
        assert await response.content.read() == b'{"done":true}\n'

    gpu.block()
    async with haproxy.http.post("/api/chat", json=STREAM) as held:
        assert "X-Queue-Remaining-Ms" in held.headers
        assert await held.content.readany()  # the sidecar's filler
    await sidecars[home].reaches(0, 0)

    gpu.block()
    silent = haproxy.send()
    await sidecars[home].reaches(1, 0)
    silent.cancel()
    await sidecars[home].reaches(0, 0)

    large = json.dumps(chat(1, "x" * 900_000)).encode()  # more than one of its buffers
    assert (await haproxy.post(large)).status == 200
    assert gpu.seen[-1].body == large

    # A held stream whose headers have gone out cannot move. Draining its machine first spares it.
    go = gpu.block()
    async with haproxy.http.post("/api/chat", json=STREAM) as held:
        await haproxy.tell(f"set server sidecars/gpu{home + 1} state drain")
        go.set()
        assert json.loads((await held.text()).splitlines()[-1])["done"]
    assert await machine(haproxy, gpus) != home

    for each in gpus:
        each.always = answers(503, b'{"error":"busy"}')
    refused = await haproxy.post()
    assert refused.status == 503
    assert await refused.json() == {"error": "busy"}


@pytest.mark.parametrize("how", ["terminate", "kill"])
async def test_a_sidecar_that_stops_loses_only_the_answers_that_it_had_begun(balance, gpus, how):
    haproxy, sidecars = await balance("queue: {slots: 1, keepAliveAfter: null}")
    go = asyncio.Event()
    for gpu in gpus:
        gpu.script.append(pauses(go))

    async def ends_well():
        with suppress(aiohttp.ClientPayloadError):
            response = await haproxy.post(chat(3, "x" * 400_000, stream=True))
            return response.status == 200 and json.loads((await response.text()).splitlines()[-1])["done"]
        return False

    async def all_have_arrived():
        statuses = [await sidecar.status() for sidecar in sidecars]
        states = [[row["state"] for row in status["running"]] for status in statuses]
        return states == [["answering"]] * 3 and sum(status["depth"] for status in statuses) == 12 and statuses

    requests = asyncio.gather(*(ends_well() for _ in range(15)))
    assert (await until(all_have_arrived))[0]["depth"] > 0
    getattr(sidecars[0].process, how)()

    async def all_who_waited_have_moved():
        return sum([(await sidecar.status())["depth"] for sidecar in sidecars[1:]]) == 12

    await until(all_who_waited_have_moved)
    go.set()
    assert (await requests).count(False) == {"terminate": 0, "kill": 1}[how]
