"""A GPU that behaves as Ollama 0.24 does, and only sleeps. It runs in real time or on a virtual clock.

Like Ollama it has no bound on waiters, loads a model only once those in its way are idle, keeps one prompt
for each slot, and cannot stop reading a prompt when its client leaves.
"""

import asyncio
from collections.abc import AsyncGenerator, Hashable
from dataclasses import dataclass, field
from os.path import commonprefix

BYTES_PER_TOKEN = 4


@dataclass
class Profile:
    """The defaults are figures published for qwen3:32b on an RTX 3090."""

    prompt_rate: float = 1088.0
    output_rate: float = 35.0
    load_seconds: float = 5.0
    handling_seconds: float = 0.0  # before a request asks for a slot
    parallel: int = 1
    crowding: float = 0.15  # how much each other running request slows a token
    keeps_every_prompt: bool = False  # as newer Ollama nearly does
    small_models: tuple[str, ...] = ()  # these fit beside any other


@dataclass(eq=False)
class Job:
    model: str
    prompt: str = ""
    tokens: int = 1
    options: Hashable = ()
    unloads: bool = False  # keep_alive: 0
    # Filled in as it runs.
    load_seconds: float = 0.0
    prompt_seconds: float = 0.0
    output_seconds: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        return max(1, len(self.prompt) // BYTES_PER_TOKEN)


@dataclass(eq=False)
class _Runner:
    options: Hashable
    slots: asyncio.Semaphore
    prompts: list[str] = field(default_factory=list)
    users: int = 0
    active: int = 0
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    unloads_when_idle: bool = False


class Engine:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.runners: dict[str, _Runner] = {}
        self.loads = 0
        self._loading: dict[str, asyncio.Event] = {}
        self._pending = asyncio.Lock()

    async def run(self, job: Job, step: int = 1) -> AsyncGenerator[int, None]:
        """Yields a number of tokens, at most `step`, whenever they are ready."""
        loop, profile = asyncio.get_running_loop(), self.profile
        began = loop.time()
        await _sleep(profile.handling_seconds)
        runner = await self._runner_for(job)
        job.load_seconds = loop.time() - began
        runner.users += 1
        runner.unloads_when_idle |= job.unloads
        try:
            await runner.slots.acquire()
        except asyncio.CancelledError:
            self._leave(runner, holds_slot=False)
            raise
        runner.active += 1
        job.prompt_seconds = self._read(runner, job.prompt)
        due = read_at = loop.time() + job.prompt_seconds
        try:
            await _sleep(job.prompt_seconds)
            left = job.tokens
            while left:
                tokens = 1 if left == job.tokens else min(step, left)
                due += tokens / profile.output_rate * (1 + profile.crowding * (runner.active - 1))
                await _sleep(due - loop.time())
                left -= tokens
                job.output_seconds = due - read_at
                yield tokens
        finally:
            if loop.time() < read_at - 0.002:
                loop.call_at(read_at, self._leave, runner)
            else:
                self._leave(runner)

    def _leave(self, runner: _Runner, holds_slot: bool = True) -> None:
        if holds_slot:
            runner.active -= 1
            runner.slots.release()
        runner.users -= 1
        if not runner.users:
            runner.idle.set()
            if runner.unloads_when_idle:
                self.runners = {model: other for model, other in self.runners.items() if other is not runner}

    def _read(self, runner: _Runner, prompt: str) -> float:
        shared = [
            len(cached if prompt.startswith(cached) else commonprefix([prompt, cached])) for cached in runner.prompts
        ]
        reused = max(shared, default=0)
        if shared and 2 * reused > len(runner.prompts[shared.index(reused)]):
            del runner.prompts[shared.index(reused)]
        runner.prompts.append(prompt)
        del runner.prompts[: -(32 if self.profile.keeps_every_prompt else self.profile.parallel)]
        return (len(prompt) - reused) / BYTES_PER_TOKEN / self.profile.prompt_rate

    async def _runner_for(self, job: Job) -> _Runner:
        if job.model in self._loading:
            await self._loading[job.model].wait()
        if not (runner := self._loaded(job)):
            async with self._pending:
                runner = self._loaded(job) or await self._load(job)
        return runner

    def _loaded(self, job: Job) -> _Runner | None:
        runner = self.runners.get(job.model)
        return runner if runner and runner.options == job.options and job.model not in self._loading else None

    async def _load(self, job: Job) -> _Runner:
        small = self.profile.small_models
        for model, victim in list(self.runners.items()):
            if model == job.model or (model not in small and job.model not in small):
                while victim.users:
                    victim.idle.clear()
                    await victim.idle.wait()
                self.runners.pop(model, None)
        slots = 1 if job.model in small else self.profile.parallel
        runner = self.runners[job.model] = _Runner(job.options, asyncio.Semaphore(slots))
        self._loading[job.model] = asyncio.Event()
        try:
            await _sleep(0.0 if job.model in small else self.profile.load_seconds)
        except asyncio.CancelledError:
            self.runners.pop(job.model, None)
            raise
        finally:
            self._loading.pop(job.model).set()
        self.loads += 1
        return runner


async def _sleep(seconds: float) -> None:
    if seconds > 1e-6:
        await asyncio.sleep(seconds)
