"""`demo`: a batch job and a chat user share a simulated GPU, first directly and then through the real proxy."""

import asyncio
import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import aiohttp
from aiohttp import web
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from sidecar.cli import Failure, text
from sidecar.service import state_folder
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import CHAT_MODEL, SimulatedOllama

FLOOD = 40
TOKENS = 12
ANSWER_SECONDS = 0.13
GIVE_UP_SECONDS = 60
BATCH, ALICE = Text("▒", "blue"), Text("█", "bold green")


class Round:
    """The same traffic each time, and what its clients saw."""

    def __init__(self) -> None:
        self.order: list[Text] = []
        self.asked: float | None = None
        self.first_word: float | None = None
        self.seconds = 0.0
        self._flooded = asyncio.Event()

    async def play(self, url: str) -> None:
        began = time.monotonic()
        async with aiohttp.ClientSession(url, raise_for_status=True) as http, asyncio.TaskGroup() as group:
            for number in range(FLOOD):
                group.create_task(self._batch(http, number))
            await self._alice(http)
        self.seconds = time.monotonic() - began

    def __rich__(self) -> Text:
        if self.asked is None:
            alice = Text("has not asked yet", "dim")
        elif self.first_word is None:
            alice = Text(f"is waiting: {time.monotonic() - self.asked:.1f} s", "yellow")
        else:
            alice = Text(f"saw her first word after {self.first_word:.2f} s", "bold")
        return Text.assemble("  answers  ", *self.order, "\n  alice    ", alice)

    async def _batch(self, http: aiohttp.ClientSession, number: int) -> None:
        async with await _chat(http, "batch", f"Label document {number}.") as response:
            await response.read()
        self.order.append(BATCH)
        if len(self.order) == 3:
            self._flooded.set()

    async def _alice(self, http: aiohttp.ClientSession) -> None:
        await self._flooded.wait()
        await asyncio.sleep(ANSWER_SECONDS / 2)  # half-way through an answer: neither lucky nor unlucky
        self.asked = time.monotonic()
        async with await _chat(http, "alice", "Hello!") as response:
            await response.content.readline()
            self.first_word = time.monotonic() - self.asked
            await response.read()
        self.order.append(ALICE)


def run(arguments: Namespace) -> None:
    try:
        asyncio.run(_demo(text.console()))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except (TimeoutError, ExceptionGroup) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else f"it took over {GIVE_UP_SECONDS} s"
        raise Failure(f"the demo did not finish: {cause}") from None


async def _demo(console: Console) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # so that the proxy is stopped too
    console.print("The GPU in this demo is simulated, so it needs no Ollama. The proxy is real.", style="bold")
    console.print(
        Text.assemble("A batch job ", BATCH, f" sends {FLOOD} requests at once. Then alice ", ALICE, " asks one.")
    )
    direct, proxied = Round(), Round()
    async with asyncio.timeout(GIVE_UP_SECONDS), _simulated_gpu() as upstream:
        await _show(console, "Without the sidecar: first come, first served", direct, upstream)
        async with _sidecar(upstream) as url:
            await _show(console, "With the sidecar, and no configuration", proxied, url)
    assert direct.first_word
    assert proxied.first_word
    results = Table("(simulated GPU)", Column("without", justify="right"), Column("with", justify="right"), box=None)
    results.add_row("alice waited", f"{direct.first_word:.2f} s", f"{proxied.first_word:.2f} s")
    results.add_row(f"all {FLOOD + 1} answers took", f"{direct.seconds:.2f} s", f"{proxied.seconds:.2f} s")
    console.print("", results)
    console.print(f"\nalice was answered {direct.first_word / proxied.first_word:.0f}x sooner; no request was refused.")
    console.print("To put it in front of your own Ollama: ollama-sidecar serve")


async def _show(console: Console, title: str, round: Round, url: str) -> None:
    console.print(f"\n{title}", style="bold")
    with Live(round, console=console, refresh_per_second=10, transient=True) if console.is_terminal else nullcontext():
        await round.play(url)
    console.print(round)


async def _chat(http: aiohttp.ClientSession, user: str, prompt: str) -> aiohttp.ClientResponse:
    body = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": prompt}], "options": {"num_predict": TOKENS}}
    return await http.post("/api/chat", json=body, headers={"X-User-ID": user})


@asynccontextmanager
async def _simulated_gpu() -> AsyncIterator[str]:
    ollama = SimulatedOllama(Profile(prompt_rate=1e9, output_rate=TOKENS / ANSWER_SECONDS, load_seconds=0))
    runner = web.AppRunner(ollama.application(), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _sidecar(upstream: str) -> AsyncIterator[str]:
    """`serve` itself, on a free port and with a state folder that is thrown away."""
    with TemporaryDirectory(prefix="ollama-sidecar-demo-") as folder:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sidecar", "serve", "--listen", "127.0.0.1:0", "--upstream", upstream),
            cwd=Path(__file__).parents[2],  # this package, even if the user's folder has another of its name
            env=os.environ | {"STATE_DIRECTORY": folder},
            stdout=asyncio.subprocess.DEVNULL,
        )
        try:
            noted = Path(folder, state_folder.ADDRESS)
            while not (noted.exists() and (address := noted.read_text().strip())):
                if process.returncode is not None:
                    raise Failure("the proxy did not start")
                await asyncio.sleep(0.02)
            yield f"http://{address}"
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
