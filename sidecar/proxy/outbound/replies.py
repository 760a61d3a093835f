"""Begins the reply to a client, or refuses it."""

from collections.abc import Callable

from aiohttp import HttpVersion11, web

from sidecar.protocol.apis import error_details
from sidecar.proxy.exchange import Ending, Exchange, Submission
from sidecar.proxy.outbound import codex, headers
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.tickets import Tickets
from sidecar.proxy.upstream.client import Answer
from sidecar.proxy.upstream.headers import Headers, end_to_end


class LateError(Refusal):
    """The upstream's own error, too late for a status. Its words may quote the prompt, so they are not logged."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status, Outcome.UPSTREAM_ERROR, f"the upstream answered {status}")
        self.details = error_details(body) or self.details


class Replies:
    def __init__(self, tickets: Tickets, clock: Callable[[], float]) -> None:
        self._tickets = tickets
        self._clock = clock

    def whole(self, exchange: Exchange, answer: Answer) -> web.Response:
        """For an answer that is all in its first chunk, one write will do."""
        upstream = answer.response
        fields = self._completed(end_to_end(upstream.headers), exchange)
        return web.Response(status=upstream.status, reason=upstream.reason, headers=fields, body=answer.first_chunk)

    async def begin(self, exchange: Exchange, answer: Answer) -> web.StreamResponse:
        upstream = answer.response
        fields = self._completed(end_to_end(upstream.headers), exchange)
        return await send_headers(
            exchange, web.StreamResponse(status=upstream.status, reason=upstream.reason, headers=fields)
        )

    async def begin_early(self, exchange: Exchange, submission: Submission) -> None:
        """A stream's headers, before there is an answer."""
        fields = self._completed(headers.own(exchange, exchange.route.api.stream_type), exchange)
        remaining = self._tickets.forecast(submission)
        if remaining is not None:
            fields["X-Queue-Remaining-Ms"] = str(round(remaining * 1000))
        fields.popall("X-Fallback-Model", None)  # which model will answer is not yet certain
        exchange.reply.is_stream = True
        await send_headers(exchange, web.StreamResponse(headers=fields))

    async def refuse(self, exchange: Exchange, refusal: Refusal) -> web.StreamResponse:
        reply = exchange.reply
        reply.ending = Ending(refusal.status, refusal.outcome, refusal.message)
        api = exchange.route.api
        if not reply.response:
            fields = self._completed(headers.for_refusal(exchange, refusal), exchange)
            body = api.error_body(refusal.status, refusal.details, exchange.id)
            return web.Response(status=refusal.status, headers=fields, body=body)

        # The status has gone out. Say what happened in the stream, then break it, so that it cannot pass for whole.
        transport = exchange.http.transport
        if not transport or transport.is_closing():
            return reply.response
        if exchange.unsent_bytes:  # nobody is reading
            transport.abort()
            return reply.response
        if reply.is_stream:
            meter = reply.meter
            api = meter.api if meter else api
            fresh_line = api.separator if meter and not meter.is_between_records else b""
            if codex.is_reading(exchange):
                record = codex.error_record(exchange, refusal)
            else:
                record = api.error_record(refusal.status, refusal.details, exchange.id)
            await reply.response.write(fresh_line + record)
        transport.close()
        return reply.response

    def _completed(self, fields: Headers, exchange: Exchange) -> Headers:
        headers.add_general(fields, exchange)
        submission = exchange.submission
        if submission:
            headers.add_queue(fields, exchange, self._tickets.view(submission), self._clock())
            if submission.plan.fallback:
                fields["X-Fallback-Model"] = submission.plan.model
        return fields


async def send_headers(exchange: Exchange, response: web.StreamResponse) -> web.StreamResponse:
    exchange.reply.response = response
    if exchange.http.version < HttpVersion11:  # there, only the close marks the end
        response.force_close()
    await response.prepare(exchange.http)
    return response
