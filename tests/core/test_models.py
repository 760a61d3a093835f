"""Requests clash only where Ollama would really load a model."""

import asyncio

import pytest

from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER, Modelfile
from tests.support.virtual import now, run, virtual
from tests.support.world import BACKGROUND, World


@pytest.mark.parametrize("num_ctx", [(None, 4096), (4096, None)])
@virtual
async def test_spelling_out_the_default_context_is_no_clash(num_ctx):
    world = World(Profile(parallel=2, default_context=4096))
    await world.ask("first", num_ctx=num_ctx[0])
    long = world.send("first", 3500, num_ctx=num_ctx[0])
    await asyncio.sleep(5)
    other = await world.ask("second", num_ctx=num_ctx[1])
    assert other.wait < 1
    assert not other.ticket.evicted
    await long


@virtual
async def test_models_that_fit_together_run_together():
    world = World(Profile(most_models=6, load_seconds=1))
    await asyncio.gather(*(world.flood(model, 10, 350, model=model) for model in "abcdef"))
    assert now() < 110


@virtual
async def test_what_was_learned_follows_the_weights_to_a_copy():
    world = World()
    world.gpu.models["copy:latest"] = Modelfile("b:latest")
    await world.ask("x", model="b")
    await world.ask("x", model="a")
    busy = asyncio.gather(*(world.agent("team", 200, 2, gap=0, topic=str(n)) for n in range(3)))
    await asyncio.sleep(20)
    asked = await world.ask("other", model="copy")
    assert asked.sent - asked.arrived > 0  # it was held while the other drained, so the clash was known
    assert asked.wait < 10
    await busy


@virtual
async def test_a_load_that_is_waiting_holds_up_nobody_on_a_model_that_stays():
    world = World(Profile(most_models=2))
    await world.ask("x", 0, model=EMBEDDER)
    long = asyncio.gather(world.ask("x", 3500, model="a"), world.ask("y", 3500, model="b"))
    await asyncio.sleep(20)
    newcomer = world.send("z", model="c")
    await asyncio.sleep(5)
    assert (await world.ask("indexer", 0, model=EMBEDDER)).wait < 0.1
    await asyncio.gather(long, newcomer)


def test_keep_alive_0_causes_no_more_loads_than_directly():
    async def loads(direct):
        world = World(direct=direct)
        await world.flood("batch", 20, keep_alive=0)
        return world.engine.loads

    assert run(loads(direct=False)) == run(loads(direct=True)) == 1


@virtual
async def test_the_cost_of_a_reload_leaves_out_the_wait_for_it():
    world = World()
    long = world.send("x", 3500)
    await asyncio.sleep(10)
    other = await world.ask("y", model="b")
    assert other.wait > 90
    assert other.ticket.load_seconds == pytest.approx(5, abs=0.3)
    assert other.ticket.gpu_seconds == pytest.approx(6, abs=0.3)
    await long


@virtual
async def test_a_person_who_joins_a_machines_load_cuts_in_before_the_clash_is_known():
    world = World(Profile(load_seconds=3))
    await world.ask("second", model="b")
    busy = world.flood("second", 60, model="b", stream=False)
    await asyncio.sleep(5)
    batch = world.flood("first", 5, priority=BACKGROUND, stream=False)
    await asyncio.sleep(2)
    assert (await world.ask("alice")).wait < 3 + 4 * 1.1  # the load, and the requests that Ollama has already
    await asyncio.gather(busy, batch)
