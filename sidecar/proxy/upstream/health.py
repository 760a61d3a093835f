"""Asks the upstream what it has loaded, which also shows whether it is there."""

import asyncio
import time

from sidecar.protocol.models import parse_model
from sidecar.proxy.chores import event_or_timeout
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.catalog import Catalog, Listing, Model
from sidecar.proxy.upstream.client import Unreachable, Upstream
from sidecar.proxy.upstream.offers import Offers, ask_offers

# Each poll leaves a line in Ollama's own log, so they are frequent only while something is changing.
WHILE_LOADING = 0.2
WHILE_AWAY = 0.5
AT_REST = 10.0


class Health:
    def __init__(self, upstream: Upstream, catalog: Catalog, driver: SchedulerDriver) -> None:
        self.url = upstream.url
        self.answers = False  # at the last poll
        self.loaded: dict[Model, str] = {}  # each with its weights
        self._upstream = upstream
        self._catalog = catalog
        self._driver = driver
        self._polling: asyncio.Task[None] | None = None

    async def poll(self) -> None:
        """Those who call at the same time share one."""
        if not self._polling or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        await asyncio.shield(self._polling)

    async def watch(self) -> None:
        while True:
            self._driver.wants_poll.clear()
            await self.poll()
            await event_or_timeout(self._driver.wants_poll, self._seconds_to_next_poll())

    def _seconds_to_next_poll(self) -> float:
        if not self.answers:
            return WHILE_AWAY
        if self._driver.views.snapshot(self._driver.clock()).is_loading:
            return WHILE_LOADING
        # A model that expired unseen would seem to have been pushed out by the next one that loads.
        expiries = (model.expires_at.timestamp() - time.time() for model in self.loaded if model.expires_at)
        return min([AT_REST, *(left + WHILE_LOADING for left in expiries if left > 0)])

    async def _poll(self) -> None:
        try:
            models = await self._ask()
        except (Refusal, TimeoutError) as error:
            self.answers = False
            self.loaded = {}
            with self._driver.tell() as (scheduler, now):
                scheduler.models_loaded(None, now)
                if isinstance(error, Unreachable):
                    scheduler.upstream_is_away(error.message, now)
            return

        if not self.answers:
            await self._catalog.ask_version()
            self._catalog.note_change()
            await self._catalog.resolve()
        self.loaded = {model: await self._weights_of(model) for model in models or ()}
        self.answers = True
        with self._driver.tell() as (scheduler, now):
            scheduler.upstream_is_back()
            contexts = {weights: model.context_length for model, weights in self.loaded.items()}
            scheduler.models_loaded(None if models is None else contexts, now)

    async def _ask(self) -> list[Model] | None:
        """None if the upstream is there, but does not say what it has loaded."""
        listing = None if self._upstream.speaks_only_openai else await self._upstream.query("/api/ps", Listing)
        if listing:
            self._catalog.take_in_offers(Offers())
            return listing.models or []
        offers = await ask_offers(self._upstream) or self._catalog.offers
        self._catalog.take_in_offers(offers)
        return list(map(Model, offers.loaded)) if offers.is_router else None

    async def _weights_of(self, model: Model) -> str:
        name = parse_model(model.name).name
        await self._catalog.resolve(name)
        return self._catalog.runner(name).weights
