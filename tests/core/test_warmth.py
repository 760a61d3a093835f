"""Turns, pauses, slots and interruptions, in virtual time, against the simulated GPU alone."""

import asyncio
import random
from itertools import groupby

import pytest

from sidecar.core.policy import Policy
from sidecar.core.request import Request, Runner, Target
from sidecar.core.scheduler import Scheduler
from sidecar.core.snapshot import Phase
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import now, run, virtual
from tests.support.world import World

every_api = pytest.mark.parametrize("api", ["native", "stream", "blind"])
FREE_SWITCHES = {"ram_tokens": 10**6, "save_rate": 1e12, "restore_rate": 1e12}


def speed_up(workload, api="native", warm_up=None, **profile):
    """How many times sooner a workload ends through the sidecar, and the world that it ran in."""

    async def timed(direct):
        world = World(Profile(**profile), direct=direct, api=api)
        if warm_up:
            await warm_up(world)
        began = now()
        await workload(world)
        world.paused_seconds = 0 if direct else world.snapshot.paused_seconds
        return now() - began, world

    (alone, _), (ours, world) = run(timed(True)), run(timed(False))
    return alone / ours, world


def agents(count, turns, each=lambda index: {}, caller="agent{}", **options):
    return lambda world: asyncio.gather(
        *(
            world.agent(caller.format(index), turns, topic=f"t{index}", **options, **each(index))
            for index in range(count)
        )
    )


@every_api
@pytest.mark.parametrize(
    "workload",
    [
        agents(2, 20, context_tokens=8000),
        agents(4, 20, context_tokens=8000),
        agents(3, 20, context_tokens=8000, caller="everyone"),
        agents(3, 20, lambda index: {"num_ctx": 4096 << index}, context_tokens=20),
        agents(3, 20, lambda index: {"model": "abc"[index]}, context_tokens=20),
    ],
    ids=["two agents", "four agents", "one caller's agents", "num_ctx", "models"],
)
def test_keeping_the_gpu_warm_triples_its_work(workload, api):
    assert speed_up(workload, api)[0] > 3


def test_agents_keep_their_own_slots():
    assert speed_up(agents(6, 40, context_tokens=8000), parallel=2)[0] > 3


@every_api
def test_where_switching_is_free_one_trial_shows_that_and_the_turns_end(api):
    ratio, world = speed_up(agents(3, 200, context_tokens=8000, growth=0), api, **FREE_SWITCHES)
    order = [result.caller for result in sorted(world.results, key=lambda result: result.ended)]
    assert max(len(list(same)) for _, same in groupby(order[300:400])) == 1
    assert ratio > 0.96


@every_api
def test_the_gpu_does_not_wait_for_agents_that_take_long_to_return(api):
    ratio, world = speed_up(agents(3, 20, gap=8), api)
    assert ratio > 0.99
    assert world.paused_seconds == 0


@pytest.mark.parametrize("callers", ["aaaaaa", "ababab", "abcdef"])
@virtual
async def test_alternating_models_are_grouped(callers):
    world = World()
    results = await asyncio.gather(*(world.ask(caller, model="ab"[n % 2]) for n, caller in enumerate(callers)))
    assert world.engine.loads <= 4
    assert max(result.wait for result in results) < 30


def test_a_clash_is_learned_even_if_the_evicted_model_has_a_request_under_way():
    scheduler = Scheduler(Policy(slots=2))
    scheduler.models_installed({"a", "b"})
    scheduler.models_loaded({"a": 0}, 0)
    first, second = (scheduler.submit(Request(model), Target(Runner(model)), 0) for model in "ab")
    assert scheduler.step(0).tickets == (first, second)
    scheduler.models_loaded({"b": 0}, 0)  # the second overtook the first inside Ollama
    assert scheduler.views.attempt(first, 0).phase is Phase.LOADING
    assert scheduler._dispatcher.gpu.residency.clash("a", "b")


@virtual
async def test_a_reload_is_charged_to_the_caller_that_caused_it():
    world = World()
    await world.ask("usual")
    odd, same = await world.ask("odd", num_ctx=32768), await world.ask("second", num_ctx=32768)
    assert odd.ticket.evicted
    assert odd.ticket.gpu_seconds == pytest.approx(6, abs=0.01)
    assert not same.ticket.evicted
    assert same.ticket.gpu_seconds == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("each", [lambda index: {}, lambda index: {"num_ctx": 4096 << index}])
@virtual
async def test_a_chat_does_not_wait_for_a_turn(each):
    world = World()
    busy = agents(3, 300, each, context_tokens=8000)(world)
    await asyncio.sleep(60)
    for _ in range(10):
        chat = await world.ask("chat", 175)
        overtakers = [r for r in world.results if r.ended and chat.arrived < r.sent < chat.sent]
        assert overtakers == []
        await asyncio.sleep(31.3)
    await busy


@pytest.mark.parametrize(("context_tokens", "max_turn", "longest"), [(16_000, 30, 30), (80_000, 30, 30), (500, 60, 32)])
@virtual
async def test_a_turn_is_in_proportion_to_its_saving_and_within_max_turn(context_tokens, max_turn, longest):
    world = World(Profile(load_seconds=0), queue={"maxTurn": max_turn})
    await agents(2, 100, context_tokens=context_tokens, growth=0)(world)
    in_order = sorted(world.results, key=lambda result: result.ended)
    turns = [list(same) for _, same in groupby(in_order, key=lambda result: result.caller)][:-1]
    assert longest / 3 < max(turn[-1].sent - turn[0].ended for turn in turns) <= longest


@virtual
async def test_shares_stay_fair_through_turns():
    world = World()
    await asyncio.gather(
        world.agent("light", 500, 8000, tokens=50, growth=0),
        world.agent("heavy", 800, 8000, tokens=100, growth=0, weight=3),
    )
    assert world.gpu_seconds("heavy", 3000) / world.gpu_seconds("light", 3000) == pytest.approx(3, rel=0.15)


def varied(count):
    def workload(world):
        sizes = random.Random(count)
        return asyncio.gather(
            *(
                world.ask("x", sizes.randint(10, 400), f"{n:4}" * sizes.randint(10, 1000), capped=False)
                for n in range(count)
            )
        )

    return workload


@every_api
@pytest.mark.parametrize("parallel", [1, 4])
@pytest.mark.parametrize(
    "workload",
    [
        lambda world: world.flood("x", 200, 200),
        lambda world: world.flood("x", 200, 10),
        varied(200),
        agents(4, 40, tokens=100),
    ],
    ids=["long", "short", "varied", "agents"],
)
def test_never_slower_than_ollama_alone(workload, parallel, api):
    assert speed_up(workload, api, varied(100), parallel=parallel, handling_seconds=0.05)[0] > 0.95


def test_tiny_requests_do_not_go_strictly_one_at_a_time():
    def embeddings(world):
        return asyncio.gather(*(world.ask("x", 0, f"{n:4}" * 10, model=EMBEDDER) for n in range(1000)))

    assert speed_up(embeddings, handling_seconds=0.05)[0] > 0.95
