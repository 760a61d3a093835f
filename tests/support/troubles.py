"""Random callers under random settings, failures and outages, and what must hold after every step."""

import asyncio
import random

from sidecar.core.snapshot import State
from sidecar.core.ticket import WAITING
from sidecar.proxy.pauses import Selection
from sidecar.simulation.engine import DEFAULT_RAM_TOKENS, Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.world import PRIORITIES, Gpu, World

APIS = ["native", "stream", "blind"]


def invariants(scheduler):
    lifecycle, gpu = scheduler._lifecycle, scheduler._dispatcher.gpu
    tickets = lifecycle.tickets.values()
    waiting = [ticket for ticket in tickets if ticket.state in WAITING]
    orders = scheduler._dispatcher.orders.backlogged.values()
    queues = [queue for order in orders for flow in order.backlogged for queue in flow.kinds.values()]
    queued = {ticket for queue in queues for ticket in queue.waiting}

    for state, is_spare in ((State.RUNNING, False), (State.SENT_AHEAD, True)):
        inside = {attempt.ticket for attempt in gpu.attempts() if attempt.is_spare == is_spare}
        assert inside == {ticket for ticket in tickets if ticket.state is state and ticket.target.runner}
    assert queued == {ticket for ticket in waiting if ticket.state is State.QUEUED}
    assert len(lifecycle.room) == len(set(waiting) - lifecycle.proofs)
    assert len(lifecycle.room) <= scheduler._policy.capacity or any(ticket.has_begun for ticket in waiting)
    assert lifecycle.room.bytes == sum(ticket.request.size for ticket in waiting)
    assert not any(ticket.is_suspended for ticket in queued)
    spares = [ticket for ticket in waiting if ticket.is_suspended and ticket.state is State.SENT_AHEAD]
    assert all(ticket in scheduler._suspensions.running for ticket in spares)
    assert all(ticket.is_suspended for ticket in waiting if ticket.state is State.SUSPENDED)
    elsewhere = [ticket.target.server for ticket in tickets if ticket.state is State.RUNNING and ticket.target.server]
    assert len(elsewhere) <= 2
    for weights, model in gpu.models.items():
        assert 0 < model.clock.workers == len(gpu.working(weights))


def random_settings(dice):
    limits = {"rate": 0.5, "burst": 3, "tokensPerMinute": 9000, "requestsPerDay": 60}
    limits["whenEmpty"] = dice.choice(["hold"] * 4 + ["reject"])
    fallback = {"model": "a", "to": "b", "afterWait": dice.choice([None, 0, 20])}
    return {
        "queue": {
            "slots": dice.choice(["auto", "auto", 1, 2]),
            "leakRate": dice.choice(["auto", "auto", 2]),
            "capacity": dice.choice([20, 100]),
            "maxWait": dice.choice([None, None, 100]),
        },
        "rateLimiting": {
            "global": limits,
            "models": [{"name": "b", "rate": 1, "requestsPerDay": 40}],
            "groups": [{"name": "slow", "rate": 0.2}],
        },
        "upstream": {"retries": dice.choice([0, 3]), "outageWait": dice.choice([0, 20, 60])},
        "fallbacks": dice.choice([[], [fallback], [fallback | {"url": "http://other:80", "slots": 2}]]),
        "callers": dice.choice([[], [{"match": "*1", "group": "slow"}], [{"match": "*2", "models": ["a", EMBEDDER]}]]),
    }


async def random_caller(world, name, dice):
    style = {
        "model": dice.choice(["a", "a", "b"]),
        "num_ctx": dice.choice([None, None, 8192]),
        "priority": dice.choice(PRIORITIES),
        "stream": dice.random() < 0.5,
    }
    await asyncio.sleep(dice.uniform(0, 60))
    if dice.random() < 0.4:
        await world.agent(name, 15, dice.choice([10, 4000]), dice.choice([0, 0.1, 5]), **style)
        return
    embeds, tasks = dice.random() < 0.2, []
    for _ in range(dice.randint(1, 30)):
        tasks.append(world.send(name, 0, model=EMBEDDER) if embeds else world.send(name, dice.randint(1, 300), **style))
        if dice.random() < 0.3:
            asyncio.get_running_loop().call_later(dice.expovariate(0.1), tasks[-1].cancel)
        await asyncio.sleep(dice.choice([0, 0, 3]))
    await asyncio.wait(tasks)


async def random_trouble(world, other, dice):
    """Failures, outages, reloads and an operator who cancels and pauses."""
    while True:
        await asyncio.sleep(dice.expovariate(1 / 15))
        gpu = dice.choice([world.gpu, world.gpu, other])
        match dice.choice(["fail", "fail", "outage", "reload", "cancel", "pause", "calm", "calm"]):
            case "fail":
                failures = [dice.choice([503, 429, 500, "drop"]), *[None] * dice.choice([0, 3])]
                gpu.fail = lambda job, failures=failures: dice.choice(failures)
            case "outage":
                gpu.down()
                await asyncio.sleep(dice.choice([0.1, 5, 40]))
                gpu.up()
            case "reload":
                await world.reconfigure(**random_settings(dice))
            case "cancel":
                world.proxy.exchanges.cancel(str(dice.randrange(len(world.results) + 1)))
            case "pause":
                callers = Selection(dice.choice(["*", "*/caller0", "*/caller1"]))
                await world.proxy.exchanges.pause(callers, dice.choice([0.1, 5, 100]))
            case "calm":
                gpu.fail = lambda job: None


async def troubled_world(seed, check=invariants):
    dice = random.Random(seed)
    random.seed(seed)  # the jitter of retries
    profile = Profile(
        load_seconds=dice.choice([0, 1, 8]),
        handling_seconds=dice.choice([0, 0.05]),
        parallel=dice.choice([1, 1, 2, 4]),
        ram_tokens=dice.choice([None, DEFAULT_RAM_TOKENS]),
        continues=dice.random() < 0.8,
        default_context=16_384,
    )
    world = World(profile, api=dice.choice(APIS), check=check, **random_settings(dice))
    world.gpu.tokens_in_a_chunk = 32
    trouble = asyncio.create_task(random_trouble(world, Gpu(world, "other", Profile()), dice))
    await asyncio.gather(*(random_caller(world, f"caller{index % 5}", dice) for index in range(dice.randint(2, 8))))
    assert not trouble.done()
    trouble.cancel()
    world.gpu.up()
    await asyncio.sleep(15)
    return world
