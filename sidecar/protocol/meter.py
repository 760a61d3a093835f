"""Reads usage from an answer as it passes, without parsing its records.

Bytes gather in a window that is searched when it is full and at the end. Text that a model wrote cannot be
mistaken for a count, because its quotes are escaped.
"""

import re
from functools import cache
from typing import NamedTuple

from sidecar.core.request import BYTES_PER_TOKEN, Usage
from sidecar.protocol.apis import Api

_WINDOW = 64 << 10
_OVERLAP = 128  # longer than anything searched for, so that no split hides it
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


@cache
def _number_pattern(api: Api) -> re.Pattern[bytes]:
    counts = (name for names in api.counts for name in (names.prompt, names.output, *names.cached))
    names = b"|".join(filter(None, (*counts, *api.durations, api.result_mark)))
    return re.compile(rb'"(%b)"\s{0,4}:\s{0,4}(\d{1,18})(?=\D)' % names)


def _last_line(text: bytes) -> bytes:
    """The beginning of the last one that is not blank, with enough of what follows to tell whether it has ended."""
    line, newline, blank = text[text.rstrip().rfind(b"\n") + 1 :].partition(b"\n")
    return line[:_OVERLAP] + newline + blank[-1:]


class Meter:
    __slots__ = (
        "_bytes",
        "_calls",
        "_ended",
        "_last_line",
        "_lines",
        "_numbers",
        "_searched",
        "_streamed",
        "_totals",
        "_window",
        "api",
    )

    def __init__(self, api: Api, streamed: bool) -> None:
        self.api = api
        self._streamed = streamed
        self._window = bytearray()
        self._bytes = self._lines = 0  # of what has left the window
        self._last_line = b""  # of that too, cut short: an error may be longer than the overlap
        self._searched = 0  # bytes, so that no number is added twice
        self._calls = _NO_CALLS
        self._numbers: dict[bytes, int] = {}  # the last of each name
        self._totals: dict[bytes, int] = {}  # their sums, if the answer has a result for each of its prompts
        self._ended = False

    def feed(self, chunk: bytes) -> None:
        self._window += chunk
        if len(self._window) > _WINDOW:
            self._search()
            gone = len(self._window) - _OVERLAP
            self._bytes += gone
            if self._streamed:
                self._lines += self._window.count(b"\n", 0, gone)
                self._calls = self._calls.after(self.api.call, self._window, gone)
                self._last_line = _last_line(self._last_line + self._window[:gone])
            del self._window[:gone]

    @property
    def is_between_records(self) -> bool:
        separator = self.api.separator
        return not self._window or self._window.endswith((separator, separator.replace(b"\n", b"\r\n")))

    @property
    def awaits_record(self) -> bool:
        """Whether it is a stream in which a whole record is due next."""
        return self._streamed and self.is_between_records and not (self.has_ended or self.ends_with_error)

    @property
    def has_ended(self) -> bool:
        """Whether the stream's closing record was seen."""
        ending = max(map(self._window.rfind, self.api.endings), default=-1)
        if any(self._window.find(mark, max(ending, 0)) >= 0 for mark in self.api.continuations):
            return False
        return self._ended or ending >= 0

    @property
    def is_cut_short(self) -> bool:
        """Whether it would be, if no more came. Where no closing record is known, only an error shows that."""
        return self._streamed and (not self.has_ended if self.api.is_known else self.ends_with_error)

    @property
    def ends_with_error(self) -> bool:
        """Whether the upstream's own last record was an error, so that the client has been told."""
        last = _last_line(self._last_line + self._window).removeprefix(b"data: ")
        return self.is_between_records and last.startswith((b'{"error"', b'{"type":"error"'))

    def usage(self, whole: bool, prompt_guess: int, generates: bool) -> Usage:
        self._search()
        api = self.api
        numbers = self._numbers
        prompt, output = self._reported()
        # Counts that come before a stream's end are placeholders.
        is_unfinished = self._streamed and not (self._ended if api.is_known else whole)
        estimated = not (prompt or output) or is_unfinished
        if estimated:
            prompt = prompt_guess
            output = self._guess_output() if generates else 0
        seconds = [numbers[name] / 1e9 if name in numbers else None for name in api.durations]
        # Without durations the first byte stands for the first token, but a tool call comes only when it is whole.
        came_as_written = self._streamed and (bool(api.durations) or self._call_tokens() <= self._text_records())
        return Usage(whole, prompt, output, estimated, came_as_written, *seconds)

    def _reported(self) -> tuple[int, int]:
        """The tokens of the prompt and of the output, or zeros."""
        numbers = self._totals or self._numbers
        for names in self.api.counts:
            prompt = sum(numbers.get(name, 0) for name in (names.prompt, *names.cached))
            output = numbers.get(names.output, 0)
            if prompt or output:
                return prompt, output
        return 0, 0

    def _guess_output(self) -> int:
        if self._streamed:
            return self._text_records() + self._call_tokens()
        if not self.api.is_known:  # its bytes may be vectors, or sound
            return 0
        return round(max(0, self._bytes + len(self._window) - _ENVELOPE_BYTES) / BYTES_PER_TOKEN)

    def _text_records(self) -> int:
        """Each is about one token."""
        api = self.api
        records = (self._lines + self._window.count(b"\n")) // api.record_lines
        return max(0, records - api.opening_records - (api.closing_records if self._ended else 0))

    def _call_tokens(self) -> int:
        return self._calls.after(self.api.call, self._window, len(self._window)).tokens

    def _search(self) -> None:
        self._ended = self._streamed and self.has_ended
        if self._window.rfind(b"_") >= 0:  # every name has one; a run of embedding vectors has none
            for found in _number_pattern(self.api).finditer(self._window):
                if self._bytes + found.end() >= self._searched:
                    self._note(found[1], int(found[2]))
        self._searched = self._bytes + len(self._window)

    def _note(self, name: bytes, number: int) -> None:
        self._numbers[name] = number
        if name == self.api.result_mark:
            self._totals = {each: self._totals.get(each, 0) + last for each, last in self._numbers.items()}
