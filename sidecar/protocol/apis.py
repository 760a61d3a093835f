"""The differences between the APIs, one row for each kind of answer."""

from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec

from sidecar.protocol.text import Json

NDJSON = "application/x-ndjson"
EVENT_STREAM = "text/event-stream"

encode = msgspec.json.encode

# Takes a status, the details (a message, and any fields that the upstream gave with it) and the request's id.
_ErrorShape = Callable[[int, Json, str], Json]
_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def _ollama_error(status: int, details: Json, request_id: str) -> Json:
    return {"error": details["message"]}


def _openai_error(status: int, details: Json, request_id: str) -> Json:
    return {"error": {"type": _ERROR_TYPES.get(status, "api_error"), "param": None, "code": None} | details}


def responses_error(status: int, details: Json, request_id: str) -> Json:
    """As an event: the SDKs look for `error`, and other readers for the fields beside it."""
    error = _openai_error(status, details, request_id)["error"]
    code = error["code"] if isinstance(error["code"], str) else error["type"]  # llama-server's is a number
    return {"type": "error", "code": code, "message": error["message"], "param": error["param"], "error": error}


def _anthropic_error(status: int, details: Json, request_id: str) -> Json:
    error = {"type": _ERROR_TYPES.get(status, "api_error")} | details
    return {"type": "error", "error": error, "request_id": request_id}


def _empty_record(**content: Any) -> Callable[[str], bytes]:
    """Ollama's clients choke on blank lines, so the filler is a real record with no text in it."""

    def filler(model: str) -> bytes:
        return encode({"model": model, "created_at": datetime.now(UTC), **content, "done": False}) + b"\n"

    return filler


def _field(name: str, *values: object) -> tuple[bytes, ...]:
    """A JSON field as servers write it. Within a model's text its quotes would be escaped."""
    return tuple(encode(name) + colon + encode(value) for value in values for colon in (b":", b": "))


def _comment(model: str) -> bytes:
    """No blank line follows: openai-go before 3.43 takes that for an event, and fails on its missing data."""
    return b": keepalive\n"  # not "ping", which Continue takes for the end


def _ping(model: str) -> bytes:
    return b'event: ping\ndata: {"type": "ping"}\n\n'


# Codex counts only parsed events. The OpenAI SDKs reject any before `response.created`, so it is for Codex alone.
CODEX_FILLER = b'data: {"type":"keepalive"}\n\n'


class CountNames(NamedTuple):
    """The fields in which an answer reports its tokens."""

    prompt: bytes
    output: bytes
    cached: tuple[bytes, ...] = ()  # the parts of a prompt that `prompt` leaves out


_OLLAMA_COUNTS = CountNames(b"prompt_eval_count", b"eval_count")
_OPENAI_COUNTS = CountNames(b"prompt_tokens", b"completion_tokens")
_RESPONSES_COUNTS = CountNames(b"input_tokens", b"output_tokens")
_ANTHROPIC_COUNTS = _RESPONSES_COUNTS._replace(cached=(b"cache_read_input_tokens", b"cache_creation_input_tokens"))
_LLAMA_COUNTS = CountNames(b"tokens_evaluated", b"tokens_predicted")
_LLAMA_TIMINGS = CountNames(b"prompt_n", b"predicted_n", (b"cache_n",))  # also in a stream that asked for no usage


class Api(NamedTuple):
    error: _ErrorShape
    stream_type: str
    separator: bytes  # ends each record of a stream
    endings: tuple[bytes, ...]  # a stream with none of these was cut short, unless none is known
    filler: Callable[[str], bytes] | None
    counts: tuple[CountNames, ...]  # the first of these that an answer has
    result_mark: bytes = b""  # where each of several prompts has counts of its own, the number that follows those
    call: bytes = b'"tool_calls":['  # the rest of its line is a tool call
    error_prefix: bytes = b""
    error_event: _ErrorShape | None = None  # where a stream's differs from a body's
    continuations: tuple[bytes, ...] = ()  # an ending before one of these was only part of a tool call, or of a batch
    record_lines: int = 1  # lines in each record of a stream
    opening_records: int = 0  # these and the closing ones carry no text
    closing_records: int = 1
    durations: tuple[bytes, ...] = ()  # load, prompt and output, in nanoseconds

    @property
    def is_known(self) -> bool:
        return bool(self.endings)

    def streamed_as(self, content_type: str) -> "Api | None":
        """What describes the records of an answer of this type. None if it is not a stream."""
        if content_type.startswith(self.stream_type):
            return self
        return _UNKNOWN_LINES if not self.is_known and content_type.startswith(NDJSON) else None

    def error_body(self, status: int, details: Json, request_id: str) -> bytes:
        return encode(self.error(status, details, request_id))

    def error_record(self, status: int, details: Json, request_id: str) -> bytes:
        error = (self.error_event or self.error)(status, details, request_id)
        return self.error_prefix + encode(error) + self.separator


OLLAMA_CHAT = Api(
    error=_ollama_error,
    stream_type=NDJSON,
    separator=b"\n",
    endings=_field("done", True),
    continuations=_field("done", False),
    filler=_empty_record(message={"role": "assistant", "content": ""}),
    counts=(_OLLAMA_COUNTS,),
    durations=(b"load_duration", b"prompt_eval_duration", b"eval_duration"),
)
OLLAMA_GENERATE = OLLAMA_CHAT._replace(filler=_empty_record(response=""))
OPENAI = Api(
    error=_openai_error,
    stream_type=EVENT_STREAM,
    separator=b"\n\n",
    endings=(b"\ndata: [DONE]",),
    filler=_comment,
    counts=(_OPENAI_COUNTS, _LLAMA_TIMINGS),
    error_prefix=b"data: ",
    record_lines=2,
    closing_records=2,
)
OPENAI_RESPONSES = OPENAI._replace(
    endings=_field("type", "response.completed", "response.incomplete", "response.failed"),
    counts=(_RESPONSES_COUNTS,),
    call=rb'"delta":"{\"',
    error_prefix=b"event: error\ndata: ",
    error_event=responses_error,
    record_lines=3,
    opening_records=4,
    closing_records=4,
)
ANTHROPIC = OPENAI_RESPONSES._replace(
    error=_anthropic_error,
    error_event=None,
    counts=(_ANTHROPIC_COUNTS,),
    call=b'"partial_json":',
    endings=_field("type", "message_stop"),
    filler=_ping,
    opening_records=2,
    closing_records=3,
)
LLAMA_COMPLETION = OPENAI._replace(  # llama-server's /completion and /infill
    endings=_field("stop", True),
    continuations=_field("stop", False),
    counts=(_LLAMA_COUNTS,),
    result_mark=b"tokens_cached",
    closing_records=1,
)
# For any other route that runs a model. Only its answer shows how it streams, so nothing can be sent before that.
UNKNOWN_API = LLAMA_COMPLETION._replace(
    endings=(),
    continuations=(),
    filler=None,
    counts=(_LLAMA_COUNTS, _OLLAMA_COUNTS, _OPENAI_COUNTS, _ANTHROPIC_COUNTS, _LLAMA_TIMINGS),
)
_UNKNOWN_LINES = UNKNOWN_API._replace(
    error=_ollama_error, stream_type=NDJSON, separator=b"\n", error_prefix=b"", record_lines=1
)


def error_details(body: bytes) -> Json | None:
    """The message in an error of any of the three shapes, with the fields beside it, such as its type and code."""
    try:
        error = msgspec.json.decode(body)["error"]
        return error | {"message": str(error["message"])} if isinstance(error, dict) else {"message": str(error)}
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
