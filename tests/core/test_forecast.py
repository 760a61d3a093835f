import asyncio
import random
from statistics import mean

import pytest

from sidecar.simulation.engine import Profile
from tests.support.forecasts import median_error, naive_error, unlike_callers
from tests.support.virtual import run, virtual
from tests.support.world import BACKGROUND, World


def test_unlike_callers_get_forecasts_within_a_fifth():
    async def errors(api, seed):
        world = World(api=api)
        await unlike_callers(world, random.Random(seed), seconds=6000)
        return median_error(world.results), naive_error(world.results)

    ours, naive = zip(*(run(errors(*day)) for day in [("native", 1), ("stream", 2), ("blind", 3)]), strict=True)
    assert mean(ours) <= 0.2 < min(naive)


@virtual
async def test_with_several_slots_where_prompts_stall_each_other_they_are_within_a_half():
    world = World(Profile(parallel=4))
    await unlike_callers(world, random.Random(4), seconds=6000)
    assert median_error(world.results) <= 0.5 < naive_error(world.results)


@virtual
async def test_an_idle_gpu_is_forecast_as_no_wait():
    assert (await World().ask("a")).ticket.forecast == 0


@virtual
async def test_it_follows_the_order_and_not_the_depth():
    world = World(Profile(load_seconds=0), queue={"slots": 1})
    await world.ask("batch", 70)
    flood = world.flood("batch", 50, 70)
    await asyncio.sleep(0.5)
    chat, background = await asyncio.gather(world.ask("chat"), world.ask("night", priority=BACKGROUND))
    assert chat.ticket.forecast == pytest.approx(1.5, abs=0.05)
    assert background.ticket.forecast == pytest.approx(background.wait, rel=0.1)
    assert (await flood)[-1].ticket.forecast == pytest.approx(98, abs=1)


@virtual
async def test_it_adapts_when_the_gpu_slows_tenfold():
    world = World(Profile(load_seconds=0))
    await world.flood("batch", 50)
    world.engine.profile.output_rate /= 10
    await world.flood("batch", 8)
    assert median_error(await world.flood("batch", 20)) < 0.1


@pytest.mark.parametrize("limit", [{"queue": {"leakRate": 0.2}}, {"rateLimiting": {"global": {"rate": 0.1}}}])
@virtual
async def test_it_includes_buckets_and_the_leak_rate(limit):
    world = World(Profile(load_seconds=0), **limit)
    await world.ask("a")
    assert median_error(await world.flood("a", 10)) < 0.02


@virtual
async def test_it_includes_reloads():
    world = World(Profile(load_seconds=20))
    for model in "aba":
        await world.ask("warm-up", model=model)
    _, _, last = await asyncio.gather(world.ask("x"), world.ask("y", model="b"), world.ask("z", priority=BACKGROUND))
    assert last.ticket.forecast == pytest.approx(last.ticket.wait.total, rel=0.1)


@virtual
async def test_an_agents_huge_cap_is_not_taken_at_face_value():
    world = World(Profile(load_seconds=0))
    await world.ask("agent", 100)
    agent = world.send("agent", 32_000, "x" * 8000)
    await asyncio.sleep(0.1)
    assert (await world.ask("chat")).ticket.forecast < 60
    await agent


@virtual
async def test_it_is_unknown_during_an_outage():
    world = World(Profile(load_seconds=0))
    await world.ask("earlier")
    world.gpu.down()
    first = world.send("first")
    await asyncio.sleep(1)
    second = world.send("second")
    await asyncio.sleep(1)
    world.gpu.up()
    await first
    assert (await second).ticket.forecast is None
