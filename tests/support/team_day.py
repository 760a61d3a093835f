"""A team's day on one slot of qwen3:32b, simulated: people who chat now and then, two agents, and an endless batch."""

import asyncio
import random
from statistics import median, quantiles
from typing import NamedTuple

from sidecar.simulation.engine import Profile
from tests.support.teams import APIS, answer_tokens, text
from tests.support.virtual import now
from tests.support.world import World


async def person(world, name, dice):
    while True:
        await asyncio.sleep(dice.expovariate(1 / 900))
        prompt = text(dice, 100)
        for _ in range(dice.randint(1, 5)):
            await world.ask(name, answer_tokens(dice, 6.3, 0.7), prompt, capped=False)
            prompt += text(dice, 350)
            await asyncio.sleep(dice.uniform(20, 120))


async def agent(world, name, dice):
    api = dice.choice(APIS)
    while True:
        await asyncio.sleep(dice.expovariate(1 / 600))
        prompt = text(dice, 6000)
        for _ in range(dice.randint(5, 20)):
            await world.ask(name, answer_tokens(dice, 5.7, 0.9), prompt, capped=False, api=api)
            prompt += text(dice, 250)
            await asyncio.sleep(dice.expovariate(1 / 0.4))


async def batch_worker(world, name, dice):
    while True:
        await world.ask("batch", answer_tokens(dice, 6.3, 0.6), text(dice, 750), capped=False, stream=False)


class Day(NamedTuple):
    first_tokens: list[float]  # of people
    machine_tokens: int  # in the answers that the agents and the batch got
    wasted_share: float  # of the day

    @property
    def median(self):
        return median(self.first_tokens)

    @property
    def p90(self):
        return quantiles(self.first_tokens, n=10)[-1]


async def play(seed, people, ram_tokens, hours=4, has_machines=True, direct=False, **queue):
    profile = Profile(ram_tokens=ram_tokens, handling_seconds=0.05, continues=True, default_context=20_480)
    world = World(profile, direct=direct, queue=queue)
    world.gpu.tokens_in_a_chunk = 16
    members = [(person, f"person{n}") for n in range(people)]
    if has_machines:
        members += [(agent, "agent0"), (agent, "agent1"), *((batch_worker, f"worker{n}") for n in range(8))]
    tasks = [asyncio.create_task(role(world, name, random.Random(f"{seed}{name}"))) for role, name in members]
    await asyncio.sleep(hours * 3600)
    for task in tasks:
        task.cancel()
    ended = [result for result in world.results if result.ended]
    assert {result.status for result in ended} == {200}
    return Day(
        [result.first_token - result.arrived for result in ended if result.caller.startswith("person")],
        sum(result.tokens for result in ended if not result.caller.startswith("person")),
        sum(result.ticket.wasted_seconds for result in ended if result.record) / now(),
    )
