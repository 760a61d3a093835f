"""Real clients with their own timeouts, held for six minutes, and one stream that outlasts aiohttp's 300 s.

Keep-alive has its default settings and the GPU is simulated. It takes about six minutes, nearly all of them idle.
"""

import asyncio
import sys
import tempfile
import time
from pathlib import Path

from sidecar.simulation.answers import text
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import DEFAULT_TOKENS
from tests.support import real_clients
from tests.support.process import Sidecar, chat
from tests.support.real_clients import CALLS, NODE, Failed, Question, ask_each
from tests.support.upstream import ScriptedOllama

HOLD = 360
BLOCKABLE = "slots: 1, preempt: false"  # so that one request holds up all the others
LONG_STREAM = 310
TOKENS_A_SECOND = 20


def simulated():
    return ScriptedOllama(Profile(prompt_rate=1e9, output_rate=TOKENS_A_SECOND, load_seconds=0))


async def hold(folder, config, names):
    """Each client's answer after waiting behind one request for HOLD seconds."""
    async with simulated() as ollama, Sidecar(folder, config, ollama.url) as sidecar:
        go = ollama.block()
        blocker = asyncio.create_task(sidecar.http.post("/api/chat", json=chat(), timeout=None))
        await sidecar.reaches(1, 0)
        answers = asyncio.create_task(ask_each(names, Question(sidecar.url)))
        await sidecar.reaches(1, len(names))
        await asyncio.sleep(HOLD)
        go.set()
        (await blocker).release()
        return await answers


async def long_stream(folder):
    """Whether the whole text came, and the seconds that it took."""
    tokens, name = LONG_STREAM * TOKENS_A_SECOND, "ollama-python chat stream"
    async with simulated() as ollama, Sidecar(folder, "{}", ollama.url) as sidecar:
        began = time.monotonic()
        answers = await ask_each([name], Question(sidecar.url, tokens=tokens))
        return answers[name] == text(tokens), time.monotonic() - began


def verdict(answer):
    if isinstance(answer, Failed):
        return f"gave up ({answer.message.splitlines()[-1]})"
    return "right text" if answer == text(DEFAULT_TOKENS) else "WRONG TEXT"


async def main():
    real_clients.prepare()
    with tempfile.TemporaryDirectory() as folder:
        held, control, (is_whole, seconds) = await asyncio.gather(
            hold(Path(folder, "held"), f"queue: {{{BLOCKABLE}}}", list(CALLS)),
            hold(Path(folder, "control"), f"queue: {{{BLOCKABLE}, keepAliveAfter: null}}", NODE),
            long_stream(Path(folder, "stream")),
        )
    for title, answers in (("default settings", held), ("control, keepAliveAfter: null", control)):
        print(f"Held for {HOLD} s, {title}")
        for name, answer in answers.items():
            print(f"  {name:40}{verdict(answer)}")
    print(f"One stream of {seconds:.0f} s: {'right text' if is_whole else 'CUT SHORT'}")
    all_survived = all(answer == text(DEFAULT_TOKENS) for answer in held.values())
    return all_survived and is_whole and all(isinstance(answer, Failed) for answer in control.values())


if __name__ == "__main__":
    sys.exit(not asyncio.run(main()))
