"""A server that runs models: Ollama, or anything that speaks OpenAI's API."""

import os
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from sidecar.protocol.fields import Body
from sidecar.proxy.headers import Headers
from sidecar.proxy.refusal import Refusal

CONNECT_TIMEOUT = 5.0
_SLICE = 256 << 10


class Unreachable(Refusal):
    """No connection was made, so the request was not delivered."""


class Dropped(Refusal):
    """The connection broke after the request was delivered."""


class Answer(NamedTuple):
    response: aiohttp.ClientResponse
    first_chunk: bytes


def open_session() -> aiohttp.ClientSession:
    """A client that adds nothing, changes nothing, and has no queue or deadline of its own."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
    )


class Upstream:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        key_variable: str | None,
        via: str = "",
        is_stranger: bool = False,
    ) -> None:
        self.url = url
        self.speaks_only_openai = url.endswith("/v1")
        self.session = session
        self._is_hosted = self.speaks_only_openai or url.startswith("https:")  # Ollama itself never compresses
        self._via = via
        self._base = url.removesuffix("/v1")
        self._key = os.environ[key_variable].strip() if key_variable else None
        self.has_our_key = bool(self._key)
        self._is_stranger = is_stranger  # it never sees the caller's key

    async def send(
        self, method: str, target: str, headers: Headers, body: Body | AsyncIterator[bytes] | None
    ) -> Answer:
        """Returns once the answer's body has begun: until then a failure can still be hidden from the client."""
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
            headers.popall("x-api-key", None)
        if self._is_hosted:  # a compressed answer hides its usage, and cannot follow a filler
            headers.popall("Accept-Encoding", None)
        if self._via:
            headers.add("Via", self._via)
        data: Any = body
        if isinstance(body, bytes | bytearray):
            headers["Content-Length"] = str(len(body))  # with chunks, Ollama would not notice us hanging up
            data = body if len(body) <= _SLICE else _slices(body)
        try:
            url = URL(self._base + target, encoded=True)
            response = await self.session.request(method, url, headers=headers, data=data, allow_redirects=False)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 1 else type(error).__name__
            message = f"the upstream at {self.url} cannot be reached ({why}); check that it is running"
            raise Unreachable(502, "upstream_away", message, 5.0) from None
        except aiohttp.ClientError:
            raise self.dropped() from None
        try:
            if response.status == 401 and (self._key or self._is_stranger):
                message = f"the upstream at {self.url} refused the sidecar's own key, not yours; check its apiKeyEnv"
                raise Refusal(502, "upstream_failed", message, final=True)
            return Answer(response, await response.content.readany())
        except BaseException as error:
            response.close()
            if isinstance(error, aiohttp.ClientError):
                raise self.dropped() from None
            raise

    def dropped(self) -> Dropped:
        message = f"the upstream at {self.url} failed before its answer was complete; see its log"
        return Dropped(502, "upstream_failed", message)

    async def fetch(self, method: str, path: str, body: bytes | None = None, **headers: str) -> tuple[Answer, bytes]:
        """A request of the sidecar's own, read to its end."""
        answer = await self.send(method, path, CIMultiDict({"User-Agent": "ollama-sidecar", **headers}), body)
        try:
            async with answer.response as response:
                return answer, answer.first_chunk + await response.content.read()
        except aiohttp.ClientError:
            raise self.dropped() from None


async def _slices(body: Body) -> AsyncIterator[memoryview]:
    view = memoryview(body)
    for start in range(0, len(view), _SLICE):
        yield view[start : start + _SLICE]
