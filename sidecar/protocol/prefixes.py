"""What a client can say in its base URL: `/k/KEY`, and after that `/as/NAME` and `/background` in any order."""

import re
from typing import NamedTuple
from urllib.parse import unquote

_NAME_OR_PRIORITY = r"(?:as/[^/]+|background)"
AFTER_FIRST_SLASH = rf"(?:k/[^/]*|{_NAME_OR_PRIORITY})(?:/+{_NAME_OR_PRIORITY})*"
_PREFIX = re.compile(rf"/+{AFTER_FIRST_SLASH}(?=/|$)")
_PART = re.compile(r"/+(?:k/(?P<key>[^/]*)|as/(?P<user>[^/]+)|background)")


class Prefix(NamedTuple):
    text: str = ""  # as it was sent
    key: str | None = None
    user: str | None = None
    is_background: bool = False


_NONE = Prefix()


def split_prefix(raw_path: str) -> tuple[Prefix, str]:
    found = _PREFIX.match(raw_path)
    if not found:
        return _NONE, raw_path
    prefix = Prefix(found[0])
    for part in _PART.finditer(prefix.text):
        if part.lastgroup == "key":
            prefix = prefix._replace(key=unquote(part["key"]))
        elif part.lastgroup == "user":
            prefix = prefix._replace(user=unquote(part["user"]))
        else:
            prefix = prefix._replace(is_background=True)
    return prefix, raw_path[found.end() :] or "/"
