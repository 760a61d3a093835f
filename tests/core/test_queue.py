"""Order, pace and room, in virtual time. `direct` is first come, first served: it must fail what the queue passes."""

import asyncio
import gc
from itertools import pairwise

import pytest

from sidecar.core.policy import Policy
from sidecar.core.queue.fair_order import REMEMBERED
from sidecar.core.request import Request, Runner, Target
from sidecar.core.scheduler import Scheduler
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import now, virtual
from tests.support.world import BACKGROUND, INTERACTIVE, World


def loaded():
    return Profile(load_seconds=0)


@pytest.mark.parametrize(("direct", "is_next"), [(False, True), (True, False)])
@pytest.mark.parametrize("tokens", [10, 35, 700])
@virtual
async def test_a_newcomer_waits_only_for_the_running_request(direct, is_next, tokens):
    world = World(loaded(), direct=direct)
    flood, each = world.flood("batch", 200, tokens), tokens / 35
    waits = []
    for index in range(30):
        await asyncio.sleep(each * (1 + index / 7 % 3))
        waits.append((await world.ask(f"chat{index}", 5)).wait)
    await flood
    assert (max(waits) <= each + 0.01) == is_next


@pytest.mark.parametrize(("direct", "is_fair"), [(False, True), (True, False)])
@virtual
async def test_gpu_time_is_shared_evenly_whatever_the_size_of_requests(direct, is_fair):
    world = World(loaded(), direct=direct)
    await asyncio.gather(
        *(world.ask(name, tokens) for _ in range(1000) for name, tokens in (("long", 350), ("short", 20)))
    )
    assert (world.gpu_seconds("long", 1000) == pytest.approx(world.gpu_seconds("short", 1000), rel=0.03)) == is_fair


@pytest.mark.parametrize("parallel", [1, 4])
@virtual
async def test_weights_set_the_shares(parallel):
    world = World(Profile(load_seconds=0, parallel=parallel))
    await asyncio.gather(world.flood("big", 1500, 70, weight=3), world.flood("small", 1500, 35))
    assert world.gpu_seconds("big", 800) / world.gpu_seconds("small", 800) == pytest.approx(3, rel=0.03)


@virtual
async def test_a_lone_caller_has_the_whole_gpu_and_keeps_its_order():
    world = World(loaded())
    results = await world.flood("batch", 100)
    assert now() == pytest.approx(100, rel=0.001)
    assert results == sorted(results, key=lambda result: result.ended)


@virtual
async def test_idleness_earns_no_credit():
    world = World(loaded())
    await world.ask("late")
    early = world.flood("early", 1200)
    await asyncio.sleep(1000)
    late = world.flood("late", 200)
    await asyncio.gather(early, late)
    assert world.gpu_seconds("late", 1101) == pytest.approx(51, abs=2)


@virtual
async def test_a_numeric_leak_rate_spaces_starts_with_no_drift_and_no_burst_after_a_pause():
    world = World(Profile(load_seconds=0, output_rate=1e6), queue={"leakRate": 20})
    for _ in range(2):
        starts = [result.sent for result in await world.flood("batch", 150)]
        assert all(later - earlier == pytest.approx(0.05, abs=0.0011) for earlier, later in pairwise(starts))
        assert starts[-1] - starts[0] == pytest.approx(149 * 0.05, abs=0.002)
        await asyncio.sleep(10)


@virtual
async def test_an_embedder_beside_the_chat_model_does_not_wait_for_a_long_answer():
    world = World()
    flood = world.flood("alice", 3, 3500)
    await asyncio.sleep(10)
    assert max([(await world.ask("alice", 0, model=EMBEDDER)).wait for _ in range(3)]) < 0.3
    await flood


@pytest.mark.parametrize(("direct", "is_prompt"), [(False, True), (True, False)])
@virtual
async def test_a_request_for_another_model_is_not_starved(direct, is_prompt):
    world = World(direct=direct)
    busy = asyncio.gather(*(world.agent("team", 200, 2, gap=0, topic=str(n)) for n in range(3)))
    await asyncio.sleep(20)
    assert ((await world.ask("other", model="b")).wait < 10) == is_prompt
    await busy


@pytest.mark.parametrize("limit", [{"capacity": 10}, {"maxBytes": 10_000}])
@virtual
async def test_when_full_the_caller_with_the_most_waiting_is_refused(limit):
    world = World(loaded(), queue={"slots": 1, **limit})
    flood = world.flood("batch", 12, padding="x" * 840)  # just under 1,000 bytes each
    await asyncio.sleep(0.1)
    assert (await world.ask("chat", padding="x" * 840)).status == 200
    assert [result.record.outcome for result in await flood] == ["ok"] * 10 + ["queue_full"] * 2


@virtual
async def test_a_capacity_of_zero_still_serves_an_idle_gpu():
    results = await World(loaded(), queue={"capacity": 0}).flood("batch", 2)
    assert [result.status for result in results] == [200, 503]


@pytest.mark.parametrize(("max_wait", "served"), [(2.5, 3), (0, 1)])
@virtual
async def test_max_wait_refuses_on_time(max_wait, served):
    results = await World(loaded(), queue={"slots": 1, "maxWait": max_wait}).flood("batch", 6)
    assert [result.record.outcome for result in results] == ["ok"] * served + ["waited_too_long"] * (6 - served)


@virtual
async def test_a_waiter_cancelled_as_it_is_woken_passes_the_slot_on():
    def hang_up_as_b_starts(scheduler):
        for exchange in world.proxy.exchanges:
            if (
                exchange.caller.user == "b"
                and exchange.submission
                and exchange.submission.ticket in scheduler.views.running()
            ):
                exchange.abort._task.cancel()  # as aiohttp does when the client leaves

    world = World(loaded(), check=hang_up_as_b_starts, queue={"slots": 1})
    _, second, third = world.send("a"), world.send("b"), world.send("c")
    assert (await third).wait == pytest.approx(1, abs=0.01)
    assert world.of("b")[0].attempts == 0
    second.cancel()


@virtual
async def test_a_token_quota_holds_when_answers_are_longer_than_was_guessed():
    world = World(loaded(), queue={"slots": 1}, rateLimiting={"global": {"tokensPerDay": 10_000}})
    results = await world.flood("a", 10, 3000, capped=False)
    assert [result.record.outcome for result in results] == ["ok"] * 4 + ["quota_spent"] * 6


@virtual
async def test_priorities_come_first_and_nothing_starves():
    world = World(loaded())
    await asyncio.gather(
        world.flood("low", 50, priority=BACKGROUND),
        world.flood("mid", 50),
        world.flood("top", 600, priority=INTERACTIVE),
    )
    assert world.gpu_seconds("top", 600) > 560
    for caller in ("low", "mid"):
        assert 9 <= world.gpu_seconds(caller, 600) <= 12


@virtual
async def test_an_endless_stream_of_new_names_does_not_starve_a_busy_caller():
    world = World(loaded())
    flood = world.flood("batch", 20)
    for index in range(1200):
        world.send(f"once{index}")
        await asyncio.sleep(0.5)
    assert world.gpu_seconds("batch", 600) >= 9
    await flood


@virtual
async def test_time_spent_on_an_abandoned_prompt_is_not_charged_to_the_next_request():
    world = World(loaded(), queue={"slots": 1})
    await world.ask("warm-up", prompt="x" * 400)
    quitter = world.send("quitter", prompt="y" * 40_000)
    await asyncio.sleep(1)
    quitter.cancel()
    result = await world.ask("next")
    assert result.wait > 8
    assert result.ticket.gpu_seconds == pytest.approx(1, abs=0.05)


@virtual
async def test_a_cached_prompt_is_charged_what_it_took():
    world = World(loaded())
    cold, warm = [await world.ask("a", 1, "x" * 80_000) for _ in range(2)]
    assert cold.ticket.gpu_seconds > 18
    assert warm.ticket.gpu_seconds < 0.1


@virtual
async def test_a_token_budget_holds_a_batch_that_was_admitted_on_low_guesses():
    budget = {"global": {"tokensPerMinute": 9000}}
    world = World(Profile(load_seconds=0, output_rate=4000), queue={"slots": 1}, rateLimiting=budget)
    results = await world.flood("a", 30, 4000, capped=False)
    assert now() == pytest.approx((29 * 4000 - 9000) / 150, rel=0.02)
    assert results == sorted(results, key=lambda result: result.ended)
    assert results[-1].ticket.wait.own_limit > 0.9 * results[-1].wait


@virtual
async def test_an_embedder_does_not_wait_for_another_models_load_to_get_its_turn():
    world = World()
    await world.ask("x", 0, model=EMBEDDER)
    long = world.send("x", 3500)
    await asyncio.sleep(10)
    other = world.send("y", model="b")
    await asyncio.sleep(10)
    assert (await world.ask("z", 0, model=EMBEDDER)).wait < 0.1
    await asyncio.gather(long, other)


def test_a_forgotten_caller_is_freed_without_the_garbage_collector():
    scheduler = Scheduler(Policy())
    gc.collect()
    gc.disable()
    try:
        for index in range(REMEMBERED + 500):
            ticket = scheduler.submit(Request(f"once{index}"), Target(Runner("a")), index)
            scheduler.step(index)
            scheduler.release(ticket, None, index)
        assert gc.collect() < 100
    finally:
        gc.enable()
