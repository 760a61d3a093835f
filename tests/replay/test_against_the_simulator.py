"""Traffic goes through the whole proxy to the simulated Ollama, and its history is replayed."""

import asyncio
import json
from itertools import chain

import pytest

from sidecar.core.request import PREFIX_LENGTHS
from sidecar.proxy.pauses import Selection
from sidecar.replay.recording import Recording
from sidecar.service.usage.events import Kind, Span
from sidecar.simulation.engine import Profile
from tests.support import mixes
from tests.support.mixes import MIXES, Mix, limited
from tests.support.replays import ORIGIN, entries_of, figures, is_near, keyless, keyless_world, simulated
from tests.support.virtual import virtual
from tests.support.world import World


def waits(by_caller, *callers):
    return {
        (caller, figure): getattr(by_caller[caller], figure)
        for caller in callers or by_caller
        for figure in ("median_wait", "p95_wait")
    }


def misses(replayed, real, *callers):
    replayed, real = waits(replayed, *callers), waits(real, *callers)
    return {key: (real[key], replayed[key]) for key in real if not is_near(replayed[key], real[key])}


def assert_near(replayed, real, *callers):
    assert misses(replayed, real, *callers) == {}


def test_the_same_configuration_gives_nine_in_ten_of_the_recorded_figures():
    """Not all: where a tie goes the other way, a person meets another request, and a figure of few waits jumps."""
    missed = {}
    for name, mix in MIXES.items():
        recording = simulated(mix, mix.sections, seed=1, rounds=3)
        real, replayed = figures(recording), figures(recording, keyless(mix.sections))
        missed |= {(name, *key): pair for key, pair in misses(replayed, real).items()}
        assert [each.refused for each in replayed.values()] == [0] * len(real)
        assert all(is_near(replayed[c].median_wait, real[c].median_wait) for c in real if real[c].median_wait > 1)
    assert len(missed) <= sum(2 * len(mix.roles) for mix in MIXES.values()) / 10, missed


LOOPS = Mix({"one": mixes.script(60, 30), "pool": mixes.script(90, 30, workers=3), "rounds": mixes.flood(6, 30, 10)})


@pytest.mark.parametrize(
    ("mix", "before", "after"),
    [
        (LOOPS, {}, limited(rate=0.1, burst=2)),
        (LOOPS, limited(rate=0.1, burst=2), {}),
        (LOOPS, {}, limited(tokensPerMinute=300)),
        (LOOPS, {}, {"callers": [{"match": "rounds", "priority": "interactive"}]}),
        (LOOPS._replace(slots=4), {}, {"queue": {"slots": 2}}),
        (MIXES["agents"], {}, {"queue": {"maxTurn": 0}}),
        (MIXES["agents"], {"queue": {"maxTurn": 0}}, {}),
        (Mix({"hooks": mixes.events(80, 1.0)}), {}, limited(rate=0.3, burst=5)),
    ],
)
def test_another_configuration_gives_what_it_would_have_given(mix, before, after):
    recording = simulated(mix, before, seed=1)
    real = figures(simulated(mix, after, seed=1))
    assert not all(is_near(was, waits(real)[key]) for key, was in waits(figures(recording)).items())
    assert_near(figures(recording, keyless(after)), real)


def test_refusals_are_foreseen_and_refused_requests_get_a_cost():
    mix = Mix({"hooks": mixes.events(150, 0.25, 20)})
    rejecting = limited(rate=1, burst=3, whenEmpty="reject")
    free, strict = simulated(mix, {}, seed=1), simulated(mix, rejecting, seed=1)
    assert figures(free, keyless(rejecting))["hooks"].refused == figures(strict)["hooks"].refused > 80
    lifted = figures(strict, keyless({}))
    assert lifted["hooks"].outcomes == {"ok": 150}
    assert_near(lifted, figures(free))


def test_a_flood_that_was_mostly_refused_is_still_a_flood():
    mix = Mix({"flood": mixes.flood(50, 20)})
    strict = simulated(mix, limited(rate=0.1, burst=5, whenEmpty="reject"), seed=1)
    assert figures(strict)["flood"].refused == 45
    assert_near(figures(strict, keyless({})), figures(simulated(mix, {}, seed=1)))


async def recording_of(world, *spans):
    await asyncio.sleep(1)
    return Recording(entries_of(world), [Span(kind, name, ORIGIN + a, ORIGIN + b) for kind, name, a, b in spans])


@virtual
async def test_a_client_that_gave_up_does_so_again_unless_it_is_served_in_time():
    world = keyless_world(Profile(load_seconds=0), queue={"preempt": False})
    hog = world.send("hog", 35 * 60, stream=False)
    await asyncio.sleep(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(world.ask("hasty", 35), 30)
    await hog
    await world.ask("hasty", 35)
    recording = await recording_of(world)
    held = figures(recording, keyless({"queue": {"preempt": False}}))
    assert held["hasty"].outcomes == {"client_left": 1, "ok": 1}
    assert figures(recording, keyless({"callers": [{"match": "hog", "priority": "background"}]}))["hasty"].outcomes == {
        "ok": 2
    }


@virtual
async def test_a_pause_and_an_outage_hold_requests_as_they_did():
    world = keyless_world(Profile(load_seconds=1))
    await world.ask("early")
    await asyncio.sleep(10 - asyncio.get_running_loop().time())
    await world.proxy.exchanges.pause(Selection("night*"), 40)
    await asyncio.gather(world.ask("nightly"), world.ask("daily"))
    await asyncio.sleep(100 - asyncio.get_running_loop().time())
    world.gpu.down()
    stranded = world.send("stranded")
    await asyncio.sleep(30)
    world.gpu.up()
    await stranded
    recording = await recording_of(world, (Kind.PAUSED, "night*", 10, 50), (Kind.FAILING, "it is away", 100, 130))
    real = figures(recording)
    assert [round(real[f"{name}"].median_wait, -1) for name in ("daily", "nightly", "stranded")] == [0, 40, 30]
    assert_near(figures(recording, keyless({})), real)
    impatient = figures(recording, keyless({"upstream": {"outageWait": 10}}))
    assert impatient["stranded"].outcomes == {"upstream_away": 1}


@virtual
async def test_one_models_failure_holds_no_other():
    world = keyless_world(Profile(load_seconds=0))
    world.gpu.fail = lambda job: 503 if job.model.startswith("b") else None
    failing = asyncio.gather(*(world.ask(f"unlucky{number}", model="b") for number in range(3)))
    await asyncio.sleep(2)
    (outage,) = world.driver.outages
    await world.ask("lucky")
    await failing
    recording = await recording_of(world, (Kind.FAILING, outage.cause, 1, 60))
    assert figures(recording, keyless({}))["lucky"].median_wait < 1


@virtual
async def test_loads_come_from_other_options_from_expiry_and_from_unloading():
    world = keyless_world(Profile(load_seconds=5))
    for name, options in {"cold": {}, "warm": {}, "spelled": {"num_ctx": 4096}, "longer": {"num_ctx": 8192}}.items():
        await world.ask(name, **options)
        await asyncio.sleep(20)
    world.engine.runners.clear()
    await asyncio.sleep(20)
    await world.ask("expired", num_ctx=8192, keep_alive=0)
    await asyncio.sleep(20)
    await world.ask("unloaded", num_ctx=8192)
    recording = await recording_of(world)
    replayed = figures(recording, keyless({}))
    assert [round(each.median_wait) for each in replayed.values()] == [5, 0, 0, 5, 5, 5]
    assert_near(replayed, figures(recording))


@virtual
async def test_a_fallback_takes_requests_off_the_queue_and_without_it_they_come_back():
    fallbacks = [{"model": "a", "to": "b", "afterWait": 5}]
    recordings = []
    for sections in ({}, {"fallbacks": fallbacks}):
        world = keyless_world(Profile(load_seconds=0, most_models=2), **sections)
        await asyncio.gather(world.ask("first", 70), world.ask("first", 70, model="b"))
        await world.flood("batch", 20, 70)
        recordings.append(await recording_of(world))
    without, with_it = recordings
    assert not is_near(figures(with_it)["batch"].median_wait, figures(without)["batch"].median_wait)
    assert_near(figures(without, keyless({"fallbacks": fallbacks})), figures(with_it), "batch")
    assert_near(figures(with_it, keyless({})), figures(without), "batch")
    elsewhere = [fallbacks[0] | {"url": "http://other:80", "slots": 20}]
    assert figures(without, keyless({"fallbacks": elsewhere}))["batch"].p95_wait <= 5.1


@virtual
async def test_a_row_has_nothing_of_a_prompt_but_its_length_and_how_much_it_shares():
    world = World()
    await world.agent("agent", 3, topic="secret")
    first, second, third = entries = entries_of(world)
    assert (first.shares_with, second.shares_with, third.shares_with) == (None, first.id, second.id)
    assert second.shared_bytes == max(length for length in PREFIX_LENGTHS if length < first.prompt_bytes)
    checksums = set(chain.from_iterable(result.record.queue.request.work.prefix_checksums for result in world.results))
    stored = json.dumps(entries)
    assert [secret for secret in ("secret", "normal1", *map(str, checksums)) if secret in stored] == []


@virtual
async def test_a_stream_that_was_stopped_after_a_load_does_not_make_two_models_fit():
    world = keyless_world(Profile(load_seconds=5))
    for number, model in enumerate("abababab"):
        asking = world.send("person", 350, model=model)
        await asyncio.sleep(8 if number == 2 else 20)
        asking.cancel()
    recording = await recording_of(world)
    assert figures(recording, keyless({}))["person"].median_wait == pytest.approx(5, abs=0.2)
