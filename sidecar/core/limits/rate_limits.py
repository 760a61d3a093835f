"""The token buckets. Each has waiters of its own, so an empty bucket delays nobody else.

A request names only its accounts. Their sizes and rates are always those in force, so a reload misses nobody.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from math import inf
from typing import NamedTuple

from sidecar.containers.ranking import Ranking
from sidecar.core.limits.bill import Bill, Charge, amount_for
from sidecar.core.limits.token_bucket import TokenBucket
from sidecar.core.policy import TOKENS, Account, RateLimit
from sidecar.core.request import TicketId
from sidecar.core.snapshot import BucketReading, BucketView, Denial, DenialReason

MAX_BUCKETS = 20_000
# A request this early (and at most half a token early) met network jitter: it is held, not refused.
JITTER = 0.25


class Debt(NamedTuple):
    account: Account
    until: float


class _Balance:
    """One account's bucket, and the requests that wait for it."""

    __slots__ = ("account", "backlog", "bucket", "limit", "overtaken", "waiters")

    def __init__(self, account: Account, limit: RateLimit, now: float) -> None:
        self.account = account
        self.limit = limit
        self.bucket = TokenBucket(limit.rate, limit.capacity, limit.capacity, now)
        self.waiters: OrderedDict[Bill, Charge] = OrderedDict()
        self.backlog = 0.0  # what the waiters will take
        self.overtaken = 0.0  # what other sidecars have taken since the first waiter became first

    @property
    def full_at(self) -> float:
        return self.bucket.reaches(self.bucket.capacity + self.backlog)

    def due(self, charge: Charge, ahead: float = 0.0) -> float:
        # A charge larger than the bucket goes when the bucket is full, and leaves a debt.
        return self.bucket.reaches(ahead + min(charge.amount, self.bucket.capacity))

    def read(self, now: float) -> BucketReading:
        remaining = max(0.0, self.bucket.level_at(now) - self.backlog)
        return BucketReading(self.limit, remaining, self.full_at)

    def backlog_before(self, bill: Bill, charge: Charge) -> float:
        """Judged by the ticket's number, since counting the waiters before it would cost too much."""
        if bill not in self.waiters:
            return self.backlog
        first = next(iter(self.waiters)).ticket
        last = next(reversed(self.waiters)).ticket
        along = (bill.ticket - first) / (last - first or 1)
        return (self.backlog - charge.amount) * min(1.0, max(0.0, along))


class RateLimits:
    def __init__(self) -> None:
        self.spends: dict[Account, float] | None = None  # since they were last taken, if anybody wants them
        self._limits: dict[tuple[str, str], RateLimit] = {}
        self._balances: dict[Account, _Balance] = {}
        self._awaited: Ranking[_Balance] = Ranking()  # by when the first waiter is due
        self._idle: Ranking[_Balance] = Ranking()  # by when the bucket is full, and can be forgotten

    def configure(self, limits: Iterable[RateLimit], now: float) -> None:
        """Give the buckets new rates and sizes. Their levels stay."""
        self._limits = {(limit.rule, limit.unit): limit for limit in limits}
        for balance in self._balances.values():
            limit = self.limit_of(balance.account)
            if limit and limit != balance.limit:
                balance.limit = limit
                balance.bucket.retune(limit.rate, limit.capacity, now)
                self._idle.discard(balance)
                self._rank(balance)

    def pay(self, bill: Bill, now: float) -> bool:
        """Pay the bill's buckets one after the other. False: it now waits for one of them."""
        for charge in bill.charges:
            if charge.is_paid:
                continue
            balance = self._open(charge.account, now)
            if not balance:  # a reload has removed the limit
                continue
            if balance.waiters or balance.due(charge) > now:
                balance.waiters[bill] = charge
                balance.backlog += charge.amount
            else:
                self._spend(balance, charge.amount, now)
                charge.is_paid = True
            charge.reading = balance.read(now)
            self._rank(balance)
            if not charge.is_paid:
                return False
        return True

    def take_due(self, now: float) -> Iterator[TicketId]:
        """The tickets whose last token has now arrived."""
        while self.deadline <= now:
            due = self.deadline
            balance = self._awaited.first()
            bill, charge = balance.waiters.popitem(last=False)
            balance.backlog -= charge.amount
            balance.overtaken = 0.0
            self._spend(balance, charge.amount, due)  # at `due`, so that a late timer costs no rate
            charge.is_paid = True
            charge.reading = balance.read(now)
            self._rank(balance)
            if self.pay(bill, now):
                yield bill.ticket

    def stop_waiting(self, bill: Bill) -> None:
        for charge in bill.charges:
            balance = self._balances.get(charge.account)
            if balance and bill in balance.waiters:
                if bill is next(iter(balance.waiters)):
                    balance.overtaken = 0.0
                del balance.waiters[bill]
                balance.backlog -= charge.amount
                self._rank(balance)

    def settle(self, bill: Bill, tokens: int | None, now: float) -> None:
        """Correct each bucket to what was really used. `tokens` is None for a request that never ran."""
        for charge in bill.charges:
            difference = amount_for(charge.account, tokens) - charge.amount
            if charge.is_paid and difference:
                balance = self._open(charge.account, now)
                if balance:
                    self._spend(balance, difference, now)
                    self._rank(balance)
            charge.is_paid = False

    def absorb(self, account: Account, amount: float, now: float) -> None:
        """Debit what another sidecar took. The first waiter keeps its time, or a busier sidecar could starve it."""
        balance = self._open(account, now)
        if not balance:
            return
        if balance.waiters:
            balance.overtaken = max(0.0, balance.overtaken + amount)
        balance.bucket.take(amount, now)
        self._rank(balance)

    # Queries

    @property
    def deadline(self) -> float:
        return self._awaited.first_rank() if self._awaited else inf

    def limit_of(self, account: Account) -> RateLimit | None:
        return self._limits.get(account[:2])

    def denial(self, bill: Bill, now: float) -> Denial | None:
        """Why a bucket that is set to reject will not have this request, if so."""
        for charge in bill.charges:
            balance = self._balances.get(charge.account)
            if balance and balance.limit.rejects:
                wait = balance.due(charge, balance.backlog) - now
                if wait > min(JITTER, charge.amount / balance.limit.rate / 2):
                    return Denial(DenialReason.RATE, wait, balance.limit, by_own_limit=True)
        return None

    def wait(self, bill: Bill, now: float) -> float:
        """How long its buckets will hold a request that waits for them, or would."""
        due = now
        for charge in bill.charges:
            balance = None if charge.is_paid else self._balances.get(charge.account)
            if balance:
                due = max(due, balance.due(charge, balance.backlog_before(bill, charge)))
        return due - now

    def debt(self, bill: Bill, now: float) -> Debt | None:
        """A token budget that has yet to make good what others overspent. The request's own excess does not count."""
        for charge in bill.charges:
            balance = self._balances.get(charge.account) if charge.account.unit == TOKENS else None
            if balance and self.limit_of(charge.account):
                own_excess = min(0.0, balance.bucket.capacity - charge.amount)
                until = balance.bucket.reaches(own_excess)
                if until > now + 0.001:  # anything less is rounding
                    return Debt(charge.account, until)
        return None

    def readings(self, bill: Bill, now: float) -> tuple[BucketReading, ...]:
        """Each bucket as the request left it, or as it is now if the request did not get that far."""
        readings = []
        for charge in bill.charges:
            reading = charge.reading or self._read(charge.account, now)
            if reading:
                readings.append(reading)
        return tuple(readings)

    def accounts(self) -> tuple[Account, ...]:
        return tuple(self._balances)

    def levels(self, now: float) -> dict[Account, float]:
        return {account: balance.bucket.level_at(now) for account, balance in self._balances.items()}

    def view(self, account: Account, now: float) -> BucketView | None:
        balance = self._balances.get(account)
        if not balance:
            return None
        bucket = balance.bucket
        return BucketView(
            account, bucket.level_at(now), bucket.capacity, bucket.rate, bucket.updated, len(balance.waiters)
        )

    def _read(self, account: Account, now: float) -> BucketReading | None:
        if account in self._balances:
            return self._balances[account].read(now)
        limit = self.limit_of(account)
        return BucketReading(limit, limit.capacity, now) if limit else None

    def _spend(self, balance: _Balance, amount: float, now: float) -> None:
        balance.bucket.take(amount, now)
        if self.spends is not None:
            self.spends[balance.account] = self.spends.get(balance.account, 0.0) + amount

    def _open(self, account: Account, now: float) -> _Balance | None:
        """The account's balance, which starts full. None if no limit applies to it."""
        limit = self.limit_of(account)
        if not limit:
            return None
        balance = self._balances.get(account)
        if not balance:
            self._forget_idle(now)
            balance = self._balances[account] = _Balance(account, limit, now)
        return balance

    def _rank(self, balance: _Balance) -> None:
        if balance.waiters:
            first = next(iter(balance.waiters.values()))
            self._idle.discard(balance)
            self._awaited.put(balance, balance.due(first, -balance.overtaken))
        elif balance not in self._idle:  # if it is, its rank is mended only once it comes first
            balance.backlog = 0.0
            self._awaited.discard(balance)
            self._idle.put(balance, balance.full_at)

    def _forget_idle(self, now: float) -> None:
        """Drop full buckets and, past the cap, those nearest to full. A debt is always kept."""
        for _ in range(min(4, len(self._idle))):  # a few for each new bucket: no pause, yet it keeps up
            balance = self._idle.first()
            if balance.full_at > self._idle.first_rank():
                self._idle.put(balance, balance.full_at)
                continue
            is_full = balance.full_at <= now
            must_go = len(self._balances) >= MAX_BUCKETS and balance.bucket.level_at(now) >= 0
            if not is_full and not must_go:
                return
            self._idle.discard(balance)
            del self._balances[balance.account]
