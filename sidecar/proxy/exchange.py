"""One request and its answer, for as long as they are in the sidecar."""

from enum import Enum, auto

from aiohttp import web
from msgspec import Struct, field

from sidecar.config.settings import Settings
from sidecar.core.request import Request, Runner, TicketId, Usage
from sidecar.core.snapshot import Seniority, TicketView
from sidecar.protocol.fields import Body
from sidecar.protocol.meter import Meter
from sidecar.protocol.peek import Options, RequestInfo
from sidecar.protocol.prefixes import Prefix
from sidecar.protocol.routes import Route
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.caller import Caller
from sidecar.proxy.continuing.continuation import Continuation
from sidecar.proxy.plan import Plan
from sidecar.proxy.refusal import Outcome
from sidecar.proxy.task_abort import TaskAbort


class Awaiting(Enum):
    """Whose move it is. The watchdog ends a request that has waited too long for it."""

    UPLOAD = auto()
    UPSTREAM = auto()
    READER = auto()


class Ending(Struct, frozen=True):
    status: int
    outcome: Outcome
    detail: str | None = None


_CLIENT_LEFT = Ending(499, Outcome.CLIENT_LEFT)  # as nginx logs it


class Receipt(Struct, frozen=True):
    """What is left of a ticket once it is settled."""

    ticket: TicketView
    usage: Usage | None  # None if it never ran
    runner: Runner | None  # None on another server
    upstream_stops_reading: bool


class Submission(Struct, eq=False):
    """What only a request that goes through the queue has."""

    ticket: TicketId
    request: Request
    plan: Plan
    options: Options  # that the plan's model has to be loaded with
    answered_at: float | None = None  # when the last attempt's answer began, unless it came in one piece
    context: int = 0  # of its model at that time, since a model that has crashed is no longer listed
    is_pausable: bool = False  # as far as was last seen
    receipt: Receipt | None = None


class Reply(Struct, eq=False):
    """What the client has been sent. The outbound package writes it."""

    response: web.StreamResponse | None = None  # once its headers have gone out
    is_stream: bool = False  # so an error can still be sent, as a record
    meter: Meter | None = None  # once the upstream has answered 200
    continuation: Continuation | None = None  # of a stream that might be continued
    ending: Ending = _CLIENT_LEFT  # unless something else happens first


class Exchange(Struct, eq=False):
    http: web.Request
    route: Route
    path: str  # with the query, as sent, less any prefix
    prefix: Prefix
    id: str
    began: float
    caller: Caller  # a reload replaces these two
    settings: Settings
    abort: TaskAbort = field(default_factory=TaskAbort)

    # Written by the inbound package.
    readable_by: str | None = None  # the web origin that may read what the sidecar itself answers
    body: Body = b""  # of a request that names a model, until no attempt can need it
    info: RequestInfo = RequestInfo()
    was_decompressed: bool = False
    guarded: tuple[str, ...] = ()  # what guards have changed

    # Of a restart.
    seniority: Seniority | None = None  # that it earned in the last process
    is_set_aside: bool = False  # for the next process, so it does not start in this one
    is_handed_over: bool = False  # so the next process writes its record

    submission: Submission | None = None  # written by tickets.py
    attempt: Attempt = field(default_factory=Attempt)  # the latest; the handler replaces it
    reply: Reply = field(default_factory=Reply)

    awaiting: Awaiting | None = None
    progress: int = 0

    def expect(self, awaiting: Awaiting | None) -> None:
        self.awaiting = awaiting
        self.progress += 1

    def send_interim(self, status: bytes) -> None:
        """aiohttp 3.14 has no way to send a 1xx when a handler chooses."""
        transport = self.http.transport
        if transport and not transport.is_closing():
            transport.write(b"HTTP/1.1 %b\r\n\r\n" % status)

    @property
    def unsent_bytes(self) -> int:
        """Of the reply: written, and not yet taken by the client."""
        transport = self.http.transport
        return transport.get_write_buffer_size() if transport else 0
