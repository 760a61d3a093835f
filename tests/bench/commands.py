"""How long the commands and the admin paths take, and how long each stalls a stream that runs meanwhile.

./run bench commands
"""

import asyncio
import os
import pty
import signal
import socket
import statistics
import sys
import termios
import time
from contextlib import ExitStack, asynccontextmanager, closing
from datetime import date, timedelta
from functools import partial
from itertools import count, pairwise
from json import dumps
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

from sidecar.cli.top import REFRESH_SECONDS
from sidecar.service import state_folder
from sidecar.service.admin import urls
from sidecar.service.connections import raise_file_limit
from sidecar.service.usage.file import Row, UsageFile
from sidecar.service.usage.history import MOST_ROWS
from sidecar.simulation.engine import Profile
from tests.support import history
from tests.support.process import COMMAND, Sidecar, bearer, chat, key_entry, until, user
from tests.support.upstream import ScriptedOllama

RUNS = 5
WAITING, CALLERS, KEYS = 10_000, 3_000, 1_000
DAYS, USAGE_CALLERS = 365, 1_000
CHUNK_SECONDS = 0.002
KEY = bearer("webui-secret")
DEVNULL, PIPE = asyncio.subprocess.DEVNULL, asyncio.subprocess.PIPE


async def measure(name, operation, arrivals=None, pause=0.0):
    """An operation that returns a number has timed itself. `arrivals` are those of another stream's chunks."""
    times, stalls = [], []
    for _ in range(RUNS):
        await asyncio.sleep(pause)
        first, began = len(arrivals or ()), time.perf_counter()
        own = await operation()
        times.append(own or time.perf_counter() - began)
        if arrivals:
            enough = len(arrivals) + 5
            await until(lambda enough=enough: len(arrivals) > enough)
            stalls.append(max(later - earlier for earlier, later in pairwise(arrivals[first - 1 :])))
    stall = f"{statistics.median(stalls) * 1000:10.0f}{max(stalls) * 1000:8.0f}" if stalls else ""
    print(f"{name:<44}{statistics.median(times) * 1000:8.0f}{max(times) * 1000:8.0f}{stall}", flush=True)


def heading(title, with_stalls=False):
    print(f"\n{title:<44}{'median':>8}{'worst':>8}" + f"{'stall':>10}{'worst':>8}" * with_stalls)


async def run(env, *arguments, program=COMMAND, expect=0):
    errors = DEVNULL if expect else None
    process = await asyncio.create_subprocess_exec(
        *program, *arguments, env=os.environ | env, stdout=DEVNULL, stderr=errors
    )
    assert await process.wait() == expect, arguments


async def first_line(*arguments):
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(*COMMAND, *arguments, stdout=PIPE)
    assert await process.stdout.readline()
    seconds = time.perf_counter() - began
    process.terminate()
    await process.communicate()
    return seconds


async def top(env, frame):
    """The time to its first frame or, for its second, what it takes beyond the pause between frames."""
    loop, (ours, theirs), output = asyncio.get_running_loop(), pty.openpty(), bytearray()
    termios.tcsetwinsize(theirs, (50, 160))
    loop.add_reader(ours, lambda: output.extend(os.read(ours, 1 << 16)))
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        *COMMAND, "top", stdin=theirs, stdout=theirs, env=os.environ | env | {"TERM": "xterm"}
    )
    for number in range(1, frame + 1):
        await until(lambda number=number: output.count(b"q quits") >= number)
        seconds, began = time.perf_counter() - began, time.perf_counter() + REFRESH_SECONDS
    os.write(ours, b"q")
    assert await process.wait() == 0
    assert b"Lost" not in output
    loop.remove_reader(ours)
    os.close(ours)
    os.close(theirs)
    return seconds


async def fetch(sidecar, path, headers):
    async with sidecar.http.get(path, headers=headers, raise_for_status=True) as response:
        await response.read()


async def starts(folder, ollama):
    async def until_ready():
        began = time.perf_counter()
        async with Sidecar(folder / "ready", "{}", ollama.url) as sidecar:
            await fetch(sidecar, "/sidecar/ready", {})
            return time.perf_counter() - began

    heading("The start of each command, in ms")
    await measure("Python alone", partial(run, {}, "-c", "", program=[sys.executable]))
    await measure("serve, until ready", until_ready)
    async with Sidecar(folder / "idle", "{}", ollama.url) as sidecar:
        for arguments in (["--version"], ["check"], ["keygen", "alice"], ["status"], ["usage"]):
            await measure(arguments[0], partial(run, sidecar.env, *arguments))
        await measure("cancel, of an unknown id", partial(run, sidecar.env, "cancel", "none", expect=1))
        await measure("top, until its first frame", partial(top, sidecar.env, 1))
    await measure("demo, until its first line", partial(first_line, "demo"))
    # Running these would change the machine.
    imports = "import sidecar.cli.install, sidecar.cli.uninstall"
    await measure("install and uninstall, imports only", partial(run, {}, "-c", imports, program=[sys.executable]))


async def a_year_of_usage(folder):
    random, today = Random(1), date.today()
    days = [(today - timedelta(days=ago)).isoformat() for ago in range(DAYS)][::-1]

    def figures():
        counts = random.randrange(1, 500), 0, random.randrange(10**6), random.randrange(10**5)
        return *counts, random.uniform(0, 900), random.uniform(0, 90), random.random()

    rows = (Row(day, f"user{n}", "qwen3:32b", *figures()) for day in days for n in range(USAGE_CALLERS))
    with closing((file := UsageFile(folder / state_folder.USAGE, writable=True)).db):
        file.write(history.of_rows(rows), days[-1], {})
    heading(f"usage, {DAYS} days of {USAGE_CALLERS:,} callers")
    env = {"STATE_DIRECTORY": str(folder)}
    for flags in ([], ["--json"], ["--csv"]):
        await measure(" ".join(("usage", *flags)), partial(run, env, "usage", "--since", days[0], *flags))
    await measure("usage, the last 30 days", partial(run, env, "usage"))


async def a_million_requests(folder):
    entries = history.random_entries(MOST_ROWS, days=60)
    history.write(folder / state_folder.USAGE, entries)
    with closing(UsageFile(folder / state_folder.USAGE, writable=False)) as file:
        ids = file.db.execute("SELECT id FROM requests WHERE waited_for NOT NULL AND rowid % 9973 = 0").fetchall()
    heading(f"{MOST_ROWS:,} requests in 60 days, {(folder / state_folder.USAGE).stat().st_size >> 20} MB")
    env, random = {"STATE_DIRECTORY": str(folder)}, Random(1)
    for by in ("caller", "model", "day", "hour"):
        await measure(f"usage --by {by}", partial(run, env, "usage", "--by", by, "--since", "60d"))
    await measure("why ID", lambda: run(env, "why", *random.choice(ids)))
    await measure("why --at", lambda: run(env, "why", "--at", f"{random.randrange(1, 60)}d 15:00"))


def config(generation):
    keys = [key_entry("webui", "forwardsUsers: true")]
    keys += [key_entry(f"key{n}", f"weight: {generation + 1}") for n in range(KEYS - 1)]
    # No fillers, so that a stall belongs to the operation that is timed.
    return "queue: {slots: 1, keepAliveAfter: null}\nauth:\n  keys:\n" + "".join(f"    - {key}\n" for key in keys)


@asynccontextmanager
async def full_queue(sidecar):
    """One endless stream has the GPU, and the rest wait. Yields the times at which its chunks arrive."""
    arrivals, random = [], Random(1)

    async def read():
        body = chat(10**8, stream=True)
        async with sidecar.http.post("/api/chat", json=body, headers=KEY, timeout=None) as response:
            async for _ in response.content.iter_any():
                arrivals.append(time.perf_counter())

    reader = asyncio.create_task(read())
    await until(lambda: arrivals)
    with ExitStack() as sockets:
        for number in range(WAITING):
            body = dumps(chat(random.randrange(50, 500), f"request {number}"))
            headers = KEY | user(f"user{number % CALLERS}") | {"Host": "localhost", "Content-Length": len(body)}
            head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            client = sockets.enter_context(socket.create_connection(("127.0.0.1", sidecar.port)))
            client.sendall(f"POST /api/chat HTTP/1.1\r\n{head}\r\n{body}".encode())
            if (number + 1) % 1000 == 0:
                await until(partial(has_depth, sidecar, number + 1))
        yield arrivals
        assert await has_depth(sidecar, WAITING)
        assert not reader.done()
        reader.cancel()
        await sidecar.close()


async def has_depth(sidecar, depth):
    return await sidecar.metric("sidecar_queue_depth") == depth


async def under_load(folder, ollama):
    generations = count(1)

    async def reload():
        before = len(sidecar.lines("configuration reloaded"))
        sidecar.config.write_text(config(next(generations)))
        began = time.perf_counter()
        sidecar.process.send_signal(signal.SIGHUP)
        await until(lambda: sidecar.lines("configuration reloaded")[before:])
        return time.perf_counter() - began

    async def pause_and_resume():
        await run(sidecar.env, "pause", "*/user*")
        await run(sidecar.env, "resume", "--all")

    async with Sidecar(folder / "busy", config(0), ollama.url) as sidecar, full_queue(sidecar) as arrivals:
        heading(f"{WAITING:,} waiting from {CALLERS:,} callers", with_stalls=True)
        for name, operation in {
            "nothing, for comparison": partial(asyncio.sleep, 0.3),
            "status": partial(run, sidecar.env, "status"),
            "status --json": partial(run, sidecar.env, "status", "--json"),
            "top, until its first frame": partial(top, sidecar.env, 1),
            "top, a later frame": partial(top, sidecar.env, 2),
            "GET the status path, ?limit=20": partial(fetch, sidecar, f"{urls.STATUS}?limit=20", sidecar.admin),
            "GET the status path, whole": partial(fetch, sidecar, urls.STATUS, sidecar.admin),
            "GET /metrics": partial(fetch, sidecar, "/metrics", sidecar.admin),
            "GET /sidecar/queue": partial(fetch, sidecar, "/sidecar/queue", KEY | user("user7")),
            f"a reload that changes {KEYS:,} keys": reload,
            "pause them all, and then resume": pause_and_resume,
        }.items():
            await measure(name, operation, arrivals, pause=1.1)  # so that no order is left to be used again


async def main():
    if raise_file_limit() < WAITING + 500:
        sys.exit(f"this needs a limit of {WAITING + 500:,} open files")
    print(f"{RUNS} runs each, in front of a simulated GPU.")
    print(f"A stall is the longest gap in a stream that has a chunk every {CHUNK_SECONDS * 1000:g} ms.")
    with TemporaryDirectory() as name:
        async with ScriptedOllama(Profile(prompt_rate=1e9, output_rate=1 / CHUNK_SECONDS, load_seconds=0)) as ollama:
            await under_load(Path(name), ollama)
            await starts(Path(name), ollama)
        await a_year_of_usage(Path(name))
    with TemporaryDirectory() as name:
        await a_million_requests(Path(name))


if __name__ == "__main__":
    asyncio.run(main())
