"""Sends an attempt, up to its answer's first byte, and tells the scheduler whose fault a failure was."""

from functools import partial

import aiohttp

from sidecar.protocol.fields import Body
from sidecar.protocol.meter import Meter
from sidecar.proxy.exchange import Awaiting, Exchange, Submission
from sidecar.proxy.inbound.body import Bodies, upload
from sidecar.proxy.inbound.guards import Guards
from sidecar.proxy.listings import needs_filter
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.tickets import Tickets
from sidecar.proxy.upstream.client import Answer, Dropped, KeyRefused, OutgoingBody, Unreachable, Upstream
from sidecar.proxy.upstream.headers import Headers, as_fallback, for_stranger, for_upstream
from sidecar.proxy.upstream.health import Health


class _NotCounted(Exception):
    pass


class Sender:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        upstream: Upstream,
        health: Health,
        driver: SchedulerDriver,
        tickets: Tickets,
        bodies: Bodies,
        guards: Guards,
    ) -> None:
        self._session = session
        self._upstream = upstream
        self._health = health
        self._views = driver.views
        self._tickets = tickets
        self._bodies = bodies
        self._guards = guards

    async def send(self, exchange: Exchange, submission: Submission) -> None:
        """Gives the exchange's attempt its answer, or raises a Refusal."""
        attempt = exchange.attempt
        fallback = submission.plan.fallback
        exchange.expect(Awaiting.UPSTREAM)
        try:
            attempt.body = OutgoingBody(await self._body(exchange, submission))
            if fallback and fallback.url:
                await self._send_elsewhere(exchange, fallback.url, fallback.api_key_env)
            else:
                await self._send_here(exchange, submission)
        except KeyRefused:
            attempt.was_turned_back = True
            raise
        except _NotCounted:  # the upstream's error is the attempt's answer
            return

    async def pass_on(self, exchange: Exchange) -> Answer:
        """For a request that needs no ticket. It has one attempt, and a body that was not read goes as it comes."""
        http = exchange.http
        exchange.expect(Awaiting.UPSTREAM)
        unread = upload(exchange) if http.body_exists else None
        body = OutgoingBody(exchange.body) if exchange.route.names_model and http.body_exists else unread
        with self._bodies.without_slot(exchange):
            exchange.attempt.answer = await self._upstream.send(http.method, exchange.path, _headers(exchange), body)
        return exchange.attempt.answer

    async def _body(self, exchange: Exchange, submission: Submission) -> Body:
        continuation = exchange.reply.continuation
        if continuation:
            return await continuation.next_body(partial(self._count_tokens, exchange, submission))
        plan = submission.plan
        body = (
            await self._guards.for_fallback(exchange, plan.fallback.to, plan.model) if plan.fallback else exchange.body
        )
        if not plan.is_elsewhere:
            exchange.attempt.question = body
        return body

    async def _count_tokens(self, exchange: Exchange, submission: Submission, body: bytes) -> int:
        attempt = exchange.attempt
        attempt.body = OutgoingBody(body)
        await self._send_here(exchange, submission)
        assert attempt.answer
        if attempt.answer.response.status != 200:
            raise _NotCounted
        meter = Meter(exchange.route.api, streamed=False)
        meter.feed(await self._upstream.read(attempt.answer))
        attempt.answer = None
        return meter.usage(whole=True, prompt_guess=0, generates=True).prompt_tokens

    async def _send_here(self, exchange: Exchange, submission: Submission) -> None:
        attempt = exchange.attempt
        attempt.began_in_outage = self._views.is_upstream_away()
        try:
            attempt.answer = await self._upstream.send("POST", exchange.path, _headers(exchange), attempt.body)
        except Unreachable as error:
            self._tickets.failed(submission, error.message, is_away=True)
            raise
        except Dropped as error:
            attempt.was_spare = self._views.is_waiting(submission.ticket)
            await self.diagnose(exchange, submission, error.message)
            attempt.was_turned_back = attempt.was_spare or (attempt.began_in_outage and attempt.found_outage)
            raise
        status = attempt.answer.response.status
        if status in exchange.settings.upstream.retry_on:
            await self.diagnose(exchange, submission, f"the upstream at {self._upstream.url} answers {status}")

    async def _send_elsewhere(self, exchange: Exchange, url: str, key_variable: str | None) -> None:
        attempt = exchange.attempt
        stranger = Upstream(self._session, url, key_variable, as_fallback(self._upstream.via), is_stranger=True)
        headers = for_stranger(exchange.http.headers)
        try:
            with self._bodies.without_slot(exchange):
                attempt.answer = await stranger.send("POST", exchange.path, headers, attempt.body)
        except Dropped:  # as when it is away behind a tunnel, which cannot be told from here
            attempt.was_turned_back = True
            raise

    async def diagnose(self, exchange: Exchange, submission: Submission, cause: str) -> None:
        """Behind a tunnel or a container's port, an upstream that is away still accepts connections.

        If it cannot list its models either, the failure is neither this request's nor its model's.
        """
        await self._health.poll()
        is_away = not self._health.answers
        exchange.attempt.found_outage = is_away
        self._tickets.failed(submission, cause if is_away else f"for {submission.plan.model}, {cause}", is_away)


def _headers(exchange: Exchange) -> Headers:
    headers = for_upstream(exchange.http.headers, keys_are_ours=exchange.settings.auth.reads_keys)
    if exchange.was_decompressed:
        headers.popall("Content-Encoding")
    if needs_filter(exchange):  # its answer has to be read
        headers.popall("Accept-Encoding", None)
    return headers
