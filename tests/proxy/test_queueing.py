import asyncio
import json
import time

import pytest

from sidecar.simulation.answers import text
from sidecar.simulation.ollama import EMBEDDER, OTHER_MODEL
from tests.support import churn
from tests.support.process import chat, until, user

QWEN = 'rateLimiting: {models: [{name: "qwen3:32b", rate: %s, burst: 2, key: user_id, whenEmpty: %s}]}'


def numbers(response, *names):
    return [int(response.headers[name]) for name in names]


async def test_an_empty_bucket_holds_the_request_and_delays_nobody_else(start):
    sidecar, began = await start(QWEN % (0.001, "hold")), time.time()
    first, _ = await sidecar.post(headers=user("alice")), await sidecar.post(headers=user("alice"))
    third = sidecar.send(headers=user("alice"))
    await sidecar.reaches(0, 1)
    other = await sidecar.post(headers=user("bob"))

    assert not third.done()
    for response in (first, other):
        assert numbers(response, "X-RateLimit-Limit", "X-RateLimit-Remaining") == [2, 1]
    assert began + 1000 <= int(first.headers["X-RateLimit-Reset"]) <= time.time() + 1001
    await sidecar.reconfigure(QWEN % (1000, "hold"))
    third = await third
    waited, forecast = numbers(third, "X-Queue-Wait-Ms", "X-Queue-Estimated-Wait-Ms")
    assert third.status == 200
    assert third.headers["Server-Timing"] == f"queue;dur={waited}"
    assert 1000 - (time.time() - began) <= forecast / 1000 <= 1000
    line = await sidecar.logged(id=third.headers["X-Request-Id"])
    assert line["caller"] == "alice"
    assert line["wait_ms"] == line["wait_own_limit_ms"] == waited > 0


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/api/chat", lambda body: body["error"]),
        ("/v1/chat/completions", lambda body: body["error"]["message"]),
        (
            "/v1/messages",
            lambda body: (
                body["type"] == "error" and body["error"]["type"] == "rate_limit_error" and body["error"]["message"]
            ),
        ),
    ],
)
async def test_reject_answers_429_in_the_shape_of_the_api(start, path, message):
    sidecar = await start(QWEN % (0.001, "reject"))
    *_, refused = [await sidecar.post(path=path) for _ in range(3)]
    assert refused.status == 429
    assert b"\n" not in await refused.read()
    assert "model:qwen3:32b" in message(await refused.json())
    assert 990 < int(refused.headers["Retry-After"]) == -(-int(refused.headers["retry-after-ms"]) // 1000) <= 1000


async def test_every_spelling_meets_the_same_limit_and_an_unreadable_body_the_general_one(start):
    sidecar = await start(QWEN % (0.001, "reject"))
    await sidecar.post(), await sidecar.post()
    for body, path in [
        (chat(model="Library/QWEN3:32b:local"), "/api/chat"),
        (b'{"MODEL":"qwen3:32b","prompt":"x"} junk', "/api/generate"),
        (chat(), "/v1/%6dessages?beta=true"),
    ]:
        assert (await sidecar.post(body, path)).status == 429
    unreadable = await sidecar.post(b"{not json")
    assert unreadable.status == 400
    assert unreadable.headers["X-RateLimit-Limit"] == "1000"


async def test_a_request_without_the_rules_key_is_counted_under_its_caller(start):
    sidecar = await start("rateLimiting: {global: {rate: 0.001, whenEmpty: reject, key: 'header:X-Team'}}")
    sent = [{"X-Team": "a"}, {"X-Team": "a", "User-Agent": "other"}, {"X-Team": "b"}, {}, {}, {"User-Agent": "other"}]
    assert [(await sidecar.post(headers=headers)).status for headers in sent] == [200, 429, 200, 200, 429, 200]


async def test_a_newcomer_goes_before_a_flood_and_the_headers_tell_the_truth(start, ollama):
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    flood = [sidecar.send(chat(1), headers=user("batch")) for _ in range(40)]
    await sidecar.reaches(1, 39)
    newcomer = sidecar.send(chat(60), headers=user("chat") | {"X-Request-Id": "my.id-1"})
    await sidecar.reaches(1, 40)
    go.set()

    response, _ = await asyncio.gather(newcomer, asyncio.gather(*flood))
    assert [seen.headers["X-User-ID"] for seen in ollama.seen[:3]] == ["batch", "chat", "batch"]
    assert response.headers["X-Queue-Depth"] == "39"
    assert response.headers["X-Request-Id"] == "my.id-1"
    line = await sidecar.logged(id="my.id-1")
    assert int(response.headers["X-Queue-Wait-Ms"]) == line["wait_ms"] <= line["total_ms"] - 590


async def test_600_at_once_all_get_their_answer_one_at_a_time(start, ollama):
    ollama.profile.output_rate = 1e6
    sidecar = await start("queue: {slots: 1}")
    responses = await asyncio.gather(*(sidecar.post() for _ in range(600)))
    assert {response.status for response in responses} == {200}
    assert ollama.most_inside == 1
    await until(lambda: len(sidecar.lines(outcome="ok")) == 600)


async def test_no_request_starts_before_the_leak_rate_allows_and_none_is_refused(start, ollama):
    """A busy machine can only make a start late. That the gaps are even is tested in virtual time."""
    sidecar, starts = await start("queue: {leakRate: 20}"), []
    ollama.always = lambda request: starts.append(time.monotonic()) or ollama.simulate(request)
    began = time.monotonic()
    responses = await asyncio.gather(*(sidecar.post(chat(1)) for _ in range(21)))
    assert {response.status for response in responses} == {200}
    for earlier_starts, started in enumerate(starts):
        assert started - began >= earlier_starts / 20


async def test_an_embedder_and_a_mistyped_model_do_not_wait_for_a_long_answer(start, ollama):
    sidecar = await start()
    long = sidecar.send(chat(100_000))
    await until(lambda: ollama.engine.loads)
    assert (await sidecar.post({"model": EMBEDDER, "input": "x"}, "/api/embed")).status == 200
    assert (await sidecar.post(chat(model="qwen3:23b"))).status == 404
    assert not long.done()
    long.cancel()


async def test_alternating_models_are_grouped_by_what_the_upstream_reports(start, ollama):
    ollama.profile.load_seconds = 0.3
    sidecar = await start()
    await asyncio.gather(*(sidecar.post(chat(model=model)) for model in ["qwen3:32b", OTHER_MODEL] * 6))
    assert ollama.engine.loads <= 4


async def test_a_full_queue_refuses_the_flood_and_not_the_newcomer(start, ollama):
    sidecar, go = await start("queue: {slots: 1, capacity: 3}"), ollama.block()
    flood = [sidecar.send(headers=user("batch")) for _ in range(4)]
    await sidecar.reaches(1, 3)
    newcomer = sidecar.send(headers=user("chat"))
    (refused,), _ = await asyncio.wait(flood, return_when=asyncio.FIRST_COMPLETED)
    go.set()

    assert refused.result().status == 503
    assert "Retry-After" in refused.result().headers
    assert (await newcomer).status == 200
    assert sorted(response.status for response in await asyncio.gather(*flood)) == [200, 200, 200, 503]


async def test_max_wait_gives_a_503(start, ollama):
    sidecar, go = await start("queue: {slots: 1, maxWait: 0.2}"), ollama.block()
    running = sidecar.send()
    await sidecar.reaches(1, 0)
    late = await sidecar.post()
    go.set()
    assert late.status == 503
    assert "maxWait" in await late.text()
    assert (await running).status == 200


async def test_a_background_job_gives_way_and_its_client_sees_one_whole_answer(start, ollama):
    sidecar = await start()
    await asyncio.gather(sidecar.post(chat(20)), sidecar.post(chat(20)))  # which shows that there is one slot
    ollama.seen.clear()
    job = sidecar.send(chat(400), headers=user("batch") | {"X-Priority": "background"})
    await until(lambda: len(ollama.seen) == 1)
    await sidecar.post(headers=user("chat"))

    assert not job.done()
    assert json.loads(await (await job).read())["message"]["content"] == text(400)
    assert [seen.hung_up for seen in ollama.seen] == [True, False, False]
    assert (await sidecar.logged(caller="batch"))["interruptions"] == 1
    assert await sidecar.metric("sidecar_wasted_gpu_seconds_total") > 0


async def test_the_priority_header_cannot_raise(start):
    sidecar = await start()
    await sidecar.post(headers={"X-Priority": "interactive"})
    assert (await sidecar.logged())["priority"] == "normal"


async def test_1000_disconnects_at_random_stages_leak_no_slot_place_or_token(start, ollama):
    ollama.profile.output_rate = 500
    sidecar = await start("rateLimiting: {global: {rate: 0.000001, burst: 5000}}\nqueue: {slots: 1}")
    await churn.disconnects(sidecar, count=1000, seed=1)
    status = await sidecar.reaches(0, 0)
    await until(lambda: ollama.inside == 0)

    async def every_request_is_logged():
        return len(sidecar.lines(route="/api/chat")) == await sidecar.metric("sidecar_requests_total")

    await until(every_request_is_logged)
    lines = sidecar.lines(route="/api/chat")
    ran, waited = sum("gpu_ms" in line for line in lines), sum("wait_ms" in line for line in lines)
    assert 10 < ran < waited < len(lines)  # they left at every stage
    assert round(sum(bucket["capacity"] - bucket["tokens"] for bucket in status["buckets"])) == ran
    assert await sidecar.metric("sidecar_queue_bytes") == 0
    assert (await sidecar.post()).headers["X-Queue-Depth"] == "0"  # and it is answered, so the one slot is free
