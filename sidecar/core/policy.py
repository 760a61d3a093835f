"""What the scheduler is told of the configuration."""

from math import inf
from typing import NamedTuple

REQUESTS = "requests"
TOKENS = "tokens"  # an LLM's, prompt and output together


class Account(NamedTuple):
    """One key's count under one limit."""

    rule: str  # such as "global" or "model:qwen3:32b"
    unit: str
    key: str  # such as "caller:alice"


class RateLimit(NamedTuple):
    """Each key has a token bucket of this size and rate."""

    rule: str
    unit: str
    capacity: float
    rate: float  # refill per second
    rejects: bool = False  # when empty, rather than holding the request

    def __str__(self) -> str:
        if self.unit == TOKENS:
            return f"{self.capacity:,.0f} tokens a minute"
        return f"{self.rate:g} requests a second, burst {self.capacity:g}"


class Quota(NamedTuple):
    """Each key may use this much in a day."""

    rule: str
    unit: str
    capacity: float

    def __str__(self) -> str:
        return f"{self.capacity:,.0f} {self.unit} a day"


class Policy(NamedTuple):
    leak_rate: float | None = None
    slots: int | None = None
    capacity: int = 10_000
    max_bytes: float = inf
    max_wait: float | None = None
    max_turn: float | None = None
    preempts: bool = True
    outage_wait: float = 60.0
    rate_limits: tuple[RateLimit, ...] = ()
    quotas: tuple[Quota, ...] = ()
    shares_limits: bool = False  # with other sidecars, who must hear of every change to a balance
