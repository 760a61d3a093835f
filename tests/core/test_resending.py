"""A client that timed out sends its request again."""

import asyncio

import pytest

from sidecar.proxy.abandoned_places import KEPT_SECONDS
from tests.support.troubles import invariants
from tests.support.virtual import virtual
from tests.support.world import World

BODY = {"model": "a", "messages": [{"role": "user", "content": "hi"}], "stream": False, "options": {"num_predict": 35}}


async def ask(world, caller, body=BODY):
    async with await world.post("/api/chat", body, caller) as response:
        await response.read()
        return response.status


async def ask_with_timeout(world, caller, seconds, tries):
    """Returns the try that was answered."""
    for attempt in range(1, tries + 1):
        try:
            assert await asyncio.wait_for(ask(world, caller), seconds) == 200
        except TimeoutError:
            await asyncio.sleep(1)
        else:
            return attempt
    return None


@pytest.mark.parametrize("rival", ["script", "others"])
@virtual
async def test_a_request_that_is_sent_again_is_served_in_a_queue_that_is_longer_than_its_timeout(rival):
    """Ten loops keep the queue at 100 s. From the back, a client that waits for 40 s would never get there."""
    world = World(check=invariants, queue={"slots": 1})
    longer = BODY | {"options": {"num_predict": 350}}

    async def loop(index):
        for turn in range(5):
            await ask(world, "script" if rival == "script" else f"person{index}.{turn}", longer)

    loops = asyncio.gather(*map(loop, range(10)))
    await asyncio.sleep(30)
    assert await ask_with_timeout(world, "script", 40, tries=6) == 3
    await loops


@pytest.mark.parametrize(
    ("caller", "body", "pause", "keeps_place"),
    [
        ("alice", BODY, 1, True),
        ("alice", BODY, KEPT_SECONDS + 1, False),
        ("alice", BODY | {"messages": [{"role": "user", "content": "something else"}]}, 1, False),
        ("mallory", BODY, 1, False),
    ],
)
@virtual
async def test_only_the_same_request_of_the_same_caller_gets_the_place_and_only_for_a_while(
    caller, body, pause, keeps_place
):
    world = World(check=invariants, queue={"slots": 1})
    running = world.send("first", 35 * 200)
    await asyncio.sleep(1)
    assert await ask_with_timeout(world, "alice", 5, tries=1) is None
    later = world.send("bob")
    await asyncio.sleep(pause)
    await ask(world, caller, body)
    assert later.done() != keeps_place
    await asyncio.gather(running, later)
