"""The traffic of the demo, and what its clients saw. Each scene is played without the sidecar and with it."""

import asyncio
import json
import time

import aiohttp
from rich.text import Text

from sidecar.simulation import answers
from sidecar.simulation.ollama import CHAT_MODEL

FLOOD = 40
TOKENS = 12
ANSWER_SECONDS = 0.13
LONG_TOKENS = 300
MACHINE = Text("▒", "blue")
ALICE = Text("█", "bold green")


class Scene:
    story: Text

    def __init__(self) -> None:
        self.order: list[Text] = []
        self.asked: float | None = None
        self.first_word: float | None = None
        self.seconds = 0.0
        self._alices_cue = asyncio.Event()

    async def play(self, url: str) -> None:
        began = time.monotonic()
        async with aiohttp.ClientSession(url, raise_for_status=True) as http, asyncio.TaskGroup() as group:
            group.create_task(self._machine(http))
            await self._alice(http)
        self.seconds = time.monotonic() - began

    def __rich__(self) -> Text:
        if self.asked is None:
            alice = Text("has not asked yet", "dim")
        elif self.first_word is None:
            alice = Text(f"is waiting: {time.monotonic() - self.asked:.1f} s", "yellow")
        else:
            alice = Text(f"saw her first word after {self.first_word:.2f} s", "bold")
        return Text.assemble("  the GPU  ", *self.order, "\n  alice    ", alice)

    async def _machine(self, http: aiohttp.ClientSession) -> None:
        raise NotImplementedError

    async def _alice(self, http: aiohttp.ClientSession) -> None:
        await self._alices_cue.wait()
        await asyncio.sleep(ANSWER_SECONDS / 2)  # half-way through a short answer: neither lucky nor unlucky
        self.asked = time.monotonic()
        async with await _chat(http, "alice", "Hello!") as response:
            await response.content.readline()
            self.first_word = time.monotonic() - self.asked
            self.order.append(ALICE)
            await response.read()


class LongAnswer(Scene):
    story = Text.assemble("An agent ", MACHINE, " is in the middle of a long answer. Then alice ", ALICE, " asks.")

    def __init__(self) -> None:
        super().__init__()
        self.text = ""

    @property
    def is_whole(self) -> bool:
        return self.text == answers.text(LONG_TOKENS)

    async def _machine(self, http: aiohttp.ClientSession) -> None:
        for step in range(2):
            async with await _chat(http, "agent", f"Read file {step}.", 4 * TOKENS) as response:
                await response.read()
        async with await _chat(http, "agent", "Now write the change.", LONG_TOKENS) as response:
            words = 0
            async for line in response.content:
                self.text += json.loads(line)["message"]["content"]
                words += 1
                if words % TOKENS == 0:
                    self.order.append(MACHINE)
                if words == 2 * TOKENS:
                    self._alices_cue.set()


class Flood(Scene):
    story = Text.assemble("A batch job ", MACHINE, f" sends {FLOOD} requests at once. Then alice ", ALICE, " asks.")

    async def _machine(self, http: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(self._label(http, number) for number in range(FLOOD)))

    async def _label(self, http: aiohttp.ClientSession, number: int) -> None:
        async with await _chat(http, "batch", f"Label document {number}.") as response:
            await response.read()
        self.order.append(MACHINE)
        if len(self.order) == 3:
            self._alices_cue.set()


async def _chat(http: aiohttp.ClientSession, user: str, prompt: str, tokens: int = TOKENS) -> aiohttp.ClientResponse:
    body = {"model": CHAT_MODEL, "messages": [{"role": "user", "content": prompt}], "options": {"num_predict": tokens}}
    return await http.post("/api/chat", json=body, headers={"X-User-ID": user})
