"""A client that timed out sends its request again."""

import asyncio

import pytest

from sidecar.proxy.abandoned_places import KEPT_SECONDS
from sidecar.simulation.engine import Profile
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


@pytest.mark.parametrize("limit", [{"requestsPerDay": 1}, {"rate": 0.01, "burst": 1, "whenEmpty": "reject"}])
@virtual
async def test_places_that_were_given_up_are_no_way_round_a_limit(limit):
    """Each is refunded, so any number of them can be gathered one after the other."""
    world = World(Profile(parallel=4), check=invariants, queue={"slots": 4}, rateLimiting={"global": limit})
    bodies = [BODY | {"messages": [{"role": "user", "content": "x" * size}]} for size in range(1, 5)]
    running = [world.send(f"other{index}", 35 * 20) for index in range(4)]
    await asyncio.sleep(1)
    for body in bodies:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(world, "alice", body), 0.5)
        await asyncio.sleep(0.1)
    await asyncio.gather(*running)
    assert sorted(await asyncio.gather(*(ask(world, "alice", body) for body in bodies))) == [200, 429, 429, 429]
