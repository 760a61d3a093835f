"""What a cluster gains and costs: three simulated GPUs behind HAProxy against one, and the time that sharing adds."""

import asyncio
import random
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean, median, quantiles
from tempfile import TemporaryDirectory

import uvloop

from sidecar.simulation.engine import Profile
from tests.support.haproxy import BEHIND_HAPROXY, RealHaproxy
from tests.support.process import Sidecar, chat, user
from tests.support.upstream import ScriptedOllama, answers
from tests.support.valkey import RealValkey

SECONDS, CLIENTS = 10, 12
ROUNDS, REQUESTS_A_ROUND = 20, 50
FIGURES = {"median": median, "mean": mean, "p99": lambda taken: quantiles(taken, n=100)[-1]}
ANSWER = b'{"done":true,"prompt_eval_count":10,"eval_count":5}'
BUCKETS = "rate: 100000, burst: 100000, tokensPerMinute: 100000000"
LIMITS = {"buckets": BUCKETS, "buckets and quotas": f"{BUCKETS}, requestsPerDay: 100000000, tokensPerDay: 100000000"}


async def tokens_a_second(entrance, callers):
    """Clients that each send a request as soon as their last is answered. Only what ends in time counts."""
    deadline = time.monotonic() + SECONDS

    async def client(index):
        lengths, done = random.Random(index), 0
        while True:
            response = await entrance.post(chat(lengths.randint(5, 15)), headers=user(f"user{index % callers}"))
            assert response.status == 200
            if time.monotonic() > deadline:
                return done
            done += (await response.json())["eval_count"]

    return sum(await asyncio.gather(*map(client, range(CLIENTS)))) / SECONDS


async def scaling(folder, valkey, enter):
    sidecars = []
    for index in range(3):
        gpu = await enter(ScriptedOllama(Profile(prompt_rate=1e9, output_rate=100, load_seconds=0)))
        sidecars.append(
            await enter(Sidecar(folder / f"gpu{index}", BEHIND_HAPROXY + valkey.config, gpu.url, valkey.env))
        )
    haproxy = await enter(RealHaproxy(folder / "haproxy", sidecars))
    print(f"Simulated GPUs, {CLIENTS} clients")
    for callers in (CLIENTS, 1):
        one, three = await tokens_a_second(sidecars[0], callers), await tokens_a_second(haproxy, callers)
        print(f"  as {callers:2} caller(s): {one:.0f} tokens/s on one, {three:.0f} on three: {three / one:.2f}x")


async def overhead(folder, valkey, enter):
    upstream = await enter(ScriptedOllama(Profile()))
    upstream.always = answers(200, ANSWER)
    print("Round trip in ms, one request at a time")
    for name, limits in LIMITS.items():
        config = f"rateLimiting: {{global: {{{limits}}}}}\n"
        async with (
            Sidecar(folder / f"{name} alone", config, upstream.url) as alone,
            Sidecar(folder / f"{name} sharing", config + valkey.config, upstream.url, valkey.env) as sharing,
            Sidecar(folder / f"{name} peer", config + valkey.config, upstream.url, valkey.env) as peer,
        ):
            for load, pause in (("2 ms apart", 0.002), ("back to back", 0)):
                times = {alone: [], sharing: []}
                for _ in range(ROUNDS):  # in turns, so that both meet the same noise
                    for sidecar, taken in times.items():
                        for _ in range(REQUESTS_A_ROUND):
                            await asyncio.sleep(pause)
                            began = time.perf_counter()
                            assert (await sidecar.post()).status == 200
                            taken.append((time.perf_counter() - began) * 1000)
                for figure, of in FIGURES.items():
                    before, after = of(times[alone]), of(times[sharing])
                    print(f"  {name}, {load}, {figure}: {before:.2f} alone, {after:.2f} sharing: {after - before:+.2f}")
            assert (await peer.status())["buckets"], "nothing was shared"
            assert not sharing.lines("Valkey is away"), "nothing was shared"


async def main():
    for part in (scaling, overhead):
        async with AsyncExitStack() as stack:
            folder = Path(stack.enter_context(TemporaryDirectory()))
            await part(folder, await stack.enter_async_context(RealValkey()), stack.enter_async_context)


if __name__ == "__main__":
    uvloop.run(main())
