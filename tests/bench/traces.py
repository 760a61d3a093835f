"""Replays two public traces through the real proxy, in virtual time, on the simulated GPU.

./run bench traces CONV.csv CODE.csv
"""

import asyncio
import csv
import random
import sys
from datetime import datetime
from pathlib import Path
from statistics import median, quantiles

from sidecar.simulation.engine import Profile
from tests.support.forecasts import median_error, naive_error, unlike_callers
from tests.support.virtual import now, run
from tests.support.world import World

HOURS, CHAT_USERS = 4, 8
CHAT_LOAD, BATCH_LOAD = 0.30, 0.55


def stretched(path, load):
    """(arrival, prompt tokens, output tokens), slowed down until the trace is `load` of the GPU."""
    with Path(path).open() as file:
        rows = [(datetime.fromisoformat(t[:26]).timestamp(), int(p), int(o)) for t, p, o in list(csv.reader(file))[1:]]
    gpu = Profile()
    work = sum(prompt / gpu.prompt_rate + output / gpu.output_rate for _, prompt, output in rows)
    stretch = work / load / (rows[-1][0] - rows[0][0])
    slowed = [((time - rows[0][0]) * stretch, prompt, output) for time, prompt, output in rows]
    return [row for row in slowed if row[0] < HOURS * 3600]


async def replay(chat, batch, direct):
    world, dice = World(Profile(load_seconds=0), direct=direct), random.Random(0)
    arrivals = [(*row, f"chat{dice.randrange(CHAT_USERS)}") for row in chat] + [(*row, "batch") for row in batch]
    tasks = []
    for time, prompt, output, caller in sorted(arrivals):
        await asyncio.sleep(time - now())
        # No prompt repeats another, and the sidecar is not told how long an answer will be.
        tasks.append(world.send(caller, max(1, output), dice.randbytes(2 * prompt).hex(), capped=False))
    return await asyncio.gather(*tasks)


async def mixed(seed):
    world = World()
    await unlike_callers(world, random.Random(seed), seconds=HOURS * 3600)
    return world.results


def main(conv, code):
    chat, batch = stretched(conv, CHAT_LOAD), stretched(code, BATCH_LOAD)
    print(f"Simulated: {len(chat)} chat and {len(batch)} batch requests in {HOURS} hours")
    p95 = {}
    for name, direct in (("first come, first served", True), ("sidecar", False)):
        results = run(replay(chat, batch, direct))
        chats = [result for result in results if result.caller != "batch"]
        p95[name] = quantiles([result.wait for result in chats], n=20)[-1]
        print(f"{name:26} chat wait: median {median(result.wait for result in chats):7.1f} s, p95 {p95[name]:7.1f} s")
    print(f"p95 is {p95['first come, first served'] / p95['sidecar']:.0f}x lower")
    unlike = [result for seed in range(100, 105) for result in run(mixed(seed))]
    # After the last arrival the queue only drains, which no forecast could know.
    results = [result for result in results if result.sent < HOURS * 3600]
    for name, subset in (("traces", results), ("traces, chat only", chats), ("unlike callers", unlike)):
        errors = f"{median_error(subset):.0%}, depth times mean service time {naive_error(subset):.0%}"
        print(f"median forecast error, {name}: {errors}")


if __name__ == "__main__":
    main(*sys.argv[1:])
