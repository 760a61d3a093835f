"""The lines of a file that say who may do what. They are found as text, because the file may not be valid YAML."""

import re
from difflib import get_close_matches

import yaml

from sidecar.config.load import all_settings, parse

_ACCESS_SECTIONS = ("server", "auth", "callers", "admin", "fallbacks")
_OTHER_SECTIONS = ("upstream", "ratelimiting", "queue", "guards", "prices", "cluster")
_SECTION_START = re.compile(r"^(?=[A-Za-z])", re.MULTILINE)
_QUOTE_OR_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|(?:^|\s)#.*""")
_WORD = re.compile(r"\w+|&|\\")


def has_same_access(edited: bytes, original: bytes) -> bool:
    """True only if the edit cannot have been meant to change who may do what."""
    is_text = bool(edited.strip()) and b"\0" not in edited + original
    if not is_text or _loads_with_other_access(edited, original):
        return False
    new, old = _access_sections(edited), _access_sections(original)
    try:
        return _lines(new) == _lines(old) and _values(new) == _values(old)
    except yaml.YAMLError:  # brackets or quotes go on in a line that is not indented, and was taken for a heading
        return False


def _loads_with_other_access(edited: bytes, original: bytes) -> bool:
    try:
        new, old = parse(edited), parse(original)
    except Exception:  # whatever a file does to the parser, its text is still there to compare
        return False
    return any(getattr(new, section) != getattr(old, section) for section in _ACCESS_SECTIONS)


def _access_sections(content: bytes) -> list[str]:
    text = "\n".join(content.decode("utf-8-sig", errors="replace").splitlines())
    return list(filter(_may_concern_access, _SECTION_START.split(f"{text}\n")))


def _lines(sections: list[str]) -> list[str]:
    return [line.rstrip() for section in sections for line in section.splitlines() if _without_comments(line).strip()]


def _values(sections: list[str]) -> list[str]:
    """Within a value of several lines, one that looks like a comment is not."""
    events = (event for section in sections for event in yaml.parse(section, yaml.CSafeLoader))
    return [event.value for event in events if isinstance(event, yaml.ScalarEvent)]


def _without_comments(text: str) -> str:
    return _QUOTE_OR_COMMENT.sub(r"\1", text)


def _may_concern_access(section: str) -> bool:
    """By any of its words, since a heading may be misspelt or wrongly indented.

    An anchor may be used anywhere, and an escape may spell anything.
    """
    words = _WORD.findall(_without_comments(section).lower())
    if not words:
        return False
    heading = get_close_matches(words[0], _OTHER_SECTIONS, n=1, cutoff=0.8)
    own_names = _names_in(*heading)  # rateLimiting has `models` too
    return not (_names_in(*_ACCESS_SECTIONS) - own_names | {"&", "\\"}).isdisjoint(words)


def _names_in(*sections: str) -> set[str]:
    paths = (setting.lower().split(".") for setting in all_settings())
    return {name for path in paths if path[0] in sections for name in path}
