"""Whom a request is said to have waited for, and when it is said to have run."""

import asyncio

import pytest

from sidecar.core.gpu import occupants
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import virtual
from tests.support.world import BACKGROUND, World


@pytest.mark.parametrize("slots", [1, "auto"])
@virtual
async def test_it_is_whoever_had_the_gpu_for_longest_and_not_whoever_had_it_first_or_last(slots):
    world = World(Profile(load_seconds=0), queue={"slots": slots, "preempt": False})
    sent = []
    for caller, tokens in (("first", 70), ("long", 700), ("last", 70), ("alice", 35)):
        sent.append(world.send(caller, tokens))
        await asyncio.sleep(0.1)
    results = await asyncio.gather(*sent)
    assert [result.ticket.waited_for for result in results] == [None, "team/first", "team/long", "team/long"]


@virtual
async def test_a_long_wait_behind_many_short_requests_is_put_down_to_the_caller_with_the_most_time(monkeypatch):
    monkeypatch.setattr(occupants, "MOST_CHANGES", 64)
    world = World(Profile(load_seconds=0), queue={"slots": 1})
    floods = asyncio.gather(world.flood("heavy", 150, 14, weight=3), world.flood("light", 50, 14))
    *_, last = await world.flood("patient", 3, priority=BACKGROUND)
    await floods
    assert last.ticket.waited_for == "team/heavy"
    assert not world.driver._scheduler._lifecycle.occupants._times


@virtual
async def test_a_caller_on_a_model_that_fits_beside_is_not_named_but_one_whose_model_is_in_the_way_is():
    world = World(Profile(load_seconds=0), queue={"slots": 1, "preempt": False})
    indexer = world.flood("indexer", 100, 0, "x" * 4352, model=EMBEDDER)
    await asyncio.sleep(1)
    own = await world.flood("alone", 3, 70)
    await indexer
    assert {result.ticket.waited_for for result in own} == {None}

    await world.ask("bob", model="b")
    other = world.send("other", 700, model="a")
    await asyncio.sleep(1)
    assert (await world.ask("bob", model="b")).ticket.waited_for == "team/other"
    await other


@virtual
async def test_a_request_that_gave_way_has_a_run_for_each_attempt():
    world = World(Profile(load_seconds=0), queue={"slots": 1})
    job = world.send("job", 35 * 30, stream=False, priority=BACKGROUND)
    await asyncio.sleep(5)
    alice = await world.ask("alice", 35)
    first, second = (await job).ticket.runs
    assert [first[1] - first[0], second[1] - second[0]] == pytest.approx([5, 30], abs=0.1)
    assert alice.ticket.runs == (pytest.approx((first[1], second[0])),)
    assert job.result().ticket.waited_for == "team/alice"
