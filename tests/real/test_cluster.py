"""Real sidecars that share their limits through a real Valkey."""

import asyncio
import hashlib
import json
import time
from collections import Counter

import pytest

from tests.support.needs import free_port
from tests.support.process import bearer, chat, command, key_entry, until
from tests.support.valkey import PASSWORD, RealValkey

ALICE, BOB = bearer("alice-secret"), bearer("bob-secret")
KEYS = f"auth: {{keys: [{key_entry('alice')}, {key_entry('bob')}]}}\n"
SLOW = "rate: 0.001, burst: 100"  # within a test, nothing is refilled


@pytest.fixture
async def valkey():
    async with RealValkey() as server:
        yield server


@pytest.fixture
def join(start, valkey):
    async def join(limits, env=None, **options):
        config = f"{valkey.config}{KEYS}rateLimiting: {{global: {{{limits}}}}}"
        return await start(config, env=valkey.env | (env or {}), **options)

    return join


def python_path(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


async def burst(sidecars, count, body=None, headers=ALICE):
    """How many of `count` requests, sent at once and in turn to each sidecar, got each status."""
    sent = (sidecars[index % len(sidecars)].post(body or chat(1), headers=headers) for index in range(count))
    return Counter(response.status for response in await asyncio.gather(*sent))


async def level(sidecar, unit="requests", key="caller:alice"):
    buckets = (await sidecar.status())["buckets"]
    return next((bucket["tokens"] for bucket in buckets if (bucket["unit"], bucket["key"]) == (unit, key)), None)


async def level_reaches(sidecar, tokens, within=0.5, **bucket):
    async def is_there():
        return await level(sidecar, **bucket) == pytest.approx(tokens, abs=within)

    await until(is_there)


async def sharing(sidecars, up):
    async def all_agree():
        return all([(await sidecar.status())["cluster"]["up"] is up for sidecar in sidecars])

    await until(all_agree)


async def stored_counts_reach(valkey, used, pending=0):
    async def is_there():
        quotas = [fields for key, fields in (await valkey.contents()).items() if ":quota:" in key]
        counts = [json.loads(count) for fields in quotas for count in fields.values()]
        return (sum(count[0] for count in counts), sum(count[1] for count in counts)) == (used, pending)

    await until(is_there)


async def test_a_rate_holds_over_two_sidecars_whose_clocks_disagree(join, tmp_path):
    toward_noon = 3600 if time.localtime().tm_hour < 12 else -3600
    clocks = (
        "import time\nwall, steady = time.time, time.monotonic\n"
        f"time.time, time.monotonic = lambda: wall() + {toward_noon}, lambda: steady() + 1e6"
    )
    limits = "rate: 4, burst: 2"
    pair = await asyncio.gather(join(limits), join(limits, python_path(tmp_path, sitecustomize=clocks)))
    began = time.monotonic()
    assert await burst(pair, 42) == {200: 42}
    assert time.monotonic() - began == pytest.approx(10, rel=0.1)


async def test_a_flood_on_one_sidecar_does_not_starve_a_larger_request_on_another(join, ollama):
    flooded, other = await asyncio.gather(*(join("tokensPerMinute: 6000") for _ in range(2)))
    await flooded.post(chat(1, "x" * 24_000), headers=ALICE)
    await until(lambda: level(other, "tokens"))
    flood = [flooded.send(chat(1, "x" * 20), headers=ALICE) for _ in range(100)]
    assert (await other.post(chat(1, "x" * 200), headers=ALICE)).status == 200
    assert sum(request.done() for request in flood) < 75
    for request in flood:
        request.cancel()


async def test_a_token_budget_is_corrected_everywhere_to_what_was_used(join):
    one, other = await asyncio.gather(*(join("tokensPerMinute: 60") for _ in range(2)))
    answer = await (await one.post(chat(5, "x" * 2000), headers=ALICE)).json()
    assert answer["prompt_eval_count"] > 500

    async def both_are_in_the_same_debt():
        here, there = await level(one, "tokens"), await level(other, "tokens")
        return here < -400 and there == pytest.approx(here, abs=1)

    await until(both_are_in_the_same_debt)
    assert (await other.post(headers=BOB)).status == 200


async def test_a_daily_quota_is_exact_for_a_burst_on_both_and_no_secret_is_stored(join, valkey):
    pair = await asyncio.gather(*(join("requestsPerDay: 15, key: api_key") for _ in range(2)))
    assert await burst(pair, 40) == {200: 15, 429: 25}
    assert await burst(pair, 2) == {429: 2}
    assert await burst(pair, 2, headers=BOB) == {200: 2}

    stored = str(await valkey.contents())
    assert "api_key:alice" in stored
    assert "alice-secret" not in stored
    assert hashlib.sha256(b"alice-secret").hexdigest()[:8] not in stored


async def test_a_token_quota_admits_as_many_on_two_sidecars_as_on_one(join, ollama):
    pair = await asyncio.gather(*(join("tokensPerDay: 1000") for _ in range(2)))
    go = asyncio.Event()

    async def blocked(request):
        await go.wait()
        return await ollama.simulate(request)

    async def admitted(sidecars, headers):
        sent = [sidecars[index % len(sidecars)].send(chat(100), headers=headers) for index in range(30)]

        async def all_are_judged():
            rows = [row for sidecar in pair for row in (lambda s: s["running"] + s["waiting"])(await sidecar.status())]
            return len(rows) + sum(request.done() for request in sent) == 30

        await until(all_are_judged)
        held = sum(request.cancel() for request in sent)
        for sidecar in pair:
            await sidecar.reaches(0, 0)
        return held

    ollama.always = blocked
    assert 5 < await admitted(pair, ALICE) == await admitted(pair[:1], BOB) < 30


async def test_killing_valkey_under_load_fails_no_request_and_nothing_is_counted_twice(join, valkey):
    pair = await asyncio.gather(*(join("requestsPerDay: 100000") for _ in range(2)))
    statuses, stop = Counter(), asyncio.Event()

    async def load():
        while not stop.is_set():
            statuses.update(await burst(pair, 2))

    async def more_are_served():
        target = statuses.total() + 12
        await until(lambda: statuses.total() >= target)

    clients = asyncio.gather(*(load() for _ in range(3)))
    await more_are_served()
    await valkey.kill()
    await sharing(pair, False)
    await more_are_served()
    for sidecar in pair:
        assert "limits are not shared" in (await sidecar.status())["problems"][0]
        assert await sidecar.metric("sidecar_cluster_up") == 0

    await valkey.start()
    await sharing(pair, True)
    await more_are_served()
    stop.set()
    await clients
    assert statuses.keys() == {200}
    await stored_counts_reach(valkey, statuses[200])
    for sidecar in pair:
        assert (await sidecar.status())["problems"] == []
        assert await sidecar.metric("sidecar_cluster_up") == 1
        assert len(sidecar.lines("Valkey is away")) == 1

    await valkey.client.flushall()
    await stored_counts_reach(valkey, statuses[200])


async def test_a_frozen_valkey_stalls_nobody_and_is_caught_up_with(join, valkey):
    pair = one, other = await asyncio.gather(*(join(f"{SLOW}, requestsPerDay: 12") for _ in range(2)))
    valkey.freeze()
    assert await burst([one], 5) + await burst([other], 3) == {200: 8}
    await sharing(pair, False)
    valkey.thaw()
    await sharing(pair, True)
    for sidecar in pair:
        await level_reaches(sidecar, 92)
    assert await burst(pair, 10) == {200: 4, 429: 6}


async def test_a_restarted_sidecar_catches_up_and_counts_nothing_twice(join, valkey):
    limits = f"{SLOW}, requestsPerDay: 10"
    one, other = await asyncio.gather(join(limits), join(limits))
    assert await burst([one, other], 6) == {200: 6}
    await stored_counts_reach(valkey, 6)
    one.process.terminate()  # this one stores its counts, and the other loses them
    await one.process.wait()
    await other.close()
    for file in other.state.glob("usage.sqlite3*"):
        file.unlink()

    pair = await asyncio.gather(join(limits, folder=one.folder), join(limits, folder=other.folder))
    for sidecar in pair:
        await level_reaches(sidecar, 94)
    assert await burst(pair, 10) == {200: 4, 429: 6}
    await stored_counts_reach(valkey, 10)


async def test_old_spends_are_charged_only_as_far_as_they_are_not_refilled(join, valkey):
    now, _ = await valkey.client.time()
    spends = [(now - 5000 + index, "alice", 1) for index in range(450)] + [(now - 1000, "bob", 150)]
    for at, name, amount in spends:
        entry = ["another sidecar", [[["global", "requests", f"caller:{name}"], amount]]]
        await valkey.client.xadd("ollama-sidecar:spends", {"json": json.dumps(entry)}, id=f"{at}000-0")
    await valkey.client.xadd("ollama-sidecar:spends", {"json": "not an entry"})

    sidecar = await join("rate: 0.1, burst: 200")
    await level_reaches(sidecar, 150, within=3, key="caller:bob")
    assert await level(sidecar) is None  # still full


async def test_the_requests_of_a_dead_sidecar_stop_counting(join, valkey, ollama):
    dying, other = await asyncio.gather(*(join("requestsPerDay: 3") for _ in range(2)))
    ollama.block()
    waiting = asyncio.gather(*(dying.post(headers=ALICE) for _ in range(3)), return_exceptions=True)
    await stored_counts_reach(valkey, 0, pending=3)
    assert await burst([other], 1) == {429: 1}

    dying.process.kill()
    await waiting
    for lease in await valkey.client.keys("*:lease:*"):  # to spare the test the wait
        assert 0 < await valkey.client.ttl(lease) <= 5
        await valkey.client.delete(lease)
    assert await burst([other], 4) == {200: 3, 429: 1}


async def test_a_wrong_password_is_reported_and_never_shown(join):
    sidecar = await join("requestsPerDay: 2", {"VALKEY_PASSWORD": f"not-{PASSWORD}"})
    assert "password" in (await sidecar.logged("Valkey is away"))["cause"]
    assert await burst([sidecar], 3) == {200: 2, 429: 1}
    assert PASSWORD not in f"{sidecar.log} {await sidecar.status()}"


async def test_only_a_cluster_needs_the_package(start, tmp_path):
    without = python_path(tmp_path, sitecustomize="import sys\nsys.modules['valkey'] = None")
    alone = await start(env=without)
    assert (await alone.post()).status == 200
    assert "cluster" not in await alone.status()
    assert "cluster" not in await (await alone.http.get("/metrics", headers=alone.admin)).text()

    for url, env, problem in (
        (f"valkey://127.0.0.1:{free_port()}", without, ".[valkey]"),
        ("valkey://127.0.0.1:port", {}, "cluster.url"),
    ):
        (config := tmp_path / "cluster.yaml").write_text(f"cluster: {{url: '{url}'}}")
        flags = "--config", config, "--listen", "127.0.0.1:0", "--upstream", alone.url
        code, out, err = await command("serve", *flags, env=alone.env | {"PYTHONPATH": ""} | env)
        assert code == 2
        assert problem in out + err
        assert "Traceback" not in err


async def test_a_store_that_answers_nonsense_is_only_away_and_the_alarm_ends_with_it(join, valkey):
    sidecar = await join(f"{SLOW}, requestsPerDay: 100")
    await burst([sidecar], 1)
    (quota,) = await until(lambda: valkey.client.keys("*quota*"))
    await valkey.client.set("ollama-sidecar:epoch", b"\xff")
    await sharing([sidecar], up=False)
    assert await burst([sidecar], 3) == {200: 3}

    await valkey.client.delete("ollama-sidecar:epoch", quota)
    await sharing([sidecar], up=True)
