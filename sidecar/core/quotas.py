"""Daily quotas. A request counts from the moment it arrives, so a burst cannot overshoot."""

from collections import Counter
from typing import NamedTuple

from sidecar.core.containers import Ranking, Recent
from sidecar.core.limits import AccountId
from sidecar.core.ticket import Denial, Reason, Ticket

MAX_COUNTS = 20_000


class Count(NamedTuple):
    used: float = 0.0
    pending: float = 0.0  # reserved by requests that have not ended


_NOTHING = Count()


class Quotas:
    def __init__(self) -> None:
        self.day = ""
        self.used: dict[AccountId, float] = {}
        self.changed: set[AccountId] = set()  # for whoever stores the counts; it clears this
        self.outbox: set[AccountId] | None = None  # in a cluster: the counts that changed and are not yet told
        self._elsewhere: Recent[AccountId, Count] = Recent(MAX_COUNTS)  # the sum of the other sidecars
        self._pending: Counter[AccountId] = Counter()
        self._least_used: Ranking[AccountId] = Ranking()

    def turn_to(self, day: str) -> None:
        if day != self.day:
            self.day, self.used, self.changed, self._least_used = day, {}, set(), Ranking()
            self._elsewhere.clear()

    def denial(self, ticket: Ticket) -> Denial | None:
        """The quota that is spent, if any. What others have reserved counts until this one has reserved."""
        for charge in ticket.charges:
            if charge.limit.rate is None:
                account = charge.account
                elsewhere = self._elsewhere.get(account, _NOTHING)
                pending = 0 if charge.paid else self._pending.get(account, 0) + elsewhere.pending
                if self.used.get(account, 0) + elsewhere.used + pending >= charge.limit.capacity:
                    return Denial(Reason.QUOTA, charge=charge)
        return None

    def reserve(self, ticket: Ticket) -> None:
        for charge in ticket.charges:
            if charge.limit.rate is None:
                self._pending[charge.account] += int(charge.amount)
                self._post(charge.account)
                charge.paid = True

    def settle(self, ticket: Ticket, tokens: int | None) -> None:
        for charge in ticket.charges:
            if charge.limit.rate is None and charge.paid:
                charge.paid = False
                self._pending[charge.account] -= int(charge.amount)
                self._post(charge.account)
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

    def count(self, account: AccountId) -> Count:
        """This sidecar's own."""
        return Count(self.used.get(account, 0), self._pending[account])

    def accounts(self) -> set[AccountId]:
        return {*self.used, *self._pending}

    def learn(self, account: AccountId, elsewhere: Count) -> None:
        """Take in the other sidecars' sum. Use never falls within a day: a lower sum means that some was lost."""
        known = self._elsewhere.get(account, Count())
        self._elsewhere.remember(account, Count(max(known.used, elsewhere.used), elsewhere.pending))

    def _post(self, account: AccountId) -> None:
        if self.outbox is not None:
            self.outbox.add(account)
