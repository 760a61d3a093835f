"""The top-level fields of a request's body, read the way Ollama reads them.

Go's decoder ignores the case of keys, lets the last duplicate win, and stops after the first value.
A body that shows none of this is split in one pass without being parsed; the rest take a slower road.
"""

import json
import string
from email.message import Message
from email.parser import BytesHeaderParser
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
_MAX_PARTS = 64
# Go leaves a string as it was when a later duplicate is null.
_STRINGS = ("model", "prompt")
_NULL = msgspec.Raw(b"null")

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
            if names == _fold(names) and not any(fields.get(name) == _NULL for name in _STRINGS):
                return fields, True
        except ValueError:
            pass
        return _lenient_fields(body), False
    except RecursionError:
        raise Unacceptable(400, "the body's JSON is nested too deeply; keep it within 500 levels") from None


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
        return msgspec.json.decode(fields[name])
    except ValueError:  # such as a number too large for Python
        return None


def _lenient_fields(body: Body) -> Fields:
    _bound_values(body, b",[{")
    last_object: list[tuple[str, Any]] = []

    def keep(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last_object[:] = pairs  # the outermost object closes last
        return dict(pairs)

    decoder = json.JSONDecoder(object_pairs_hook=keep, parse_int=float)
    try:
        value, _ = decoder.raw_decode(body.decode(errors="replace").lstrip(" \t\r\n"))
    except ValueError:
        return {}
    fields: Fields = {}
    for key, item in last_object if isinstance(value, dict) else ():
        if item is not None or _fold(key) not in _STRINGS:
            fields[_fold(key)] = msgspec.Raw(json.dumps(item, ensure_ascii=False).encode(errors="replace"))
    return fields


def decompress(body: Body) -> bytes:
    reader = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW).stream_reader(body, read_across_frames=True)
    try:
        plain = reader.read(MAX_DECOMPRESSED + 1)
    except zstandard.ZstdError:
        return b""
    if len(plain) > MAX_DECOMPRESSED:
        raise Unacceptable(413, f"the body is over {MAX_DECOMPRESSED >> 20} MB decompressed; send it uncompressed")
    return plain


def form_model(body: Body, content_type: str) -> str:
    """The first `model` field of a multipart form."""
    header = Message()
    header["content-type"] = content_type
    boundary = b"--" + header.get_boundary("").encode(errors="replace")
    start = body.find(boundary)
    for _ in range(_MAX_PARTS):
        end = body.find(b"\n" + boundary, start + 1)
        if start < 0 or end < 0:
            break
        head = bytes(body[start : min(end, start + 4096)]).lstrip(b"\n").partition(b"\n")[2]
        part = BytesHeaderParser().parsebytes(head)
        if part.get_param("name", header="content-disposition") == "model" and not part.get_filename():
            return str(part.get_payload())
        start = end
    return ""


def with_model(body: Body, model: str) -> bytes:
    """The same request for another model. Only for a body on which every parser agrees."""
    return msgspec.json.encode(split_object(body) | {"model": model})
