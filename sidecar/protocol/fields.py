"""The top-level fields of a request's body, read the way Ollama reads them.

Go's decoder ignores the case of keys, lets the last duplicate win, and stops after the first value.
A body that shows none of this is split in one pass without being parsed; the rest take a slower road.
"""

import json
import re
import string
from collections.abc import Iterator
from typing import Any

import msgspec
import zstandard

Body = bytes | bytearray
Fields = dict[str, msgspec.Raw]

# Ollama's own bounds on a compressed body.
MAX_DECOMPRESSED = 20 << 20
MAX_WINDOW = 8 << 20
MAX_VALUES = 250_000
MAX_SETTING = 256 << 10
_SLICE = 1 << 20
_BLOCK = 4096
_BASE64 = (string.ascii_letters + string.digits + "+/").encode()
# Go leaves a string as it was when a later duplicate is null.
_STRINGS = ("model", "prompt", "name", "source", "destination")
NULL = msgspec.Raw(b"null")

_ESCAPED_LETTER = re.compile(rb"\\u00[67]")
_SPACE = "[ \t\r\n]*"
_OPENING = re.compile(f"{_SPACE}{{{_SPACE}")
_COLON = re.compile(f"{_SPACE}:{_SPACE}")
_COMMA_OR_END = re.compile(f"{_SPACE}(?:(,){_SPACE}|}})")

_scan = json.JSONDecoder(parse_int=float).raw_decode  # Python refuses an integer of 4,300 digits
split_object = msgspec.json.Decoder(Fields).decode


class Unacceptable(Exception):
    """A body that is past one of the stated limits."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def without_pictures(body: Body) -> Body:
    """The same JSON with long runs of base64 cut short, to about the length that a model reads a picture as."""
    if len(body) < 4 * _BLOCK:
        return body
    kept, resume = [], 0
    for start in range(0, len(body) - _BLOCK, _BLOCK):
        if body.find(b" ", start, start + _BLOCK) < 0:
            block = body[start : start + _BLOCK]
            if not (block.translate(None, _BASE64) or block.islower() or block.isupper() or block.isdigit()):
                if resume < start:
                    kept.append(body[resume : start + 8])  # enough to finish an escape that began before it
                resume = start + _BLOCK
    return b"".join([*kept, body[resume:]]) if kept else body


def json_fields(body: Body) -> tuple[Fields, bool]:
    """The fields under lower-case names, and whether every JSON parser would agree on them."""
    _bound_values(body, b":")
    try:
        try:
            fields = split_object(body)
            names = "".join(fields)
            has_null = any(fields.get(name) == NULL for name in _STRINGS)
            if names == _fold(names) and not has_null and not _repeats_options(body, fields):
                return fields, True
        except ValueError:
            pass
        return _lenient_fields(body), False
    except RecursionError:
        raise _too_deep() from None


def _too_deep() -> Unacceptable:
    """How deep Python can go depends on who calls, so a value that was split off may still be too deep to read."""
    return Unacceptable(400, "the body's JSON is nested too deeply; keep it within 500 levels")


def _repeats_options(body: Body, fields: Fields) -> bool:
    """Go merges them. A body may well have the word elsewhere, such as in a tool's parameters."""
    if "options" not in fields:
        return False
    unexplained = len(body) - sum(map(len, fields)) - sum(map(len, fields.values())) - len(fields) * len('"":,')
    if unexplained < len('"options":0,') or (body.count(b'"options"') < 2 and not _ESCAPED_LETTER.search(body)):
        return False
    return sum(name == "options" for name, _ in _members(body)) > 1


def _fold(key: str) -> str:
    """Unicode's simple folding, as far as it yields ASCII. `casefold` would also turn one letter into two."""
    return key.lower().replace("\N{LATIN SMALL LETTER LONG S}", "s")


def _bound_values(body: Body, signs: bytes) -> None:
    """Parsing makes an object of each value. They are counted by punctuation, in slices that let streams go on."""
    if len(body) > MAX_VALUES:
        slices = range(0, len(body), _SLICE)
        if sum(body.count(sign, start, start + _SLICE) for start in slices for sign in signs) > MAX_VALUES:
            raise Unacceptable(413, f"the body has more than {MAX_VALUES:,} JSON values; send less at a time")


def setting(fields: Fields, name: str) -> Any:
    """A small field's value, or None."""
    if name not in fields:
        return None
    if len(fields[name]) > MAX_SETTING:
        raise Unacceptable(413, f"the values of {name} take more than {MAX_SETTING >> 10} kB")
    try:
        try:
            return msgspec.json.decode(fields[name])
        except ValueError:  # Go also takes half a surrogate pair, and a number of any size
            return _scan(bytes(fields[name]).decode(errors="replace"))[0]
    except RecursionError:
        raise _too_deep() from None


def inner_fields(fields: Fields, name: str) -> Fields | None:
    """Those of a field that is an object, such as `options`, where case does matter. None for any other value."""
    raw = fields.get(name, NULL)
    try:
        return {} if raw == NULL else dict(_members(bytes(raw)))
    except ValueError:
        return None
    except RecursionError:
        raise _too_deep() from None


def _lenient_fields(body: Body) -> Fields:
    fields: Fields = {}
    try:
        for key, value in _members(body):
            name = _fold(key)
            if name == "options" and name in fields:
                fields[name] = _merged(fields[name], value)
            elif value != NULL or name not in _STRINGS:
                fields[name] = value
    except ValueError:
        return {}
    return fields


def _merged(earlier: msgspec.Raw, later: msgspec.Raw) -> msgspec.Raw:
    try:
        return msgspec.Raw(msgspec.json.encode(dict([*_members(bytes(earlier)), *_members(bytes(later))])))
    except ValueError:  # one of them is not an object
        return later


def _members(body: Body) -> Iterator[tuple[str, msgspec.Raw]]:
    """Of the object at the body's beginning: each name with its value as it was written. Or it raises ValueError."""
    _bound_values(body, b",[{")
    text = body.decode(errors="replace")
    at = _expect(_OPENING, text, 0).end()
    has_more = not text.startswith("}", at)
    while has_more:
        name, at = _scan(text, at)
        if not isinstance(name, str):
            raise ValueError("a name must be a string")
        start = _expect(_COLON, text, at).end()
        end = _scan(text, start)[1]
        yield name.encode(errors="replace").decode(), msgspec.Raw(text[start:end].encode())
        following = _expect(_COMMA_OR_END, text, end)
        has_more = bool(following[1])
        at = following.end()


def _expect(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    found = pattern.match(text, at)
    if not found:
        raise ValueError("not a JSON object")
    return found


def decompress(body: Body) -> bytes:
    reader = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).stream_reader(body, read_across_frames=True)
    try:
        plain = reader.read(MAX_DECOMPRESSED + 1)
    except zstandard.ZstdError:
        return b""
    if len(plain) > MAX_DECOMPRESSED:
        raise Unacceptable(413, f"the body is over {MAX_DECOMPRESSED >> 20} MB decompressed; send it uncompressed")
    return plain


def with_model(body: Body, model: str) -> bytes:
    """The same request for another model. Only for a body on which every parser agrees."""
    try:
        return msgspec.json.encode(split_object(body) | {"model": model})
    except RecursionError:
        raise _too_deep() from None
