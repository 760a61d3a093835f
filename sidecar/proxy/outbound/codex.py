"""Codex reads the Responses API differently from the SDKs."""

from sidecar.protocol import clients
from sidecar.protocol.apis import OPENAI_RESPONSES, encode, responses_error
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Refusal


def is_reading(exchange: Exchange) -> bool:
    return exchange.route.api is OPENAI_RESPONSES and clients.is_codex(exchange.http.headers)


def error_record(exchange: Exchange, refusal: Refusal) -> bytes:
    """Codex skips an `error` event, and would report only the broken connection. The SDKs do not raise on this one."""
    usual = responses_error(refusal.status, refusal.details, exchange.id)
    error = usual["error"] | {"code": usual["code"]}
    event = {"type": "response.failed", "response": {"status": "failed", "error": error}}
    return b"event: response.failed\ndata: " + encode(event) + OPENAI_RESPONSES.separator
