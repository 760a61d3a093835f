"""The real proxy between real HTTP clients and the simulated Ollama, all in virtual time.

Nothing of the proxy is copied or replaced: requests go through `Proxy.handle`, and so meet its retries, outages,
reloads and fallbacks. Only the clock and the network are virtual.
"""

import asyncio
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from unittest import mock

import aiohttp
from aiohttp import web
from structlog.testing import capture_logs

from sidecar.config.load import parse
from sidecar.config.rules import policy_for
from sidecar.protocol.text import digest
from sidecar.proxy import watchdog
from sidecar.proxy.handler import Proxy
from sidecar.proxy.record import Record
from sidecar.proxy.refusal import Outcome
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.client import open_session
from sidecar.service.application import application
from sidecar.simulation.engine import Job, Profile
from sidecar.simulation.ollama import EMBEDDER, Modelfile, SimulatedOllama
from tests.support.virtual import Network, now

BACKGROUND, INTERACTIVE = "background", "interactive"
PRIORITIES = (INTERACTIVE, "normal", BACKGROUND)
CONTEXTS = (4096, 8192, 16384, 32768)
# A priority and a weight come with a key. All keys have one name, so that the user alone says who is calling.
KEYS = [
    {"name": "team", "sha256": digest(f"{priority}{weight}"), "priority": priority, "weight": weight}
    for priority in PRIORITIES
    for weight in (1, 3)
]


def settings_with(queue=None, **sections):
    """Settings from the configuration file's sections. The guard against runaway loops is off unless limits are set."""
    defaults = {
        "auth": {"keys": [key | {"forwardsUsers": True, "manageModels": True} for key in KEYS]},
        "rateLimiting": {"enabled": False},
        "queue": {"keepAliveAfter": None} | (queue or {}),
    }
    upstream = {"url": "http://gpu:80"} | sections.get("upstream", {})
    return _parsed(json.dumps(defaults | sections | {"upstream": upstream}))


@cache
def _parsed(text):
    return parse(text.encode())


@dataclass(eq=False)
class Result:
    caller: str
    tokens: int
    arrived: float
    streams: bool = False
    # As the client saw it.
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    first_token: float | None = None
    ended: float | None = None
    # As the simulator saw its last attempt.
    job: Job | None = None
    sent: float | None = None
    attempts: int = 0
    # As the sidecar saw it.
    record: Record | None = None

    @property
    def ticket(self):
        return self.record.queue.ticket

    @property
    def text(self):
        return "".join(map(json.loads, re.findall(rb'"(?:content|text)": ?("[^"]*")', self.body)))

    @property
    def own_seconds(self):
        """What the simulated GPU really spent on it."""
        return self.job.copy_seconds + self.job.prompt_seconds + self.job.output_seconds

    @property
    def wait(self):
        """Everything but its own work, wherever it was spent."""
        return self.ended - self.arrived - self.own_seconds


class Gpu(SimulatedOllama):
    """It has the models a to f, of which it holds one unless its profile says more, and the embedder."""

    def __init__(self, world, host, profile):
        super().__init__(profile)
        self.tokens_in_a_chunk = 128
        self.models = {EMBEDDER: Modelfile(EMBEDDER)}
        for model in "abcdef":
            self.models[f"{model}:latest"] = Modelfile(f"{model}:latest")
            # Only Ollama's own API can ask for a context. The others need a variant of the model.
            self.models |= {f"{model}:{size}": Modelfile(f"{model}:latest", size) for size in CONTEXTS}
        self.fail = lambda job: None  # may return a status to answer with, or "drop"
        self.own_answers = {}  # by path: what makes the response
        self.inside = self.most_inside = 0
        self._world, self._host = world, host
        self._server = web.Server(self.handle, handler_cancellation=True, access_log=None, request_factory=_request)
        self.up()

    def up(self):
        self._world.network.servers[self._host] = self._server

    def down(self):
        self._world.network.servers.pop(self._host, None)
        self.engine.runners.clear()
        for connection in self._server.connections:
            if connection.transport:
                connection.transport.abort()

    async def handle(self, request):
        own = self.own_answers.get(request.path)
        return own() if own else await super().handle(request)

    def job_for(self, route, body):
        job = super().job_for(route, body)
        if job and "number" in body:
            result = self._world.results[body["number"]]
            if result.streams and not body["stream"]:  # it only counts tokens
                return job
            job.tokens = max(result.tokens - job.said, 1) if result.tokens else 0
            result.job, result.sent = job, now()
            result.attempts += 1
            if failure := self.fail(job):
                raise _Failure(failure)
        return job

    async def _infer(self, request, route):
        if b"_debug_render_only" in await request.read():  # which takes no slot
            return await super()._infer(request, route)
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)
        try:
            return await super()._infer(request, route)
        except _Failure as failure:
            if failure.args[0] == "drop":
                request.transport.abort()
                return web.Response()
            return web.json_response({"error": "scripted"}, status=failure.args[0])
        finally:
            self.inside -= 1


class _Failure(Exception):
    pass


def _request(*parts):
    return web.BaseRequest(*parts, asyncio.get_running_loop(), client_max_size=0)


class _CheckedDriver(SchedulerDriver):
    def __init__(self, policy, check):
        super().__init__(policy, clock=now)
        self.check = check
        self.failed_checks = []

    def _step(self, now):
        super()._step(now)
        try:
            self.check(self._scheduler)
        except AssertionError as error:  # it would end only the request that happens to be stepping
            self.failed_checks.append(error)


class World:
    """`direct=True` leaves the sidecar out, which is first come, first served: the control in every comparison.

    `api` is how much an answer reveals: "native" has durations, "stream" a first byte, and "blind" neither.
    `check` is called with the scheduler after every step. The other options are sections of the configuration.
    """

    def __init__(self, profile=None, direct=False, api="native", check=lambda scheduler: None, **sections):
        self.network = Network()
        self.gpu = Gpu(self, "gpu", profile or Profile())
        self.engine = self.gpu.engine
        self.api = api
        self.results = []
        self._url = "http://gpu" if direct else "http://sidecar"
        self._clean_up = asyncio.get_running_loop().clean_up
        self._http = self._session()
        self._started = None
        if not direct:
            self._start_sidecar(settings_with(**sections), check)

    def _session(self):
        session = open_session(self.network.connector())
        self._clean_up.push_async_callback(session.close)
        return session

    def _start_sidecar(self, settings, check):
        self.log = self._clean_up.enter_context(capture_logs())
        self._clean_up.enter_context(mock.patch.object(watchdog, "SWEEP_SECONDS", 20))  # or it takes most of the CPU
        self._clean_up.callback(self._assert_no_fault)
        self.driver = _CheckedDriver(policy_for(settings), check)
        self.proxy = Proxy(settings, self._session(), self.driver, self._on_record)
        self.stop_chores = asyncio.create_task(self.proxy.do_chores()).cancel
        self._clean_up.callback(self.stop_chores)
        self._started = asyncio.create_task(self._listen())

    async def _listen(self):
        runner = web.AppRunner(application(self.proxy))
        await runner.setup()
        self.network.servers["sidecar"] = runner.server
        await self.proxy.health.poll()

    def _on_record(self, record):
        if record.id.isdigit():
            self.results[int(record.id)].record = record

    def _assert_no_fault(self):
        if self.driver.failed_checks:
            raise self.driver.failed_checks[0]
        assert [line["traceback"] for line in self.log if line["event"] == "internal error"] == []
        assert [r for r in self.results if r.record and r.record.outcome is Outcome.INTERNAL_ERROR] == []

    @property
    def snapshot(self):
        return self.driver.views.snapshot(now())

    async def ready(self):
        if self._started and not self._started.done():
            await asyncio.shield(self._started)

    async def reconfigure(self, **sections):
        await self.proxy.configure(settings_with(**sections))

    async def post(self, path, body, caller, priority="normal", weight=1, **headers):
        await self.ready()
        headers |= {"Authorization": f"Bearer {priority}{weight}", "X-User-ID": caller}
        return await self._http.post(self._url + path, data=json.dumps(body).encode(), headers=headers)

    def send(self, *arguments, **options):
        return asyncio.create_task(self.ask(*arguments, **options))

    async def ask(self, caller, tokens=35, prompt="hi", model="a", priority="normal", weight=1, **options):
        """The answer has `tokens` tokens. With none, it is an embedding."""
        result = Result(caller, tokens, now())
        number = len(self.results)
        self.results.append(result)
        path, body = self._request(tokens, prompt, model, **options)
        body["number"] = number
        result.streams = body.get("stream", False)
        async with await self.post(path, body, caller, priority, weight, **{"X-Request-Id": str(number)}) as response:
            result.first_token, result.headers = now(), response.headers
            with suppress(aiohttp.ClientPayloadError):  # a broken answer has no status
                result.body = await response.read()
                result.status = response.status
        result.ended = now()
        return result

    def _request(self, tokens, prompt, model, num_ctx=None, stream=True, capped=True, api=None, **more):
        """`api` may also be "anthropic" or "openai", which stream if `stream` says so."""
        api = api or self.api
        if not tokens:
            return "/api/embed", {"model": model, "input": prompt, **more}
        cap = tokens if capped else None
        messages = [{"role": "user", "content": prompt}]
        if api == "native":
            options = {"num_predict": cap} | ({"num_ctx": num_ctx} if num_ctx else {})
            return "/api/chat", {"model": model, "messages": messages, "stream": stream, "options": options, **more}
        body = {"model": f"{model}:{num_ctx or 'latest'}", "messages": messages, "stream": stream and api != "blind"}
        if api == "anthropic":
            return "/v1/messages", body | {"max_tokens": cap or 32_000} | more
        return "/v1/chat/completions", body | {"max_tokens": cap, "stream_options": {"include_usage": True}} | more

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
