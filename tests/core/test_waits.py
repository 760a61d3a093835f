"""What is called waiting, whom it is put down to, and who pays for a load. The simulator's clock is the judge."""

import asyncio

import pytest

from sidecar.config.settings import Settings
from sidecar.core.snapshot import Wait
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import virtual
from tests.support.world import BACKGROUND, World


def loaded(**sections):
    return World(Profile(load_seconds=0), **sections)


def about(seconds):
    return pytest.approx(seconds, abs=0.02)


@virtual
async def test_a_run_that_gave_way_is_not_called_waiting_and_does_not_count_towards_max_wait():
    world = loaded(queue={"slots": 1, "maxWait": 2})
    job = world.send("job", 35 * 30, stream=False, priority=BACKGROUND)
    await asyncio.sleep(5)
    await world.ask("alice", 35)
    job = await job

    assert job.status == 200
    assert job.ticket.wait == about(Wait(other_callers=1))
    assert int(job.headers["X-Queue-Wait-Ms"]) == pytest.approx(1000, abs=20)
    assert job.ticket.wasted_seconds == about(5)


@virtual
async def test_a_run_that_failed_is_not_called_waiting():
    world = loaded(queue={"maxWait": 2})
    request = world.send("alice", 35 * 30, stream=False)
    await asyncio.sleep(20)
    world.gpu.down()
    world.gpu.up()
    result = await request

    assert result.status == 200
    assert result.attempts == 2
    assert result.ticket.wait.total < 0.01


@virtual
async def test_a_request_that_gave_way_is_not_refused_for_the_wait_that_this_caused():
    world = loaded(queue={"slots": 1, "maxWait": 2.5})
    job = world.send("job", 35 * 30, stream=False, priority=BACKGROUND)
    for index in range(3):
        await asyncio.sleep(3)
        await world.ask(f"chat{index}", 35)
    assert (await job).record.outcome == "ok"
    assert job.result().ticket.wait.total == about(3)


@virtual
async def test_a_lower_max_wait_reaches_those_who_wait_already():
    world = loaded(queue={"slots": 1})
    flood = world.flood("batch", 10)
    await asyncio.sleep(0.5)
    await world.reconfigure(queue={"slots": 1, "maxWait": 2.5})
    assert [result.status for result in await flood] == [200] * 3 + [503] * 7


@pytest.mark.parametrize("queue", [{}, {"slots": 1}, {"leakRate": 0.5}])
@virtual
async def test_a_lone_caller_waits_for_nobody_else(queue):
    for result in await loaded(queue=queue).flood("alone", 20):
        assert result.ticket.wait == about(Wait(own_requests=result.wait))


@virtual
async def test_a_wait_is_split_between_own_requests_and_other_callers_by_who_had_the_gpu():
    world = loaded(queue={"slots": 1})
    await asyncio.gather(world.flood("alice", 10, 70), world.flood("bob", 40, 35))
    for result in world.results:
        own, other = ("alice", "bob") if result.caller == "alice" else ("bob", "alice")
        expected = (0, world.gpu_seconds(own, result.sent), world.gpu_seconds(other, result.sent), 0, 0)
        assert result.ticket.wait == about(expected)


@virtual
async def test_a_caller_on_a_model_that_fits_beside_is_not_blamed():
    world = loaded(queue={"slots": 1})
    indexer = world.flood("indexer", 30, 0, "x" * 4352, model=EMBEDDER)
    assert (await world.flood("alone", 10))[-1].ticket.wait.other_callers == about(0)
    await indexer


@pytest.mark.parametrize("api", ["native", "stream"])
@virtual
async def test_a_load_is_charged_in_full_to_the_request_that_set_it_off_and_not_to_those_beside_it(api):
    world = World(Profile(load_seconds=8, parallel=2, crowding=0), api=api, queue={"slots": 2})
    await world.flood("usual", 2)
    first, second = await asyncio.gather(world.ask("odd", num_ctx=32768), world.ask("beside", num_ctx=32768))

    assert first.ticket.gpu_seconds == pytest.approx(8 + 0.5, abs=0.1)
    assert second.ticket.gpu_seconds == pytest.approx(0.5, abs=0.1)
    assert second.ticket.load_seconds == pytest.approx(8, abs=0.1)


async def with_keep_alive_0(world):
    await world.ask("bob", keep_alive=0)


async def with_ollama_stop(world):
    (await world.post("/api/generate", {"model": "a", "keep_alive": 0}, "bob")).release()


@pytest.mark.parametrize("unload", [with_keep_alive_0, with_ollama_stop])
@pytest.mark.parametrize(("gap", "payer"), [(0.5, "team/bob"), (3600, None)])
@virtual
async def test_a_load_is_charged_to_whoever_unloaded_the_model_unless_it_would_have_gone_anyway(unload, gap, payer):
    world = World(Profile(load_seconds=5))
    await world.ask("alice")
    await unload(world)
    await asyncio.sleep(gap)
    alice = await world.ask("alice")

    assert alice.ticket.load_seconds == about(5)
    assert alice.record.queue.load_payer == payer
    assert alice.ticket.gpu_seconds == about(1 if payer else 6)
    assert not alice.ticket.evicted


@virtual
async def test_a_request_that_was_sent_ahead_does_not_share_the_deadline_of_the_one_before():
    world = loaded(queue={"maxRun": 100})
    await world.flood("batch", 4)
    world.engine.profile.output_rate = 0.1
    slow, innocent = await asyncio.gather(world.ask("batch", 35), world.ask("batch", 5))
    assert innocent.sent == slow.sent
    assert [slow.record.outcome, innocent.record.outcome] == ["ran_too_long", "ok"]


@virtual
async def test_by_default_a_held_stream_beats_the_shortest_timers_of_common_clients():
    world = loaded(queue={"slots": 1, "keepAliveAfter": Settings().queue.keep_alive_after})
    blocker = world.send("batch", 35 * 600)
    await asyncio.sleep(1)
    async with asyncio.timeout(30):  # Cline's wait for headers
        response = await world.post("/api/generate", {"model": "a", "prompt": "hi"}, "chat")
    while not response.content.at_eof():
        async with asyncio.timeout(60):  # nginx's and old OpenClaw's wait for a byte
            await response.content.readany()
    assert blocker.done()


@virtual
async def test_an_answer_may_be_silent_for_longer_than_any_timeout_of_aiohttps():
    assert (await loaded().ask("batch", 35 * 3000, stream=False)).status == 200
