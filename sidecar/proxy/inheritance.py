"""What a waiting request takes along to the next process, and how that one goes on with it."""

import time

from aiohttp import web
from msgspec import Struct

from sidecar.core.request import TicketId
from sidecar.core.snapshot import Seniority, Wait
from sidecar.protocol.fields import Body
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.outbound.replies import send_headers

_FRAMING = (b"content-length", b"transfer-encoding", b"expect")
_FIRST_TICKET = -(1 << 40)  # before every request that is new


class Inheritance(Struct, frozen=True):
    """Its times are of the monotonic clock, which all processes share."""

    id: str
    began: float
    left_at: float
    wait: dict[str, float]
    guarded: tuple[str, ...]
    has_headers: bool  # its client has been sent those of a stream


class _BegunResponse(web.StreamResponse):
    async def _write_headers(self) -> None:
        """The last process has sent them. aiohttp 3.14 has no public way to leave them out."""


class Inheritances:
    def __init__(self) -> None:
        self._expected: dict[web.RequestHandler, tuple[Inheritance, TicketId]] = {}
        self._last_ticket = _FIRST_TICKET

    def expect(self, connection: web.RequestHandler, inheritance: Inheritance) -> None:
        """They keep the order in which they are expected."""
        self._last_ticket += 1
        self._expected[connection] = inheritance, TicketId(self._last_ticket)

    @property
    def are_expected(self) -> bool:
        return any(connection.transport for connection in self._expected)

    async def restore(self, exchange: Exchange) -> None:
        """Due before anything can refuse the exchange. It does nothing to one that is new."""
        if exchange.http.protocol not in self._expected:
            return
        inheritance, ticket = self._expected.pop(exchange.http.protocol)
        wait = Wait(*(inheritance.wait.get(cause, 0.0) for cause in Wait._fields))
        restart = Wait(operator=exchange.began - inheritance.left_at)
        exchange.seniority = Seniority(ticket, wait.plus(restart), is_admitted=True)
        exchange.id = inheritance.id
        exchange.began = inheritance.began
        exchange.guarded = inheritance.guarded
        if inheritance.has_headers:
            exchange.reply.is_stream = True
            await send_headers(exchange, _BegunResponse())


def can_be_inherited(exchange: Exchange) -> bool:
    """Its client has nothing of an answer."""
    return not exchange.reply.meter and not exchange.attempt.is_relayed


def inheritance_of(exchange: Exchange, wait: Wait) -> Inheritance:
    has_headers = exchange.reply.response is not None
    return Inheritance(exchange.id, exchange.began, time.monotonic(), wait._asdict(), exchange.guarded, has_headers)


def as_sent(exchange: Exchange, closes_connection: bool) -> tuple[bytes, Body]:
    """The request's head and body, in HTTP."""
    http = exchange.http
    left_out = (*_FRAMING, b"content-encoding") if exchange.was_decompressed else _FRAMING
    lines = [
        f"{http.method} {http.raw_path} HTTP/{http.version.major}.{http.version.minor}".encode(
            errors="surrogateescape"
        ),
        *(b"%b: %b" % (name, value) for name, value in http.raw_headers if name.lower() not in left_out),
        b"Content-Length: %d" % len(exchange.body),
        *([b"Connection: close"] if closes_connection else []),
    ]
    return b"\r\n".join(lines) + b"\r\n\r\n", exchange.body
