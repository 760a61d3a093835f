"""The models that the upstream has installed, and the weights behind each name."""

import asyncio
import re
from contextlib import suppress
from datetime import datetime
from math import inf
from typing import NamedTuple

import msgspec

from sidecar.containers.recent import Recent
from sidecar.core.request import Runner
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import RUNNER_OPTIONS, SHIFT
from sidecar.proxy.chores import event_or_timeout
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.client import Upstream
from sidecar.proxy.upstream.offers import Offers

LISTING_SECONDS = 60.0
RETRY_SECONDS = 1.0
# A name that is not in a listing this young does not exist, so a flood of such names is no flood of listings.
FRESH_SECONDS = 0.5
_OLDEST_KNOWN = (0, 24)
_FIRST_WITH_LLAMA_SERVER = (0, 30)
_DEFAULT_OPTIONS = (("num_batch", 512), ("num_thread", 0))  # to spell one out is the same as to leave it out
_WEIGHTS = re.compile(r"^(?:FROM|ADAPTER) .*(sha256[-:][0-9a-f]+)", re.MULTILINE)
_OPTION = re.compile(rf"^({'|'.join(RUNNER_OPTIONS)})\s+(\d+)\s*$", re.MULTILINE)
_CAP = re.compile(r"^num_predict\s+(\d+)\s*$", re.MULTILINE)
_SEED = re.compile(r"^seed\s", re.MULTILINE)


class Model(msgspec.Struct, frozen=True):
    name: str
    digest: str = ""
    remote_host: str = ""
    size: int = 0
    size_vram: int = 0
    context_length: int = 0
    expires_at: datetime | None = None


class Listing(msgspec.Struct):
    models: list[Model] | None = None


class _Version(msgspec.Struct):
    version: str


class _Shown(msgspec.Struct):
    modelfile: str = ""
    parameters: str = ""
    capabilities: list[str] | None = None


class Variant(NamedTuple):
    """What a Modelfile makes of some weights."""

    weights: str
    options: dict[str, float]
    capabilities: frozenset[str] = frozenset()
    cap: int | None = None  # on an answer's tokens
    has_seed: bool = False
    is_guess: bool = False  # the upstream did not answer


class Catalog:
    def __init__(self, upstream: Upstream, driver: SchedulerDriver) -> None:
        self.offers = Offers()  # by an upstream that is not Ollama
        self._upstream = upstream
        self._driver = driver
        self._version: tuple[int, int] | None = None
        self._installed: dict[str, Model] = {}
        self._variants: dict[str, Variant] = {}  # by the model's digest
        self._proven: Recent[str, None] = Recent(256)
        self._listed_at = -inf
        self._changes = 1  # that the upstream is known to have had
        self._listed_changes = 0
        self._has_changed = asyncio.Event()
        self._asking = asyncio.Lock()

    @property
    def is_ollama(self) -> bool:
        """And one that is no older than those that the sidecar is tested with."""
        return self._version is not None and self._version >= _OLDEST_KNOWN

    @property
    def has_llama_server(self) -> bool:
        return self._version is not None and self._version >= _FIRST_WITH_LLAMA_SERVER

    @property
    def names(self) -> list[str]:
        return [*self._installed, *self.offers.names]

    def exists(self, model: str) -> bool:
        return model in self._installed or model in self.offers.names or model in self._proven

    def is_remote(self, model: str) -> bool:
        return model in self._installed and bool(self._installed[model].remote_host)

    def digest(self, model: str) -> str:
        return self._installed[model].digest if model in self._installed else ""

    def variant(self, model: str) -> Variant | None:
        return self._variants.get(self.digest(model))

    def with_same_weights(self, model: str) -> list[str]:
        weights = self.runner(model).weights
        return [name for name in self.names if self.runner(name).weights == weights]

    def edition(self, model: str) -> str:
        """It changes whenever the model might behave differently. It is empty until the upstream has described it."""
        variant = self.variant(model)
        return f"{self.digest(model)} on {self._version}" if variant and not variant.is_guess else ""

    def runner(self, model: str, options: tuple[tuple[str, float], ...] = ()) -> Runner:
        """Copies and Modelfile variants share one runner, as long as their options agree."""
        variant = self.variant(model)
        if variant and variant.options:
            options = tuple(sorted((variant.options | dict(options)).items()))
        if options:
            ignored = _DEFAULT_OPTIONS if self.has_llama_server else (*_DEFAULT_OPTIONS, (SHIFT, 0))
            options = tuple(option for option in options if option not in ignored)
        return Runner(variant.weights if variant else self.offers.model_for(model), options)

    async def ask_version(self) -> None:
        """If it does not answer, the last version stands."""
        if not self._upstream.speaks_only_openai:
            with suppress(Refusal, TimeoutError):
                told = await self._upstream.query("/api/version", _Version)
                numbers = re.match(r"(\d{1,9})\.(\d{1,9})", told.version) if told else None
                self._version = (int(numbers[1]), int(numbers[2])) if numbers else None
        with self._driver.tell() as (scheduler, _):
            scheduler.upstream_stops_reading(self.has_llama_server or self._upstream.speaks_only_openai)

    def prove(self, model: str) -> None:
        """It gave an answer. For an upstream with no list of models, that is the only way to know that it exists."""
        if model and not self.exists(model):
            self._proven.remember(model, None)

    def take_in_offers(self, offers: Offers) -> None:
        has_changed = (offers.names, offers.most_loaded) != (self.offers.names, self.offers.most_loaded)
        self.offers = offers
        if has_changed:
            self._tell_scheduler()

    def note_change(self) -> None:
        """Models may have come or gone."""
        self._changes += 1
        self._has_changed.set()

    async def resolve(self, model: str = "") -> None:
        """Make sure that `runner` is right for the model. It asks the upstream only if there is a doubt."""
        if not self._needs_listing(model) and not self._needs_showing(model):
            return
        async with self._asking:
            if self._needs_listing(model):
                await self._list()
            if self._needs_showing(model):
                await self._show(self._installed[model])

    async def watch(self) -> None:
        """Resolves every model ahead of its first request."""
        while True:
            self._has_changed.clear()
            await self.resolve()
            for model in list(self._installed):
                await self.resolve(model)
            has_guesses = any(variant.is_guess for variant in self._variants.values())
            if not await event_or_timeout(self._has_changed, RETRY_SECONDS if has_guesses else LISTING_SECONDS):
                await self.ask_version()  # an upgrade may be too quick to be seen as an outage
                async with self._asking:
                    await self._list()

    def _needs_listing(self, model: str) -> bool:
        if self._upstream.speaks_only_openai:
            return False
        if self._listed_changes != self._changes:
            return True
        return bool(model) and not self.exists(model) and self._driver.clock() - self._listed_at > FRESH_SECONDS

    def _needs_showing(self, model: str) -> bool:
        listed = self._installed.get(model)
        return bool(listed and listed.digest and not listed.remote_host and listed.digest not in self._variants)

    async def _list(self) -> None:
        changes = self._changes
        with suppress(Refusal, TimeoutError):
            listing = await self._upstream.query("/api/tags", Listing)
            if listing:
                has_changed = (listing.models or []) != list(self._installed.values())
                self._take_in(listing.models or [])
                if has_changed:  # only so that it is at hand in an outage
                    await self._upstream.query("/v1/models", dict)
        self._listed_changes = changes
        self._listed_at = self._driver.clock()

    def _take_in(self, models: list[Model]) -> None:
        self._installed = {parse_model(model.name).name: model for model in models}
        digests = {model.digest for model in models}
        self._variants = {
            digest: variant for digest, variant in self._variants.items() if digest in digests and not variant.is_guess
        }
        if models:
            self._proven.clear()
        self._tell_scheduler()

    async def _show(self, model: Model) -> None:
        try:
            shown = await self._upstream.query("/api/show", _Shown, {"model": model.name}, model.digest) or _Shown()
            weights = "+".join(_WEIGHTS.findall(shown.modelfile)) or model.digest
            options: dict[str, float] = {name: int(value) for name, value in _OPTION.findall(shown.parameters)}
            cap = _CAP.search(shown.parameters)
            self._variants[model.digest] = Variant(
                weights,
                options,
                frozenset(shown.capabilities or ()),
                cap=int(cap[1]) if cap else None,
                has_seed=bool(_SEED.search(shown.parameters)),
            )
        except (Refusal, TimeoutError):
            self._variants[model.digest] = Variant(model.digest, {}, is_guess=True)
        self._tell_scheduler()

    def _tell_scheduler(self) -> None:
        loadable = self.offers.names if self.offers.is_router else self._installed
        with self._driver.tell() as (scheduler, _):
            scheduler.models_installed({self.runner(name).weights for name in loadable}, self.offers.most_loaded)
