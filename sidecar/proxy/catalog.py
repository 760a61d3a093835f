"""What the upstream has installed and loaded. Kept up to date in the background, so no request waits for it."""

import asyncio
import re
import time
from contextlib import suppress
from datetime import datetime
from typing import TypeVar

import msgspec
import structlog

from sidecar.core.containers import Recent
from sidecar.core.ticket import Runner
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import RUNNER_OPTIONS
from sidecar.proxy.gate import Gate
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream import Unreachable, Upstream
from sidecar.proxy.waiting import event_or_timeout

T = TypeVar("T")
log = structlog.get_logger()

LOOK_TIMEOUT = 2.0
START_TIMEOUT = 0.3
# Each look leaves a line in Ollama's own log, so they are frequent only while something is changing.
WHILE_LOADING, WHILE_AWAY, AT_REST, LISTING = 0.2, 0.5, 10.0, 60.0
_WEIGHTS = re.compile(r"^(?:FROM|ADAPTER) .*(sha256[-:][0-9a-f]+)", re.MULTILINE)
_OPTION = re.compile(rf"^({'|'.join(RUNNER_OPTIONS)})\s+(\d+)\s*$", re.MULTILINE)


class Model(msgspec.Struct):
    name: str
    digest: str = ""
    remote_host: str = ""
    size: int = 0
    size_vram: int = 0
    context_length: int = 0
    expires_at: datetime | None = None


class _Offer(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    models: list[Model] | None = None
    data: list[_Offer] = []  # in OpenAI's shape


class _Details(msgspec.Struct):
    modelfile: str = ""
    parameters: str = ""


class Catalog:
    def __init__(self, upstream: Upstream, gate: Gate) -> None:
        self.upstream = upstream
        self.installed: dict[str, Model] = {}
        self.loaded: list[Model] = []
        self.answers = False  # at the last look
        self._gate = gate
        self._variants: dict[str, tuple[str, dict[str, float]]] = {}  # name: its weights, its Modelfile's options
        self._details: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {}  # by digest
        self._offered: set[str] = set()  # by an upstream that is not Ollama
        self._proven: Recent[str, None] = Recent(256)
        self._look_now, self._list_now = asyncio.Event(), asyncio.Event()
        self._looking: asyncio.Task[None] | None = None
        gate.on_load = self.look_soon

    def exists(self, model: str) -> bool:
        return model in self.installed or model in self._offered or model in self._proven

    def prove(self, model: str) -> None:
        """It gave an answer. For an upstream with no list of models, that is the only way to know."""
        if model and not self.exists(model):
            self._proven.remember(model, None)

    def is_remote(self, model: str) -> bool:
        return model in self.installed and bool(self.installed[model].remote_host)

    def runner(self, model: str, options: tuple[tuple[str, float], ...]) -> Runner:
        """Copies and Modelfile variants share one runner, as long as their options agree."""
        if model not in self.installed:
            self.refresh()
        weights, defaults = self._variants.get(model) or (model, None)
        return Runner(weights, tuple(sorted((defaults | dict(options)).items())) if defaults else options)

    def slots(self, model: Model) -> int:
        return self._gate.scheduler.gpu.slot_count(self.runner(parse_model(model.name).name, ()))

    def look_soon(self) -> None:
        self._look_now.set()

    def refresh(self) -> None:
        self._list_now.set()

    async def start(self) -> None:
        """The first look. An upstream that is slow to answer must not keep the proxy from starting."""
        with suppress(TimeoutError):
            async with asyncio.timeout(START_TIMEOUT):
                await self._list_models()
                await self._describe_models()
                await self.look()

    async def watch(self) -> None:
        await asyncio.gather(self._watch_loaded(), self._watch_installed())

    async def look(self) -> None:
        """Ask what is loaded, which also tells whether the upstream is there. Concurrent callers share a look."""
        if not self._looking or self._looking.done():
            self._looking = asyncio.create_task(self._look())
        await asyncio.shield(self._looking)

    async def _list_models(self) -> None:
        with suppress(Refusal, TimeoutError):
            if not self.upstream.speaks_only_openai and (listing := await self._get("/api/tags", _Listing)):
                self.installed = {parse_model(model.name).name: model for model in listing.models or ()}
                if self.installed:
                    self._proven.clear()
                self._regroup()

    async def _watch_loaded(self) -> None:
        scheduler = self._gate.scheduler
        while True:
            self._look_now.clear()
            await self.look()
            pause = WHILE_AWAY if not self.answers else WHILE_LOADING if scheduler.gpu.residency.loading else AT_REST
            # A model that expired unseen would seem to have been pushed out by the next one that loads.
            expiries = (model.expires_at.timestamp() - time.time() for model in self.loaded if model.expires_at)
            await event_or_timeout(
                self._look_now, min([pause, *(left + WHILE_LOADING for left in expiries if left > 0)])
            )

    async def _watch_installed(self) -> None:
        while True:
            await self._describe_models()
            await asyncio.sleep(WHILE_AWAY)  # a flood of unknown names must not become a flood of listings
            await event_or_timeout(self._list_now, LISTING)
            self._list_now.clear()
            await self._list_models()

    async def _look(self) -> None:
        scheduler, listing, answered_before = self._gate.scheduler, None, self.answers
        try:
            listing = await self._get("/v1/models" if self.upstream.speaks_only_openai else "/api/ps", _Listing)
            self.answers = True
            if scheduler.breaker.away:
                scheduler.upstream_is_back()
            if not answered_before:
                self.refresh()
        except (Refusal, TimeoutError) as error:
            self.answers = False
            if isinstance(error, Unreachable):
                scheduler.breaker.unreachable(error.message, self._gate.clock())
        if listing and self.upstream.speaks_only_openai:
            self._offered, listing = {parse_model(offer.id).name for offer in listing.data}, None
        self.loaded = listing.models or [] if listing else []
        names = (parse_model(model.name).name for model in self.loaded)
        scheduler.observe({self.runner(name, ()).weights for name in names} if listing else None)
        self._gate.step()

    async def _describe_models(self) -> None:
        for model in list(self.installed.values()):
            if model.digest and model.digest not in self._details and not model.remote_host:
                with suppress(Refusal, TimeoutError):
                    query = msgspec.json.encode({"model": model.name})
                    details = await self._get("/api/show", _Details, query) or _Details()
                    options = {name: int(value) for name, value in _OPTION.findall(details.parameters)}
                    self._details[model.digest] = tuple(_WEIGHTS.findall(details.modelfile)), dict(options)
        self._regroup()

    def _regroup(self) -> None:
        """Give all the names of the same weights the first of those names."""
        first_name: dict[tuple[str, ...], str] = {}
        self._variants = {}
        for name, model in sorted(self.installed.items()):
            files, options = self._details.get(model.digest) or ((), {})
            self._variants[name] = first_name.setdefault(files or (name,), name), options
        self._gate.scheduler.gpu.residency.installed = set(first_name.values())

    async def _get(self, path: str, shape: type[T], body: bytes | None = None) -> T | None:
        """None if the upstream answered, but not as Ollama would."""
        async with asyncio.timeout(LOOK_TIMEOUT):
            answer, content = await self.upstream.fetch("POST" if body else "GET", path, body)
        if (status := answer.response.status) >= 500:
            if status == 508:
                log.error("the sidecar is pointed at itself", upstream=self.upstream.url)
            raise self.upstream.dropped()
        try:
            return msgspec.json.decode(content, type=shape) if status == 200 else None
        except ValueError:
            return None
