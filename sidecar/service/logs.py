"""What goes into the log. Prompts, answers and keys never do."""

import logging
import time
import traceback
from typing import Any

import structlog
from aiohttp.http import HttpProcessingError
from structlog.typing import EventDict

from sidecar.proxy.exchange import Record
from sidecar.service.log_writer import LogWriter

log = structlog.get_logger()

_ROUTINE = ("ok", "client_left")


def start() -> LogWriter:
    writer = LogWriter()
    structlog.configure(processors=[_stamp], logger_factory=lambda: writer, cache_logger_on_first_use=True)
    logging.basicConfig(handlers=[_LibraryLogs()], level=logging.WARNING, force=True)
    return writer


def _stamp(logger: object, level: str, event: EventDict) -> tuple[tuple[Any, ...], dict[str, Any]]:
    event["level"], event["timestamp"] = level, time.time()
    return (event,), {}


class _LibraryLogs(logging.Handler):
    """aiohttp's messages and exceptions quote what it was sent, so only their kind and place are kept."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            log.warning("refused a request that is not valid HTTP or has oversized headers", kind=type(error).__name__)
        elif error:
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("internal error", kind=type(error).__name__, traceback=frames)
        else:
            log.warning(str(record.msg).partition("\n")[0], logger=record.name)


def request(record: Record) -> None:
    fields: dict[str, Any] = {
        "id": record.id,
        "caller": record.caller,
        "source": record.source,
        "method": record.method,
        "route": record.route,
        "status": record.status,
        "outcome": record.outcome,
        "total_ms": round(record.seconds * 1000),
    }
    if record.queued:
        fields["model"], fields["priority"], fields["depth"] = record.model, record.priority, record.depth
        fields["forecast_ms"] = round(record.forecast * 1000)
        fields["wait_ms"] = wait = round(record.wait * 1000)
        fields["wait_own_limit_ms"] = own = round(record.own_limit_wait * 1000)
        fields["wait_others_ms"] = wait - own
        fields["wait_load_ms"] = round(record.load_wait * 1000)
        if record.ran:
            report = record.report
            fields["prompt_tokens"], fields["output_tokens"] = report.prompt_tokens, report.output_tokens
            fields["tokens_estimated"], fields["gpu_ms"] = report.estimated, round(record.gpu_seconds * 1000)
        if record.reloaded:
            fields["reloaded"] = record.runner
        if record.fallback_from:
            fields["fallback_from"] = record.fallback_from
        if record.retries:
            fields["retries"] = record.retries
        if record.interruptions:
            fields["interruptions"], fields["wasted_ms"] = (record.interruptions, round(record.wasted_seconds * 1000))
    if record.detail:
        fields["detail"] = record.detail
    # An upstream's 404 is how clients ask whether it has a model or a blob.
    is_routine = record.outcome in _ROUTINE or (record.outcome == "upstream_error" and record.status == 404)
    (log.info if is_routine else log.warning)("request", **fields)
