"""The model that a multipart form names."""

import re
from email.message import Message
from email.parser import BytesHeaderParser
from itertools import islice

from sidecar.protocol.fields import Body

_MAX_PARTS = 64
_LONGEST_HEADER = 8192
_MODEL = re.compile(rb"model(?![\w.-])")
_VALUE = re.compile(rb"\r\n\r\n(.*?)\r\n", re.DOTALL)


def form_model(body: Body, content_type: str) -> str:
    """The first `model` field of a multipart form."""
    try:
        return _first_model(body, content_type)
    except (ValueError, TypeError, LookupError, RecursionError):  # `email` raises these at odd headers
        return ""


def _first_model(body: Body, content_type: str) -> str:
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


def possible_form_models(body: Body, content_type: str) -> list[str]:
    """Each that llama-server might find, whichever boundary and whichever duplicate it takes. "" stands for any."""
    places = [found.start() for found in islice(_MODEL.finditer(body), _MAX_PARTS)]
    if not content_type.startswith("multipart/form-data") or len(places) == _MAX_PARTS:  # another type is read as JSON
        return [""]
    names = (at for at in places if body[max(0, at - _LONGEST_HEADER) : at].rstrip(b' \t"').endswith(b"="))
    values = (_VALUE.search(body, at, at + _LONGEST_HEADER) for at in names)
    return [value[1].decode(errors="replace") if value else "" for value in values]
