"""Daily quotas. A request counts from the moment it arrives, so a burst cannot overshoot."""

from collections.abc import Iterable
from heapq import nsmallest

from sidecar.containers.recent import Recent
from sidecar.core.limits.bill import Bill, amount_for
from sidecar.core.policy import Account, Quota
from sidecar.core.snapshot import Denial, DenialReason, QuotaCount, QuotaView

MAX_COUNTS = 20_000
_NOTHING = QuotaCount()


class Quotas:
    def __init__(self) -> None:
        self.day = ""
        self.used: dict[Account, float] = {}
        self.changed: set[Account] | None = None  # since they were last taken, if anybody wants them
        self._quotas: dict[tuple[str, str], Quota] = {}
        self._pending: dict[Account, int] = {}
        self._elsewhere: Recent[Account, QuotaCount] = Recent(MAX_COUNTS)  # the sum of the other sidecars

    def configure(self, quotas: Iterable[Quota]) -> None:
        self._quotas = {(quota.rule, quota.unit): quota for quota in quotas}

    def begin_day(self, day: str) -> None:
        self.day = day
        self.used = {}
        self._elsewhere.clear()

    def reserve(self, bill: Bill) -> None:
        bill.is_reserved = True
        for account, amount in bill.reservations.items():
            self._add_pending(account, amount)

    def settle(self, bill: Bill, tokens: int | None) -> None:
        """Replace what was reserved with what was used. `tokens` is None for a request that never ran."""
        if not bill.is_reserved:
            return
        bill.is_reserved = False
        for account, amount in bill.reservations.items():
            self._add_pending(account, -amount)
            self.add_use(account, amount_for(account, tokens))

    def add_use(self, account: Account, amount: float) -> None:
        if amount:
            self.used[account] = self.used.get(account, 0) + amount
        if len(self.used) > MAX_COUNTS:  # whoever has the most left gains the least by being forgotten
            for forgotten in nsmallest(MAX_COUNTS // 20, self.used, key=self._share_used):
                del self.used[forgotten]

    def learn(self, account: Account, elsewhere: QuotaCount) -> None:
        """Take in the other sidecars' sum. Use never falls within a day: a lower sum means that some was lost."""
        known = self._elsewhere.get(account, _NOTHING)
        self._elsewhere.remember(account, QuotaCount(max(known.used, elsewhere.used), elsewhere.pending))

    # Queries

    def denial(self, bill: Bill) -> Denial | None:
        """The quota that is spent, if any. What others have reserved counts until this one has reserved."""
        for account in bill.reservations:
            quota = self._quotas.get(account[:2])
            elsewhere = self._elsewhere.get(account, _NOTHING)
            taken = self.used.get(account, 0) + elsewhere.used
            if not bill.is_reserved:
                taken += self._pending.get(account, 0) + elsewhere.pending
            if quota and taken >= quota.capacity:
                return Denial(DenialReason.QUOTA, limit=quota, by_own_limit=True)
        return None

    def count(self, account: Account) -> QuotaCount:
        """This sidecar's own."""
        return QuotaCount(self.used.get(account, 0), self._pending.get(account, 0))

    def view(self, account: Account) -> QuotaView | None:
        quota = self._quotas.get(account[:2])
        taken = sum(self.count(account)) + sum(self._elsewhere.get(account, _NOTHING))
        return QuotaView(account, quota.capacity, taken) if quota else None

    def accounts(self) -> frozenset[Account]:
        return frozenset((*self.used, *self._pending))

    def _share_used(self, account: Account) -> float:
        quota = self._quotas.get(account[:2])
        return self.used[account] / quota.capacity if quota else 0.0

    def _add_pending(self, account: Account, amount: int) -> None:
        pending = self._pending.pop(account, 0) + amount
        if pending:
            self._pending[account] = pending
        if self.changed is not None:
            self.changed.add(account)
