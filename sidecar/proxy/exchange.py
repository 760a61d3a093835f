"""Everything about one request while it is in the sidecar, and the record that it leaves."""

import re
from dataclasses import dataclass, field
from enum import Enum, auto
from random import getrandbits
from typing import NamedTuple

from aiohttp import web

from sidecar.config.settings import Settings
from sidecar.core.limits import Charge
from sidecar.core.ticket import Report, Ticket
from sidecar.protocol.fields import Body
from sidecar.protocol.meter import Meter
from sidecar.protocol.peek import Ask
from sidecar.protocol.routes import Route
from sidecar.proxy.identity import Caller
from sidecar.proxy.interrupts import Interrupts

_WELL_FORMED_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:-]{0,63}")
UNKNOWN_MODEL = "(unknown)"


class Awaiting(Enum):
    UPLOAD = auto()
    UPSTREAM = auto()
    READER = auto()


class Record(NamedTuple):
    """One for each request. The log, the metrics, the usage store and the advice are all made from it."""

    id: str
    caller: str
    source: str
    method: str
    route: str
    status: int
    outcome: str
    detail: str | None
    seconds: float
    # The rest is only for a request that was queued.
    queued: bool = False
    names_user: bool = False
    is_configured: bool = False  # the caller is a key's own name, of which there are only so many
    model: str = ""  # the one that ran
    model_exists: bool = False  # so it is safe as a label
    fallback_from: str | None = None
    priority: str = ""
    ran: bool = False
    report: Report = Report()
    depth: int = 0
    forecast: float = 0.0
    wait: float = 0.0
    own_limit_wait: float = 0.0
    load_wait: float = 0.0
    gpu_seconds: float = 0.0
    wasted_seconds: float = 0.0
    retries: int = 0
    interruptions: int = 0
    reloaded: bool = False  # it pushed out a model, or the same one with other options
    options: tuple[tuple[str, float], ...] = ()
    bucket: Charge | None = None

    @property
    def runner(self) -> str:
        """The model with the options that it was loaded for."""
        return " ".join((self.model, *(f"{name}={value}" for name, value in self.options)))


@dataclass(slots=True, eq=False)
class Exchange:
    request: web.Request
    settings: Settings
    route: Route
    target: str  # the path and query as sent, less any key
    path_key: str | None
    caller: Caller
    began: float
    id: str
    interrupts: Interrupts = field(default_factory=Interrupts)
    readable_by: str | None = None  # the web origin that may read what the sidecar itself answers

    body: Body | None = None  # None: it is passed on as it comes
    ask: Ask = field(default_factory=Ask)
    model: str = ""
    fallback_from: str | None = None
    ticket: Ticket | None = None
    earlier_wait: float = 0.0  # under tickets that were given up
    retries: int = 0
    drops: int = 0
    was_delivered: bool = False
    sent_in_outage: bool = False

    response: web.StreamResponse | None = None  # once its headers have gone out
    is_stream: bool = False  # so an error can still be sent, as a record
    meter: Meter | None = None
    report: Report | None = None
    status: int = 499  # as nginx logs a client that left
    outcome: str = "client_left"
    detail: str | None = None

    # For the watchdog.
    awaiting: Awaiting | None = None
    progress: int = 0
    seen_progress: int = -1
    seen_at: float = 0.0

    def expect(self, awaiting: Awaiting | None) -> None:
        self.awaiting = awaiting
        self.progress += 1

    def bucket(self, unit: str) -> Charge | None:
        for charge in self.ticket.charges if self.ticket else ():
            if charge.limit.unit == unit and charge.limit.rate:
                return charge
        return None

    def waited(self, now: float) -> float:
        if not (ticket := self.ticket):
            return 0.0
        # Only a stream shows that it was still waiting after it was sent ahead. Any other may have been generating.
        ends_when_sent = ticket.started is not None and not self.ask.streams
        return self.earlier_wait + (ticket.sent - ticket.arrived if ends_when_sent else ticket.waited(now))

    def record(self, now: float, model_exists: bool) -> Record:
        caller, ticket = self.caller, self.ticket
        basics = (self.id, caller.name, caller.source, self.request.method, self.route.name)
        ending = (self.status, self.outcome, self.detail, now - self.began)
        if not ticket:
            return Record(*basics, *ending)
        return Record(
            *basics,
            *ending,
            queued=True,
            names_user=bool(caller.user),
            is_configured=bool(caller.key) and not caller.user,
            model=self.model or UNKNOWN_MODEL,
            model_exists=model_exists,
            fallback_from=self.fallback_from,
            priority=ticket.priority.name.lower(),
            ran=self.report is not None,
            report=self.report or Report(),
            depth=ticket.depth,
            forecast=ticket.forecast,
            wait=self.waited(now),
            own_limit_wait=min(ticket.held(now), self.waited(now)),
            load_wait=ticket.load_seconds,
            gpu_seconds=ticket.gpu_seconds,
            wasted_seconds=ticket.wasted_seconds,
            retries=self.retries,
            interruptions=ticket.interruptions,
            reloaded=ticket.evicts,
            options=self.ask.options,
            bucket=self.bucket("requests"),
        )


def request_id(request: web.Request) -> str:
    sent = request.headers.get("X-Request-Id")
    return sent if sent and _WELL_FORMED_ID.fullmatch(sent) else f"{getrandbits(48):012x}"
