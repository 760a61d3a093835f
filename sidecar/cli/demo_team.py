"""An invented team that keeps the simulated GPU busy, so that the page has something to show."""

import asyncio
from contextlib import suppress
from random import Random
from typing import NamedTuple

import aiohttp

from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import CHAT_MODEL, OTHER_MODEL

PROFILE = Profile(prompt_rate=1e9, output_rate=40, load_seconds=2, continues=True)
# The demo stands in for a proxy, so that its callers can come from other addresses than the browser's.
CONFIG = "server: {trustedProxies: [127.0.0.1]}\nrateLimiting: {global: {tokensPerDay: 2000000}}\n"


class Member(NamedTuple):
    name: str
    address: str | None  # None for the user's own, whose requests the page shows as theirs
    at_once: int
    tokens: int
    rest_seconds: float
    model: str = CHAT_MODEL


TEAM = (
    Member("nightly-labels", "10.0.0.2", 24, 40, 25),
    Member("coding-agent", "10.0.0.3", 1, 500, 8),
    Member("alice", "10.0.0.4", 1, 100, 22),
    Member("bob", "10.0.0.5", 1, 70, 55, OTHER_MODEL),
    Member("my-script", None, 3, 50, 14),
)


async def keep_busy(url: str) -> None:
    timeout = aiohttp.ClientTimeout(total=None)  # a pause may be long
    async with aiohttp.ClientSession(url, timeout=timeout) as http:
        await _ask(http, TEAM[-1], "Hello", 5)
        await asyncio.sleep(1)  # in which the sidecar finds out that this model's answers can be paused
        await asyncio.gather(*(_work(http, member) for member in TEAM))


async def _work(http: aiohttp.ClientSession, member: Member) -> None:
    dice = Random(member.name)
    await asyncio.sleep(dice.random() * member.rest_seconds / 5)
    while True:
        lengths = [round(member.tokens * dice.uniform(0.5, 1.5)) for _ in range(member.at_once)]
        await asyncio.gather(*(_ask(http, member, f"Task {dice.random()}", tokens) for tokens in lengths))
        await asyncio.sleep(member.rest_seconds * dice.uniform(0.5, 1.5))


async def _ask(http: aiohttp.ClientSession, member: Member, prompt: str, tokens: int) -> None:
    body = {
        "model": member.model,
        "messages": [{"role": "user", "content": prompt}],
        "options": {"num_predict": tokens},
    }
    headers = {"X-User-ID": member.name} | ({"X-Forwarded-For": member.address} if member.address else {})
    with suppress(aiohttp.ClientError):  # it was cancelled from the page
        async with http.post("/api/chat", json=body, headers=headers) as response:
            await response.read()
