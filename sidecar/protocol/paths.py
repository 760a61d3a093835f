"""A request's path: as servers read it, and as the log may show it."""

import re
from collections.abc import Container
from itertools import pairwise
from posixpath import normpath
from urllib.parse import unquote

from sidecar.protocol.text import digest

_WORD = re.compile(r"(?=.{0,24}\Z)[A-Za-z_.-]*[0-9]?[A-Za-z_.-]*")
_MOST_SEGMENTS = 8


def decoded(raw_path: str) -> str:
    """Exactly once, as Ollama does, so `/api%2Fchat` is a chat. llama-server also takes `%u0061` for `%61`."""
    return unquote(raw_path.replace("%u00", "%"))


def tidied(raw_path: str) -> str:
    """Without the doubled slashes and the dots that come of joining a base URL to a path. A last slash stays."""
    path = normpath("/" + raw_path.lstrip("/"))
    return f"{path}/" if raw_path.endswith("/") and path != "/" else path


def loggable(raw_path: str, key_digests: Container[str]) -> str:
    """A key may have slipped into any segment, so `*` stands for each that is one, or is not a plain word."""
    segments = raw_path.partition("?")[0].split("/")
    shown = [
        segment if _WORD.fullmatch(segment) and before.lower() != "k" and digest(segment) not in key_digests else "*"
        for before, segment in pairwise(segments[: _MOST_SEGMENTS + 1])
    ]
    return "/" + "/".join(shown) + ("/..." if len(segments) > _MOST_SEGMENTS + 1 else "")
