"""The sidecar's own paths."""

import asyncio
import time

import pytest

from sidecar.service.admin import urls
from sidecar.simulation.ollama import OTHER_MODEL
from tests.support.process import bearer, chat, command, key_entry, until, user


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
    assert forecasts == sorted(set(forecasts))
    assert forecasts[-1] == pytest.approx(1e6, rel=0.05)
    assert waiting[1]["waitedMs"] > waiting[0]["waitedMs"]
    assert {row["caller"]: row["waiting"] for row in status["callers"]} == {"first": 0, "batch": 3, "alice": 1}
    assert sum(row["share"] for row in status["callers"]) == pytest.approx(1, abs=0.01)

    bucket = next(bucket for bucket in status["buckets"] if bucket["key"].endswith("batch"))
    assert bucket["rule"] == "global"
    assert bucket["capacity"] == 3
    assert bucket["refillRate"] == 0.001
    assert bucket["held"] == 1
    assert bucket["tokens"] < 1
    assert bucket["lastRefill"] == pytest.approx(time.time() * 1000, abs=60_000)

    _, short = await get(sidecar, f"{urls.STATUS}?limit=1", sidecar.admin)
    assert [len(short[name]) for name in ("waiting", "callers", "buckets")] == [1, 1, 1]
    assert short["depth"] == 4
    assert short["callerCount"] == 3
    assert (await get(sidecar, f"{urls.STATUS}?limit=-1", sidecar.admin))[0] == 400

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

    await until(lambda: reasons_are("leak rate", "other options"))
    assert (await sidecar.status())["running"][0]["state"] == "loading"
    sent[0].cancel()
    await sidecar.reaches(0, 2)
    first, second = (row["estimatedWaitMs"] for row in (await sidecar.status())["waiting"])
    assert first > 60_000
    assert second - first == pytest.approx(100_000, rel=0.05)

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
    assert hers["depth"] == 2
    assert hers["running"] == 1
    assert [(row["caller"], row["position"]) for row in hers["requests"]] == [("alice", 0), ("alice", 2)]
    assert [(row["caller"], row["position"]) for row in his["requests"]] == [("bob", 1)]
    assert hers["estimatedWaitMs"] > hers["requests"][1]["estimatedWaitMs"] > 0
    assert (await get(sidecar, "/sidecar/queue"))[0] == 401

    cancel = f"{urls.REQUESTS}/{status['running'][0]['id']}"
    for method, path in (("GET", urls.STATUS), ("GET", "/metrics"), ("DELETE", cancel)):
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


async def test_a_request_waits_for_another_models_load_to_get_under_way(start, ollama):
    sidecar = await start()
    go, sent, status = await line_up(sidecar, ollama, ({}, chat()), ({}, chat(model=OTHER_MODEL)))
    assert status["waiting"][0]["reason"] == "model load"
    go.set()
    await asyncio.gather(*sent)


async def test_the_forecast_for_a_new_request_prices_it_under_a_token_budget(start):
    sidecar = await start("rateLimiting: {global: {tokensPerMinute: 600}}")
    await sidecar.post(chat(1, text="x" * 2200))  # it leaves about 40 tokens, of the 260 that a chat is guessed at
    _, queue = await get(sidecar, "/sidecar/queue")
    assert queue["estimatedWaitMs"] > 5000


async def test_cancel_ends_one_request_even_if_clients_chose_the_same_id(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    same_id = [(user(name) | {"X-Request-Id": "1"}, chat()) for name in ("alice", "bob", "carol")]
    go, sent, status = await line_up(sidecar, ollama, *same_id)

    assert (await command("cancel", status["waiting"][0]["id"], env=sidecar.env))[0] == 0
    assert (await command("cancel", "1", env=sidecar.env))[0] == 0
    go.set()
    responses = await asyncio.gather(*sent)
    assert [response.status for response in responses] == [409, 409, 200]
    assert {response.headers["X-Request-Id"] for response in responses} == {"1"}
