"""Which models can be continued. Each is put to the proof once, behind a stream that has it loaded."""

import asyncio
import time
from collections import Counter
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import partial

import msgspec
import structlog

from sidecar.containers.recent import Recent
from sidecar.core.request import Request, Target, TicketId, Work
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import SHIFT
from sidecar.protocol.text import Json
from sidecar.proxy.chores import log_fault
from sidecar.proxy.continuing.prover import PROOF_TOKENS, Disproved, Proof, Prover
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.scheduler_driver import Recalled, SchedulerDriver
from sidecar.proxy.task_abort import TaskAbort
from sidecar.proxy.upstream.catalog import Catalog, Listing
from sidecar.proxy.upstream.client import QUERY_TIMEOUT, Upstream

log = structlog.get_logger()

MOST_TRIES = 3  # that end with an error of the upstream's
LONGEST_STEP = 600.0  # with its wait inside the upstream
FOR_EVER = 86_400.0
CLOCKS_AGREE = 2.0  # within so many seconds
_REQUEST = Request("(sidecar)", Work(max_tokens=PROOF_TOKENS), caller_name="(sidecar)", is_proof=True)
_NOT_OLLAMA = Proof(reason="the upstream is not Ollama 0.24 or later")


class _NoLongerLoaded(Exception):
    pass


class Proofs:
    def __init__(self, upstream: Upstream, catalog: Catalog, driver: SchedulerDriver) -> None:
        self._upstream = upstream
        self._catalog = catalog
        self._driver = driver
        self._known: Recent[str, Proof] = Recent(256)  # by edition
        self._under_way: dict[str, asyncio.Task[None]] = {}
        self._failures: Counter[str] = Counter()

    @property
    def under_way(self) -> int:
        return len(self._under_way)

    def of(self, model: str) -> Proof | None:
        """None until it is known."""
        return self._known.get(self._catalog.edition(model)) if self._catalog.is_ollama else _NOT_OLLAMA

    def seek(self, model: str, options: tuple[tuple[str, float], ...]) -> None:
        """The model is answering a request with these options. Harmless when repeated."""
        edition = self._catalog.edition(model)
        if edition and edition not in self._under_way and not self.of(model):
            self._under_way[edition] = asyncio.create_task(self._seek(edition, model, options))

    async def _seek(self, edition: str, model: str, options: tuple[tuple[str, float], ...]) -> None:
        try:
            self._conclude(edition, model, await self._prove(model, options))
        except Disproved as error:
            self._conclude(edition, model, Proof(reason=str(error)))
        except _NoLongerLoaded:
            pass
        except (Refusal, TimeoutError, LookupError, ValueError):
            self._failures[edition] += 1
            if self._failures[edition] >= MOST_TRIES:
                self._conclude(edition, model, Proof(reason="the upstream failed each time that it was tried"))
        except Exception as error:
            log_fault(error)
        finally:
            del self._under_way[edition]

    def _conclude(self, edition: str, model: str, proof: Proof) -> None:
        self._known.remember(edition, proof)
        del self._failures[edition]
        event = "a model's answers can be paused" if proof.without_thinking else "a model's answers cannot be paused"
        log.info(event, model=model, **({"reason": proof.reason} if proof.reason else {}))

    async def _prove(self, model: str, options: tuple[tuple[str, float], ...]) -> Proof:
        variant = self._catalog.variant(model)
        if not variant or variant.has_seed:
            raise Disproved("its Modelfile sets a seed")
        runner = self._catalog.runner(model, options)
        ask = partial(self._ask, model, options)
        prover = Prover(ask, variant.capabilities)
        template = await prover.prove_template()
        with self._driver.tell() as (scheduler, now):
            ticket = scheduler.submit(_REQUEST, Target(runner), now)
        try:
            while True:
                try:
                    return await self._prove_in_slot(ticket, prover, template, model, options)
                except Recalled:  # for a person
                    continue
        finally:
            with self._driver.tell() as (scheduler, now):
                scheduler.release(ticket, None, now)

    async def _prove_in_slot(
        self, ticket: TicketId, prover: Prover, template: Proof, model: str, options: tuple[tuple[str, float], ...]
    ) -> Proof:
        abort = TaskAbort()
        try:
            with abort:
                try:
                    await self._driver.wait_for_start(ticket, abort)
                except Refusal:
                    raise _NoLongerLoaded from None
                try:
                    proof = await prover.prove_tokens(template)
                except Disproved as error:
                    proof = Proof(reason=str(error))
                with suppress(_NoLongerLoaded, TimeoutError):
                    async with asyncio.timeout(QUERY_TIMEOUT):
                        await self._give_back_time(ticket, model, options)
                return proof
        finally:
            self._driver.stop_recalls(ticket)

    async def _give_back_time(self, ticket: TicketId, model: str, options: tuple[tuple[str, float], ...]) -> None:
        """Ollama counts a model's stay from its last request. That should not be the proof's."""
        response, content = await self._upstream.fetch("GET", "/api/ps")
        listing = msgspec.json.decode(content, type=Listing)
        its_time = parsedate_to_datetime(response.headers["Date"]).timestamp()
        attempt = self._driver.views.attempt(ticket, self._driver.clock())
        if abs(its_time - time.time()) > CLOCKS_AGREE or not attempt or not self._driver.views.is_alone(ticket):
            return
        weights = self._catalog.runner(model).weights
        for loaded in listing.models or ():
            if loaded.expires_at and self._catalog.runner(parse_model(loaded.name).name).weights == weights:
                left = loaded.expires_at.timestamp() - time.time() - attempt.running_seconds
                if CLOCKS_AGREE < left < FOR_EVER:
                    await self._ask(model, options, "/api/generate", {"keep_alive": f"{left:.3f}s"})

    async def _ask(self, model: str, options: tuple[tuple[str, float], ...], path: str, body: Json) -> Json:
        """With the options that the model is loaded with, so that it is never loaded for this."""
        if not self._driver.views.is_loaded(self._catalog.runner(model, options)):
            raise _NoLongerLoaded
        loaded_with: Json = {name: bool(value) if name == "use_mmap" else value for name, value in options}
        shift = {SHIFT: False} if loaded_with.pop(SHIFT, None) is not None else {}
        whole = body | shift | {"model": model, "options": loaded_with | body.get("options", {})}
        async with asyncio.timeout(LONGEST_STEP):
            response, content = await self._upstream.fetch("POST", path, msgspec.json.encode(whole))
        if response.status != 200:
            raise Refusal(response.status, Outcome.UPSTREAM_ERROR, "the upstream refused a step of a proof")
        return msgspec.json.decode(content, type=Json)
