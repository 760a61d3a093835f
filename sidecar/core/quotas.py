"""Daily quotas. A request counts from the moment it arrives, so a burst cannot overshoot."""

from collections import Counter

from sidecar.core.containers import Ranking
from sidecar.core.limits import AccountId
from sidecar.core.ticket import Denial, Reason, Ticket

MAX_COUNTS = 20_000


class Quotas:
    def __init__(self) -> None:
        self.day = ""
        self.used: dict[AccountId, float] = {}
        self.changed: set[AccountId] = set()  # for whoever stores the counts; it clears this
        self._pending: Counter[AccountId] = Counter()
        self._least_used: Ranking[AccountId] = Ranking()

    def turn_to(self, day: str) -> None:
        if day != self.day:
            self.day, self.used, self.changed, self._least_used = day, {}, set(), Ranking()

    def denial(self, ticket: Ticket) -> Denial | None:
        """The quota that is spent, if any. What others have reserved counts until this one has reserved."""
        for charge in ticket.charges:
            if charge.limit.rate is None:
                pending = 0 if charge.paid else self._pending[charge.account]
                if self.used.get(charge.account, 0) + pending >= charge.limit.capacity:
                    return Denial(Reason.QUOTA, charge=charge)
        return None

    def reserve(self, ticket: Ticket) -> None:
        for charge in ticket.charges:
            if charge.limit.rate is None:
                self._pending[charge.account] += int(charge.amount)
                charge.paid = True

    def settle(self, ticket: Ticket, tokens: int | None) -> None:
        for charge in ticket.charges:
            if charge.limit.rate is None and charge.paid:
                charge.paid = False
                self._pending[charge.account] -= int(charge.amount)
                if not self._pending[charge.account]:
                    del self._pending[charge.account]
                if actual := charge.actual(tokens):
                    self.add(charge.account, actual, charge.limit.capacity)

    def add(self, account: AccountId, amount: float, capacity: float) -> None:
        used = self.used[account] = self.used.get(account, 0) + amount
        self.changed.add(account)
        self._least_used.put(account, used / capacity)
        if len(self.used) > MAX_COUNTS:  # whoever has the most left gains the least by being forgotten
            forgotten = self._least_used.first()
            self._least_used.discard(forgotten)
            del self.used[forgotten]
            self.changed.add(forgotten)
