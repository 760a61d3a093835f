"""A GPU that behaves as Ollama does, and only sleeps. It runs in real time or on a virtual clock.

Like Ollama it has no bound on waiters, and loads a model only once those in its way are idle. Prompts are read one at
a time, and nothing is generated meanwhile.

There are two generations. Ollama 0.24 keeps one prompt for each slot, and cannot stop reading one. From 0.30 its runner
is llama-server, which also keeps prompts in RAM, takes time to copy them, and stops reading when its client leaves.
"""

import asyncio
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from sidecar.simulation.prompt_cache import BYTES_PER_TOKEN, Entry, PromptCache, Slot

DEFAULT_RAM_TOKENS = 32_768  # llama-server's 8 GiB, for qwen3:32b
CANCEL_SECONDS = 1.0  # llama-server looks for a closed connection this often


@dataclass
class Profile:
    """The defaults are figures published for qwen3:32b on an RTX 3090."""

    prompt_rate: float = 1088.0
    output_rate: float = 35.0
    save_rate: float = 8192.0  # tokens a second, at 2 GiB/s
    restore_rate: float = 24_576.0
    load_seconds: float = 5.0
    handling_seconds: float = 0.0  # before a request asks for a slot
    parallel: int = 1
    crowding: float = 0.15  # how much each other running request slows a token
    ram_tokens: int | None = None  # the size of the cache in RAM. With one, it is the generation from 0.30.
    continues: bool = False  # whether its template leaves a last assistant message open
    default_context: int = 4096
    most_models: int = 1  # that fit at once, besides the small ones
    small_models: tuple[str, ...] = ()  # these fit beside any other, and have one slot

    @property
    def has_llama_server(self) -> bool:
        return self.ram_tokens is not None


@dataclass(eq=False)
class Job:
    model: str
    prompt: str = ""
    tokens: int = 1
    context: int | None = None
    unloads: bool = False  # keep_alive: 0
    said: int = 0  # tokens of the answer that came with the prompt
    # Filled in as it runs.
    load_seconds: float = 0.0  # as Ollama reports it: with the handling, and the wait for another model to go
    copy_seconds: float = 0.0  # which Ollama does not report
    prompt_seconds: float = 0.0
    output_seconds: float = 0.0
    tokens_read: float = 0.0

    @property
    def prompt_tokens(self) -> int:
        return max(1, len(self.prompt) // BYTES_PER_TOKEN) + self.said


@dataclass(eq=False)
class Runner:
    context: int
    slots: asyncio.Semaphore
    cache: PromptCache
    is_ready: asyncio.Event = field(default_factory=asyncio.Event)
    users: int = 0
    active: int = 0
    unloads_when_idle: bool = False
    reads_until: float = 0.0  # when all the prompts that have a slot will have been read
    stalled_seconds: float = 0.0  # all the time ever spent on prompts


class Engine:
    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        self.runners: dict[str, Runner] = {}
        self.loads = 0
        self._pending = asyncio.Lock()
        self._unloaded = asyncio.Event()

    def listed(self) -> dict[str, Runner]:
        """Those that /api/ps shows."""
        shows_loading = not self.profile.has_llama_server
        return {model: runner for model, runner in self.runners.items() if shows_loading or runner.is_ready.is_set()}

    async def run(self, job: Job, step: int = 1) -> AsyncGenerator[int, None]:
        """Yields a number of tokens, at most `step`, whenever they are ready."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        await _sleep(self.profile.handling_seconds)
        runner = await self._runner_for(job)
        job.load_seconds = loop.time() - began
        try:
            await runner.slots.acquire()
        except asyncio.CancelledError:
            self._leave(runner, None)
            raise
        runner.active += 1
        slot = self._begin_reading(runner, job, loop.time())
        due = read_at = runner.reads_until
        stalled = runner.stalled_seconds
        try:
            await _sleep(read_at - loop.time())
            left = job.tokens
            while left:
                tokens = 1 if left == job.tokens else min(step, left)
                due += tokens / self.profile.output_rate * (1 + self.profile.crowding * (runner.active - 1))
                await _sleep(due - loop.time())
                while runner.stalled_seconds > stalled and left < job.tokens:  # by the prompts of others
                    due += runner.stalled_seconds - stalled
                    stalled = runner.stalled_seconds
                    await _sleep(due - loop.time())
                left -= tokens
                slot.contents = Entry(job.prompt, job.said + job.tokens - left)
                job.output_seconds = due - read_at
                yield tokens
        finally:
            if loop.time() < read_at - 0.002:
                loop.call_at(self._stop_reading(runner, slot, job, read_at, loop.time()), self._leave, runner, slot)
            else:
                self._leave(runner, slot)

    def _begin_reading(self, runner: Runner, job: Job, now: float) -> Slot:
        reuse = runner.cache.take_slot(job.prompt, job.said)
        reuse.slot.contents = Entry(job.prompt, job.said)
        job.tokens_read = reuse.slot.contents.tokens - reuse.cached_tokens
        job.copy_seconds = (
            reuse.saved_tokens / self.profile.save_rate + reuse.restored_tokens / self.profile.restore_rate
        )
        seconds = job.copy_seconds + job.tokens_read / self.profile.prompt_rate
        runner.reads_until = max(now, runner.reads_until) + seconds
        runner.stalled_seconds += seconds
        job.prompt_seconds = runner.reads_until - now - job.copy_seconds
        return reuse.slot

    def _stop_reading(self, runner: Runner, slot: Slot, job: Job, read_at: float, now: float) -> float:
        """Its client has left. Returns when its slot is free."""
        unread_seconds = read_at - now - CANCEL_SECONDS
        if not self.profile.has_llama_server or unread_seconds <= 0 or runner.reads_until > read_at:
            return read_at
        unread_tokens = min(job.tokens_read, unread_seconds * self.profile.prompt_rate)
        slot.contents = Entry(job.prompt[: len(job.prompt) - round(unread_tokens * BYTES_PER_TOKEN)])
        runner.reads_until -= unread_tokens / self.profile.prompt_rate
        return now + CANCEL_SECONDS

    def _leave(self, runner: Runner, slot: Slot | None) -> None:
        if slot:
            slot.is_busy = False
            runner.active -= 1
            runner.slots.release()
        runner.users -= 1
        if not runner.users and runner.unloads_when_idle:
            self._unload(runner)

    async def _runner_for(self, job: Job) -> Runner:
        """A request for a model that is loaded passes those that wait for a load."""
        runner = self._use(job)
        if not runner:
            async with self._pending:
                runner = self._use(job) or await self._load(job)
        try:
            await runner.is_ready.wait()
        except asyncio.CancelledError:
            self._leave(runner, None)
            raise
        if runner not in self.runners.values():  # its load was aborted
            return await self._runner_for(job)
        return runner

    def _use(self, job: Job) -> Runner | None:
        runner = self.runners.get(job.model)
        if not runner or runner.context != (job.context or self.profile.default_context):
            return None
        runner.users += 1
        runner.unloads_when_idle |= job.unloads
        return runner

    async def _load(self, job: Job) -> Runner:
        while victim := self._victim_for(job.model):
            victim.unloads_when_idle = True  # even if the job's client leaves
            if victim.users:
                self._unloaded.clear()
                await self._unloaded.wait()
            else:
                self._unload(victim)
        is_small = job.model in self.profile.small_models
        slots = 1 if is_small else self.profile.parallel
        cache = PromptCache(slots, None if is_small else self.profile.ram_tokens)
        runner = Runner(job.context or self.profile.default_context, asyncio.Semaphore(slots), cache)
        self.runners[job.model] = runner
        self._use(job)
        try:
            await _sleep(0.0 if is_small else self.profile.load_seconds)
        except asyncio.CancelledError:
            self._unload(runner)
            raise
        finally:
            runner.is_ready.set()
        self.loads += 1
        return runner

    def _victim_for(self, model: str) -> Runner | None:
        if model in self.runners:  # with another context
            return self.runners[model]
        large = sorted(other for other in self.runners if other not in self.profile.small_models)
        if model in self.profile.small_models or len(large) < self.profile.most_models:
            return None
        return min((self.runners[other] for other in large), key=lambda runner: runner.users > 0)  # an idle one first

    def _unload(self, runner: Runner) -> None:
        self.runners = {model: other for model, other in self.runners.items() if other is not runner}
        self._unloaded.set()


async def _sleep(seconds: float) -> None:
    if seconds > 1e-6:
        await asyncio.sleep(seconds)
