"""The one record that each request leaves. The log, the metrics, the usage store and the advice are made from it."""

from msgspec import Struct

from sidecar.core.policy import REQUESTS
from sidecar.core.request import Priority, Request, Runner, Usage
from sidecar.core.snapshot import BucketReading, TicketView
from sidecar.protocol.paths import loggable
from sidecar.protocol.routes import Kind
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.refusal import Outcome

UNKNOWN_MODEL = "(unknown)"


class QueueRecord(Struct, frozen=True):
    """The part that only a request that was queued has."""

    model: str  # the one that ran
    model_exists: bool  # so it is safe as a label
    ticket: TicketView
    usage: Usage | None  # None if it never ran
    priority: str = "normal"
    options: tuple[tuple[str, float], ...] = ()
    fallback_from: str | None = None
    fallback_url: str | None = None
    retries: int = 0

    # For a replay.
    ticket_id: int = 0
    request: Request = Request("")
    key_name: str | None = None
    user: str | None = None
    asked_priority: Priority = Priority.INTERACTIVE
    loaded_as: Runner | None = None  # None on another server
    answered_at: float | None = None
    is_pausable: bool = False
    upstream_stops_reading: bool = False

    @property
    def runner(self) -> str:
        """The model with the options that it was loaded for."""
        return " ".join((self.model, *(f"{name}={value}" for name, value in self.options)))

    @property
    def request_bucket(self) -> BucketReading | None:
        return next((bucket for bucket in self.ticket.buckets if bucket.limit.unit == REQUESTS), None)

    @property
    def load_payer(self) -> str | None:
        """Another caller, who unloaded the model and is charged for loading it again."""
        return self.ticket.load_payer.caller_name if self.ticket.load_payer and self.ticket.load_seconds else None


class Record(Struct, frozen=True):
    id: str
    caller: str
    source: str
    method: str
    route: str
    status: int
    outcome: Outcome
    detail: str | None
    seconds: float
    began: float = 0.0  # by the scheduler's clock
    owner: str = ""
    names_user: bool = False
    is_configured: bool = False  # the caller is a key's own name, of which there are only so many
    lacks_key: bool = False  # on a route that reads one
    path: str = ""  # of a route that is not known, as far as it is safe to show
    model: str = ""  # that it named
    unloads: bool = False  # its model
    guarded: tuple[str, ...] = ()
    queue: QueueRecord | None = None


def record_of(exchange: Exchange, model_exists: bool, now: float) -> Record:
    caller = exchange.caller
    ending = exchange.reply.ending
    detail = ending.detail
    submission = exchange.submission
    queue = None
    if submission and submission.receipt:
        plan = submission.plan
        detail = detail or plan.note
        queue = QueueRecord(
            model=plan.model or UNKNOWN_MODEL,
            model_exists=model_exists,
            ticket=submission.receipt.ticket,
            usage=submission.receipt.usage,
            priority=submission.request.priority.name.lower(),
            options=submission.options,
            fallback_from=plan.asked_model if plan.fallback else None,
            fallback_url=plan.fallback.url if plan.fallback else None,
            retries=plan.retries,
            ticket_id=submission.ticket,
            request=submission.request,
            key_name=caller.key.name if caller.key else None,
            user=caller.user,
            asked_priority=caller.asked_priority,
            loaded_as=submission.receipt.runner,
            answered_at=submission.answered_at,
            is_pausable=submission.is_pausable,
            upstream_stops_reading=submission.receipt.upstream_stops_reading,
        )
    return Record(
        id=exchange.id,
        caller=caller.name,
        source=caller.source,
        method=exchange.http.method,
        route=exchange.route.name,
        status=ending.status,
        outcome=ending.outcome,
        detail=detail,
        seconds=now - exchange.began,
        began=exchange.began,
        owner=caller.owner,
        names_user=bool(caller.user),
        is_configured=bool(caller.key) and not caller.user,
        lacks_key=not caller.key and exchange.route.kind is not Kind.OPEN,
        path="" if exchange.route.is_known else loggable(exchange.path, exchange.settings.auth.by_digest),
        model=exchange.info.model,
        unloads=exchange.info.unloads and ending.outcome is Outcome.OK,
        guarded=exchange.guarded,
        queue=queue,
    )
