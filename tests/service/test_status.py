"""The sidecar's own paths."""

import asyncio
import time

import pytest

from sidecar.service import paths
from tests.support.process import bearer, chat, key_entry, until, user


async def get(sidecar, path, headers=None):
    async with sidecar.http.get(path, headers=headers) as response:
        return response.status, await response.json()


async def line_up(sidecar, ollama, *requests):
    """The first runs, until the returned event is set, and the others wait."""
    go, sent = ollama.block(), []
    for waiting, (headers, body) in enumerate(requests):
        sent.append(sidecar.send(body, headers=headers))
        status = await sidecar.reaches(1, waiting)
    return go, sent, status


async def test_the_order_shown_is_the_order_run_and_each_wait_has_its_reason(start, ollama):
    sidecar = await start("{queue: {slots: 1}, rateLimiting: {global: {rate: 0.001, burst: 3}}}")
    await sidecar.post(headers=user("first"))
    batch = (user("batch"), chat())
    go, sent, status = await line_up(sidecar, ollama, batch, batch, batch, batch, (user("alice"), chat()))

    waiting = status["waiting"]
    assert [(row["position"], row["caller"], row["reason"]) for row in waiting] == [
        (1, "alice", "other callers"),
        (2, "batch", "own requests"),
        (3, "batch", "own requests"),
        (4, "batch", "own limit (global)"),
    ]
    forecasts = [row["estimatedWaitMs"] for row in waiting]
    assert forecasts == sorted(set(forecasts)) and forecasts[-1] == pytest.approx(1e6, rel=0.05)
    assert waiting[1]["waitedMs"] > waiting[0]["waitedMs"]
    assert {row["caller"]: row["waiting"] for row in status["callers"]} == {"first": 0, "batch": 3, "alice": 1}
    assert sum(row["share"] for row in status["callers"]) == pytest.approx(1, abs=0.01)

    bucket = next(bucket for bucket in status["buckets"] if bucket["key"].endswith("batch"))
    assert (bucket["rule"], bucket["capacity"], bucket["refillRate"], bucket["held"]) == ("global", 3, 0.001, 1)
    assert bucket["tokens"] < 1 and bucket["lastRefill"] == pytest.approx(time.time() * 1000, abs=60_000)

    _, short = await get(sidecar, f"{paths.STATUS}?limit=1", sidecar.admin)
    assert [len(short[name]) for name in ("waiting", "callers", "buckets")] == [1, 1, 1]
    assert (short["depth"], short["callerCount"]) == (4, 3)
    assert (await get(sidecar, f"{paths.STATUS}?limit=-1", sidecar.admin))[0] == 400

    go.set()
    await until(lambda: len(sidecar.lines(outcome="ok")) == 5)
    assert [line["id"] for line in sidecar.lines(outcome="ok")[2:]] == [row["id"] for row in waiting[:3]]
    sent[3].cancel()


async def test_other_reasons_to_wait(start, ollama):
    sidecar = await start("queue: {slots: 4, leakRate: 0.01}")
    await until(lambda: sidecar.metric("sidecar_upstream_up"))
    requests = [(user("a"), chat()), (user("b"), chat()), (user("c"), chat(num_ctx=8192))]
    _, sent, _ = await line_up(sidecar, ollama, *requests)

    async def reasons_are(*reasons):
        return tuple(row["reason"] for row in (await sidecar.status())["waiting"]) == reasons

    await until(lambda: reasons_are("model load", "another model"))
    assert (await sidecar.status())["running"][0]["state"] == "loading"
    sent[0].cancel()
    await until(lambda: reasons_are("leak rate", "leak rate"))
    first, second = (row["estimatedWaitMs"] for row in (await sidecar.status())["waiting"])
    assert first > 60_000 and second - first == pytest.approx(100_000, rel=0.05)

    assert (await get(sidecar, "/sidecar/ready"))[0] == 200
    await ollama.down()
    await until(lambda: is_away(sidecar))
    await until(lambda: reasons_are("upstream away", "upstream away"))
    assert (await get(sidecar, "/sidecar/health"))[0] == 200
    await ollama.up()
    assert (await get(sidecar, "/sidecar/ready"))[0] == 200
    for task in sent:
        task.cancel()


async def is_away(sidecar):
    return await get(sidecar, "/sidecar/ready") == (503, {"status": "upstream away", "breaker": "open"})


async def test_a_caller_sees_only_its_own_requests_and_no_admin_path(start, ollama):
    sidecar = await start(f"{{queue: {{slots: 1}}, auth: {{keys: [{key_entry('alice')}, {key_entry('bob')}]}}}}")
    alice, bob = bearer("alice-secret"), bearer("bob-secret")
    go, sent, status = await line_up(sidecar, ollama, (alice, chat()), (alice, chat()), (bob, chat()))

    _, hers = await get(sidecar, "/sidecar/queue", alice)
    _, his = await get(sidecar, "/k/bob-secret/sidecar/queue")
    assert (hers["depth"], hers["running"]) == (2, 1)
    assert [(row["caller"], row["position"]) for row in hers["requests"]] == [("alice", 0), ("alice", 2)]
    assert [(row["caller"], row["position"]) for row in his["requests"]] == [("bob", 1)]
    assert hers["estimatedWaitMs"] > hers["requests"][1]["estimatedWaitMs"] > 0
    assert (await get(sidecar, "/sidecar/queue"))[0] == 401

    cancel = f"{paths.REQUESTS}/{status['running'][0]['id']}"
    for method, path in (("GET", paths.STATUS), ("GET", "/metrics"), ("DELETE", cancel)):
        for headers in ({}, alice, bearer("")):
            async with sidecar.http.request(method, path, headers=headers) as response:
                assert response.status == 401
    go.set()
    assert [response.status for response in await asyncio.gather(*sent)] == [200] * 3


async def test_forecasts_follow_a_model_that_slows_tenfold(start, ollama):
    sidecar = await start("queue: {slots: 1}")

    async def cost_of_one_more():
        for _ in range(6):
            await sidecar.post(chat(10))
        _, sent, status = await line_up(sidecar, ollama, *[({}, chat(1))] + [({}, chat(100))] * 2)
        for task in sent:
            task.cancel()
        await sidecar.reaches(0, 0)
        return status["waiting"][1]["estimatedWaitMs"] - status["waiting"][0]["estimatedWaitMs"]

    ollama.profile.output_rate = 1000
    before = await cost_of_one_more()
    ollama.profile.output_rate = 100
    assert await cost_of_one_more() > 3 * before
