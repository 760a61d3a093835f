"""Records traffic, on a real Ollama or in virtual time, and replays it."""

import asyncio
import json
import time
from contextlib import closing

from sidecar.config.load import load
from sidecar.replay.driver import replay
from sidecar.replay.figures import by_caller, figures_of, recorded_ending
from sidecar.replay.recording import Recording
from sidecar.service.usage import events, history
from sidecar.service.usage.entries import entry_of
from sidecar.service.usage.file import UsageFile
from sidecar.service.usage.recent_prompts import RecentPrompts
from sidecar.simulation.engine import Profile
from sidecar.simulation.ollama import EMBEDDER as SIMULATED_EMBEDDER
from tests.support.continuing_models import PLAIN, QUANTIZED
from tests.support.process import until, user
from tests.support.real_ollama import EMBEDDER
from tests.support.virtual import run
from tests.support.world import World, settings_with

KEYLESS = {"auth": {}, "server": {"allowedHosts": ["sidecar"]}}  # for a World, whose keys all have one name
ORIGIN = 1.8e9  # the Unix time at which virtual time begins
WARM_UP = "warm-up"
TOLERANCE = 0.25
LEAST_SECONDS = 0.05  # what Ollama spends on handling a request. A smaller difference is none.


def is_near(replayed, recorded):
    if replayed is None or recorded is None:
        return replayed is recorded
    return abs(replayed - recorded) <= max(TOLERANCE * recorded, LEAST_SECONDS)


def figures(recording, settings=None):
    """For each caller: as replayed under the settings, or with none as recorded."""
    endings = replay(recording, settings) if settings else list(map(recorded_ending, recording.calls))
    groups = by_caller(recording.calls, endings)
    return {caller: figures_of(own) for caller, own in groups.items() if caller != WARM_UP}


def read_recording(path):
    with closing(UsageFile(path, writable=False)) as file:
        return Recording(history.since(file.db, 0), events.overlapping(file.db, 0, time.time()))


def keyless(sections):
    return settings_with(**KEYLESS, **sections)


def keyless_world(profile, **sections):
    return World(profile, **KEYLESS, **sections)


def simulated(mix, sections, seed, rounds=1, is_cold=False):
    """The mix's recording, on a simulated Ollama that is about as fast as the real one with its small models."""

    async def play():
        speeds = {"prompt_rate": 300, "load_seconds": 1.5, "handling_seconds": 0.05}
        profile = Profile(**speeds, parallel=mix.slots, continues=True, small_models=(SIMULATED_EMBEDDER,))
        world = keyless_world(profile, **sections)
        world.gpu.tokens_in_a_chunk = 1
        client = SimulatedClient(world)
        if not is_cold:
            await client.warm_up()
        await mix.play(client, seed, rounds)
        await asyncio.sleep(1)
        return Recording(entries_of(world), [])

    return run(play())


def entries_of(world, origin=ORIGIN):
    records = sorted((result.record for result in world.results), key=lambda record: record.began + record.seconds)
    prompts = RecentPrompts()
    return [entry_of(record, record.queue, origin, prompts) for record in records if record.queue]


class SimulatedClient:
    def __init__(self, world):
        self._world = world

    async def warm_up(self):
        await self.ask(WARM_UP, 3, "hello")
        await asyncio.sleep(30)

    def ask(self, caller, tokens, prompt, model="a", stream=True, api="native"):
        model = model if tokens else SIMULATED_EMBEDDER
        return self._world.ask(caller, tokens, prompt, model, stream=stream, api=api)


class RealClient:
    def __init__(self, sidecar):
        self._sidecar = sidecar

    async def warm_up(self):
        """The first stream sets off the sidecar's proof of its model, which takes a slot and is in no history."""
        await self.ask(WARM_UP, 3, "hello")
        if load(self._sidecar.config).queue.preempt:
            await until(lambda: self._sidecar.lines("a model's answers can"), timeout=120)

    async def ask(self, caller, tokens, prompt, model="a", stream=True, api="native"):
        """The model is made to count, so that it never stops short of its cap."""
        messages = [{"role": "user", "content": f"{prompt}. Count to 1000."}]
        messages.append({"role": "assistant", "content": "1, 2, 3, 4, 5, 6,"})
        body = {"model": {"a": QUANTIZED, "b": PLAIN}[model], "messages": messages, "stream": stream}
        if not tokens:
            path, body = "/api/embed", {"model": EMBEDDER, "input": prompt}
        elif api == "native":
            path, body = "/api/chat", body | {"options": {"num_predict": tokens}}
        else:
            path, body = "/v1/chat/completions", body | {"max_tokens": tokens, "temperature": 0}
        response = await self._sidecar.post(json.dumps(body).encode(), path, user(caller))
        assert response.status in (200, 429), await response.text()
