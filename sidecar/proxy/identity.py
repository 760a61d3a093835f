"""Who is calling, and which of the things they say about themselves are believed."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from aiohttp import web

from sidecar.config.settings import Key, Server, Settings
from sidecar.core.ticket import Priority
from sidecar.protocol import clients
from sidecar.protocol.text import escaped
from sidecar.proxy.peers import unix_user
from sidecar.proxy.refusal import Refusal

_LONGEST_NAME = 64
_HOW_TO_SEND = (
    "send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY', or for the ollama command set "
    "OLLAMA_HOST=http://HOST:PORT/k/KEY"
)


class Caller(NamedTuple):
    id: str  # whom the queue is fair to
    name: str  # what people read
    source: str  # the Unix user, address and program
    address: str
    key: Key | None
    user: str | None
    headers: Mapping[str, str]  # empty unless what it says of its users is believed
    is_proxied: bool = False

    @property
    def weight(self) -> float:
        return self.key.weight if self.key else 1.0

    def priority(self, asked: str) -> Priority:
        """A request can lower its priority, never raise it."""
        own = self.key.priority if self.key else Priority.NORMAL
        return max(own, Priority.__members__.get(asked.upper(), own)) if asked else own

    def counted_by(self, key: str) -> str:
        """The name of its bucket under a rule's `key`. Without such a value, it is counted as itself."""
        value: str | None = None
        if key == "ip":
            return f"ip:{self.address}"
        if key == "api_key":
            if self.key:
                return f"api_key:{self.key.name}"
            value = next((digest(k)[:12] for k in _sent_keys(self.headers) if not clients.is_placeholder(k)), None)
        elif key == "user_id":
            value = self.user
        elif key != "caller":
            sent = self.headers.get("X-Class-ID" if key == "class_id" else key.removeprefix("header:"), "")
            value = printable(sent) if key == "class_id" or not sent else digest(sent)[:12]  # it may be a secret
        if not value:
            return f"caller:{self.id}"
        return f"{key}:{self.key.name}/{value}" if self.key else f"{key}:{value}"


class Identifier:
    def __init__(self) -> None:
        self._peers: WeakKeyDictionary[object, tuple[str, str]] = WeakKeyDictionary()

    def identify(self, request: web.Request, path_key: str | None, settings: Settings) -> Caller:
        headers = request.headers
        address, place = self._peer(request)
        is_proxied = bool(settings.server.trusted_proxies) and _is_trusted(address, settings.server)
        if is_proxied and (forwarded := _forwarded_address(request, settings.server)):
            address = place = forwarded
        source = f"{place}/{clients.program(headers.get('User-Agent', ''))}"

        key = None
        if settings.auth.keys:
            for sent in _sent_keys(headers, path_key):
                key = key or settings.auth.by_digest.get(digest(sent))
        believed = headers if not settings.auth.keys or (key and key.forwards_users) else {}
        user, user_name = _user(believed)
        id = name = key.name if key else source
        if user:
            id, name = f"{id}/{user}", f"{key.name}/{user_name}" if key else user_name
        return Caller(id, name, source, address, key, user, believed, is_proxied)

    def _peer(self, request: web.Request) -> tuple[str, str]:
        """Its address, and that with its Unix user. Looked up once a connection."""
        if known := self._peers.get(request.task):
            return known
        peer, own = request.get_extra_info("peername"), request.get_extra_info("sockname")
        address = place = (request.remote or "unknown").removeprefix("::ffff:")
        if peer and own and (address.startswith("127.") or address == "::1"):
            user = unix_user(peer[:2], own[:2])
            place = "localhost" if address in ("127.0.0.1", "::1") else address
            place = f"{printable(user)}@{place}" if user else place
        self._peers[request.task] = address, place
        return address, place


def no_valid_key(request: web.Request, path_key: str | None) -> Refusal:
    tried = any(not clients.is_placeholder(key) for key in _sent_keys(request.headers, path_key))
    return _key_refusal(request, "this API key is not valid" if tried else "this server needs an API key")


def revoked(request: web.Request) -> Refusal:
    return _key_refusal(request, "this API key was revoked")


def _key_refusal(request: web.Request, problem: str) -> Refusal:
    # The ollama command hides a 401's message, and exits as if all were well.
    status = 403 if clients.is_ollama_command(request.headers) else 401
    return Refusal(status, "unauthorized", f"{problem}; {_HOW_TO_SEND}")


def digest(key: str) -> str:
    return sha256(key.encode(errors="replace")).hexdigest()


def printable(text: str) -> str:
    """Text from a header, made safe to show and to store. What is cut off still tells two names apart."""
    text = escaped(text)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 9]}~{digest(text)[:8]}"


def _sent_keys(headers: Mapping[str, str], path_key: str | None = None) -> list[str]:
    scheme, _, bearer = headers.get("Authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key"), path_key and unquote(path_key))
    return [key.strip() for key in keys if key]


def _user(headers: Mapping[str, str]) -> tuple[str | None, str]:
    """The user's id, and a name for it."""
    if user := headers.get("X-User-ID"):
        return (user := printable(user)), user
    user, name = headers.get("X-OpenWebUI-User-Id"), headers.get("X-OpenWebUI-User-Name")
    if token := headers.get("X-OpenWebUI-User-Jwt"):
        # Unverified, and so believed exactly as far as the plain headers that it replaces.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            user, name = str(claims["sub"]), str(claims.get("name") or "")
    if not user:
        return None, ""
    return printable(user), printable(f"{unquote(name)}#{user[:6]}" if name else user)


def _is_trusted(address: str, server: Server) -> bool:
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    return any(parsed in network for network in server.trusted_proxies)


def _forwarded_address(request: web.Request, server: Server) -> str | None:
    """The last address that no trusted proxy has: anything before it is the client's own claim."""
    hops = [hop.strip() for header in request.headers.getall("X-Forwarded-For", ()) for hop in header.split(",")]
    client = next((hop for hop in reversed(hops) if not _is_trusted(hop, server)), hops[0] if hops else "")
    try:
        return printable(str(ip_address(client)).removeprefix("::ffff:"))
    except ValueError:
        return None
