"""What a client has been sent of a stream that may have to be continued.

The client's stream always stops just after a whole record of text. Anything else, such as half a record or the event
that opens a block, is held back until text or the end follows it. So an answer can be cut off at any byte, and there is
only one kind of place to go on from. What was held back is still passed on in the chunks in which it came.
"""

from collections.abc import Iterator

import msgspec

from sidecar.protocol.apis import NDJSON, Api, encode, error_details
from sidecar.protocol.continuing.dialects import (
    Anthropic,
    Counts,
    Dialect,
    OllamaChat,
    OllamaGenerate,
    OpenAIChat,
    Said,
)
from sidecar.protocol.continuing.prefill import Splitter, Words
from sidecar.protocol.continuing.responses_dialect import OpenAIResponses
from sidecar.protocol.routes import Route
from sidecar.protocol.text import Json

DIALECTS: dict[str, type[Dialect]] = {
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
    "/v1/chat/completions": OpenAIChat,
    "/v1/messages": Anthropic,
    "/v1/responses": OpenAIResponses,
}
MOST_BYTES = 2 << 20  # of a request, and again of its answer, that are kept for continuing
_UNREAD_BYTES = 512 << 10  # records are parsed only when they are needed, or take more than most answers do
_LONGEST_RECORD = 16 << 20
_MOST_HELD = 8  # records; no API has so many in a row without text
_DONE = b"data: [DONE]"
_ODD_RECORD = (ValueError, ArithmeticError, LookupError, TypeError, AttributeError, RecursionError)


class ThinkingWasCut(Exception):
    """Ollama took something in the continued thinking for a tool call, and has swallowed what came after."""


class Garbled(Exception):
    """A continuation has a record that is not as Ollama writes it."""


class Transcript:
    def __init__(self, route: Route, has_tools: bool) -> None:
        self.is_closed = False  # it has ended, made a tool call or grown too long, and cannot be continued
        self.was_thinking_cut = False  # so the next attempt closes it, and the model makes its call in earnest
        self._api = route.api
        self._dialect = DIALECTS[route.name]
        self._separator = route.api.separator
        self._text_mark = self._dialect.text_mark
        self._call_mark = self._dialect.call_mark or route.api.call
        self._has_tools = has_tools
        self._held: list[bytes] = []
        self._unread = bytearray()
        self._has_read = False
        self._said = Said(Words(), 0, {}, {}, {})
        self._joiner: _Joiner | None = None

    def pass_on(self, chunk: bytes) -> list[bytes]:
        """Takes the upstream's next chunk, and returns the client's. Those of a continuation are one record each."""
        if not self._joiner:
            return self._keep(chunk)
        try:
            records = self._joiner.translate(chunk)
        except ThinkingWasCut:
            self.was_thinking_cut = True
            raise
        except _ODD_RECORD:
            raise Garbled from None
        return [ready for record in records for ready in self._keep(record)]

    @property
    def is_empty(self) -> bool:
        return not (self._unread or self._has_read or self.is_closed)

    def close(self) -> list[bytes]:
        """Keep no more. Returns what was held back."""
        held = self._held
        self.is_closed = True
        self._held = []
        self._unread.clear()
        return held

    def said(self) -> Said | None:
        """None if it cannot be continued."""
        if self.is_closed:
            return None
        try:
            said = self._said_after(bytes(self._unread))
            if said.pieces:  # a field that the dialect needs must not be missed only after the stream was stopped
                self._dialect(self._api, said, Counts(0, 0, None))
        except _ODD_RECORD:
            return None
        self._said = said
        self._has_read |= bool(self._unread)
        self._unread.clear()
        return self._said if sum(map(len, self._said.words)) <= MOST_BYTES else None

    @property
    def held_error(self) -> Json | None:
        return error_details(b"".join(self._held).rstrip().rpartition(b"\n")[2].removeprefix(b"data: "))

    def begin_again(self) -> None:
        """What follows is from another attempt."""
        self._held = []
        self._joiner = None

    def join(self, counts: Counts, closing_tag: str | None) -> None:
        """What follows is a continuation. It has a `closing_tag` to come if it begins inside the thinking."""
        dialect = self._dialect(self._api, self._said, counts)
        is_capped = counts.cap is not None and counts.said >= counts.cap
        self._joiner = _Joiner(self._api, dialect, Splitter(closing_tag), self._has_tools and not is_capped, is_capped)

    def _keep(self, chunk: bytes) -> list[bytes]:
        """Returns the chunks that need not be held back."""
        if self.is_closed:
            return [chunk]
        chunks = self._held
        chunks.append(chunk)
        data = b"".join(chunks)
        if self._has_tools and self._call_mark in data:
            return self.close()
        is_one_record = data.find(self._separator) == len(data) - len(self._separator)
        if is_one_record and self._text_mark in data:  # nearly always
            ready = chunks
            held: list[bytes] = []
        else:
            end = self._end_of_last_text(data)
            if self._cannot_wait(data[end:]):
                return self.close()
            ready, held = _divided(chunks, end)
            data = data[:end]
        self._unread += data
        if len(self._unread) > _UNREAD_BYTES and not self.said():
            return self.close()
        self._held = held
        return ready

    def _end_of_last_text(self, data: bytes) -> int:
        last_text = data.rfind(self._text_mark, 0, data.rfind(self._separator) + 1)
        return data.find(self._separator, last_text) + len(self._separator) if last_text >= 0 else 0

    def _cannot_wait(self, held: bytes) -> bool:
        separator = self._separator
        has_ended = held.endswith(separator) and any(ending in held for ending in self._api.endings)
        return has_ended or held.count(separator) > _MOST_HELD or len(held) > MOST_BYTES

    def _said_after(self, records: bytes) -> Said:
        words, pieces, first, last, last_thinking = self._said
        thinking = [words.thinking]
        text = [words.text]
        for record in map(_parsed, records.split(self._api.separator)[:-1]):
            if self._dialect.ends_words(record):
                raise ValueError("a model may call a tool that the request did not name")
            first = first or record
            piece = self._dialect.words_in(record)
            if any(piece):
                thinking.append(piece.thinking)
                text.append(piece.text)
                pieces += 1
                last = record
                last_thinking = record if piece.thinking else last_thinking
        return Said(Words("".join(thinking), "".join(text)), pieces, first, last, last_thinking)


class _Joiner:
    """Turns a continuation into the rest of the stream that was cut off."""

    def __init__(self, api: Api, dialect: Dialect, splitter: Splitter, may_call: bool, is_capped: bool) -> None:
        self._api = api
        self._dialect = dialect
        self._splitter = splitter
        self._may_call = may_call
        self._is_capped = is_capped  # it was asked for one token too many, only to get the closing records
        self._partial = b""

    def translate(self, chunk: bytes) -> list[bytes]:
        *records, self._partial = (self._partial + chunk).split(self._api.separator)
        if len(self._partial) > _LONGEST_RECORD:
            raise Garbled
        return [line + self._api.separator for record in records for line in self._in_place_of(record)]

    def _in_place_of(self, line: bytes) -> Iterator[bytes]:
        if line == _DONE:
            yield line
            return
        dialect = self._dialect
        record = _parsed(line)
        thinking, text = self._splitter.split("" if self._is_capped else "".join(dialect.words_in(record)))
        if self._may_call and self._splitter.is_thinking and dialect.ends_words(record):
            raise ThinkingWasCut
        records = dialect.say(Words(thinking=thinking), record) if thinking else []
        records += dialect.say(Words(text=text), record) if text else []
        yield from map(self._written, records + dialect.rest_of(record))

    def _written(self, record: Json) -> bytes:
        if self._api.stream_type == NDJSON:
            return encode(record)
        name = f"event: {record['type']}\n".encode() if self._dialect.names_events else b""
        return name + b"data: " + encode(record)


def _divided(chunks: list[bytes], size: int) -> tuple[list[bytes], list[bytes]]:
    """The first so many bytes, and the others."""
    for index, chunk in enumerate(chunks):
        if size < len(chunk):
            return chunks[:index] + ([chunk[:size]] if size else []), [chunk[size:], *chunks[index + 1 :]]
        size -= len(chunk)
    return chunks, []


def _parsed(record: bytes) -> Json:
    return msgspec.json.decode(record.rpartition(b"\n")[2].removeprefix(b"data: "), type=Json)
