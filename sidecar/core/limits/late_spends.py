"""What other sidecars took from buckets some time ago, as after a restart or a spell without the store."""

from sidecar.core.limits.rate_limits import RateLimits
from sidecar.core.limits.token_bucket import TokenBucket
from sidecar.core.policy import Account


class LateSpends:
    """They are played through buckets of their own, and only what the refill has not made good is charged."""

    def __init__(self, rate_limits: RateLimits) -> None:
        self._rate_limits = rate_limits
        self._buckets: dict[Account, TokenBucket] = {}

    def add(self, account: Account, amount: float, spent_at: float) -> None:
        limit = self._rate_limits.limit_of(account)
        if limit:
            full = TokenBucket(limit.rate, limit.capacity, limit.capacity, spent_at)
            self._buckets.setdefault(account, full).take(amount, spent_at)

    def charge(self, now: float) -> None:
        for account, bucket in self._buckets.items():
            if bucket.missing_at(now):
                self._rate_limits.absorb(account, bucket.missing_at(now), now)
        self._buckets.clear()
