"""What is charged for a prompt whose answer reports no counts, in virtual time."""

import asyncio

import pytest

from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import virtual
from tests.support.world import World

HUGE = "some words " * 50_000


async def charged_after_leaving(world, *arguments, **options):
    asking = world.send("leaver", *arguments, **options)
    await asyncio.sleep(2)
    asking.cancel()
    await asyncio.sleep(1)
    usage = world.of("leaver")[0].record.queue.usage
    assert usage.estimated
    return usage.prompt_tokens


@pytest.mark.parametrize("prompt_rate", [1e9, 100], ids=["in the answer", "in the prompt"])
@virtual
async def test_a_stopped_request_is_charged_no_more_than_the_loaded_context(prompt_rate):
    world = World(Profile(prompt_rate=prompt_rate))
    await world.ask("other")
    assert await charged_after_leaving(world, 3500, HUGE) == world.engine.profile.default_context


@virtual
async def test_before_the_model_is_loaded_the_context_that_was_asked_for_is_the_most():
    assert await charged_after_leaving(World(Profile(load_seconds=60)), 35, HUGE, num_ctx=8192) == 8192


@virtual
async def test_a_batch_of_embeddings_may_be_longer_than_the_context():
    world = World(Profile(prompt_rate=100))
    await world.ask("other", 0, model=EMBEDDER)
    charged = await charged_after_leaving(world, 0, ["some words " * 500] * 100, EMBEDDER)
    assert charged > world.engine.profile.default_context
