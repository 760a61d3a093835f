"""Sends structlog's events, and those of libraries, to the writer."""

import logging

import structlog
from aiohttp.http import HttpProcessingError

from sidecar.proxy.chores import log_fault
from sidecar.service.log.writer import LogWriter

log = structlog.get_logger()


def start_logging() -> LogWriter:
    writer = LogWriter()
    # With no renderer among the processors, structlog hands the event itself on. The writer's thread renders it.
    structlog.configure(processors=writer.stampers, logger_factory=lambda: writer, cache_logger_on_first_use=True)
    logging.basicConfig(handlers=[_LibraryLogs()], level=logging.WARNING, force=True)
    return writer


class _LibraryLogs(logging.Handler):
    """aiohttp's messages and exceptions quote what it was sent, so only their kind and place are kept."""

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if isinstance(error, HttpProcessingError):
            log.warning("refused a request that is not valid HTTP or has oversized headers", kind=type(error).__name__)
        elif error:
            log_fault(error)
        else:
            log.warning(str(record.msg).partition("\n")[0], logger=record.name)
