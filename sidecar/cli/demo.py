"""`demo`: machines and a person share a simulated GPU, first directly and then through the real proxy."""

import asyncio
import os
import signal
import sys
from argparse import Namespace
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from rich.console import Console
from rich.live import Live
from rich.table import Column, Table

from sidecar.cli import Failure, demo_team, text
from sidecar.cli.demo_scenes import ANSWER_SECONDS, TOKENS, Flood, LongAnswer, Scene
from sidecar.cli.invocation import PROGRAM
from sidecar.service import state_folder
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import SimulatedOllama

GIVE_UP_SECONDS = 60
PROFILE = Profile(prompt_rate=1e9, output_rate=TOKENS / ANSWER_SECONDS, load_seconds=0, continues=True)


def run(arguments: Namespace) -> None:
    try:
        asyncio.run(_demo(text.console(), arguments.page))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
    except (TimeoutError, ExceptionGroup) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else f"it took over {GIVE_UP_SECONDS} s"
        raise Failure(f"the demo did not finish: {cause}") from None


async def _demo(console: Console, shows_page: bool) -> None:
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)  # so that the proxy is stopped too
    console.print("The GPU in this demo is simulated, so it needs no Ollama. The proxy is real.", style="bold")
    await (_explore(console) if shows_page else _compare(console))


async def _explore(console: Console) -> None:
    async with _simulated_gpu(demo_team.PROFILE) as upstream, _sidecar(upstream, demo_team.CONFIG) as (url, token):
        console.print(f"\nAn invented team is at work. Open {url}/sidecar/", soft_wrap=True)
        console.print(f"To see it as the operator, sign in with {token}", soft_wrap=True)
        console.print("\nCtrl-C ends the demo.")
        await demo_team.keep_busy(url)


async def _compare(console: Console) -> None:
    answers = LongAnswer(), LongAnswer()
    floods = Flood(), Flood()
    async with asyncio.timeout(GIVE_UP_SECONDS), _simulated_gpu(PROFILE) as upstream, _sidecar(upstream) as (url, _):
        for direct, proxied in (answers, floods):
            console.print("", direct.story, sep="\n")
            await _show(console, "Without the sidecar: first come, first served", direct, upstream)
            await _show(console, "With the sidecar, and no configuration", proxied, url)
    results = Table("(simulated GPU)", Column("without", justify="right"), Column("with", justify="right"), box=None)
    results.add_row("alice waited behind the agent", *(f"{scene.first_word:.2f} s" for scene in answers))
    results.add_row("the agent's answer was", *("whole" if scene.is_whole else "damaged" for scene in answers))
    results.add_row("alice waited behind the batch", *(f"{scene.first_word:.2f} s" for scene in floods))
    results.add_row("the batch took", *(f"{scene.seconds:.2f} s" for scene in floods))
    console.print("", results)
    console.print(f"\nTo explore its page in a browser: {PROGRAM} demo --page")
    console.print(f"To put it in front of your own Ollama: {PROGRAM} serve")


async def _show(console: Console, title: str, scene: Scene, url: str) -> None:
    console.print(f"\n{title}", style="bold")
    with Live(scene, console=console, refresh_per_second=10, transient=True) if console.is_terminal else nullcontext():
        await scene.play(url)
    console.print(scene)


@asynccontextmanager
async def _simulated_gpu(profile: Profile) -> AsyncIterator[str]:
    runner = web.AppRunner(SimulatedOllama(profile).application(), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@asynccontextmanager
async def _sidecar(upstream: str, config: str = "{}") -> AsyncIterator[tuple[str, str]]:
    """`serve` itself, on a free port and with a state folder that is thrown away. Yields its URL and admin token."""
    with TemporaryDirectory(prefix="ollama-sidecar-demo-") as folder:
        file = Path(folder, "config.yaml")
        file.write_text(config)
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "sidecar", "serve", "--listen", "127.0.0.1:0", "--upstream", upstream),
            *("--config", file),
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
            yield f"http://{address}", state_folder.admin_token(Path(folder))
        finally:
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()
