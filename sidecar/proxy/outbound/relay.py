"""Passes the upstream's answer to the client as it comes. The GPU never waits for a client that reads slowly."""

from collections.abc import Callable
from math import inf
from typing import cast

from aiohttp import ClientError, web
from aiohttp.http import StreamWriter

from sidecar.protocol.continuing.transcript import DIALECTS, MOST_BYTES, Garbled
from sidecar.protocol.meter import Meter
from sidecar.proxy.continuing.continuation import Continuation
from sidecar.proxy.continuing.proofs import Proofs
from sidecar.proxy.exchange import Awaiting, Ending, Exchange, Reply, Submission
from sidecar.proxy.outbound.replies import LateError, Replies
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.tickets import Tickets
from sidecar.proxy.upstream.catalog import Catalog
from sidecar.proxy.upstream.client import Answer, CutShort, next_chunk

_MOST_ERROR_BYTES = 1 << 20  # one may quote the prompt
_GARBLED = "the upstream went on with records that cannot be read; see its log, and try again"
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
            raise LateError(upstream.status, await answer.beginning(_MOST_ERROR_BYTES))

        api = exchange.route.api
        stream_api = None if is_compressed else api.streamed_as(upstream.headers.get("Content-Type", ""))
        is_stream = stream_api is not None
        reply.is_stream |= is_stream
        if submission and upstream.status == 200 and not reply.meter:
            reply.meter = Meter(stream_api or api, is_stream)
            can_grow = is_stream and upstream.content_length is None
            reply.continuation = self._continuation(exchange, submission) if can_grow else None
        exchange.body = exchange.attempt.question = b""  # only a continuation can need it

        has_all_come = upstream.content.at_eof() and upstream.content_length and answer.first_chunk
        if has_all_come and not is_stream and not reply.response:
            _metered(reply, [answer.first_chunk])
            self._finish(exchange, upstream.status, is_whole=True)
            return self._replies.whole(exchange, answer)
        if submission:
            submission.plan.commit()
            self._tickets.answered(submission)
        try:
            return await self._relay_chunks(exchange, answer)
        except Garbled:
            raise Refusal(502, Outcome.UPSTREAM_FAILED, _GARBLED) from None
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
        chunks = _for_client(reply, answer.first_chunk)
        while not content.at_eof():
            for chunk in chunks:
                await writer.write(chunk, drain=False)
            if connection.writing_paused:
                await self._bear_with_slow_client(exchange, writer)
            exchange.expect(Awaiting.UPSTREAM)
            try:
                chunks = _for_client(reply, await next_chunk(answer.response))
            except ClientError:
                raise self._cut_short(exchange) from None
            heard_at = clock()
        await self._end(exchange, response, chunks)
        return response

    async def _end(self, exchange: Exchange, response: web.StreamResponse, chunks: list[bytes]) -> None:
        """On its OpenAI and Anthropic routes, Ollama swallows an error and ends the stream as if all were well."""
        reply = exchange.reply
        meter = reply.meter
        writer = cast(StreamWriter, exchange.http.writer)
        if meter and meter.is_cut_short and self._can_continue(exchange):
            await _write(writer, chunks)
            raise self._cut_short(exchange)
        if reply.continuation:
            chunks += _metered(reply, reply.continuation.transcript.close())
        is_whole = not (meter and meter.is_cut_short)
        self._finish(exchange, response.status, is_whole)
        exchange.expect(Awaiting.READER)
        if meter and not is_whole and not meter.ends_with_error:
            await _write(writer, chunks)
            await writer.drain()
            raise Refusal(502, Outcome.UPSTREAM_FAILED, _CUT_SHORT)
        await _write(writer, chunks[:-1])
        await response.write_eof(chunks[-1] if chunks else b"")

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
            refusal.details = continuation.transcript.held_error or refusal.details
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


def _for_client(reply: Reply, chunk: bytes) -> list[bytes]:
    return _metered(reply, reply.continuation.transcript.pass_on(chunk) if reply.continuation else [chunk])


def _metered(reply: Reply, chunks: list[bytes]) -> list[bytes]:
    if reply.meter:
        for chunk in chunks:
            reply.meter.feed(chunk)
    return chunks


async def _write(writer: StreamWriter, chunks: list[bytes]) -> None:
    for chunk in chunks:
        await writer.write(chunk, drain=False)
