"""The sidecar under numbers: an even pace, thousands held, and a million one-off identities.

./run bench scale [IDENTITIES]
"""

import asyncio
import json
import sys
import time
from itertools import pairwise
from statistics import median

import uvloop

from sidecar.core.policy import Account, Policy, RateLimit
from sidecar.core.request import Request, Runner, Target, Usage
from sidecar.core.scheduler import Scheduler
from sidecar.service.connections import raise_file_limit
from sidecar.service.usage.file import UsageFile
from sidecar.simulation.engine import Profile
from tests.bench import peers
from tests.support import raw
from tests.support.process import chat, until, user
from tests.support.upstream import ScriptedOllama


def simulated():
    return ScriptedOllama(Profile(prompt_rate=1e9, output_rate=1000, load_seconds=0))


async def pace():
    async with simulated() as ollama, peers.sidecar(ollama.url, "queue: {leakRate: 20}") as sidecar:
        starts = []
        ollama.always = lambda request: (starts.append(time.perf_counter()), ollama.simulate(request))[1]
        served = sum(one.status == 200 for one in await asyncio.gather(*(sidecar.post() for _ in range(150))))
    even = sum(0.04 <= later - earlier <= 0.06 for earlier, later in pairwise(starts)) / 149
    print(f"leakRate 20: {served} of 150 served, {even:.0%} of gaps 40 to 60 ms, in {starts[-1] - starts[0]:.2f} s")


async def held():
    async with simulated() as ollama, peers.sidecar(ollama.url, "queue: {slots: 1}") as sidecar:
        go, connections = ollama.block(), []
        for index in range(9001):
            request = raw.request(chat(1, "some words " * 100, stream=True), X_User_ID=f"caller{index % 3000}")
            connections.append(await raw.send(sidecar, request))

        async def all_wait():
            return await sidecar.metric("sidecar_queue_depth") == 9000

        await until(all_wait, 60)
        times, began = [], time.perf_counter()
        while time.perf_counter() - began < 45:  # through the time when every one of them is sent fillers
            asked = time.perf_counter()
            await (await sidecar.http.get("/api/tags")).read()
            times.append((time.perf_counter() - asked) * 1000)
            await asyncio.sleep(0.02)
        print(
            f"9,000 held from 3,000 callers: {sidecar.memory('VmHWM'):.0f} MB; "
            f"a model list takes {median(times):.1f} ms, at worst {max(times):.0f} ms"
        )
        go.set()
        for reader, _ in connections:
            await reader.readuntil(b'"done":true')
        print("All 9,001 were then answered.")


def cost_at_depth(depth):
    """Microseconds in the core for one request's whole life, with the queue kept this deep."""
    scheduler = Scheduler(Policy(slots=1, capacity=10**6, rate_limits=(RateLimit("global", "requests", 1000, 100),)))
    now = 0.0

    def arrive(index):
        caller = f"caller{index % (depth // 3)}"
        scheduler.submit(Request(caller), Target(Runner("a"), (Account("global", "requests", caller),)), now)

    for index in range(depth):
        arrive(index)
    began = time.process_time()
    for index in range(30_000):
        (ticket,) = scheduler.step(now).tickets
        now += 1
        scheduler.release(ticket, Usage(True, 10, 30), now)
        arrive(index)
    return (time.process_time() - began) / 30_000 * 1e6


async def identities(count):
    config = "rateLimiting: {global: {rate: 0.001, burst: 5, requestsPerDay: 100}}\nqueue: {slots: 16}"
    async with peers.module("instant_upstream") as upstream, peers.sidecar(upstream.url, config) as sidecar:
        names, body = iter(range(count)), json.dumps(chat()).encode()

        async def client(requests):
            for _ in range(requests):
                assert (await sidecar.post(body, headers=user(f"once{next(names)}"))).status == 200

        for quarter in range(1, 5):
            await asyncio.gather(*(client(count // 64) for _ in range(16)))
            await asyncio.sleep(1)
            series = (await (await sidecar.http.get("/metrics", headers=sidecar.admin)).text()).count("\nsidecar_")
            rows = len(UsageFile(sidecar.state / "usage.sqlite3", writable=False).rows("").fetchall())
            size = sum(path.stat().st_size for path in sidecar.state.glob("usage*")) / (1 << 20)
            print(
                f"{count * quarter // 4:,} identities: {sidecar.memory():.0f} MB, {series} series, "
                f"{rows:,} rows in {size:.1f} MB",
                flush=True,
            )


async def main(count=1_000_000):
    raise_file_limit()
    await pace()
    await held()
    print(f"The core, a request: {cost_at_depth(1000):.0f} us at 1,000 waiting, {cost_at_depth(10_000):.0f} at 10,000")
    if int(count):
        await identities(int(count))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
