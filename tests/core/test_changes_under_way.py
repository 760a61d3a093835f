"""A reload, an upgrade or a crash while requests are here, in virtual time."""

import asyncio

import pytest
from aiohttp import web

from sidecar.proxy.upstream.catalog import LISTING_SECONDS
from sidecar.simulation import answers
from sidecar.simulation.engine import Profile
from tests.core.test_giving_way import LONG, world_with_agent
from tests.support.virtual import virtual
from tests.support.world import BACKGROUND, KEYS, Gpu, World

ONE_SLOT = {"slots": 1, "preempt": False}
FALLBACKS = [{"model": "a", "to": "b", "afterWait": 20, "url": "http://other"}]


def break_connections(world):
    world.gpu.down()
    world.gpu.up()


@pytest.mark.parametrize(
    "change",
    [{}, {"fallbacks": FALLBACKS, "callers": [{"match": "*", "models": ["a"]}]}],
    ids=["removed", "no longer allowed"],
)
@virtual
async def test_a_fallback_that_a_reload_takes_away_gets_nothing_and_fails_nobody(change):
    world = World(Profile(load_seconds=0), queue=ONE_SLOT, fallbacks=FALLBACKS)
    other = Gpu(world, "other", Profile())
    await world.flood("earlier", 3, capped=False)
    requests = [world.send(name, LONG, capped=False) for name in ("first", "second")]
    await asyncio.sleep(1)
    await world.reconfigure(queue=ONE_SLOT, **change)
    assert [result.status for result in await asyncio.gather(*requests)] == [200, 200]
    assert other.most_inside == 0


@virtual
async def test_a_paused_answer_is_finished_though_its_key_was_revoked():
    world = await world_with_agent()
    running = world.send("agent", LONG, priority=BACKGROUND)
    await asyncio.sleep(5)
    kept = [key | {"forwardsUsers": True} for key in KEYS if key["priority"] != BACKGROUND]
    await world.reconfigure(auth={"keys": kept})
    await world.ask("chat", 5)
    job = await running
    assert (job.ticket.interruptions, job.text) == (1, answers.text(LONG))


@virtual
async def test_a_stream_that_is_cut_goes_on_in_spite_of_a_new_quota():
    world = await world_with_agent()
    running = world.send("agent", LONG)
    await asyncio.sleep(5)
    await world.reconfigure(rateLimiting={"global": {"requestsPerDay": 1}})
    later = world.send("agent")
    await asyncio.sleep(1)
    break_connections(world)
    assert (await running).text == answers.text(LONG)
    await later


@virtual
async def test_a_stream_goes_on_though_its_crashed_model_is_no_longer_listed():
    world = await world_with_agent()
    running = world.send("agent", LONG)
    await asyncio.sleep(5)
    with world.driver.tell() as (scheduler, now):
        scheduler.models_loaded({}, now)
    break_connections(world)
    assert (await running).text == answers.text(LONG)


@virtual
async def test_the_version_is_asked_again_and_stands_while_there_is_no_answer():
    world = World()
    replies = [web.Response(status=503), web.json_response({"version": "0.33.0"}), web.Response(status=503)]
    world.gpu.own_answers["/api/version"] = replies.pop
    await world.ready()
    assert not world.proxy.catalog.is_ollama
    for _ in range(2):
        await asyncio.sleep(LISTING_SECONDS + 1)
        assert world.proxy.catalog.has_llama_server
    assert not replies


@virtual
async def test_a_wait_inside_ollama_for_another_model_to_go_is_not_running():
    world = World(Profile(load_seconds=0), queue={"maxRun": 100, "preempt": False}, upstream={"silenceTimeout": 10})
    world.gpu.tokens_in_a_chunk = 1
    running = world.send("first", 35 * 90)
    await asyncio.sleep(1)
    assert (await world.ask("second", model="b")).status == 200
    assert (await running).status == 200
