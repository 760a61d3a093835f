"""Passes the upstream's answer to the client as it comes. The GPU never waits for a client that reads slowly."""

from collections.abc import Callable
from math import inf
from typing import cast

from aiohttp import ClientError, web
from aiohttp.http import StreamWriter

from sidecar.protocol.continuing.transcript import DIALECTS, MOST_BYTES
from sidecar.protocol.meter import Meter
from sidecar.proxy.continuing.continuation import Continuation
from sidecar.proxy.continuing.proofs import Proofs
from sidecar.proxy.exchange import Awaiting, Ending, Exchange, Submission
from sidecar.proxy.outbound.replies import LateError, Replies
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.tickets import Tickets
from sidecar.proxy.upstream.catalog import Catalog
from sidecar.proxy.upstream.client import Answer, CutShort

_CUT_SHORT = "the upstream stopped before its answer was complete; see its log, and try again"


class Relay:
    def __init__(
        self, tickets: Tickets, replies: Replies, catalog: Catalog, proofs: Proofs, clock: Callable[[], float]
    ) -> None:
        self._tickets = tickets
        self._replies = replies
        self._catalog = catalog
        self._proofs = proofs
        self._clock = clock
        self._read_ahead: dict[Exchange, int] = {}  # bytes of streams that their clients have yet to take

    async def relay(self, exchange: Exchange) -> web.StreamResponse:
        """Pass on the answer of the exchange's attempt. Its ticket is settled as soon as the upstream is done."""
        reply = exchange.reply
        submission = exchange.submission
        answer = exchange.attempt.answer
        assert answer
        upstream = answer.response
        exchange.attempt.is_relayed = True
        is_compressed = "Content-Encoding" in upstream.headers
        if reply.response and (upstream.status != 200 or is_compressed):
            raise LateError(answer)

        api = exchange.route.api
        stream_api = None if is_compressed else api.streamed_as(upstream.headers.get("Content-Type", ""))
        is_stream = stream_api is not None
        reply.is_stream |= is_stream
        if submission and upstream.status == 200 and not reply.meter:
            reply.meter = Meter(stream_api or api, is_stream)
            reply.continuation = self._continuation(exchange, submission) if is_stream else None
        exchange.body = exchange.attempt.question = b""  # only a continuation can need it

        has_all_come = upstream.content.at_eof() and upstream.content_length and answer.first_chunk
        if has_all_come and not is_stream and not reply.response:
            _for_client(exchange, answer.first_chunk)
            self._finish(exchange, upstream.status, is_whole=True)
            return self._replies.whole(exchange, answer)
        if submission:
            submission.plan.commit()
            self._tickets.answered(submission)
        try:
            return await self._relay_chunks(exchange, answer)
        except BaseException:
            if is_stream and reply.meter and reply.meter.has_ended:  # some clients hang up right there
                self._finish(exchange, upstream.status, is_whole=True)
            raise
        finally:
            self._read_ahead.pop(exchange, None)

    def _continuation(self, exchange: Exchange, submission: Submission) -> Continuation | None:
        """Only the quick reasons against one are looked for here. The others wait until it is needed."""
        info = exchange.info
        model = submission.plan.model
        if not exchange.settings.queue.preempt or submission.plan.is_elsewhere or exchange.route.name not in DIALECTS:
            return None
        if not info.is_plain or info.unloads or info.only_loads or len(exchange.body) > MOST_BYTES:
            return None
        proof = self._proofs.of(model)
        if not proof:
            self._proofs.seek(model, submission.options)
        elif not proof.without_thinking:
            return None
        return Continuation(exchange.route, exchange.attempt.question, info, model, self._catalog, self._proofs)

    async def _relay_chunks(self, exchange: Exchange, answer: Answer) -> web.StreamResponse:
        reply = exchange.reply
        response = reply.response or await self._replies.begin(exchange, answer)
        writer = cast(StreamWriter, exchange.http.writer)
        connection = exchange.http.protocol
        content = answer.response.content
        clock = self._clock
        heard_at = clock()
        if reply.continuation and exchange.submission:
            self._tickets.offer_pause(
                exchange.submission, lambda: clock() - heard_at if self._can_pause(exchange) else inf
            )
        chunk = _for_client(exchange, answer.first_chunk)
        while not content.at_eof():
            await writer.write(chunk, drain=False)
            if connection.writing_paused:
                await self._bear_with_slow_client(exchange, writer)
            exchange.expect(Awaiting.UPSTREAM)
            try:
                chunk = _for_client(exchange, await content.readany())
            except ClientError:
                raise self._cut_short(exchange) from None
            heard_at = clock()

        # On its OpenAI and Anthropic routes, Ollama swallows an error and ends the stream as if all were well.
        is_cut_short = bool(reply.meter and reply.meter.is_cut_short)
        if is_cut_short and self._can_continue(exchange):
            await writer.write(chunk, drain=False)
            raise self._cut_short(exchange)
        if reply.continuation and reply.meter:
            held = reply.continuation.transcript.close()
            reply.meter.feed(held)
            chunk += held
            is_cut_short = reply.meter.is_cut_short
        self._finish(exchange, answer.response.status, is_whole=not is_cut_short)
        exchange.expect(Awaiting.READER)
        if is_cut_short and reply.meter and not reply.meter.ends_with_error:
            await response.write(chunk)
            raise Refusal(502, Outcome.UPSTREAM_FAILED, _CUT_SHORT)
        await response.write_eof(chunk)
        return response

    def _can_pause(self, exchange: Exchange) -> bool:
        """Not while it waits for its client: aiohttp cannot wait for that again, once that has been cancelled."""
        return exchange.awaiting is not Awaiting.READER and self._can_continue(exchange)

    def _can_continue(self, exchange: Exchange) -> bool:
        continuation = exchange.reply.continuation
        if not continuation or not exchange.submission or not exchange.settings.queue.preempt:
            return False
        return continuation.is_possible(self._tickets.context(exchange.submission))

    def _cut_short(self, exchange: Exchange) -> Refusal:
        continuation = exchange.reply.continuation
        kind = CutShort if self._can_continue(exchange) else Refusal
        refusal = kind(502, Outcome.UPSTREAM_FAILED, _CUT_SHORT)
        if continuation:
            refusal.words = continuation.transcript.held_error or _CUT_SHORT
        return refusal

    async def _bear_with_slow_client(self, exchange: Exchange, writer: StreamWriter) -> None:
        """A stream is read on into memory, within `queue.maxBytes`. Any other answer was complete at its first byte."""
        if exchange.submission and exchange.info.streams:
            self._read_ahead[exchange] = exchange.unsent_bytes
            if sum(self._read_ahead.values()) <= exchange.settings.queue.max_bytes:
                return
        elif exchange.submission:
            self._tickets.free_slot(exchange.submission)
        exchange.expect(Awaiting.READER)
        await writer.drain()
        self._read_ahead.pop(exchange, None)

    def _finish(self, exchange: Exchange, status: int, is_whole: bool) -> None:
        """Due before the last write: a client that has seen the closing record may have hung up already."""
        exchange.attempt.is_whole = is_whole
        exchange.reply.ending = Ending(status, Outcome.OK if is_whole and status < 400 else Outcome.UPSTREAM_ERROR)
        if exchange.submission:
            self._tickets.settle(exchange, exchange.submission)


def _for_client(exchange: Exchange, chunk: bytes) -> bytes:
    reply = exchange.reply
    if reply.continuation:
        chunk = reply.continuation.transcript.pass_on(chunk)
    if reply.meter:
        reply.meter.feed(chunk)
    return chunk
