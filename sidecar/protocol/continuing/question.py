"""Whether a request may be continued, and the same request with the answer so far at its end."""

import re
import string
from functools import cached_property
from typing import Any

import msgspec

from sidecar.protocol.fields import Body, split_object
from sidecar.protocol.routes import Route
from sidecar.protocol.text import Json

# With any of these, going on could change more than sampling does. Each is the path to a field.
_RULES_IT_OUT = (
    ("format",),
    ("response_format", "json_schema"),
    ("text", "format", "schema"),
    ("output_config", "format"),
    ("output_format",),
    ("seed",),
    ("options", "seed"),
    ("logprobs",),
    ("top_logprobs",),
    ("suffix",),
    ("max_completion_tokens",),  # which only some versions of Ollama obey
)
# Nobody knows how many tokens a picture takes. And Ollama runs its own web search in several rounds.
_MEDIA_OR_SEARCH = re.compile(rb'"images"\s*:\s*\[\s*"|"type"\s*:\s*"(?:image|input_image|input_audio|web_search)')
_TURNS_THINKING_OFF = {
    ("think",): False,
    ("reasoning_effort",): "none",
    ("reasoning", "effort"): "none",
    ("thinking", "type"): "disabled",
}
_KINDS = (
    dict.fromkeys(string.ascii_letters.encode(), "a") | dict.fromkeys(string.digits.encode(), "0") | {ord(" "): " "}
)
_KIND_OF_BYTE = "".join(_KINDS.get(byte, ".") for byte in range(256)).encode()


class Question:
    """Only for a body on which every parser agrees."""

    def __init__(self, route: Route, body: Body) -> None:
        msgspec.json.decode(body)  # a value that cannot be read raises ValueError now, and not in the middle of a pause
        self._route = route
        self._body = body
        self._fields = split_object(body)
        self._history = route.prompt[-1]
        self.is_raw = self._history == "prompt"

    @property
    def can_be_continued(self) -> bool:
        if any(_is_set(self._at(*path)) for path in _RULES_IT_OUT) or _MEDIA_OR_SEARCH.search(self._body):
            return False
        if self._at("response_format", "type") not in (None, "text"):
            return False
        if not isinstance(self._at("options") or {}, dict):
            return False
        history = self._at(self._history)
        if self.is_raw:
            return self._at("raw") is True and isinstance(history, str)
        return isinstance(history, str) or (isinstance(history, list) and _asks(history))

    @cached_property
    def ends_with_system(self) -> bool:
        """Only some templates open an answer after that. For a request that can be continued."""
        history = self._at(self._history)
        return isinstance(history, list) and _is_system(history[-1])

    @property
    def may_think(self) -> bool:
        return not any(self._at(*path) == off for path, off in _TURNS_THINKING_OFF.items())

    @property
    def most_tokens(self) -> int:
        return sum(most_tokens(bytes(self._fields.get(name, b""))) for name in ("tools", *self._route.prompt))

    def cap(self, default: int | None) -> int | None:
        """On the answer's tokens. The default is the Modelfile's."""
        asked = self._at(self._route.cap) if self._route.cap else self._at("options", "num_predict")
        cap = int(asked) if isinstance(asked, int | float) else default
        return cap if cap and cap > 0 else None

    def body(self, prefill: str, cap: int | None, streams: bool) -> bytes:
        changes: Json = {"stream": streams}
        if prefill:
            changes[self._history] = self._history_with(prefill)
        if cap and self._route.cap:
            changes[self._route.cap] = cap
        elif cap:
            changes["options"] = (self._at("options") or {}) | {"num_predict": cap}
        return msgspec.json.encode(self._fields | changes)

    def _history_with(self, prefill: str) -> object:
        history = self._at(self._history)
        if self.is_raw:
            return history + prefill
        if isinstance(history, str):
            return [{"role": "user", "content": history}, {"role": "assistant", "content": prefill}]
        untouched = msgspec.json.decode(self._fields[self._history], type=list[msgspec.Raw])
        return [*untouched, {"role": "assistant", "content": prefill}]

    def _at(self, name: str, *path: str) -> Any:
        value = msgspec.json.decode(self._fields[name]) if name in self._fields else None
        for step in path:
            value = value.get(step) if isinstance(value, dict) else None
        return value


def most_tokens(text: bytes) -> int:
    """A generous guess: a token for every word or three letters, and for each other byte but most spaces."""
    kinds = text.translate(_KIND_OF_BYTE)
    words = kinds.count(b" a") + kinds.count(b".a") + kinds.count(b"0a")
    return max(words, kinds.count(b"a") // 3) + kinds.count(b".") + kinds.count(b"0") + kinds.count(b" 0")


def _is_set(value: object) -> bool:
    """A seed of 0 is one."""
    return value is not None and value is not False and value != ""


def _is_system(item: object) -> bool:
    return isinstance(item, dict) and item.get("role") == "system"


def _asks(history: list[object]) -> bool:
    """Whether it leaves the model a whole turn of its own. Some templates move system messages to the beginning."""
    last = next((item for item in reversed(history) if not _is_system(item)), None)
    return isinstance(last, dict) and (
        last.get("role") in ("user", "tool") or last.get("type") == "function_call_output"
    )
