"""One log event, three ways: fields for the journal, a sentence for a terminal, JSON for anything else."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import msgspec
from structlog.dev import ConsoleRenderer
from structlog.processors import JSONRenderer, TimeStamper
from structlog.typing import EventDict

from sidecar.protocol.text import escaped
from sidecar.service.log import request_line
from sidecar.service.systemd import journal_entry

_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
_ENVELOPE = ("event", "level", "timestamp")
# In the journal, PRIORITY is the log level.
_JOURNAL_NAMES = {"priority": "request_priority", "id": "request_id"}


class Format(NamedTuple):
    time_stamper: TimeStamper
    render: Callable[[EventDict], bytes]


def _json_line(event: EventDict, default: Callable[[Any], Any]) -> bytes:
    return msgspec.json.encode(event, enc_hook=default) + b"\n"


_json = JSONRenderer(_json_line, default=str)
_console = ConsoleRenderer(colors=True, pad_event_to=0)


def _as_journal_entry(event: EventDict) -> bytes:
    fields = {_JOURNAL_NAMES.get(name, name): value for name, value in event.items() if name not in _ENVELOPE}
    own = {"message": _sentence(event), "priority": _PRIORITIES[event["level"]], "syslog_identifier": "ollama-sidecar"}
    return journal_entry(fields | own)


def _in_colour(event: EventDict) -> bytes:
    line = _console(None, "", {"timestamp": event["timestamp"], "level": event["level"], "event": _sentence(event)})
    return f"{line}\n".encode(errors="replace")


def _sentence(event: EventDict) -> str:
    if event["event"] == request_line.EVENT:
        return escaped(request_line.sentence(event))
    details = (f"{name}={value}" for name, value in event.items() if name not in (*_ENVELOPE, "traceback"))
    text = escaped(" ".join((event["event"], *details)))
    return f"{text}\n{event['traceback']}" if "traceback" in event else text


JOURNAL = Format(TimeStamper(), _as_journal_entry)
TERMINAL = Format(TimeStamper("%H:%M:%S", utc=False), _in_colour)
JSON = Format(TimeStamper("iso"), cast(Callable[[EventDict], bytes], partial(_json, None, "")))
