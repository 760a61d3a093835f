"""Reads usage from an answer as it passes, without parsing its records.

Bytes gather in a window that is searched when it is full and at the end. Text that a model wrote cannot be
mistaken for a count, because its quotes are escaped.
"""

import re
from typing import NamedTuple

from sidecar.core.request import BYTES_PER_TOKEN, Usage
from sidecar.protocol.apis import Api

_WINDOW = 64 << 10
_OVERLAP = 128  # longer than anything searched for, so that no split hides it
_NUMBER = re.compile(rb'"([a-z_]{1,20}_(?:count|tokens|duration))"\s{0,4}:\s{0,4}(\d{1,18})(?=\D)')
_ENVELOPE_BYTES = 200  # of an answer that came in one piece
_CALL_ENVELOPE_BYTES = 130  # of the rest of its line


class _ToolCalls(NamedTuple):
    """Ollama sends a whole tool call as one record, so its tokens are judged by its length."""

    size: int = 0  # bytes, less their envelopes
    is_open: bool = False  # the last one's line has not ended

    @property
    def tokens(self) -> int:
        return round(max(0, self.size) / BYTES_PER_TOKEN)

    def after(self, call: bytes, window: bytearray, end: int) -> "_ToolCalls":
        """With those in `window[:end]` added."""
        size, is_open = self
        start = 0
        while True:
            if not is_open:
                start = window.find(call, start, end + len(call) - 1)
                if start < 0:
                    return _ToolCalls(size, False)
                size -= _CALL_ENVELOPE_BYTES
            stop = window.find(b"\n", start, end)
            if stop < 0:
                return _ToolCalls(size + end - start, True)
            size += stop - start
            is_open = False
            start = stop


_NO_CALLS = _ToolCalls()


class Meter:
    __slots__ = ("_api", "_bytes", "_calls", "_ended", "_lines", "_numbers", "_streamed", "_window")

    def __init__(self, api: Api, streamed: bool) -> None:
        self._api = api
        self._streamed = streamed
        self._window = bytearray()
        self._bytes = self._lines = 0  # of what has left the window
        self._calls = _NO_CALLS
        self._numbers: dict[bytes, bytes] = {}  # the last of each name
        self._ended = False

    def feed(self, chunk: bytes) -> None:
        self._window += chunk
        if len(self._window) > _WINDOW:
            self._search()
            gone = len(self._window) - _OVERLAP
            self._bytes += gone
            if self._streamed:
                self._lines += self._window.count(b"\n", 0, gone)
                self._calls = self._calls.after(self._api.call, self._window, gone)
            del self._window[:gone]

    @property
    def is_between_records(self) -> bool:
        return not self._window or self._window.endswith(self._api.separator)

    @property
    def has_ended(self) -> bool:
        """Whether the stream's closing record was seen."""
        ending = max(map(self._window.rfind, self._api.endings), default=-1)
        if any(self._window.find(mark, max(ending, 0)) >= 0 for mark in self._api.continuations):
            return False
        return self._ended or ending >= 0

    @property
    def ends_with_error(self) -> bool:
        """Whether the upstream's own last record was an error, so that the client has been told."""
        last = self._window.rstrip().rpartition(b"\n")[2].removeprefix(b"data: ")
        return self.is_between_records and last.startswith((b'{"error"', b'{"type":"error"'))

    def usage(self, whole: bool, prompt_guess: int, generates: bool) -> Usage:
        self._search()
        api = self._api
        numbers = self._numbers
        prompt = sum(int(numbers.get(name, 0)) for name in (api.prompt_count, *api.cached_counts))
        output = int(numbers.get(api.output_count, 0))
        # Counts that come before a stream's end are placeholders.
        estimated = not (prompt or output) or (self._streamed and not self._ended)
        if estimated:
            prompt = prompt_guess
            output = self._guess_output() if generates else 0
        seconds = [int(numbers[name]) / 1e9 if name in numbers else None for name in api.durations]
        # Without durations the first byte stands for the first token, but a tool call comes only when it is whole.
        came_as_written = self._streamed and (bool(api.durations) or self._call_tokens() <= self._text_records())
        return Usage(whole, prompt, output, estimated, came_as_written, *seconds)

    def _guess_output(self) -> int:
        if not self._streamed:
            return round(max(0, self._bytes + len(self._window) - _ENVELOPE_BYTES) / BYTES_PER_TOKEN)
        return self._text_records() + self._call_tokens()

    def _text_records(self) -> int:
        """Each is about one token."""
        api = self._api
        records = (self._lines + self._window.count(b"\n")) // api.record_lines
        return max(0, records - api.opening_records - (api.closing_records if self._ended else 0))

    def _call_tokens(self) -> int:
        return self._calls.after(self._api.call, self._window, len(self._window)).tokens

    def _search(self) -> None:
        self._ended = self._streamed and self.has_ended
        if self._window.rfind(b"_") >= 0:  # every name has one; a run of embedding vectors has none
            self._numbers.update(_NUMBER.findall(self._window))
