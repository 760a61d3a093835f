"""One log event, three ways: fields for the journal, a sentence for a terminal, JSON for anything else."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

import msgspec

from sidecar.protocol.text import escaped
from sidecar.service.systemd import journal_entry

Event = Mapping[str, Any]

_PRIORITIES = {"error": 3, "warning": 4, "info": 6}
_COLOURS = {"error": "31", "warning": "33", "info": "32"}
_ENVELOPE = ("event", "level", "timestamp")
# In the journal, PRIORITY is the log level.
_JOURNAL_NAMES = {"priority": "request_priority", "id": "request_id"}


def as_json(event: Event) -> bytes:
    stamped = {**event, "timestamp": datetime.fromtimestamp(event["timestamp"], UTC)}
    return msgspec.json.encode(stamped, enc_hook=str) + b"\n"


def as_journal(event: Event) -> bytes:
    fields = {_JOURNAL_NAMES.get(name, name): value for name, value in event.items() if name not in _ENVELOPE}
    own = {"message": sentence(event), "priority": _PRIORITIES[event["level"]], "syslog_identifier": "ollama-sidecar"}
    return journal_entry(fields | own)


def as_colour(event: Event) -> bytes:
    clock, level = time.strftime("%H:%M:%S", time.localtime(event["timestamp"])), event["level"]
    line = f"\x1b[2m{clock}\x1b[0m \x1b[{_COLOURS[level]}m{level:<7}\x1b[0m {sentence(event)}\n"
    return line.encode(errors="replace")


def sentence(event: Event) -> str:
    if event["event"] == "request":
        text = _request(event)
    else:
        details = (f"{name}={value}" for name, value in event.items() if name not in (*_ENVELOPE, "traceback"))
        text = " ".join((event["event"], *details))
    text = escaped(text)
    return f"{text}\n{event['traceback']}" if "traceback" in event else text


def _request(event: Event) -> str:
    parts = [f"{event['status']} {event['caller']} {event.get('model') or event['method']} {event['route']}"]
    if event["outcome"] != "ok":
        parts.append(event["outcome"].replace("_", " "))
    if "prompt_tokens" in event:
        about = "about " if event["tokens_estimated"] else ""
        parts.append(f"{about}{event['prompt_tokens']}+{event['output_tokens']} tokens in {_time(event['gpu_ms'])}")
    if "wait_ms" in event:
        causes = {"own limit": "wait_own_limit_ms", "other callers": "wait_others_ms", "model load": "wait_load_ms"}
        split = ", ".join(f"{cause} {_time(event[name])}" for cause, name in causes.items() if event[name] >= 10)
        parts.append(f"waited {_time(event['wait_ms'] + event['wait_load_ms'])} ({split})" if split else "no wait")
    notes = {"fallback_from": "instead of", "reloaded": "forced a reload:", "retries": "retries:"}
    notes["interruptions"] = "interrupted:"
    parts += [f"{label} {event[name]}" for name, label in notes.items() if name in event]
    return ", ".join(parts) + (f": {event['detail']}" if "detail" in event else "") + f" [{event['id']}]"


def _time(milliseconds: int) -> str:
    return f"{milliseconds} ms" if milliseconds < 1000 else f"{milliseconds / 1000:.1f} s"
