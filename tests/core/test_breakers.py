"""Outages and failing models, through the real attempt loop in virtual time."""

import asyncio
from itertools import pairwise

import pytest

from sidecar.core.breakers import FAILURES_TO_OPEN, LONGEST_COOLDOWN
from sidecar.simulation.engine import Profile
from tests.support.virtual import now, virtual
from tests.support.world import Gpu, World

NO_RETRIES = {"retries": 0}


def failing(world, model="a", status=503):
    """Returns the times at which the model was tried."""
    tries = []

    def fail(job):
        if job.model == f"{model}:latest":
            tries.append(now())
            return status
        return None

    world.gpu.fail = fail
    return tries


def side_by_side(**sections):
    return World(Profile(load_seconds=0, parallel=4, small_models=("b:latest",)), **sections)


@virtual
async def test_it_opens_probes_with_one_request_and_closes():
    world = side_by_side(upstream=NO_RETRIES, queue={"slots": 4})
    failing(world)
    for index in range(FAILURES_TO_OPEN):
        assert world.snapshot.breaker == "closed"
        await world.ask(f"caller{index}")
    assert world.snapshot.breaker == "open"

    world.gpu.fail = lambda job: None
    held = asyncio.gather(*(world.ask(name, prompt=name * 4352) for name in "xyz"))
    await asyncio.sleep(1)
    assert world.snapshot.breaker == "half-open"
    probe, *others = await held
    assert [other.sent for other in others] == [probe.first_token] * 2
    assert world.snapshot.breaker == "closed"


@virtual
async def test_one_callers_failures_never_hold_another():
    world = side_by_side(upstream=NO_RETRIES)
    failing(world)
    bad = world.flood("bad", 20)
    await asyncio.sleep(5)
    assert world.snapshot.waiting > 10

    innocent = await world.ask("good")
    assert innocent.sent == innocent.arrived
    await bad


@virtual
async def test_a_failing_model_never_holds_or_loses_another_models_requests():
    world = side_by_side()
    failing(world, "b")
    bad = asyncio.gather(*(world.ask(f"script{index % 2}", model="b") for index in range(20)))
    await world.agent("agent", 200, context_tokens=2, growth=0)

    assert {result.status for result in world.of("agent")} == {200}
    assert max(result.wait for result in world.of("agent")) < 0.01
    assert {result.status for result in await bad} == {503}


@virtual
async def test_it_closes_by_itself_once_nobody_is_there_to_try_the_model():
    world = side_by_side(upstream=NO_RETRIES)
    failing(world)
    await world.flood("alice", FAILURES_TO_OPEN)
    assert "for a:latest, the upstream" in world.snapshot.outage_cause

    await asyncio.sleep(LONGEST_COOLDOWN + 1)
    assert world.snapshot.breaker == "closed"
    assert [line["event"].partition(":")[0] for line in world.log] == ["circuit breaker open", "circuit breaker closed"]


@virtual
async def test_a_failing_model_is_probed_ever_more_rarely_and_given_up_after_outage_wait():
    world = side_by_side(upstream={"retries": 1000, "outageWait": 60})
    tries = failing(world)
    results = await asyncio.gather(*(world.ask(name) for name in "uvwxyz"))

    assert [later - earlier for earlier, later in pairwise(tries)][-3:] == pytest.approx([LONGEST_COOLDOWN] * 3)
    assert {result.record.outcome for result in results} == {"upstream_away"}
    assert now() == pytest.approx(60, abs=0.5)


@virtual
async def test_an_outage_holds_requests_in_order_at_no_retry_and_blames_no_caller():
    world = World(Profile(load_seconds=0), upstream=NO_RETRIES)
    world.gpu.down()
    held = world.flood("alice", 3)
    await asyncio.sleep(30)
    world.gpu.up()
    first, second, third = await held

    assert first.ended < second.ended < third.ended
    assert third.ticket.wait.upstream == pytest.approx(30, abs=0.6)
    assert third.ticket.wait.other_callers == pytest.approx(0, abs=1e-6)


@virtual
async def test_a_slow_probe_does_not_cost_the_others_their_place():
    world = side_by_side(upstream={"retries": 0, "outageWait": 60})
    failing(world)
    await asyncio.gather(*(world.ask(f"caller{index}") for index in range(FAILURES_TO_OPEN)))
    world.gpu.fail = lambda job: None
    results = await asyncio.gather(world.ask("probe", 35 * 600, stream=False), world.ask("other"))
    assert [result.status for result in results] == [200, 200]


@pytest.mark.parametrize("fallbacks", [[], [{"model": "a", "to": "a", "url": "http://other:80", "afterWait": 600}]])
@virtual
async def test_a_model_that_may_have_recovered_loses_no_request_while_another_has_the_gpu(fallbacks):
    world = World(Profile(load_seconds=0), upstream=NO_RETRIES, fallbacks=fallbacks)
    Gpu(world, "other", Profile(load_seconds=0))
    await world.ask("x"), await world.ask("x", model="b")  # they do not fit together
    failing(world)
    await asyncio.gather(*(world.ask(f"caller{index}") for index in range(FAILURES_TO_OPEN)))
    world.gpu.fail = lambda job: None
    long = world.send("batch", 35 * 200, model="b")
    await asyncio.sleep(1)

    result = await world.ask("alice")
    assert result.status == 200
    assert result.record.queue.fallback_from is None
    await long
