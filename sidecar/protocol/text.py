"""Text that a caller chose, made safe to show and to store."""

import re
from fnmatch import translate
from functools import lru_cache
from hashlib import sha256
from typing import Any

Json = dict[str, Any]

_LONGEST_NAME = 64


def escaped(text: str) -> str:
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def printable(text: str) -> str:
    """Escaped and shortened. What is cut off still tells two names apart."""
    text = escaped(text)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 9]}~{digest(text)[:8]}"


def matches(pattern: str, text: str) -> bool:
    """In a pattern `*` stands for any text, and every other character for itself."""
    return bool(_compiled(pattern).match(text)) if "*" in pattern else pattern == text


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(translate(re.sub(r"[?[]", r"[\g<0>]", pattern)))


def digest(text: str) -> str:
    """How a key is written in the configuration."""
    return sha256(text.encode(errors="replace")).hexdigest()
