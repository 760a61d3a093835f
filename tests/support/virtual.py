"""The real gate and core in front of the simulated GPU, on a clock that jumps to the next event."""

import asyncio
import functools
import json
import selectors
from contextlib import aclosing
from dataclasses import dataclass

from sidecar.core.scheduler import Policy
from sidecar.core.ticket import Priority, Report, Runner, State, Ticket
from sidecar.protocol.peek import peek
from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.proxy.gate import Gate, Recalled
from sidecar.proxy.interrupts import Interrupts
from sidecar.proxy.refusal import Refusal
from sidecar.simulation.engine import Engine, Job, Profile

EMBEDDER = "embedder"


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: everything waits, and no timer is set"
        self.now += timeout
        assert self.now < 1e7, "livelock: months have passed"
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_JumpingSelector())

    def time(self):
        return self._selector.now


def run(coroutine):
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(coroutine)


def virtual(test):
    """Runs an async test in virtual time."""

    @functools.wraps(test)
    def plain(*arguments, **options):
        run(test(*arguments, **options))

    return plain


def now():
    return asyncio.get_running_loop().time()


@dataclass(eq=False)
class Result:
    caller: str
    job: Job
    arrived: float
    ticket: Ticket | None = None
    first_token: float | None = None
    ended: float | None = None
    refusal: Refusal | None = None

    @property
    def own_seconds(self):
        """What the simulated GPU really spent on it."""
        return self.job.prompt_seconds + self.job.output_seconds

    @property
    def wait(self):
        """Everything but its own work, wherever it was spent."""
        return self.ended - self.arrived - self.own_seconds


class World:
    """`direct=True` leaves the sidecar out, which is first come, first served: the control in every comparison.

    `api` is how much an answer reveals: "native" has durations, "stream" a first byte, and "blind" neither.
    """

    def __init__(self, profile=None, direct=False, api="native", check=None, **policy):
        self.engine = Engine(profile or Profile())
        self.engine.profile.small_models = (EMBEDDER,)
        self.gate = None if direct else Gate(Policy(**policy), clock=now)
        self.api, self.results = api, []
        if self.gate:
            self.scheduler = self.gate.scheduler
            self.scheduler.gpu.residency.installed = {"a", "b", "c", EMBEDDER}
            self.gate.on_load = lambda: asyncio.get_running_loop().call_later(0.002, self._look)
            if check:
                step = self.gate.step
                self.gate.step = lambda: (step(), check(self.scheduler))

    def _look(self):
        self.scheduler.observe(set(self.engine.runners))
        self.gate.step()
        if self.scheduler.gpu.residency.loading:
            asyncio.get_running_loop().call_later(0.2, self._look)

    def send(self, *arguments, **options):
        return asyncio.create_task(self.ask(*arguments, **options))

    async def ask(self, caller, tokens=35, prompt="hi", model="a", num_ctx=None, stream=True, capped=True, **ticket):
        result = Result(caller, Job(model, prompt, tokens, num_ctx), now())
        self.results.append(result)
        stream = stream and self.api != "blind"
        if not self.gate:
            await self._generate(result, stream)
            return result

        body = {
            "model": model,
            "prompt": prompt,
            "options": {"num_predict": tokens if capped else None, "num_ctx": num_ctx},
        }
        ask = peek(MODEL_ROUTES["/api/generate" if tokens else "/api/embeddings"], json.dumps(body).encode())
        ticket = result.ticket = Ticket(caller, Runner(model, ask.options), ask.work, **ticket)
        interrupts, report = Interrupts(), None
        self.gate.submit(ticket)
        try:
            while not report:
                try:
                    with interrupts:
                        await self.gate.turn(ticket, interrupts)
                        report = await self._generate(result, stream)
                except Recalled:
                    continue
        except Refusal as refusal:
            result.refusal = refusal
        finally:
            self.gate.release(ticket, report or (Report() if ticket.state is State.RUNNING else None))
        return result

    async def _generate(self, result, stream):
        job = result.job
        async with aclosing(self.engine.run(job, step=64)) as tokens:
            async for _ in tokens:
                if stream and result.first_token is None:
                    self._first_byte(result)
        if result.first_token is None:
            self._first_byte(result)
        result.ended = now()
        durations = (job.load_seconds, job.prompt_seconds, job.output_seconds) if self.api == "native" else ()
        return Report(True, job.prompt_tokens, job.tokens, False, stream, *durations)

    def _first_byte(self, result):
        result.first_token = now()
        if self.gate:
            self.gate.answered(result.ticket)

    async def agent(self, caller, turns, context_tokens=4000, gap=0.1, tokens=20, topic=None, growth=20, **options):
        """Sends a growing conversation, each request `gap` seconds after the last one ended."""
        prompt = f"{topic or caller:<8}" * (context_tokens // 2)
        for turn in range(turns):
            await self.ask(caller, tokens, prompt, **options)
            prompt += f"turn {turn:<3}" * growth
            await asyncio.sleep(gap)

    def flood(self, caller, count, *arguments, **options):
        return asyncio.gather(*(self.ask(caller, *arguments, **options) for _ in range(count)))

    def of(self, caller):
        return [result for result in self.results if result.caller == caller]

    def gpu_seconds(self, caller, until):
        return sum(r.own_seconds for r in self.of(caller) if r.ended is not None and r.ended <= until)


BACKGROUND, INTERACTIVE = Priority.BACKGROUND, Priority.INTERACTIVE
