"""A limit, and one request's charge against it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Limit(NamedTuple):
    rule: str  # such as "global" or "model:qwen3:32b"
    unit: str  # "requests" or "tokens"
    capacity: float
    rate: float | None = None  # refill per second; None makes it a daily quota
    rejects: bool = False


AccountId = tuple[str, str, str]


@dataclass(slots=True, eq=False)
class Charge:
    limit: Limit
    key: str
    amount: float = 1.0
    paid: bool = False
    # The bucket as this request left it.
    remaining: float = 0.0
    full_at: float = 0.0

    account: AccountId = field(init=False)

    def __post_init__(self) -> None:
        self.account = self.limit.rule, self.limit.unit, self.key

    def actual(self, tokens: int | None) -> float:
        """What it comes to in the end. `tokens` is None for a request that never ran."""
        if tokens is None:
            return 0.0
        return tokens if self.limit.unit == "tokens" else 1.0
