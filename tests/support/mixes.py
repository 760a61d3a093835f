"""Mixes of traffic to record and replay. Each is played on a client, which may be real or simulated.

A client has `ask(caller, tokens, prompt, model, stream, api)`. The models are "a" and "b", and no tokens is an
embedding. A seed decides every request and pause, so a mix can be played again under another configuration.
"""

import asyncio
from contextlib import suppress
from random import Random
from typing import NamedTuple

from tests.bench.workloads import WORDS


def prose(dice, words):
    return " ".join(dice.choices(WORDS, k=words))


def about(dice, tokens):
    return tokens and dice.randint(tokens // 2, tokens * 3 // 2)


def script(count, tokens=10, workers=1, pause=0.0, **style):
    """Each worker sends its next request when it has the last answer."""

    async def play(client, name, dice):
        items = iter([(about(dice, tokens), prose(dice, 6), pause * dice.uniform(0.5, 1.5)) for _ in range(count)])

        async def work():
            for length, prompt, seconds in items:
                await client.ask(name, length, prompt, **{"stream": False} | style)
                await asyncio.sleep(seconds)

        await asyncio.gather(*(work() for _ in range(workers)))

    return play


def flood(count, tokens=10, rounds=1, after=0.0, **style):
    """All at once, and again when all have been answered."""

    async def play(client, name, dice):
        await asyncio.sleep(after)
        for _ in range(rounds):
            items = [(about(dice, tokens), prose(dice, 6)) for _ in range(count)]
            await asyncio.gather(*(client.ask(name, *item, **{"stream": False} | style) for item in items))

    return play


def events(count, mean_gap, tokens=10, patience=None, **style):
    """At random times, whether or not the earlier ones have been answered."""

    async def play(client, name, dice):
        async def ask(*item):
            with suppress(TimeoutError):
                await asyncio.wait_for(client.ask(name, *item, **{"stream": False} | style), patience)

        async with asyncio.TaskGroup() as tasks:
            for _ in range(count):
                await asyncio.sleep(dice.expovariate(1 / mean_gap))
                tasks.create_task(ask(about(dice, tokens), prose(dice, 6)))

    return play


def conversation(turns, tokens, words, pause, **style):
    async def play(client, name, dice):
        prompt = f"{name} {prose(dice, words)}"
        for _ in range(turns):
            await asyncio.sleep(pause * dice.uniform(0.5, 1.5))
            await client.ask(name, about(dice, tokens), prompt, **style)
            prompt += f" {prose(dice, 8)}"

    return play


def chat(turns, pause=2.5, **style):
    return conversation(turns, 12, 10, pause, **style)


def agent(turns, tokens=8, words=300, **style):
    return conversation(turns, tokens, words, 0.1, **style)


class Mix(NamedTuple):
    roles: dict  # by caller
    sections: dict = {}  # noqa: RUF012
    other_sections: dict | None = None  # for a what-if
    slots: int = 1
    holds_one_model: bool = False

    async def play(self, client, seed, rounds=1):
        for number in range(rounds):
            roles = self.roles.items()
            await asyncio.gather(*(role(client, name, Random(f"{seed} {number} {name}")) for name, role in roles))


def limited(**rule):
    return {"rateLimiting": {"global": rule}}


MIXES = {
    "closed loops": Mix(
        {"one": script(25), "pool": script(40, workers=3), "long": script(10, 30, pause=0.3)},
        other_sections={"callers": [{"match": "*pool", "weight": 3}]},
    ),
    "a flood and chats": Mix(
        {"flood": flood(50), "alice": chat(10), "bob": chat(10)},
        other_sections=limited(rate=1, burst=5),
    ),
    "a rate limit": Mix(
        {"flood": flood(20, 6), "pool": script(24, 6, workers=2), "alice": chat(8)},
        limited(rate=0.7, burst=3),
        other_sections={},
    ),
    "two slots": Mix(
        {"flood": flood(12, rounds=3, stream=True), "pool": script(36, workers=4), "alice": chat(8)},
        other_sections={"queue": {"slots": 1}},
        slots=2,
    ),
    "two models": Mix(
        {"first": script(40, workers=4), "second": script(40, workers=4, model="b"), "alice": chat(8)},
        holds_one_model=True,
    ),
    "agents": Mix(
        {"agent1": agent(20), "agent2": agent(20, api="openai"), "agent3": agent(20)},
        other_sections={"queue": {"maxTurn": 0}},
    ),
    "long streams and chats": Mix(
        {"writer": script(6, 130, workers=2, stream=True), "alice": chat(6, pause=5), "bob": chat(6, pause=5)},
        other_sections={"queue": {"preempt": False}},
    ),
    "events and refusals": Mix(
        {"hooks": events(50, 0.5), "hasty": events(20, 1.2, patience=1.5), "one": script(20, api="openai")},
        other_sections=limited(rate=1, burst=4, whenEmpty="reject"),
    ),
    "an embedder beside": Mix(
        {"index": flood(30, 0, rounds=4), "pool": script(40, workers=3, pause=0.3), "late": flood(15, after=5)}
    ),
}
