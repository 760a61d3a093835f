"""Pauses, rules that change under waiting requests, and a second GPU, in virtual time."""

import asyncio
from math import inf

import pytest

from sidecar.protocol.text import digest
from sidecar.proxy.pauses import EVERYBODY, Selection
from sidecar.simulation import answers
from sidecar.simulation.engine import Profile
from tests.support.troubles import invariants
from tests.support.virtual import now, virtual
from tests.support.world import Gpu, World

BATCH = Selection("team/batch")
PLAIN_KEY = {"keys": [{"name": "team", "sha256": digest("normal1"), "forwardsUsers": True}]}
SECOND_GPU = {"model": "a", "to": "a", "url": "http://other:80", "afterWait": 2}


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_a_pause_holds_a_callers_queue_and_loses_none_of_it(stream):
    world = World(check=invariants, queue={"maxWait": 100})
    batch = world.flood("batch", 10, 100, stream=stream)
    await asyncio.sleep(12)
    await world.proxy.exchanges.pause(BATCH, inf)
    paused_at = now()
    late = world.send("batch", 100, stream=stream)
    await asyncio.sleep(5)
    assert (await world.ask("alice")).wait < 0.1
    await asyncio.sleep(3600)
    held = [result for result in world.of("batch") if not result.ended]
    assert len(held) > 5
    assert all(not result.sent or result.sent <= paused_at for result in held)

    await world.proxy.exchanges.resume([BATCH])
    results = [*await batch, await late]
    assert {result.text for result in results} == {answers.text(100)}
    assert sorted(held, key=lambda result: result.ended) == held
    assert min(result.ticket.wait.operator for result in held) > 3600


@virtual
async def test_a_stream_that_can_be_continued_is_paused_in_mid_answer_and_another_finishes():
    world = World(Profile(continues=True, parallel=2, default_context=16_384), check=invariants)
    world.gpu.tokens_in_a_chunk = 8
    await world.ask("batch")
    await asyncio.sleep(30)  # for its proof
    stream, whole = world.send("batch", 2000), world.send("batch", 700, stream=False)
    await asyncio.sleep(10)
    await world.proxy.exchanges.pause(BATCH, 600)
    assert (await whole).attempts == 1
    assert world.gpu.inside == 0
    assert not stream.done()
    assert (await stream).text == answers.text(2000)
    assert stream.result().ticket.was_continued
    assert stream.result().ticket.wait.operator == pytest.approx(600, abs=1)


@virtual
async def test_max_wait_does_not_run_for_paused_requests_that_wait_for_their_tokens():
    world = World(check=invariants, queue={"maxWait": 30}, rateLimiting={"global": {"rate": 0.1, "burst": 1}})
    before = world.flood("batch", 4)
    await asyncio.sleep(5)
    await world.proxy.exchanges.pause(BATCH, 100)
    during = world.flood("batch", 6)
    assert {result.status for result in [*await before, *await during]} == {200}


@virtual
async def test_no_outage_deadline_runs_while_everybody_is_paused():
    world = World(check=invariants, upstream={"outageWait": 20})
    before = world.flood("batch", 5)
    await asyncio.sleep(0.5)
    world.gpu.down()
    await asyncio.sleep(15)
    await world.proxy.exchanges.pause(EVERYBODY, 600)
    during = world.flood("alice", 5)
    await asyncio.sleep(615)
    world.gpu.up()
    assert {result.status for result in [*await before, *await during]} == {200}


@virtual
async def test_a_reload_gives_waiting_requests_their_new_priority():
    world = World(check=invariants, auth=PLAIN_KEY)
    floods = asyncio.gather(world.flood("night", 20), world.flood("day", 20))
    await asyncio.sleep(10)
    changed_at = now()
    await world.reconfigure(auth=PLAIN_KEY, callers=[{"match": "*night*", "priority": "background"}])
    night, day = await floods
    last_of_day = max(result.ended for result in day)
    assert sum(changed_at < result.ended < last_of_day for result in night) <= 1
    assert [result.record.queue.priority for result in night][-10:] == ["background"] * 10


@virtual
async def test_a_reload_refuses_the_waiting_requests_for_a_model_that_it_takes_away():
    world = World(check=invariants, auth=PLAIN_KEY, queue={"slots": 1})
    flood = world.flood("night", 5, 300)
    await asyncio.sleep(1)
    await world.reconfigure(auth=PLAIN_KEY, queue={"slots": 1}, callers=[{"match": "team", "models": ["b"]}])
    assert [result.status for result in await flood] == [200, 403, 403, 403, 403]


@pytest.mark.parametrize("stream", [True, False])
@virtual
async def test_a_second_gpu_nearly_halves_a_flood(stream):
    async def seconds(fallbacks):
        world = World(check=invariants, fallbacks=fallbacks)
        other, began = Gpu(world, "other", Profile()), now()
        assert {result.status for result in await world.flood("batch", 40, 200, stream=stream)} == {200}
        assert other.most_inside == len(fallbacks)
        return now() - began

    speed_up = await seconds([]) / await seconds([SECOND_GPU])
    print(f"{speed_up:.2f}x")
    assert speed_up >= 1.8


@virtual
async def test_in_an_outage_the_second_gpu_serves_everybody_within_its_slots():
    world = World(check=invariants, fallbacks=[SECOND_GPU | {"slots": 2}], upstream={"outageWait": 10})
    other = Gpu(world, "other", Profile(parallel=2))
    await world.ready()
    world.gpu.down()
    assert {result.status for result in await world.flood("batch", 20, 300)} == {200}
    assert other.most_inside == 2


@virtual
async def test_requests_that_failed_here_wait_for_a_slot_there():
    world = World(check=invariants, fallbacks=[SECOND_GPU | {"afterWait": None}])
    other = Gpu(world, "other", Profile())
    world.gpu.fail = lambda job: 500
    assert {result.status for result in await world.flood("batch", 10)} == {200}
    assert other.most_inside == 1


@virtual
async def test_a_caller_does_not_fall_back_to_a_model_that_it_may_not_use():
    fallback = SECOND_GPU | {"to": "b"}
    world = World(fallbacks=[fallback], callers=[{"match": "*/limited", "models": ["a"]}])
    Gpu(world, "other", Profile())
    world.gpu.fail = lambda job: 500
    assert (await world.ask("limited")).status == 500
    assert (await world.ask("free")).status == 200
