"""Who sent a request, and the key that it sent."""

from collections.abc import Mapping
from urllib.parse import unquote

from msgspec import Struct

from sidecar.config.settings import Auth, Key
from sidecar.core.request import Priority
from sidecar.protocol import clients
from sidecar.protocol.text import digest, printable
from sidecar.proxy.refusal import Outcome, Refusal

_HOW_TO_SEND = (
    "send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY', or for the ollama command set "
    "OLLAMA_HOST=http://HOST:PORT/k/KEY"
)


class Caller(Struct, frozen=True):
    id: str  # whom the queue is fair to
    name: str  # what people read
    source: str  # the Unix user, address and program
    address: str
    key: Key | None
    user: str | None
    believed_headers: Mapping[str, str]  # empty unless what it says of its users is believed
    is_proxied: bool = False

    @property
    def weight(self) -> float:
        return self.key.weight if self.key else 1.0

    def priority(self, asked: str) -> Priority:
        """A request can lower its priority, never raise it."""
        own = self.key.priority if self.key else Priority.NORMAL
        return max(own, Priority.__members__.get(asked.upper(), own)) if asked else own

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
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key"), path_key and unquote(path_key))
    return [key.strip() for key in keys if key]


def no_valid_key(headers: Mapping[str, str], path_key: str | None) -> Refusal:
    has_tried = any(not clients.is_placeholder(key) for key in sent_keys(headers, path_key))
    return _key_refusal(headers, "this API key is not valid" if has_tried else "this server needs an API key")


def revoked_key(headers: Mapping[str, str]) -> Refusal:
    return _key_refusal(headers, "this API key was revoked")


def _key_refusal(headers: Mapping[str, str], problem: str) -> Refusal:
    # The ollama command hides a 401's message, and exits as if all were well.
    status = 403 if clients.is_ollama_command(headers) else 401
    return Refusal(status, Outcome.UNAUTHORIZED, f"{problem}; {_HOW_TO_SEND}")
