"""Writes to the client: the upstream's answer as it comes, or a refusal."""

import time
from collections.abc import Callable

from aiohttp import ClientError, HttpVersion11, web

from sidecar.protocol.apis import error_message
from sidecar.protocol.meter import Meter
from sidecar.proxy import headers
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.refusal import Refusal
from sidecar.proxy.upstream import Answer

_CUT_SHORT = "the upstream stopped before its answer was complete; see its log, and try again"


class Relayed(Refusal):
    """The upstream's own error, too late for a status. Its words may quote the prompt, so they are not logged."""

    def __init__(self, answer: Answer) -> None:
        status = answer.response.status
        super().__init__(status, "upstream_error", f"the upstream answered {status}")
        self.words = error_message(answer.first_chunk) or self.message


async def begin(exchange: Exchange, status: int, reason: str | None, fields: headers.Headers) -> web.StreamResponse:
    response = exchange.response = web.StreamResponse(status=status, reason=reason, headers=fields)
    if exchange.request.version < HttpVersion11:  # there, only the close marks the end
        response.force_close()
    await response.prepare(exchange.request)
    return response


async def relay(exchange: Exchange, answer: Answer, on_end: Callable[[Exchange, bool], None]) -> web.StreamResponse:
    """Pass the answer on. `on_end` is called as soon as the upstream is done, however slow the client is."""
    upstream, chunk = answer
    content, api, response = upstream.content, exchange.route.api, exchange.response
    is_compressed = "Content-Encoding" in upstream.headers
    if response and (upstream.status != 200 or is_compressed):
        raise Relayed(answer)
    is_stream = upstream.headers.get("Content-Type", "").startswith(api.stream_type) and not is_compressed
    exchange.is_stream |= is_stream
    meter = exchange.meter = Meter(api, is_stream) if exchange.ticket and upstream.status == 200 else None
    outcome = "ok" if upstream.status < 400 else "upstream_error"

    if not response:
        fields = headers.for_client(exchange, headers.end_to_end(upstream.headers), time.monotonic())
        if content.at_eof() and upstream.content_length and chunk and not is_stream:  # one write will do
            if meter:
                meter.feed(chunk)
            on_end(exchange, True)
            exchange.status, exchange.outcome = upstream.status, outcome
            return web.Response(status=upstream.status, reason=upstream.reason, headers=fields, body=chunk)
        response = await begin(exchange, upstream.status, upstream.reason, fields)

    while chunk:
        if meter:
            meter.feed(chunk)
        if content.at_eof():
            break
        exchange.expect(Awaiting.READER)
        await response.write(chunk)
        exchange.expect(Awaiting.UPSTREAM)
        try:
            chunk = await content.readany()
        except ClientError:
            raise Refusal(502, "upstream_failed", _CUT_SHORT) from None

    # On its OpenAI and Anthropic routes, Ollama swallows an error and ends the stream as if all were well.
    whole = not (meter and is_stream) or meter.has_ended
    on_end(exchange, whole)
    exchange.expect(Awaiting.READER)
    if not whole and meter and not meter.ends_with_error:
        await response.write(chunk)
        raise Refusal(502, "upstream_failed", _CUT_SHORT)
    # Before the last write: a client that has seen the closing record may have hung up already.
    exchange.status, exchange.outcome = upstream.status, outcome if whole else "upstream_error"
    await response.write_eof(chunk)
    return response


async def refuse(exchange: Exchange, refusal: Refusal) -> web.StreamResponse:
    exchange.status, exchange.outcome, exchange.detail = refusal.status, refusal.outcome, refusal.message
    api, transport = exchange.route.api, exchange.request.transport
    words = refusal.words if isinstance(refusal, Relayed) else refusal.message
    if not (response := exchange.response):
        fields = headers.for_client(exchange, headers.for_refusal(exchange, refusal), time.monotonic())
        return web.Response(
            status=refusal.status, headers=fields, body=api.error_body(refusal.status, words, exchange.id)
        )

    # The status has gone out. Say what happened in the stream, then break it, so that it cannot pass for whole.
    if transport and not transport.is_closing():
        if transport.get_write_buffer_size():  # nobody is reading
            transport.abort()
            return response
        if exchange.is_stream:
            fresh_line = b"" if not exchange.meter or exchange.meter.is_between_records else api.separator
            await response.write(fresh_line + api.error_record(refusal.status, words, exchange.id))
        transport.close()
    return response
