"""Finds out who is calling, and which of the things that they say about themselves are believed."""

import base64
import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from aiohttp import web
from msgspec import Struct

from sidecar.config.settings import Auth, Key, Server, Settings
from sidecar.core.request import Priority
from sidecar.protocol import clients
from sidecar.protocol.hosts import parse_address
from sidecar.protocol.prefixes import Prefix
from sidecar.protocol.text import digest, printable
from sidecar.proxy.caller import Caller, sent_keys
from sidecar.proxy.inbound.unix_peer import UserNames, peer_uid

_key_digest = lru_cache(maxsize=256)(digest)  # the same few keys come again and again


class _Peer(Struct, frozen=True):
    address: str
    place: str  # the same for people, with the Unix user where that is known


class _User(Struct, frozen=True):
    id: str
    name: str


class Identifier:
    def __init__(self) -> None:
        self._peers: WeakKeyDictionary[object, _Peer] = WeakKeyDictionary()  # one for each connection
        self._user_names = UserNames()

    async def identify(self, http: web.Request, prefix: Prefix, settings: Settings) -> Caller:
        headers = http.headers
        peer = self._peers.get(http.task) or await self._look_up(http)
        is_proxied = bool(settings.server.trusted_proxies) and _is_trusted(peer.address, settings.server)
        if is_proxied:
            peer = _forwarded_peer(http, settings.server) or peer
        source = f"{peer.place}/{clients.program(headers.get('User-Agent', ''))}"

        key = _key(headers, prefix.key, settings.auth) if settings.auth.keys else None
        is_believed = key.forwards_users if key else not settings.auth.needs_key
        believed = headers if is_believed else {}
        id = name = key.name if key else source
        user = _user(headers, prefix) if is_believed else None
        if user:
            id = f"{id}/{user.id}"
            is_keys_name = user.name.partition("/")[0] in settings.auth.names  # it must not pass for that key's holder
            name = f"{name}/{user.name}" if key or is_keys_name else user.name
        user_id = user.id if user else None
        caller = Caller(id, name, source, peer.address, key, user_id, believed, is_proxied, _priority(headers, prefix))
        return caller.under(settings)

    async def _look_up(self, http: web.Request) -> _Peer:
        theirs = http.get_extra_info("peername")
        ours = http.get_extra_info("sockname")
        address = place = (http.remote or "unknown").removeprefix("::ffff:")
        if theirs and ours and (address.startswith("127.") or address == "::1"):
            place = "localhost" if address in ("127.0.0.1", "::1") else address
            uid = peer_uid(theirs[:2], ours[:2])
            if uid is not None:
                place = f"{printable(await self._user_names.of(uid))}@{place}"
        self._peers[http.task] = _Peer(address, place)
        return self._peers[http.task]


def _key(headers: Mapping[str, str], path_key: str | None, auth: Auth) -> Key | None:
    for sent in sent_keys(headers, path_key):
        key = auth.by_digest.get(_key_digest(sent))
        if key:
            return key
    return None


def _priority(headers: Mapping[str, str], prefix: Prefix) -> Priority:
    """The highest that the request wants."""
    if prefix.is_background:
        return Priority.BACKGROUND
    asked = headers.get("X-Priority")
    return Priority.__members__.get(asked.upper(), Priority.INTERACTIVE) if asked else Priority.INTERACTIVE


def _user(headers: Mapping[str, str], prefix: Prefix) -> _User | None:
    id = headers.get("X-User-ID") or prefix.user
    if id:
        shown = printable(id)
        return _User(shown, shown)
    id = headers.get("X-OpenWebUI-User-Id")
    name = headers.get("X-OpenWebUI-User-Name")
    token = headers.get("X-OpenWebUI-User-Jwt")
    if token:
        # Unverified, and so believed exactly as far as the plain headers that it replaces.
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
            id = str(claims["sub"])
            name = str(claims.get("name") or "")
    if not id:
        return None
    return _User(printable(id), printable(f"{unquote(name)}#{id[:6]}" if name else id))


def _is_trusted(address: str, server: Server) -> bool:
    parsed = parse_address(address)
    return parsed is not None and any(parsed in network for network in server.trusted_proxies)


def _forwarded_peer(http: web.Request, server: Server) -> _Peer | None:
    """The last address that no trusted proxy has: anything before it is the client's own claim."""
    hops = _hops(http, "X-Forwarded-For") or [hop.get("for", "") for hop in http.forwarded] or _hops(http, "X-Real-IP")
    client = next((hop for hop in reversed(hops) if not _is_trusted(hop, server)), hops[0] if hops else "")
    address = parse_address(client)
    return _Peer(str(address), str(address)) if address else None


def _hops(http: web.Request, name: str) -> list[str]:
    return [hop.strip() for header in http.headers.getall(name, ()) for hop in header.split(",")]
