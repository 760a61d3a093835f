"""Random teams on random GPUs, each run through the sidecar and directly, and the figures by which they are compared.

A seed decides the machine and every request of every member, so both runs do exactly the same work. The sizes are
those of a team on qwen3:32b. The sidecar has no configuration, starts cold, and is told no answer's length.
"""

import asyncio
import random
from math import ceil
from typing import NamedTuple

from sidecar.simulation.engine import DEFAULT_RAM_TOKENS, Profile
from sidecar.simulation.ollama import EMBEDDER
from tests.support.virtual import run
from tests.support.world import World

APIS = ("native", "openai", "anthropic")
_LETTERS = bytes(b"abcdefghijkl    "[byte % 16] for byte in range(256))


class Member(NamedTuple):
    name: str
    style: dict  # of its requests
    seed: int
    arrives: float


class Team(NamedTuple):
    machine: dict
    people: list[Member]
    agents: list[Member]
    batches: list[Member]
    indexers: list[Member]


def random_team(seed):
    dice = random.Random(seed)
    models = "abcdef"[: dice.choice([1, 1, 2, 3, dice.randint(1, 6)])]
    machine = {
        "parallel": dice.choice([1, 1, 2, 4, dice.randint(1, 8)]),
        "most_models": dice.randint(1, min(3, len(models))),
        "ram_tokens": dice.choice([None, DEFAULT_RAM_TOKENS]),
        "load_seconds": dice.uniform(2, 10),
        "handling_seconds": 0.05,
        "continues": True,
        "default_context": 32_768,
    }

    def members(role, count, **style):
        return [
            Member(
                f"{role}{index}",
                {"model": dice.choice(models), "api": dice.choice(APIS), "capped": False, **style},
                dice.getrandbits(32),
                dice.choice([0, dice.uniform(0, 300)]),
            )
            for index in range(count)
        ]

    agents = dice.randint(0, 4)
    return Team(
        machine,
        people=members("person", dice.randint(1, 4)),
        agents=members("agent", agents),
        batches=members("batch", dice.randint(0 if agents else 1, 2), stream=False),
        indexers=members("indexer", dice.randint(0, 1), model=EMBEDDER),
    )


def text(dice, tokens):
    """Letters and spaces, as in prose."""
    return dice.randbytes(4 * round(tokens)).translate(_LETTERS).decode()


def answer_tokens(dice, mu, sigma):
    return min(3000, ceil(dice.lognormvariate(mu, sigma)))


async def person(world, member, dice):
    """Chats of a few turns. Some people use Open WebUI, which follows each answer with requests of its own."""
    follow_ups, asked, prompt = dice.choice([0, 0, 1, 3]), [], ""
    for _ in range(12):
        prompt = prompt + text(dice, 350) if prompt and dice.random() < 0.7 else text(dice, 100)
        await world.ask(member.name, answer_tokens(dice, 6.3, 0.7), prompt, **member.style)
        for _ in range(follow_ups):
            style = member.style | {"stream": False}
            asked.append(world.send(member.name, dice.randint(10, 60), text(dice, 100) + prompt[-1200:], **style))
        await asyncio.sleep(dice.uniform(10, 120))
    await asyncio.gather(*asked)


async def agent(world, member, dice):
    """One request at a time, each with the whole history. Agents of one tool share the beginning of their prompts."""
    shared, gap = dice.choice([0, 0, 4000]), dice.choice([0.1, 0.4, 0.4, 3])
    style = member.style | {"stream": dice.random() < 0.7}
    for _ in range(dice.randint(2, 4)):
        prompt = "tool" * shared + text(dice, dice.uniform(2000, 8000))
        for _ in range(dice.randint(5, 20)):
            await world.ask(member.name, answer_tokens(dice, 5.0, 0.9), prompt, **style)
            prompt += text(dice, 250)
            await asyncio.sleep(dice.expovariate(1 / gap))


async def batch(world, member, dice):
    """A pool of workers, or everything at once. The items may share their instructions."""
    instructions, item_tokens = text(dice, dice.choice([20, 20, 2000])), dice.choice([50, 750])
    mu, count = dice.choice([(3.0, 120), (5.0, 60), (6.3, 30)])
    items = iter([(answer_tokens(dice, mu, 0.6), instructions + text(dice, item_tokens)) for _ in range(count)])

    async def worker():
        for tokens, prompt in items:
            await world.ask(member.name, tokens, prompt, **member.style)

    await asyncio.gather(*(worker() for _ in range(dice.choice([1, 4, 8, count]))))


async def indexer(world, member, dice):
    for _ in range(6):
        await asyncio.gather(*(world.ask(member.name, 0, text(dice, 300), **member.style) for _ in range(10)))
        await asyncio.sleep(dice.uniform(0, 60))


class Run(NamedTuple):
    failed: int
    seconds: float  # until the last answer
    first_tokens: list[float]  # of people's chats
    steady_seconds: dict[str, float]  # from each steady caller's arrival to its last answer
    loads: int
    wasted_seconds: float  # by preemption


async def play(team, direct, delay=0.0, look=None):
    world = World(Profile(**team.machine), direct=direct)

    async def take_part(role, member):
        await asyncio.sleep(member.arrives + delay * random.Random(member.seed).random())
        await role(world, member, random.Random(member.seed))

    roles = {person: team.people, agent: team.agents, batch: team.batches, indexer: team.indexers}
    await asyncio.gather(*(take_part(role, member) for role, members in roles.items() for member in members))
    if look:
        look(world)
    steady = {member.name: world.of(member.name) for member in (*team.agents, *team.batches)}
    chats = [result for member in team.people for result in world.of(member.name) if result.streams]
    return Run(
        failed=sum(result.status != 200 for result in world.results),
        seconds=max(result.ended for result in world.results),
        first_tokens=sorted(chat.first_token - chat.arrived for chat in chats),
        steady_seconds={name: max(one.ended for one in own) - own[0].arrived for name, own in steady.items()},
        loads=world.engine.loads,
        wasted_seconds=sum(
            one.ticket.wasted_seconds for one in world.results if one.record and one.ticket.interruptions
        ),
    )


def alone(team, member):
    """The seconds that a steady caller needs when it has the GPU to itself."""
    only = Team(team.machine, [], [member] * (member in team.agents), [member] * (member in team.batches), [])
    return run(play(only, direct=True)).steady_seconds[member.name]


def p95(values):
    return values[ceil(0.95 * len(values)) - 1]


class Comparison(NamedTuple):
    seed: int
    lost: int  # requests that failed, beyond those that fail directly
    time_ratio: float  # without the waste; at most 1.05 is no worse
    p95_added: float  # to people's first token, in seconds; at most 1 is no worse
    least_share: float  # of the lesser of a steady caller's fair share and what it gets directly; at least 0.5
    waste: float  # thrown away by preemption, as a share of the time that the work takes directly

    @property
    def faults(self):
        checks = {
            "lost": self.lost > 0,
            "time": self.time_ratio > 1.05,
            "p95": self.p95_added > 1,
            "share": self.least_share < 0.5,
        }
        return [name for name, is_worse in checks.items() if is_worse]


def compare(seed, ours, direct):
    """A caller's share is its work over the time that it took. A fair one is an equal part among all the members."""
    team = random_team(seed)
    sharers = len(team.agents) + len(team.batches) + 1  # the people together
    shares = []
    for member in (*team.agents, *team.batches):
        took, allowed = ours.steady_seconds[member.name], direct.steady_seconds[member.name]
        if took > allowed:
            allowed = max(allowed, sharers * alone(team, member))
        shares.append(allowed / took)
    added = p95(ours.first_tokens) - p95(direct.first_tokens)
    waste = ours.wasted_seconds / direct.seconds
    return Comparison(
        seed, ours.failed - direct.failed, ours.seconds / direct.seconds - waste, added, min(shares), waste
    )


def compare_with_ollama_alone(seed):
    team = random_team(seed)
    return compare(seed, run(play(team, direct=False)), run(play(team, direct=True)))
