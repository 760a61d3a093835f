"""Disconnects, slow readers, upstream faults, restarts and reloads at once. It fails if anything is left behind.

./run bench soak [SECONDS]
"""

import asyncio
import json
import logging
import random
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import aiohttp

from sidecar.simulation.answers import word
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import CHAT_MODEL, OTHER_MODEL
from tests.bench import peers
from tests.support import churn
from tests.support.process import chat, until, user
from tests.support.upstream import ScriptedOllama, answers, streams

PATHS = ("/api/chat", "/v1/chat/completions", "/v1/messages")
FAULTS = [
    answers(503),
    answers(500),
    streams(then="drop"),
    streams(then="hang"),
    streams(b'{"done":false}\n', then="drop"),
]


def config(dice):
    return f"""
    server: {{clientTimeout: 2}}
    upstream: {{silenceTimeout: 0.5, outageWait: {dice.choice([1, 10])}}}
    rateLimiting: {{global: {{rate: {dice.choice([5, 100])}, burst: 5, tokensPerMinute: 600000, tokensPerDay: 1e12}}}}
    queue: {{slots: {dice.choice(["auto", 1, 2])}, keepAliveAfter: 0.2, capacity: {dice.choice([20, 1000])}}}
    fallbacks: [{{model: "{CHAT_MODEL}", to: "{OTHER_MODEL}", afterWait: {dice.choice([1, "null"])}}}]
    """


async def patient(sidecar, dice, seen):
    """Reads to the end, sometimes slowly, and checks that what looks whole is whole."""
    tokens, name = dice.randint(1, 40), f"user{dice.randrange(12)}"
    body = chat(
        tokens, f"{name} " * dice.choice([1, 500]), dice.choice([CHAT_MODEL] * 9 + [OTHER_MODEL]), dice.random() < 0.6
    )
    headers, text = user(name) | {"X-Priority": dice.choice(["", "background"])}, b""
    try:
        async with sidecar.http.post(dice.choice(PATHS), json=body, headers=headers) as response:
            async for chunk in response.content.iter_any():
                text += chunk
                await asyncio.sleep(0.3 if dice.random() < 0.01 else 0)
    except aiohttp.ClientPayloadError:
        seen["broken off"] += 1
        return
    seen[response.status] += 1
    if response.status == 200:
        words = (json.dumps(word(index)).strip('"').encode() for index in range(tokens))
        assert list(map(text.count, words)) == [1] * tokens, text
    else:
        assert b"error" in text
        await asyncio.sleep(1)


async def main(seconds=600):
    logging.disable()  # the scripted upstream's complaints about connections that were cut on purpose
    dice, seen, end = random.Random(0), Counter(), time.monotonic() + float(seconds)
    profile = Profile(prompt_rate=50_000, output_rate=2000, load_seconds=0.05, parallel=2)
    async with ScriptedOllama(profile) as ollama, peers.sidecar(ollama.url, config(dice)) as sidecar:

        async def repeat(action, pause=0.0):
            while time.monotonic() < end:
                await action()
                await asyncio.sleep(dice.uniform(0, 2 * pause))

        async def leaver():
            seen["left"] += 1
            with suppress(ConnectionError):
                await churn.leave(sidecar, dice)

        async def fault():
            ollama.seen.clear()
            ollama.script.append(dice.choice(FAULTS))

        async def restart():
            await asyncio.sleep(10)
            await ollama.down()
            await asyncio.sleep(dice.uniform(0, 2))
            await ollama.up()

        def descriptors():
            return len(list(Path(f"/proc/{sidecar.process.pid}/fd").iterdir()))

        async def sample():
            await asyncio.sleep(float(seconds) / 10)
            print(
                f"{sum(seen.values()):7,} requests: {sidecar.memory():.1f} MB, {descriptors()} descriptors", flush=True
            )

        await asyncio.gather(
            *(repeat(lambda: patient(sidecar, dice, seen)) for _ in range(24)),
            *(repeat(leaver, 0.05) for _ in range(4)),
            repeat(fault, 0.7),
            repeat(restart, 5),
            repeat(lambda: sidecar.reconfigure(config(dice) + f"# {dice.random()}"), 2),
            repeat(sample),
        )
        await sidecar.reaches(0, 0)
        await until(lambda: ollama.inside == 0)
        outcomes, sent = await sidecar.metric("sidecar_requests_total"), sum(seen.values())
        gauges = [await sidecar.metric(f"sidecar_{name}") for name in ("queue_depth", "queue_bytes", "running")]
        print(f"Clients saw {dict(seen)}; {sent:,} sent, {outcomes:,.0f} outcomes; gauges {gauges}")
        assert outcomes == sent
        assert gauges == [0, 0, 0]
        assert sidecar.lines("internal error") == []


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
