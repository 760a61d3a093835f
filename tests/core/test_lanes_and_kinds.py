"""Who counts as light, and how one caller's unlike requests share its time."""

import asyncio

import pytest

from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import now, run, virtual
from tests.support.world import World


def loaded():
    return Profile(load_seconds=0)


@pytest.mark.parametrize(("direct", "is_prompt"), [(False, True), (True, False)])
@virtual
async def test_a_chat_does_not_wait_for_its_own_callers_batch(direct, is_prompt):
    world = World(loaded(), direct=direct)
    batch = world.flood("python-httpx", 100, stream=False)
    await asyncio.sleep(10.5)
    assert ((await world.ask("python-httpx", 5)).wait < 1.01) == is_prompt
    results = await batch
    assert results == sorted(results, key=lambda result: result.ended)


@virtual
async def test_more_kinds_of_request_do_not_add_to_a_callers_share():
    world = World(loaded())
    kinds = (world.flood("many", 200, **{field: 1}) for field in ("one", "two", "three"))
    await asyncio.gather(world.flood("one", 600), *kinds)
    assert world.gpu_seconds("many", 500) == pytest.approx(world.gpu_seconds("one", 500), rel=0.03)


@virtual
async def test_requests_that_follow_an_answer_do_not_hold_up_the_next_message():
    world = World(loaded())
    batch = world.flood("batch", 200, 70, stream=False)
    follow_ups = []
    for _ in range(5):
        await asyncio.sleep(11)
        assert (await world.ask("person", 175)).wait < 3.01  # only for the request that is running
        follow_ups.append(world.flood("person", 3, 105, stream=False))
    await asyncio.gather(batch, *follow_ups)


def test_shares_on_one_model_do_not_depend_on_a_model_beside_it():
    async def share(embeddings):
        world = World(loaded())
        await world.ask("agent", 0, model=EMBEDDER)
        await asyncio.gather(
            world.flood("agent", 200),
            world.flood("batch", 200),
            world.flood("agent", embeddings, 0, "text" * 1000, model=EMBEDDER),
        )
        return world.gpu_seconds("batch", 150)

    assert run(share(200)) == pytest.approx(run(share(0)), abs=2)


@virtual
async def test_callers_who_all_look_light_leave_a_steady_one_its_part():
    world = World(loaded())
    agent = asyncio.create_task(world.agent("agent", 400, 2, gap=0, tokens=35))

    async def strangers(worker):
        for index in range(200):
            await world.ask(f"once{worker}-{index}")

    await asyncio.gather(strangers(0), strangers(1))
    assert world.gpu_seconds("agent", now()) / now() > 0.25
    await agent
