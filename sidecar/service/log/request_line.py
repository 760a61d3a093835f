"""The line that each request leaves in the log: its fields, and the same as a sentence."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import structlog

from sidecar.protocol.text import Json
from sidecar.proxy.record import QueueRecord, Record
from sidecar.proxy.refusal import Outcome

log = structlog.get_logger()

EVENT = "request"
_CAUSES = {  # in the order of Wait's fields, and then the load
    "wait_own_limit_ms": "own limit",
    "wait_own_requests_ms": "own requests",
    "wait_others_ms": "other callers",
    "wait_upstream_ms": "upstream",
    "wait_operator_ms": "operator's pause",
    "wait_load_ms": "model load",
}
_NOTES = {
    "waited_for": "mostly behind",
    "unloaded_by": "the model was unloaded by",
    "fallback_from": "instead of",
    "fallback_url": "at",
    "guarded": "a guard changed",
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
    if record.path:
        fields["path"] = record.path
    if record.model:
        fields["model"] = record.model
    if record.unloads:
        fields["unloaded"] = True
    if record.guarded:
        fields["guarded"] = "; ".join(record.guarded)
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
    sums = [round(seconds * 1000) for seconds in accumulate(wait, initial=0.0)]
    fields["wait_ms"] = sums[-1]
    for name, (before, after) in zip(_CAUSES, pairwise(sums), strict=False):
        fields[name] = after - before
    fields["wait_load_ms"] = round(queue.ticket.load_seconds * 1000)
    if queue.ticket.waited_for and fields["wait_others_ms"] >= _NOTICEABLE_MS:
        fields["waited_for"] = queue.ticket.waited_for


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
    if queue.fallback_url:
        fields["fallback_url"] = queue.fallback_url
    if queue.retries:
        fields["retries"] = queue.retries
    if ticket.interruptions:
        fields["interruptions"] = ticket.interruptions
    if ticket.was_continued:
        fields["continued"] = True
    if ticket.interruptions or ticket.wasted_seconds * 1000 >= _NOTICEABLE_MS:
        fields["wasted_ms"] = round(ticket.wasted_seconds * 1000)


def sentence(fields: Mapping[str, Any]) -> str:
    route = fields.get("path") or fields["route"]
    parts = [f"{fields['status']} {fields['caller']} {fields.get('model') or fields['method']} {route}"]
    if fields.get("priority", "normal") != "normal":
        parts.append(fields["priority"])
    if fields["outcome"] != Outcome.OK:
        parts.append(fields["outcome"].replace("_", " "))
    if "prompt_tokens" in fields:
        about = "about " if fields["tokens_estimated"] else ""
        took = "" if "fallback_url" in fields else f" in {_time(fields['gpu_ms'])}"
        parts.append(f"{about}{fields['prompt_tokens']}+{fields['output_tokens']} tokens{took}")
    if "wait_ms" in fields:
        causes = [f"{cause} {_time(fields[name])}" for name, cause in _CAUSES.items() if fields[name] >= _NOTICEABLE_MS]
        waited = _time(fields["wait_ms"] + fields["wait_load_ms"])
        parts.append(f"waited {waited} ({', '.join(causes)})" if causes else "no wait")
    parts += [f"{label} {fields[name]}" for name, label in _NOTES.items() if name in fields]
    if "unloaded" in fields:
        parts.append("unloaded the model")
    if "continued" in fields:
        parts.append("continued from the text so far")
    if "wasted_ms" in fields:
        parts.append(f"{_time(fields['wasted_ms'])} thrown away")
    detail = f": {fields['detail']}" if "detail" in fields else ""
    return f"{', '.join(parts)}{detail} [{fields['id']}]"


def _time(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"
