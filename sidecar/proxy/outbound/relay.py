"""Passes the upstream's answer to the client as it comes. The GPU never waits for a client that reads slowly."""

from typing import cast

from aiohttp import ClientError, web
from aiohttp.http import StreamWriter

from sidecar.protocol.meter import Meter
from sidecar.proxy.exchange import Awaiting, Ending, Exchange
from sidecar.proxy.outbound.replies import LateError, Replies
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.tickets import Tickets
from sidecar.proxy.upstream.client import Answer


class Relay:
    def __init__(self, tickets: Tickets, replies: Replies) -> None:
        self._tickets = tickets
        self._replies = replies
        self._read_ahead: dict[Exchange, int] = {}  # bytes of streams that their clients have yet to take

    async def relay(self, exchange: Exchange) -> web.StreamResponse:
        """Pass on the answer of the exchange's attempt. Its ticket is settled as soon as the upstream is done."""
        attempt = exchange.attempt
        answer = attempt.answer
        assert answer
        upstream = answer.response
        attempt.is_relayed = True
        exchange.body = b""  # no other attempt can need it
        is_compressed = "Content-Encoding" in upstream.headers
        if exchange.reply.response and (upstream.status != 200 or is_compressed):
            raise LateError(answer)

        api = exchange.route.api
        is_stream = upstream.headers.get("Content-Type", "").startswith(api.stream_type) and not is_compressed
        exchange.reply.is_stream |= is_stream
        if exchange.submission and upstream.status == 200:
            attempt.meter = Meter(api, is_stream)
            attempt.meter.feed(answer.first_chunk)

        has_all_come = upstream.content.at_eof() and upstream.content_length and answer.first_chunk
        if has_all_come and not is_stream and not exchange.reply.response:
            self._finish(exchange, upstream.status, is_whole=True)
            return self._replies.whole(exchange, answer)
        if exchange.submission:
            self._tickets.answered(exchange.submission)
        try:
            return await self._relay_chunks(exchange, answer, is_stream)
        except BaseException:
            if is_stream and attempt.meter and attempt.meter.has_ended:  # some clients hang up right there
                self._finish(exchange, upstream.status, is_whole=True)
            raise
        finally:
            self._read_ahead.pop(exchange, None)

    async def _relay_chunks(self, exchange: Exchange, answer: Answer, is_stream: bool) -> web.StreamResponse:
        response = exchange.reply.response or await self._replies.begin(exchange, answer)
        writer = cast(StreamWriter, exchange.http.writer)
        connection = exchange.http.protocol
        content = answer.response.content
        meter = exchange.attempt.meter
        chunk = answer.first_chunk
        while chunk and not content.at_eof():
            await writer.write(chunk, drain=False)
            if connection.writing_paused:
                await self._bear_with_slow_client(exchange, writer)
            exchange.expect(Awaiting.UPSTREAM)
            try:
                chunk = await content.readany()
            except ClientError:
                raise _cut_short() from None
            if meter:
                meter.feed(chunk)

        # On its OpenAI and Anthropic routes, Ollama swallows an error and ends the stream as if all were well.
        is_cut_short = bool(is_stream and meter and not meter.has_ended)
        self._finish(exchange, answer.response.status, is_whole=not is_cut_short)
        exchange.expect(Awaiting.READER)
        if is_cut_short and meter and not meter.ends_with_error:
            await response.write(chunk)
            raise _cut_short()
        await response.write_eof(chunk)
        return response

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


def _cut_short() -> Refusal:
    message = "the upstream stopped before its answer was complete; see its log, and try again"
    return Refusal(502, Outcome.UPSTREAM_FAILED, message)
