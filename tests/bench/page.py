"""The page with a million requests in the history and 10,000 waiting, and what it costs a stream meanwhile.

./run bench page
"""

import asyncio
import gc
import os
import statistics
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

from sidecar.service import state_folder
from sidecar.service.admin import urls
from sidecar.service.connections import raise_file_limit
from sidecar.service.page.routes import CHART_DAYS, TIMELINE_SECONDS
from sidecar.service.page.shared import LONGEST_REUSE_SECONDS
from sidecar.simulation.engine import Profile
from tests.bench.commands import CALLERS, CHUNK_SECONDS, KEY, WAITING, config, fetch, full_queue, heading, measure
from tests.support import history
from tests.support.process import Sidecar, bearer
from tests.support.upstream import ScriptedOllama

ROWS, DAYS, HISTORY_CALLERS = 1_000_000, 30, 200
PAGES = 20
WATCH_SECONDS = 20


def cpu_seconds(sidecar):
    fields = Path(f"/proc/{sidecar.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def visitor(number):
    """What a page asks: the path, its headers, and the seconds between two questions."""
    return [(urls.VIEW, bearer(f"key{number}-secret") if number else KEY, 1)]  # the first owns the whole queue


def operator(sidecar, number):
    span, days = (choices[number % len(choices)] for choices in (TIMELINE_SECONDS, CHART_DAYS))
    feeds = ((urls.VIEW, 1), (f"/sidecar/timeline?seconds={span}", 2), (f"/sidecar/totals?days={days}", 10))
    return [(path, sidecar.admin, seconds) for path, seconds in feeds]


async def watch(name, sidecar, arrivals, pages):
    """All pages open at the same moment, which is the worst case."""
    times = []

    async def poll(path, headers, seconds):
        while True:
            began = time.perf_counter()
            await fetch(sidecar, path, headers)
            times.append(time.perf_counter() - began)
            await asyncio.sleep(seconds)

    first, cpu = len(arrivals), cpu_seconds(sidecar)
    async with asyncio.TaskGroup() as group:
        polls = [group.create_task(poll(*feed)) for page in pages for feed in page]
        await asyncio.sleep(WATCH_SECONDS)
        for task in polls:
            task.cancel()
    stall = max(later - earlier for earlier, later in pairwise([*arrivals[first:], time.perf_counter()]))
    answers = "".join(f"{pick(times or [0]) * 1000:8.0f}" for pick in (statistics.median, max))
    print(f"{name:<44}{answers}{stall * 1000:10.0f}{(cpu_seconds(sidecar) - cpu) / WATCH_SECONDS:8.0%}", flush=True)


async def run(sidecar):
    heading(f"{ROWS:,} requests in {DAYS} days, in ms")
    paths = [f"/sidecar/totals?days={days}" for days in CHART_DAYS]
    for path in paths + [f"/sidecar/timeline?seconds={seconds}" for seconds in TIMELINE_SECONDS]:
        await measure(path, partial(fetch, sidecar, path, sidecar.admin), pause=LONGEST_REUSE_SECONDS + 0.1)

    async with full_queue(sidecar) as arrivals:
        gc.disable()  # a full collection in this process takes 70 ms, and would pass for a stall
        title = f"and {WAITING:,} waiting from {CALLERS:,} callers"
        print(f"\n{title:<44}{'median':>8}{'worst':>8}{'stall':>10}{'CPU':>8}")
        await watch("no page, for comparison", sidecar, arrivals, [])
        await watch(f"{PAGES} visitors' pages", sidecar, arrivals, map(visitor, range(PAGES)))
        await watch(f"{PAGES} operators' pages", sidecar, arrivals, (operator(sidecar, n) for n in range(PAGES)))


async def main():
    if raise_file_limit() < WAITING + 500:
        sys.exit(f"this needs a limit of {WAITING + 500:,} open files")
    print("In front of a simulated GPU, with an invented history.")
    print(
        f"A stall is the longest gap in {WATCH_SECONDS} s of a stream with a chunk every {CHUNK_SECONDS * 1000:g} ms."
    )
    with TemporaryDirectory() as name:
        state_folder.make(state := Path(name, "state"))
        history.write(state / state_folder.USAGE, history.random_entries(ROWS, DAYS, HISTORY_CALLERS))
        profile = Profile(prompt_rate=1e9, output_rate=1 / CHUNK_SECONDS, load_seconds=0)
        async with ScriptedOllama(profile) as ollama, Sidecar(Path(name), config(0), ollama.url) as sidecar:
            await run(sidecar)


if __name__ == "__main__":
    asyncio.run(main())
