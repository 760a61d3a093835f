"""What the scheduler answers with. All of it is frozen, so it may be kept, and read from any thread."""

from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.policy import Account, Quota, RateLimit
from sidecar.core.request import Request, TicketId


class State(Enum):
    """Where a ticket is. ticket.py lists the moves between these."""

    UNPLACED = auto()  # new, denied, or between two targets
    HELD = auto()  # by one of its caller's own buckets
    QUEUED = auto()  # for the GPU
    QUEUED_ELSEWHERE = auto()  # for a slot on its fallback's server
    SUSPENDED = auto()  # by an operator's pause
    IN_DEBT = auto()  # its caller's token budget is overdrawn
    BACKING_OFF = auto()  # after an attempt that failed
    SENT_AHEAD = auto()  # as a spare: inside the upstream, and not known to have a slot
    RUNNING = auto()  # an attempt is under way
    DELIVERING = auto()  # the upstream has finished, and the client is still reading
    DONE = auto()


class WaitReason(StrEnum):
    OWN_LIMIT = "own limit"
    OWN_REQUESTS = "own requests"
    OTHER_CALLERS = "other callers"
    ANOTHER_MODEL = "another model"
    OTHER_OPTIONS = "other options"
    MODEL_LOAD = "model load"
    WARM_TURN = "warm turn"
    LEAK_RATE = "leak rate"
    UPSTREAM_AWAY = "upstream away"
    RETRY = "retry"
    PAUSED = "paused"
    SUSPENDED = "operator's pause"
    FALLBACK_BUSY = "fallback busy"


class Wait(NamedTuple):
    """The seconds that a request spent outside its attempts, by what it waited for."""

    own_limit: float = 0.0
    own_requests: float = 0.0
    other_callers: float = 0.0
    upstream: float = 0.0  # an outage, or the pause before a retry
    operator: float = 0.0  # who had paused its caller, or was restarting the sidecar

    @property
    def total(self) -> float:
        return sum(self)

    def plus(self, more: "Wait") -> "Wait":
        return Wait(self[0] + more[0], self[1] + more[1], self[2] + more[2], self[3] + more[3], self[4] + more[4])


class Seniority(NamedTuple):
    """What a request has earned before it was submitted: in an earlier process, or before its client sent it again."""

    ticket: TicketId  # that no other ticket has now
    wait: Wait = Wait()
    is_admitted: bool = False  # and it has not left since, so a limit may hold it but not turn it away


class DenialReason(Enum):
    RATE = auto()
    QUOTA = auto()
    FULL = auto()
    MAX_WAIT = auto()
    OUTAGE = auto()
    UNLOADED = auto()  # a proof's model is no longer there
    FALLBACK_DUE = auto()  # it could go on waiting, but its fallback is the better bet


class Denial(Struct, frozen=True):
    """Why a ticket will not run on its target."""

    reason: DenialReason
    retry_after: float = 0.0
    limit: RateLimit | Quota | None = None
    outage_cause: str = ""
    by_own_limit: bool = False  # a limit of its caller's refused it, or was holding it


class BucketReading(Struct, frozen=True):
    """A bucket as one request left it."""

    limit: RateLimit
    remaining: float
    full_at: float


class TicketView(Struct, frozen=True):
    depth: int  # how many were waiting when it arrived
    forecast: float | None  # the wait that it was promised then; None in an outage
    wait: Wait
    buckets: tuple[BucketReading, ...]
    gpu_seconds: float = 0.0
    load_seconds: float = 0.0  # spent waiting for its model to load
    load_payer: Request | None = None  # another caller's request, which unloaded the model and pays for that load
    wasted_seconds: float = 0.0  # GPU time of attempts that were given up, and of reading again after a pause
    interruptions: int = 0
    was_continued: bool = False
    reread_seconds: float = 0.0  # spent on text that had been cached, until somebody else took the slot
    evicted: bool = False  # it pushed out another model, or the same one with other options
    waited_for: str | None = None  # the name of the other caller who was most in its way
    runs: tuple[tuple[float, float], ...] = ()  # when each attempt that has ended got its slot, and gave it up


class Phase(StrEnum):
    LOADING = "loading"
    WORKING = "working"
    ANSWERING = "answering"


class AttemptView(Struct, frozen=True):
    phase: Phase
    running_seconds: float
    expected_seconds: float = 0.0


class Obstacle(Struct, frozen=True):
    """What a ticket waits for now."""

    reason: WaitReason
    rule: str = ""  # of its own limit
    is_sent_ahead: bool = False


class Outage(Struct, frozen=True):
    """An open circuit breaker."""

    weights: str | None  # of the model that fails, or None if the whole upstream is away
    cause: str
    is_probing: bool


class Snapshot(Struct, frozen=True):
    waiting: int
    waiting_bytes: int
    running: int
    oldest_wait: float
    busy_seconds: float
    paused_seconds: float
    is_loading: bool
    slots: Mapping[str, int]  # by weights
    outages: tuple[Outage, ...]

    def slots_of(self, weights: str) -> int:
        return self.slots.get(weights, 1)

    @property
    def breaker(self) -> str:
        if not self.outages:
            return "closed"
        return "half-open" if all(outage.is_probing for outage in self.outages) else "open"

    @property
    def outage_cause(self) -> str:
        return "; ".join(outage.cause for outage in self.outages)


class BucketView(Struct, frozen=True):
    account: Account
    level: float  # below zero is a debt
    capacity: float
    rate: float
    updated: float
    held: int


class QuotaCount(NamedTuple):
    used: float = 0.0
    pending: float = 0.0  # reserved by requests that have not ended


class QuotaView(Struct, frozen=True):
    account: Account
    capacity: float
    taken: float  # used or reserved, on any sidecar


class LimitChanges(Struct, frozen=True):
    """What other sidecars have yet to hear."""

    spends: Mapping[Account, float]  # taken from buckets; a refund is negative
    quotas: frozenset[Account]  # whose counts have changed


class Step(Struct, frozen=True):
    """What one call of `Scheduler.step` decided."""

    tickets: tuple[TicketId, ...]  # started, recalled or denied
    reports_wanted: tuple[TicketId, ...]  # streams that may have to give way; each is due a `Scheduler.report`
    deadline: float  # when to step again, if nothing happens sooner
    outages: tuple[Outage, ...]
    models_may_have_changed: bool  # so the upstream should be asked what it has loaded
    has_limit_changes: bool
