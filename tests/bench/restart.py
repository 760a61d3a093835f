"""How long a restart takes with a long queue, and whether anybody is lost. A stand-in plays systemd's part."""

import asyncio
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from sidecar.service.connections import raise_file_limit
from sidecar.simulation.engine import Profile
from tests.support.manager import Manager
from tests.support.process import Sidecar, chat, command, until, user
from tests.support.upstream import ScriptedOllama

CONFIG = "rateLimiting: {enabled: false}\nqueue: {capacity: 20000}\nserver: {maxConnections: 20000}"


async def restart_with(waiting, prompt_bytes, ollama, folder):
    async def start(config, folder, **options):
        return await Sidecar(folder, config, ollama.url, **options).start()

    async def are_waiting():
        return await manager.sidecar.metric("sidecar_queue_depth") == waiting

    async with Manager(start, folder) as manager:
        env = (await manager.start(CONFIG)).env
        await command("pause", "--all", env=env)
        body = chat(1, "x " * (prompt_bytes // 2))
        sent = [
            asyncio.create_task(manager.post(body, headers=user(str(n % 50)), timeout=None)) for n in range(waiting)
        ]
        await until(are_waiting, timeout=120)
        began = time.perf_counter()
        await manager.stop()
        stopped = time.perf_counter()
        await manager.start(CONFIG)
        started = time.perf_counter()
        await command("resume", "--all", env=env)
        answered = sum(response.status == 200 for response in await asyncio.gather(*sent))
        await manager.stop()
    times = f"stop {stopped - began:.2f} s, start {started - stopped:.2f} s"
    print(f"{waiting:>6,} waiting, {prompt_bytes:>9,} bytes each: {times}, {answered:,} answered")


async def main():
    raise_file_limit()
    async with ScriptedOllama(Profile(prompt_rate=1e9, output_rate=1e6, load_seconds=0)) as ollama:
        for waiting, prompt_bytes in ((100, 1000), (100, 2_000_000), (10_000, 1000)):
            with TemporaryDirectory() as folder:
                await restart_with(waiting, prompt_bytes, ollama, Path(folder))


if __name__ == "__main__":
    asyncio.run(main())
