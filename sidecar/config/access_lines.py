"""The lines of a file that say who may do what. They are found as text, because the file may not be valid YAML."""

import re
from difflib import get_close_matches

from sidecar.config.load import all_settings

_ACCESS_SECTIONS = ("server", "auth", "callers", "admin", "fallbacks")
_OTHER_SECTIONS = ("upstream", "ratelimiting", "queue", "guards", "prices", "cluster")
_SECTION_START = re.compile(r"^(?=[A-Za-z])", re.MULTILINE)
_COMMENT = re.compile(r"(^|\s)#.*")
_WORD = re.compile(r"\w+|&")


def has_same_access(edited: bytes, original: bytes) -> bool:
    """True only if the edit cannot have been meant to change who may do what."""
    is_text = bool(edited.strip()) and b"\0" not in edited + original
    return is_text and _access_lines(edited) == _access_lines(original)


def _access_lines(content: bytes) -> list[str]:
    text = "\n".join(content.decode("utf-8-sig", errors="replace").splitlines())
    sections = filter(_may_concern_access, _SECTION_START.split(text))
    return [line.rstrip() for section in sections for line in section.splitlines() if _COMMENT.sub("", line).strip()]


def _may_concern_access(section: str) -> bool:
    """By any of its words, since a heading may be misspelt or wrongly indented. An anchor may be used anywhere."""
    words = _WORD.findall(_COMMENT.sub("", section).lower())
    if not words:
        return False
    heading = get_close_matches(words[0], _OTHER_SECTIONS, n=1, cutoff=0.8)
    own_names = _names_in(*heading)  # rateLimiting has `models` too
    return "&" in words or not (_names_in(*_ACCESS_SECTIONS) - own_names).isdisjoint(words)


def _names_in(*sections: str) -> set[str]:
    paths = (setting.lower().split(".") for setting in all_settings())
    return {name for path in paths if path[0] in sections for name in path}
