"""Free slots are found and used, with no configuration and from a cold start."""

import asyncio

import pytest

from sidecar.simulation.engine import Profile
from tests.support.virtual import now, run, virtual
from tests.support.world import World

every_api = pytest.mark.parametrize("api", ["native", "stream", "blind"])
ENDLESS = 35 * 600


def slots_seen(world):
    return [world.snapshot.slots_of(weights) for weights in world.proxy.health.loaded.values()]


@every_api
@pytest.mark.parametrize("caller", ["somebody else", "agent"])
@virtual
async def test_a_free_slot_is_found_within_a_second_beside_answers_that_never_end(api, caller):
    world = World(Profile(load_seconds=0, parallel=4), api=api)
    long = world.flood("agent", 3, ENDLESS)
    await asyncio.sleep(2)
    assert (await world.ask(caller, 5)).wait < 1
    await long


@virtual
async def test_slots_are_not_forgotten_while_streams_are_using_them():
    world = World(Profile(load_seconds=0, parallel=4))
    await world.flood("warm-up", 8)
    long = world.flood("agent", 3, ENDLESS)
    for _ in range(40):
        await asyncio.sleep(3)
        assert (await world.ask("chat", 5)).wait < 0.1
    assert slots_seen(world) == [4]
    await long


@every_api
@virtual
async def test_slots_are_found_and_follow_a_change(api):
    world = World(Profile(load_seconds=0), api=api)
    for parallel in (1, 4, 1):
        world.engine.profile.parallel = parallel
        world.engine.runners.clear()
        await world.flood("x", 300, 175)
        assert slots_seen(world) == [parallel]


@virtual
async def test_a_fixed_number_of_slots_is_never_exceeded():
    world = World(Profile(parallel=4), queue={"slots": 2})
    await world.flood("x", 100, 1)
    assert world.gpu.most_inside == 2


@virtual
async def test_a_fixed_number_is_only_a_ceiling_for_a_model_that_runs_one_at_a_time():
    world = World(Profile(load_seconds=0, parallel=1), queue={"slots": 4})
    flood = world.flood("batch", 40)
    await asyncio.sleep(10.5)
    assert (await world.ask("chat", 5)).wait < 1.01
    await flood


@pytest.mark.parametrize("api", ["native", "blind"])
@virtual
async def test_a_request_that_finds_an_unknown_slot_and_answers_in_one_piece_is_charged(api):
    world = World(Profile(load_seconds=0, parallel=2), api=api)
    await world.ask("first", stream=False)
    long = world.send("long", 700, stream=False)
    await asyncio.sleep(1)
    short = await world.ask("short", 70, stream=False)
    await long
    assert short.wait < 0.1
    assert 0.45 < short.ticket.gpu_seconds / short.own_seconds < 1.05


@pytest.mark.parametrize("api", ["native", "blind"])
def test_a_flood_of_requests_that_are_mostly_handling_is_as_quick_as_with_ollama_alone(api):
    async def seconds(direct):
        world = World(Profile(1e9, 200, load_seconds=0, handling_seconds=0.01), direct=direct, api=api)
        for _ in range(10):
            await world.ask("labels", 1, stream=False)
        began = now()
        await world.flood("labels", 300, 1, stream=False)
        return now() - began

    assert run(seconds(direct=False)) < 1.05 * run(seconds(direct=True))
