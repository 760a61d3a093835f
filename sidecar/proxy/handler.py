"""One request from socket to record: identify, check, read, submit, wait, send, relay, settle, record."""

import asyncio
import re
from collections.abc import Callable
from random import getrandbits

import aiohttp
from aiohttp import web

from sidecar.config.settings import Settings
from sidecar.protocol.continuing.transcript import ThinkingWasCut
from sidecar.protocol.peek import RequestInfo
from sidecar.protocol.prefixes import split_prefix
from sidecar.protocol.routes import UNKNOWN_WITHOUT_PROMPT, Kind, Route, locate
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.chores import keep_running
from sidecar.proxy.continuing.proofs import Proofs
from sidecar.proxy.drain import Drain
from sidecar.proxy.exchange import Ending, Exchange, Submission
from sidecar.proxy.inbound.access import Access, check_management
from sidecar.proxy.inbound.body import Bodies
from sidecar.proxy.inbound.guards import Guards
from sidecar.proxy.inbound.identity import Identifier
from sidecar.proxy.inbound.model_access import check_models
from sidecar.proxy.inheritance import Inheritances
from sidecar.proxy.listings import Listings, needs_filter
from sidecar.proxy.open_exchanges import OpenExchanges
from sidecar.proxy.outbound.keepalive import KeepAlive
from sidecar.proxy.outbound.relay import Relay
from sidecar.proxy.outbound.replies import Replies
from sidecar.proxy.plan import Retry
from sidecar.proxy.record import Record, record_of
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.scheduler_driver import Recalled, SchedulerDriver
from sidecar.proxy.sender import Sender
from sidecar.proxy.tickets import ReserveQuotas, Tickets
from sidecar.proxy.upstream.catalog import Catalog
from sidecar.proxy.upstream.client import CutShort, Dropped, Unreachable, Upstream
from sidecar.proxy.upstream.headers import new_via
from sidecar.proxy.upstream.health import Health
from sidecar.proxy.watchdog import Watchdog

_WELL_FORMED_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")


class Proxy:
    def __init__(
        self,
        settings: Settings,
        session: aiohttp.ClientSession,
        driver: SchedulerDriver,
        on_record: Callable[[Record], None],
        reserve_quotas: ReserveQuotas | None = None,
    ) -> None:
        upstream = Upstream(session, settings.upstream.url, settings.upstream.api_key_env, new_via())
        self.settings = settings
        self._clock = driver.clock
        self._on_record = on_record
        self.catalog = Catalog(upstream, driver)
        self.health = Health(upstream, self.catalog, driver)
        self.proofs = Proofs(upstream, self.catalog, driver)
        self._bodies = Bodies()
        self._guards = Guards(self.catalog, self._bodies)
        self._listings = Listings(upstream, self.catalog)
        self.tickets = Tickets(settings, driver, self.catalog, self._guards, reserve_quotas)
        self.exchanges = OpenExchanges(driver, self.tickets)
        self.drain = Drain(self.exchanges, self.tickets, driver.clock)
        self.inheritances = Inheritances()
        self._identifier = Identifier()
        self.access = Access(upstream, driver.clock)
        self._sender = Sender(session, upstream, self.health, driver, self.tickets, self._bodies, self._guards)
        self.replies = Replies(self.tickets, driver.clock)
        self._relay = Relay(self.tickets, self.replies, self.catalog, self.proofs, driver.clock)
        self._watchdog = Watchdog(self.exchanges, driver)

    async def handle(self, http: web.Request) -> web.StreamResponse:
        exchange = await self.identify(http)
        await self.inheritances.restore(exchange)
        unique_id = self.exchanges.add(exchange)
        try:
            with exchange.abort:
                await self.access.check(exchange)
                if exchange.route.names_model:
                    await self._read(exchange)
                check_models(exchange)
                await self._guards.apply(exchange)
                if not self.tickets.is_needed(exchange):
                    return await self._pass_on(exchange)
                submission = await self.tickets.submit(exchange)
                try:
                    return await self._make_attempts(exchange, submission)
                finally:  # unless the relay has done so, at the end of the answer
                    self.tickets.settle(exchange, submission)
        except Refusal as refusal:
            return await self.replies.refuse(exchange, refusal)
        except ConnectionError:  # writing to a client that has left
            return exchange.reply.response or web.Response(status=exchange.reply.ending.status)
        except Exception:
            exchange.reply.ending = Ending(500, Outcome.INTERNAL_ERROR)
            raise
        finally:
            exchange.body = exchange.attempt.question = b""
            exchange.reply.continuation = None
            self.exchanges.remove(unique_id)
            model_exists = bool(exchange.submission and self.catalog.exists(exchange.submission.plan.model))
            if not exchange.is_handed_over:
                self._on_record(record_of(exchange, model_exists, self._clock()))

    async def _read(self, exchange: Exchange) -> None:
        await self._bodies.read(exchange)
        if exchange.route.is_known or exchange.info.work.prompt_bytes:
            exchange.info = self.catalog.offers.as_run(exchange.info)
        else:
            exchange.route, exchange.info = UNKNOWN_WITHOUT_PROMPT, RequestInfo()
            check_management(exchange)

    async def _make_attempts(self, exchange: Exchange, submission: Submission) -> web.StreamResponse:
        """A retry, a pause and a fallback are all one thing: the attempt is given up, and the loop makes another."""
        keep_alive = KeepAlive(exchange, submission, self.replies, self.catalog, self.drain)
        try:
            while True:
                attempt = exchange.attempt = Attempt()
                keep_alive.start()
                try:
                    with exchange.abort:
                        await self.tickets.wait_for_start(exchange, submission)
                        await self._sender.send(exchange, submission)
                        retry = submission.plan.after_answer(attempt, exchange.settings)
                        if not retry:
                            return await self._relay_or_diagnose(exchange, submission)
                except Recalled:  # the scheduler has put it back in the queue itself
                    continue
                except ThinkingWasCut:
                    retry = Retry()
                except Refusal as refusal:
                    retry = submission.plan.after_refusal(attempt, refusal, exchange.settings)
                    if not retry:
                        raise
                finally:
                    attempt.hang_up()
                    self.tickets.stop_recalls(submission)
                await self.tickets.retry(exchange, submission, retry)
        finally:
            keep_alive.stop()

    async def _relay_or_diagnose(self, exchange: Exchange, submission: Submission) -> web.StreamResponse:
        try:
            return await self._relay.relay(exchange)
        except CutShort as error:
            self.tickets.stop_recalls(submission)
            await self._sender.diagnose(exchange, submission, error.message)
            raise

    async def _pass_on(self, exchange: Exchange) -> web.StreamResponse:
        """Whatever does not use this GPU has no ticket, and waits only for a restart."""
        if self.drain.keeps_back(exchange):
            with self._bodies.without_slot(exchange):
                await self.drain.set_aside(exchange)
        try:
            answer = await self._sender.pass_on(exchange)
            if exchange.info.only_unloads:
                self.tickets.model_unloaded(exchange)
            if needs_filter(exchange) and answer.response.status == 200:
                return await self._listings.filtered(exchange, answer)
            return await self._relay.relay(exchange)
        except (Unreachable, Dropped):
            await self.health.poll()
            last_seen = None if self.health.answers else self._listings.last_seen(exchange)
            if last_seen is None:
                raise
            return last_seen
        finally:
            exchange.attempt.hang_up()
            if exchange.route.kind is Kind.MANAGES and exchange.attempt.answer and exchange.attempt.answer.response.ok:
                self.catalog.note_change()

    async def identify(self, http: web.Request, route: Route | None = None) -> Exchange:
        began = self._clock()
        prefix, path = split_prefix(http.rel_url.raw_path)
        query = http.rel_url.raw_query_string
        found, path = locate(http.method, path, bool(query))
        caller = await self._identifier.identify(http, prefix, self.settings)
        if query:
            path = f"{path}?{query}"
        return Exchange(http, route or found, path, prefix, _request_id(http), began, caller, self.settings)

    async def configure(self, settings: Settings) -> None:
        self.settings = settings
        self.tickets.configure(settings)
        await self.exchanges.configure(settings)

    async def do_chores(self) -> None:
        """The work that goes on beside requests, for as long as the proxy serves."""
        chores = (self.health.watch, self.catalog.watch, self._watchdog.watch, self.exchanges.end_pauses_in_time)
        await asyncio.gather(*map(keep_running, chores))


def _request_id(http: web.Request) -> str:
    sent = http.headers.get("X-Request-Id")
    return sent if sent and _WELL_FORMED_ID.fullmatch(sent) else f"{getrandbits(48):012x}"
