"""Random workloads in virtual time, with the invariants checked after every step."""

import asyncio
import random
from itertools import combinations, groupby, pairwise

import pytest

from sidecar.core.fairness import AGEING
from sidecar.core.limits import Charge, Limit
from sidecar.core.ticket import Priority, State
from sidecar.simulation.engine import Profile
from tests.support.virtual import EMBEDDER, World, now, run


def invariants(scheduler):
    gpu, tickets = scheduler.gpu, scheduler.tickets
    running = {ticket for inside in gpu.running.values() for ticket in inside}
    waiting = [ticket for ticket in tickets if ticket.state is not State.RUNNING]
    assert running == {ticket for ticket in tickets if ticket.state is State.RUNNING}
    assert (scheduler.room.depth, scheduler.room.bytes) == (len(waiting), sum(ticket.size for ticket in waiting))
    assert scheduler.room.depth <= scheduler.policy.capacity
    queued = {ticket for line in scheduler.dispatcher.queue.lines for ticket in line.tickets}
    assert queued == {ticket for ticket in waiting if ticket.state is State.QUEUED}
    assert all(len(inside) <= (scheduler.policy.slots or 99) for inside in gpu.running.values())
    assert not any(one.weights == other.weights for one, other in combinations(gpu.running, 2))
    assert all(ticket.priority is Priority.BACKGROUND for ticket in tickets if ticket.interruptions)


def random_world(dice, **policy):
    profile = Profile(
        load_seconds=dice.choice([0, 1, 8]),
        handling_seconds=dice.choice([0, 0.05]),
        parallel=dice.choice([1, 1, 2, 4]),
        keeps_every_prompt=dice.random() < 0.2,
    )
    return World(profile, api=dice.choice(["native", "stream", "blind"]), check=invariants, **policy)


@pytest.mark.parametrize("seed", range(60))
def test_every_request_ends_and_nothing_is_left_behind(seed):
    dice = random.Random(seed)
    limits = [Limit("global", "requests", 3, 0.5, dice.random() < 0.2), Limit("global", "tokens", 9000, 150)]
    limits.append(Limit("global", "requests", 25))

    async def caller(world, name):
        style = {
            "model": dice.choice(["a", "a", "b", EMBEDDER]),
            "num_ctx": dice.choice([None, None, 8192]),
            "priority": dice.choice(list(Priority)),
            "stream": dice.random() < 0.5,
        }
        await asyncio.sleep(dice.uniform(0, 60))
        if dice.random() < 0.4:
            return await world.agent(name, 15, dice.choice([10, 4000]), dice.choice([0, 0.1, 5]), **style)
        tasks = []
        for _ in range(dice.randint(1, 30)):
            charges = [Charge(limit, name) for limit in limits]
            tasks.append(world.send(name, dice.randint(1, 300), size=dice.randint(1, 99), charges=charges, **style))
            if dice.random() < 0.3:
                asyncio.get_running_loop().call_later(dice.expovariate(0.1), tasks[-1].cancel)
            await asyncio.sleep(dice.choice([0, 0, 3]))
        await asyncio.wait(tasks)
        return [task.result() for task in tasks if not task.cancelled()]

    async def scenario():
        world = random_world(
            dice,
            slots=dice.choice([None, None, 1, 2]),
            leak_rate=dice.choice([None, None, 2]),
            capacity=dice.choice([20, 1000]),
            max_wait=dice.choice([None, None, 100]),
        )
        await asyncio.gather(*(caller(world, f"caller{index % 5}") for index in range(dice.randint(2, 8))))
        return world

    world = run(scenario())
    scheduler = world.scheduler
    assert all(result.ticket.state is State.DONE for result in world.results)
    assert (len(scheduler.tickets), scheduler.room.depth, scheduler.gpu.running) == (0, 0, {})
    assert not any(account.line or account.backlog for account in scheduler.limiter.accounts.values())
    assert not scheduler.dispatcher.queue._present


@pytest.mark.parametrize("seed", range(40))
def test_turns_pauses_and_unfairness_stay_within_their_bounds(seed):
    """The bounds are the ones in docs/scheduling.md."""
    dice, horizon = random.Random(seed), 1500
    max_turn = dice.choice([10, 60])
    weights = {f"flood{index}": dice.choice([1, 1, 3]) for index in range(2)}

    async def flood(world, name):
        style = {"num_ctx": dice.choice([None, 8192]), "weight": weights[name]}
        prompt, most = dice.choice(["hi", name * 2000]), dice.choice([70, 300])

        async def worker():
            while now() < horizon:
                await world.ask(name, dice.randint(20, most), prompt, **style)

        await asyncio.gather(*(worker() for _ in range(4)))

    async def scenario():
        profile = Profile(load_seconds=dice.choice([0, 2, 6]))
        world = World(
            profile, api=dice.choice(["native", "stream", "blind"]), check=invariants, max_turn=max_turn, slots=1
        )
        agents = [
            world.agent(
                f"agent{index}",
                150,
                dice.choice([1000, 4000]),
                dice.choice([0.05, 0.5]),
                growth=0,
                model=dice.choice("aab"),
            )
            for index in range(dice.randint(1, 3))
        ]
        background = world.flood("background", 40, priority=Priority.BACKGROUND, stream=True)
        await asyncio.gather(background, *agents, *(flood(world, name) for name in weights))
        return world

    world = run(scenario())
    ran = sorted((result for result in world.results if result.ended < horizon), key=lambda result: result.ended)
    longest = max(result.ended - result.ticket.started for result in ran)

    # A pause is shorter than the cold start that it saves, and than maxTurn.
    pauses = [after.ticket.started - before.ended for before, after in pairwise(ran)]
    assert max(pauses) <= min(max_turn, longest)

    # An agent's turn: the floods are always waiting.
    for caller, same in groupby(ran, key=lambda result: result.caller):
        turn = list(same)
        if caller.startswith("agent"):
            assert turn[-1].ticket.started - turn[0].ended <= max_turn

    # Two callers that always have work waiting, over any stretch of time.
    lead, leads = 0.0, [0.0]
    for result in ran:
        if result.caller in weights:
            sign = 1 if result.caller == "flood0" else -1
            lead += sign * result.ticket.gpu_seconds / weights[result.caller]
            leads.append(lead)
    assert max(leads) - min(leads) <= 2 * (max_turn + longest)

    # Background work goes on.
    ends = [0.0, *(result.ended for result in ran if result.caller == "background")]
    assert len(ends) > horizon / (2 * (AGEING + 2 * longest))
