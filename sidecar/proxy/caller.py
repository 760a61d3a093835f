"""Who sent a request, and the key that it sent."""

import base64
from collections.abc import Mapping
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from sidecar.config.rights import ORDINARY, Rights, rights_of
from sidecar.config.settings import Auth, Key, Settings
from sidecar.core.request import Priority
from sidecar.protocol import clients
from sidecar.protocol.text import digest, printable
from sidecar.proxy.refusal import Outcome, Refusal

_HOW_TO_SEND = (
    "send it as 'Authorization: Bearer KEY', as 'x-api-key: KEY' or as the password of Basic auth, or for the "
    "ollama command set OLLAMA_HOST=http://HOST:PORT/k/KEY"
)
_ANY_PROGRAM = "\0"  # only a `*` matches it


class Caller(Struct, frozen=True):
    id: str  # whom the queue is fair to
    name: str  # what people read
    source: str  # the Unix user, address and program
    address: str
    key: Key | None
    user: str | None
    believed_headers: Mapping[str, str]  # empty unless what it says of its users is believed
    is_proxied: bool = False
    asked_priority: Priority = Priority.INTERACTIVE
    rights: Rights = ORDINARY

    @property
    def priority(self) -> Priority:
        """A request can lower its priority, never raise it."""
        return max(self.rights.priority, self.asked_priority)

    @property
    def names(self) -> tuple[str, ...]:
        """A key's name stands for its users too."""
        return (self.name, self.key.name) if self.key else (self.name,)

    @property
    def place(self) -> str:
        """The source without its program."""
        return self.source.rpartition("/")[0]

    @property
    def owner(self) -> str:
        """Who may see its requests on the page: whoever has its key or, without one, is at the same place."""
        return f"key:{self.key.name}" if self.key else self.place

    def under(self, settings: Settings) -> "Caller":
        """With its key and its rights as these settings have them. Names that it chose itself may only cost it."""
        if not self.key and not settings.callers:
            return self if self.rights is ORDINARY else replace(self, rights=ORDINARY)
        key = self.key and settings.auth.by_digest.get(self.key.sha256, self.key)
        rights = rights_of(settings.callers, key, (*self.names, self.source))
        is_believed = not settings.auth.keys or (key and key.forwards_users)
        if settings.callers and not is_believed:
            place = f"{self.place}/{_ANY_PROGRAM}"
            rights = rights.least(rights_of(settings.callers, key, (key.name, place) if key else (place,)))
        return replace(self, key=key, rights=rights)

    def is_revoked(self, auth: Auth) -> bool:
        return self.key is not None and self.key.sha256 not in auth.by_digest

    def counted_by(self, rule_key: str) -> str:
        """The name of its account under a rule's `key`. Without such a value, it is counted as itself."""
        if rule_key == "ip":
            return f"ip:{self.address}"
        if rule_key == "api_key" and self.key:
            return f"api_key:{self.key.name}"
        value = None if rule_key == "caller" else self._sent_value(rule_key)
        if not value:
            return f"caller:{self.id}"
        return f"{rule_key}:{self.key.name}/{value}" if self.key else f"{rule_key}:{value}"

    def _sent_value(self, rule_key: str) -> str | None:
        if rule_key == "user_id":
            return self.user
        if rule_key == "class_id":
            return printable(self.believed_headers.get("X-Class-ID", ""))
        if rule_key == "api_key":
            sent = next((key for key in sent_keys(self.believed_headers) if not clients.is_placeholder(key)), "")
        else:
            sent = self.believed_headers.get(rule_key.removeprefix("header:"), "")
        return digest(sent)[:12] if sent else None  # it may be a secret


def sent_keys(headers: Mapping[str, str], path_key: str | None = None) -> list[str]:
    keys = (_in_authorization(headers.get("Authorization", "")), headers.get("x-api-key"), path_key)
    return [key.strip() for key in keys if key]


def _in_authorization(header: str) -> str:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(value.strip(), validate=True).decode(errors="replace").partition(":")[2]
        return value
    return value if scheme.lower() == "bearer" else ""


def has_tried_key(headers: Mapping[str, str], path_key: str | None) -> bool:
    return any(not clients.is_placeholder(key) for key in sent_keys(headers, path_key))


def no_valid_key(headers: Mapping[str, str], path_key: str | None) -> Refusal:
    has_tried = has_tried_key(headers, path_key)
    return _key_refusal(headers, "this API key is not valid" if has_tried else "this server needs an API key")


def revoked_key(headers: Mapping[str, str]) -> Refusal:
    return _key_refusal(headers, "this API key was revoked")


def _key_refusal(headers: Mapping[str, str], problem: str) -> Refusal:
    # The ollama command hides a 401's message, and exits as if all were well.
    status = 403 if clients.is_ollama_command(headers) else 401
    return Refusal(status, Outcome.UNAUTHORIZED, f"{problem}; {_HOW_TO_SEND}")
