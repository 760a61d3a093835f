"""How a request can end, and the answers that the sidecar gives itself."""

import time
from enum import StrEnum, auto

from sidecar.core.policy import RateLimit
from sidecar.core.snapshot import Denial, DenialReason
from sidecar.protocol.text import Json
from sidecar.proxy.calendar import next_midnight

# openai for Python gives up on a longer Retry-After. anthropic and openai for Node sleep through any, in silence.
LONGEST_RETRY_AFTER = 120.0


class Outcome(StrEnum):
    """The log and the metrics show these in lower case."""

    OK = auto()
    UPSTREAM_ERROR = auto()  # the upstream's own, passed on
    CLIENT_LEFT = auto()
    CLIENT_STALLED = auto()
    BAD_REQUEST = auto()
    TOO_LARGE = auto()
    UNAUTHORIZED = auto()
    FORBIDDEN = auto()
    UNKNOWN_PATH = auto()
    RATE_LIMITED = auto()
    QUOTA_SPENT = auto()
    QUEUE_FULL = auto()
    WAITED_TOO_LONG = auto()
    RAN_TOO_LONG = auto()
    UPSTREAM_AWAY = auto()
    UPSTREAM_FAILED = auto()
    UPSTREAM_SILENT = auto()
    CANCELLED = auto()
    SHUTDOWN = auto()
    LOOP = auto()
    INTERNAL_ERROR = auto()


class Refusal(Exception):
    """`message` goes to the client and to the log, so it never holds a prompt, an answer or a key."""

    def __init__(
        self, status: int, outcome: Outcome, message: str, retry_after: float | None = None, *, is_final: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.outcome = outcome
        self.message = message
        self.details: Json = {"message": message}  # for the client alone; the upstream's own can take their place
        self.retry_after = retry_after
        # Trying again soon would not help, and the SDKs are told so.
        self.is_final = is_final or (retry_after or 0.0) > LONGEST_RETRY_AFTER


class Denied(Refusal):
    """The scheduler's denial, in words."""

    def __init__(self, denial: Denial) -> None:
        super().__init__(*_wording(denial), is_final=denial.reason is DenialReason.QUOTA)
        self.denial = denial


def _wording(denial: Denial) -> tuple[int, Outcome, str, float]:
    later = min(max(denial.retry_after, 1.0), 60.0)  # older SDKs ignore a longer Retry-After, and retry at once
    match denial:
        case Denial(limit=RateLimit() as limit):
            message = f"rate limit reached ({limit.rule}: {limit}); try again in {denial.retry_after:.1f} s"
            return 429, Outcome.RATE_LIMITED, message, denial.retry_after
        case Denial(limit=quota) if quota:
            midnight = next_midnight()
            message = (
                f"the daily quota of {quota.capacity:,.0f} {quota.unit} ({quota.rule}) is spent, counting requests "
                f"that are waiting; it resets at {midnight:%Y-%m-%d %H:%M %Z}"
            )
            return 429, Outcome.QUOTA_SPENT, message, midnight.timestamp() - time.time()
        case Denial(DenialReason.FULL):
            message = "the queue is full and you have the most waiting; send fewer at once, or try again later"
            return 503, Outcome.QUEUE_FULL, message, later
        case Denial(DenialReason.OUTAGE):
            message = f"{denial.outage_cause}, and did not recover within upstream.outageWait; try again later"
            return 503, Outcome.UPSTREAM_AWAY, message, 5.0
        case _:
            message = "the request waited for longer than queue.maxWait allows; try again later"
            return 503, Outcome.WAITED_TOO_LONG, message, later


def shutting_down() -> Refusal:
    return Refusal(503, Outcome.SHUTDOWN, "the sidecar is restarting; try again in a moment", 5.0)
