"""Talks to a server that runs models: Ollama, or anything that speaks OpenAI's API."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import aiohttp
import msgspec
import structlog
from aiohttp.abc import AbstractStreamWriter
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError
from msgspec import Struct
from multidict import CIMultiDict
from yarl import URL

from sidecar.containers.recent import Recent
from sidecar.protocol.fields import Body
from sidecar.protocol.routes import is_openai_url
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.upstream.headers import Headers

T = TypeVar("T")
log = structlog.get_logger()

CONNECT_TIMEOUT = 5.0
QUERY_TIMEOUT = 2.0  # for the sidecar's own questions
MOST_KEPT = 256
_SLICE = 256 << 10
_LONGEST_CHUNK = 1 << 20  # a longer one is passed on in parts


class Unreachable(Refusal):
    """No connection was made, so the request was not delivered."""


class Dropped(Refusal):
    """The connection broke after it was made."""


class CutShort(Dropped):
    """In mid-answer, in a stream that can be continued."""


class KeyRefused(Refusal):
    """The server would not have the sidecar's own key."""


class Answer(Struct, frozen=True):
    response: aiohttp.ClientResponse
    first_chunk: bytes

    async def beginning(self, size: int) -> bytes:
        """The body, until it has that size, ends or breaks off."""
        body = bytearray(self.first_chunk)
        with suppress(aiohttp.ClientError):
            while len(body) < size and not self.response.content.at_eof():
                body += await self.response.content.readany()
        return bytes(body)


async def next_chunk(response: aiohttp.ClientResponse) -> bytes:
    """As the upstream cut it, however the network did: simple clients parse each HTTP chunk as one record."""
    content = response.content
    chunk, is_whole = await content.readchunk()
    if is_whole or "Transfer-Encoding" not in response.headers:
        return chunk
    parts = [chunk]
    size = len(chunk)
    while not is_whole and size < _LONGEST_CHUNK and not content.at_eof():
        chunk, is_whole = await content.readchunk()
        parts.append(chunk)
        size += len(chunk)
    return b"".join(parts)


class OutgoingBody(aiohttp.Payload):
    """It has a length: with chunks, Ollama would not notice us hanging up. It is written once, and then let go."""

    _autoclose = True
    was_sent = False

    def __init__(self, body: Body) -> None:
        super().__init__(body)
        self._size = len(body)

    async def write(self, writer: AbstractStreamWriter) -> None:
        body = memoryview(self._value)
        self._value = b""
        for start in range(0, len(body), _SLICE):  # in slices, so that other streams go on
            await writer.write(body[start : start + _SLICE])
        self.was_sent = True

    def decode(self, encoding: str = "utf-8", errors: str = "strict") -> str:
        return bytes(self._value).decode(encoding, errors)


class _Connection(ResponseHandler):
    """When a body's framing is garbled, aiohttp 3.14 closes the connection and leaves its reader waiting for ever."""

    def set_exception(self, error: Any, *cause: Any) -> None:
        if isinstance(error, HttpProcessingError) and self._payload and not self._payload.is_eof():
            self._payload.set_exception(aiohttp.ClientPayloadError("the body is garbled"))
        super().set_exception(error, *cause)


def open_session(connector: aiohttp.BaseConnector | None = None) -> aiohttp.ClientSession:
    """A client that adds nothing, changes nothing, and has no queue or deadline of its own."""
    connector = connector or aiohttp.TCPConnector(limit=0)
    factory: Any = partial(_Connection, loop=asyncio.get_running_loop())
    connector._factory = factory  # noqa: SLF001  (aiohttp has no public way to choose it)
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
    )


class Upstream:
    def __init__(
        self, session: aiohttp.ClientSession, url: str, key_variable: str | None, via: str, is_stranger: bool = False
    ) -> None:
        self.url = url
        self.via = via
        self.speaks_only_openai = is_openai_url(url)
        self.last_seen: Recent[tuple[str, str], bytes] = Recent(MOST_KEPT)  # answers to `query`, by path and subject
        self._session = session
        self._is_hosted = self.speaks_only_openai or url.startswith("https:")  # Ollama itself never compresses
        self._base = url.removesuffix("/v1")
        self._key = os.environ[key_variable].strip() if key_variable else None
        self.has_our_key = bool(self._key)
        self._is_stranger = is_stranger  # it never sees the caller's key

    async def send(
        self, method: str, path: str, headers: Headers, body: OutgoingBody | AsyncIterator[bytes] | None
    ) -> Answer:
        """Returns once the answer's body has begun: until then a failure can still be hidden from the client."""
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
            headers.popall("x-api-key", None)
        if self._is_hosted:  # a compressed answer hides its usage, and cannot follow a filler
            headers.popall("Accept-Encoding", None)
        if isinstance(body, OutgoingBody):
            headers["Content-Length"] = str(body.size)
        headers.add("Via", self.via)
        try:
            url = URL(self._base + path, encoded=True)
            response = await self._session.request(method, url, headers=headers, data=body, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._unreachable(error) from None
        except aiohttp.ClientError:
            raise self._dropped() from None
        try:
            if response.status == 401 and (self._key or self._is_stranger):
                message = f"the upstream at {self.url} refused the sidecar's own key, not yours; check its apiKeyEnv"
                raise KeyRefused(502, Outcome.UPSTREAM_FAILED, message, is_final=True)
            return Answer(response, await next_chunk(response))
        except BaseException as error:
            response.close()
            if isinstance(error, aiohttp.ClientError):
                raise self._dropped() from None
            raise

    async def fetch(
        self, method: str, path: str, body: bytes | None = None, **headers: str
    ) -> tuple[aiohttp.ClientResponse, bytes]:
        """A request of the sidecar's own, read to its end."""
        fields = CIMultiDict({"User-Agent": "ollama-sidecar", **headers})
        answer = await self.send(method, path, fields, OutgoingBody(body) if body else None)
        return answer.response, await self.read(answer)

    async def read(self, answer: Answer) -> bytes:
        try:
            async with answer.response as response:
                return answer.first_chunk + await response.content.read()
        except aiohttp.ClientError:
            raise self._dropped() from None

    async def query(self, path: str, shape: type[T], question: object = None, subject: str = "") -> T | None:
        """None if the upstream answered, but not as Ollama would. Otherwise it raises Refusal or TimeoutError."""
        body = msgspec.json.encode(question) if question else None
        async with asyncio.timeout(QUERY_TIMEOUT):
            response, content = await self.fetch("POST" if body else "GET", path, body)
        if response.status == 508:
            log.error("the sidecar is pointed at itself", upstream=self.url)
        if response.status >= 500:
            raise self._dropped()
        if response.status != 200:
            return None
        try:
            answer = msgspec.json.decode(content, type=shape)
        except ValueError:
            return None
        self.last_seen.remember((path, subject), content)
        return answer

    def _unreachable(self, error: OSError) -> Unreachable:
        why = os.strerror(error.errno) if error.errno and error.errno > 1 else type(error).__name__
        message = f"the upstream at {self.url} cannot be reached ({why}); check that it is running"
        return Unreachable(502, Outcome.UPSTREAM_AWAY, message, 5.0)

    def _dropped(self) -> Dropped:
        message = f"the upstream at {self.url} failed before its answer was complete; see its log"
        return Dropped(502, Outcome.UPSTREAM_FAILED, message)
