"""An answer that the sidecar gives itself, and the wording of those that the core decides on."""

import time

from sidecar.core.ticket import Denial, Reason
from sidecar.proxy.days import next_midnight


class Refusal(Exception):
    """`message` goes to the client and to the log, so it never holds a prompt, an answer or a key."""

    def __init__(
        self, status: int, outcome: str, message: str, retry_after: float | None = None, *, final: bool = False
    ) -> None:
        super().__init__(message)
        self.status = status
        self.outcome = outcome
        self.message = message
        self.retry_after = retry_after
        self.final = final  # trying again would not help, and the SDKs are told so


def refusal_for(denial: Denial, outage: str) -> Refusal:
    later = min(max(denial.retry_after, 1.0), 60.0)  # SDKs ignore a longer Retry-After
    match denial:
        case Denial(Reason.RATE, wait, charge) if charge and charge.limit.rate:
            limit = charge.limit
            rate = f"{limit.capacity:g} tokens a minute" if limit.unit == "tokens" else f"{limit.rate:g} a second"
            message = f"rate limit reached ({limit.rule}: {rate}); try again in {wait:.1f} s"
            return Refusal(429, "rate_limited", message, wait)
        case Denial(Reason.QUOTA, _, charge) if charge:
            limit, midnight = charge.limit, next_midnight()
            message = (
                f"the daily quota of {limit.capacity:,.0f} {limit.unit} ({limit.rule}) is spent, counting requests "
                f"that are waiting; it resets at {midnight:%Y-%m-%d %H:%M %Z}"
            )
            return Refusal(429, "quota_spent", message, midnight.timestamp() - time.time(), final=True)
        case Denial(Reason.FULL):
            message = "the queue is full and you have the most waiting; send fewer at once, or try again later"
            return Refusal(503, "queue_full", message, later)
        case Denial(Reason.MAX_WAIT):
            message = "the request waited for longer than queue.maxWait allows; try again later"
            return Refusal(503, "waited_too_long", message, later)
        case _:
            message = f"{outage}, and did not recover within upstream.outageWait; try again later"
            return Refusal(503, "upstream_away", message, 5.0)


def shutting_down() -> Refusal:
    return Refusal(503, "shutdown", "the sidecar is restarting; try again in a moment", 1.0)
