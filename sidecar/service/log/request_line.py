"""The line that each request leaves in the log: its fields, and the same as a sentence."""

from collections.abc import Mapping
from typing import Any

import structlog

from sidecar.protocol.text import Json
from sidecar.proxy.record import QueueRecord, Record
from sidecar.proxy.refusal import Outcome

log = structlog.get_logger()

EVENT = "request"
_CAUSES = {
    "wait_own_limit_ms": "own limit",
    "wait_own_requests_ms": "own requests",
    "wait_others_ms": "other callers",
    "wait_upstream_ms": "upstream",
    "wait_load_ms": "model load",
}
_NOTES = {
    "unloaded_by": "the model was unloaded by",
    "fallback_from": "instead of",
    "reloaded": "forced a reload:",
    "retries": "retries:",
    "interruptions": "interrupted:",
}
_NOTICEABLE_MS = 10


def log_request(record: Record) -> None:
    fields: Json = {
        "id": record.id,
        "caller": record.caller,
        "source": record.source,
        "method": record.method,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "total_ms": round(record.seconds * 1000),
    }
    if record.queue:
        _add_waits(fields, record.queue)
        _add_run(fields, record.queue)
    if record.detail:
        fields["detail"] = record.detail
    # An upstream's 404 is how clients ask whether it has a model or a blob.
    is_not_found = record.outcome is Outcome.UPSTREAM_ERROR and record.status == 404
    if is_not_found or record.outcome in (Outcome.OK, Outcome.CLIENT_LEFT):
        log.info(EVENT, **fields)
    else:
        log.warning(EVENT, **fields)


def _add_waits(fields: Json, queue: QueueRecord) -> None:
    wait = queue.ticket.wait
    fields["model"] = queue.model
    fields["priority"] = queue.priority
    fields["depth"] = queue.ticket.depth
    if queue.ticket.forecast is not None:
        fields["forecast_ms"] = round(queue.ticket.forecast * 1000)
    # Sums are rounded, not the parts, so that the parts add up to the whole.
    up_to_own_limit = round(wait.own_limit * 1000)
    up_to_own_requests = round((wait.own_limit + wait.own_requests) * 1000)
    up_to_others = round((wait.own_limit + wait.own_requests + wait.other_callers) * 1000)
    fields["wait_ms"] = round(wait.total * 1000)
    fields["wait_own_limit_ms"] = up_to_own_limit
    fields["wait_own_requests_ms"] = up_to_own_requests - up_to_own_limit
    fields["wait_others_ms"] = up_to_others - up_to_own_requests
    fields["wait_upstream_ms"] = fields["wait_ms"] - up_to_others
    fields["wait_load_ms"] = round(queue.ticket.load_seconds * 1000)


def _add_run(fields: Json, queue: QueueRecord) -> None:
    ticket = queue.ticket
    if queue.usage:
        fields["prompt_tokens"] = queue.usage.prompt_tokens
        fields["output_tokens"] = queue.usage.output_tokens
        fields["tokens_estimated"] = queue.usage.estimated
        fields["gpu_ms"] = round(ticket.gpu_seconds * 1000)
    if ticket.evicted:
        fields["reloaded"] = queue.runner
    if queue.load_payer:
        fields["unloaded_by"] = queue.load_payer
    if queue.fallback_from:
        fields["fallback_from"] = queue.fallback_from
    if queue.retries:
        fields["retries"] = queue.retries
    if ticket.interruptions:
        fields["interruptions"] = ticket.interruptions
    if ticket.was_continued:
        fields["continued"] = True
    if ticket.interruptions or ticket.wasted_seconds * 1000 >= _NOTICEABLE_MS:
        fields["wasted_ms"] = round(ticket.wasted_seconds * 1000)


def sentence(fields: Mapping[str, Any]) -> str:
    parts = [f"{fields['status']} {fields['caller']} {fields.get('model') or fields['method']} {fields['route']}"]
    if fields["outcome"] != Outcome.OK:
        parts.append(fields["outcome"].replace("_", " "))
    if "prompt_tokens" in fields:
        about = "about " if fields["tokens_estimated"] else ""
        parts.append(f"{about}{fields['prompt_tokens']}+{fields['output_tokens']} tokens in {_time(fields['gpu_ms'])}")
    if "wait_ms" in fields:
        causes = [f"{cause} {_time(fields[name])}" for name, cause in _CAUSES.items() if fields[name] >= _NOTICEABLE_MS]
        waited = _time(fields["wait_ms"] + fields["wait_load_ms"])
        parts.append(f"waited {waited} ({', '.join(causes)})" if causes else "no wait")
    parts += [f"{label} {fields[name]}" for name, label in _NOTES.items() if name in fields]
    if "continued" in fields:
        parts.append("continued from the text so far")
    if "wasted_ms" in fields:
        parts.append(f"{_time(fields['wasted_ms'])} thrown away")
    detail = f": {fields['detail']}" if "detail" in fields else ""
    return f"{', '.join(parts)}{detail} [{fields['id']}]"


def _time(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"
