"""Requests that were admitted on a low guess, and now wait for their token budget to come out of debt.

They go back to the queue one at a time, each when the one before has left it. The one that runs may well leave
a new debt, and so thousands of them cost no more than one.
"""

from collections.abc import Iterator
from math import inf

from sidecar.containers.ranking import Ranking
from sidecar.core.limits.bill import Bill
from sidecar.core.limits.rate_limits import Debt, RateLimits
from sidecar.core.policy import Account
from sidecar.core.request import Priority, TicketId

RECHECK_SECONDS = 1.0  # a reload or a refund may end a debt sooner

# With the weights and the priority in it, a request that will be long in the queue holds up none that would not.
_Group = tuple[Account, str, Priority]


class Debtors:
    def __init__(self, rate_limits: RateLimits) -> None:
        self._rate_limits = rate_limits
        self._bills: dict[_Group, Ranking[Bill]] = {}
        self._groups: dict[Bill, _Group] = {}  # also of those that went back to the queue and are still there
        self._checks: Ranking[_Group] = Ranking()

    @property
    def deadline(self) -> float:
        return self._checks.first_rank() if self._checks else inf

    def account_of(self, bill: Bill) -> Account:
        return self._groups[bill][0]

    def add(self, bill: Bill, weights: str, priority: Priority, debt: Debt, now: float) -> None:
        group = (debt.account, weights, priority)
        self._groups[bill] = group
        self._bills.setdefault(group, Ranking()).put(bill, bill.ticket)
        self._checks.put(group, min(debt.until, now + RECHECK_SECONDS))

    def forget(self, bill: Bill, now: float) -> None:
        """It has left the queue or has given up. If it was a debtor, the next of its group may follow."""
        group = self._groups.pop(bill, None)
        if group and group in self._bills:
            self._take_out(bill, group)
            if group in self._bills:
                self._checks.put(group, now)

    def take_due(self, now: float) -> Iterator[TicketId]:
        while self.deadline <= now:
            group = self._checks.take_first()
            bill = self._bills[group].first()
            debt = self._rate_limits.debt(bill, now)
            if debt:
                self._checks.put(group, min(debt.until, now + RECHECK_SECONDS))
            else:
                self._take_out(bill, group)
                yield bill.ticket

    def _take_out(self, bill: Bill, group: _Group) -> None:
        self._bills[group].discard(bill)
        if not self._bills[group]:
            del self._bills[group]
            self._checks.discard(group)
