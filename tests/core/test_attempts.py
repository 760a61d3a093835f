"""Retries, recalls and fallbacks, through the real attempt loop in virtual time."""

import asyncio
import gc
import weakref

import pytest

from sidecar.core.ticket import IllegalMove
from sidecar.protocol.peek import peek
from sidecar.proxy.inbound import body as body_module
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import Modelfile
from tests.support.virtual import now, virtual
from tests.support.world import BACKGROUND, Gpu, World

METERED = {"global": {"rate": 1e-6, "burst": 100, "tokensPerDay": 10**9}}


def loaded(**sections):
    return World(Profile(load_seconds=0, small_models=("b:latest",)), **sections)


def fallback(to="b", **more):
    return [{"model": "a", "to": to, "afterWait": None, **more}]


def charged(world):
    """Requests and tokens."""
    levels = world.driver.views.bucket_levels(now()).values()
    return round(sum(100 - level for level in levels)), sum(world.driver.views.quota_use().values())


@pytest.mark.parametrize("is_silent", [False, True], ids=["refuses", "never connects"])
@virtual
async def test_a_fallback_that_cannot_be_reached_is_not_charged(is_silent):
    world = loaded(fallbacks=fallback(url="http://other"), rateLimiting=METERED)
    world.network.black_holes = {"other"} if is_silent else set()
    world.gpu.fail = lambda job: 500
    result = await world.ask("alice", prompt="x" * 20_000)

    assert result.record.outcome == "upstream_away"
    assert result.record.queue.usage is None
    assert charged(world) == (0, 0)


@pytest.mark.parametrize("host", ["gpu", "other"])
@virtual
async def test_a_client_that_leaves_before_a_connection_is_made_is_not_charged(host):
    world = loaded(fallbacks=fallback(url="http://other"), rateLimiting=METERED)
    world.gpu.fail = lambda job: 500
    await world.ready()
    world.network.black_holes = {host}
    if host == "gpu":
        world.gpu.down()
    await asyncio.sleep(0.1)
    request = world.send("alice")
    await asyncio.sleep(2)
    request.cancel()
    await asyncio.sleep(1)

    assert world.results[0].record.outcome == "client_left"
    assert charged(world) == (0, 0)


@virtual
async def test_a_server_that_refuses_the_sidecars_key_is_not_charged():
    world = loaded(fallbacks=fallback(url="http://other"), rateLimiting=METERED)
    world.gpu.fail = lambda job: 500
    Gpu(world, "other", Profile()).fail = lambda job: 401
    assert (await world.ask("alice")).status == 502
    assert charged(world) == (0, 0)


@virtual
async def test_a_fallback_here_has_retries_of_its_own_and_the_record_tells_of_every_attempt():
    world = loaded(fallbacks=fallback(), upstream={"retries": 2})
    statuses = iter([503, 503, 503, 503, 503, None])
    world.gpu.fail = lambda job: next(statuses)
    result = await world.ask("alice")

    assert result.headers["X-Fallback-Model"] == "b:latest"
    assert result.status == 200
    assert result.record.queue.retries == 4


@virtual
async def test_what_was_wasted_before_a_fallback_reaches_the_record():
    world = loaded(fallbacks=fallback(afterWait=3), queue={"slots": 1})
    job = world.send("job", 35 * 30, stream=False, priority=BACKGROUND)
    await asyncio.sleep(5)
    await world.ask("alice", 35 * 10)
    job = await job

    assert job.record.queue.fallback_from == "a:latest"
    assert job.ticket.interruptions == 1
    assert job.ticket.wasted_seconds == pytest.approx(5, abs=0.01)
    assert job.ticket.wait.total == pytest.approx(3, abs=0.01)  # its run did not count towards afterWait


@virtual
async def test_a_fallback_that_is_away_behind_an_open_port_is_not_charged():
    world = loaded(fallbacks=fallback(url="http://other"), rateLimiting=METERED)
    world.gpu.fail = lambda job: 500
    Gpu(world, "other", Profile()).fail = lambda job: "drop"
    assert (await world.ask("alice")).status == 502
    assert charged(world) == (0, 0)


@pytest.mark.parametrize("limit", [{"tokensPerDay": 2000}, {"tokensPerMinute": 2000}])
@virtual
async def test_a_fallback_is_no_way_around_a_budget_that_was_overspent_meanwhile(limit):
    world = loaded(
        fallbacks=fallback(afterWait=200, url="http://other"), queue={"slots": 1}, rateLimiting={"global": limit}
    )
    other = Gpu(world, "other", Profile())
    alice = world.flood("alice", 4, 35 * 150, capped=False)
    await asyncio.sleep(1)
    bob = world.send("bob", 35 * 300, capped=False)
    await asyncio.sleep(220)
    assert other.most_inside == 0
    await asyncio.gather(alice, bob)


@virtual
async def test_a_reload_does_not_cut_the_pause_before_a_retry_short():
    world = loaded(queue={"slots": 1})
    world.gpu.fail = lambda job: 503 if world.results[0].attempts == 1 else None
    poll = world.proxy.health.poll

    async def reload_and_poll():
        await world.reconfigure(queue={"slots": 1}, rateLimiting=METERED)
        await poll()

    await asyncio.sleep(1)
    world.proxy.health.poll = reload_and_poll  # it comes between the failure and the retry
    assert (await world.ask("alice")).ticket.wait.upstream >= 0.125


@virtual
async def test_a_request_falls_back_only_once():
    world = loaded(fallbacks=[*fallback(), {"model": "b", "to": "a"}])
    world.gpu.fail = lambda job: 500
    result = await world.ask("alice")
    assert result.status == 500
    assert result.attempts == 2


@virtual
async def test_a_request_whose_fallback_fails_has_its_old_place_again():
    world = loaded(fallbacks=fallback(afterWait=2, url="http://other"), queue={"slots": 1}, rateLimiting=METERED)
    results = await world.flood("batch", 10)
    assert results == sorted(results, key=lambda result: result.ended)
    assert [result.status for result in results] == [200] * 10
    assert "its fallback failed" in results[-1].record.detail
    assert charged(world)[0] == 10


@virtual
async def test_a_request_that_waited_out_max_wait_may_wait_again_for_its_fallback():
    world = World(Profile(load_seconds=0), fallbacks=fallback(), queue={"slots": 1, "maxWait": 6})
    await world.ask("x"), await world.ask("x", model="b")  # they do not fit together
    _, late = await asyncio.gather(world.ask("long", 350), world.ask("late"))
    assert late.headers["X-Fallback-Model"] == "b:latest"
    assert late.status == 200


@virtual
async def test_a_full_queue_refuses_the_newest_even_after_an_older_one_came_back():
    world = loaded(queue={"slots": 1, "capacity": 3})
    flood = world.flood("batch", 4, 350, stream=False, priority=BACKGROUND)
    await asyncio.sleep(1)
    await world.ask("chat")
    assert [result.status for result in await flood] == [200, 200, 200, 503]


@virtual
async def test_a_copy_made_while_requests_wait_shares_the_slots_of_its_weights():
    world = World(Profile(load_seconds=0, parallel=4), queue={"slots": 1})
    flood = world.flood("batch", 20, model="c")
    await asyncio.sleep(2)
    world.gpu.models["0first:latest"] = Modelfile("c:latest")
    await world.flood("agent", 3, model="0first")
    await asyncio.gather(flood, world.flood("later", 3, model="c"))
    assert world.gpu.most_inside == 1


@virtual
async def test_requests_that_came_before_the_upstream_share_the_slots_of_their_weights():
    world = World(Profile(load_seconds=0, parallel=4), queue={"slots": 1})
    world.gpu.models["copy:latest"] = Modelfile("a:latest")
    world.gpu.down()
    early = asyncio.gather(world.flood("x", 3), world.flood("y", 3, model="copy"))
    await asyncio.sleep(5)
    world.gpu.up()
    await asyncio.sleep(1)
    await asyncio.gather(early, world.flood("z", 3))
    assert {result.status for result in world.results} == {200}
    assert world.gpu.most_inside == 1


@virtual
async def test_a_flood_of_names_that_do_not_exist_is_refused_at_once():
    world = loaded()
    await asyncio.sleep(5)
    results = await asyncio.gather(*(world.ask("typo", model=f"absent{index % 3}") for index in range(100)))
    assert {result.status for result in results} == {404}
    assert now() == pytest.approx(5)


@virtual
async def test_a_fault_in_one_step_stops_neither_the_timer_nor_any_request(monkeypatch):
    world = loaded(queue={"leakRate": 0.1})
    flood = world.flood("batch", 3)
    await asyncio.sleep(5)
    monkeypatch.setattr(world.driver._scheduler, "step", lambda now: monkeypatch.undo() or 1 / 0)
    world.stop_chores()  # their polls would step too

    assert [result.sent for result in await flood] == pytest.approx([0, 11, 21], abs=1.1)
    assert world.log.pop()["kind"] == "ZeroDivisionError"


@virtual
async def test_a_move_that_the_table_does_not_have_is_refused():
    world = loaded(queue={"slots": 1})
    flood = world.flood("batch", 2)
    await asyncio.sleep(0.5)
    _, waiting = world.proxy.exchanges
    with pytest.raises(IllegalMove, match="from QUEUED to DELIVERING"), world.driver.tell() as (scheduler, time):
        scheduler.upstream_finished(waiting.submission.ticket, time)
    assert [result.status for result in await flood] == [200, 200]


class _Body(bytearray):
    """Unlike bytes, it can be watched through a weak reference."""


@pytest.mark.parametrize("failures", [[], [503], ["drop"], [500], [500, 500], ["drop"] * 6], ids=str)
@virtual
async def test_a_body_is_freed_when_its_request_ends_without_the_garbage_collector(failures, monkeypatch):
    world = loaded(fallbacks=fallback(afterWait=100), queue={"slots": 1, "capacity": 2})
    script, bodies = iter(failures), []
    world.gpu.fail = lambda job: next(script, None)

    def watched_peek(exchange):
        exchange.body = _Body(exchange.body)
        bodies.append(weakref.ref(exchange.body))
        return peek(exchange.route, exchange.body)

    monkeypatch.setattr(body_module, "_peek", watched_peek)
    gc.disable()
    try:
        requests = [world.send("batch") for _ in range(6)]
        await asyncio.sleep(0.01)
        requests[1].cancel()
        world.proxy.exchanges.cancel("2")
        await asyncio.wait(requests)
        await asyncio.sleep(0.01)  # for the hang-up to reach the sidecar
        assert [body() for body in bodies] == [None] * 6
    finally:
        gc.enable()
