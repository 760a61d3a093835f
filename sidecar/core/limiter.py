"""Token buckets at the edge. Each has a line of its own, so an empty bucket delays nobody else."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from math import inf

from sidecar.core.bucket import TokenBucket
from sidecar.core.containers import Ranking
from sidecar.core.limits import AccountId, Charge, Limit
from sidecar.core.ticket import Denial, Reason, Ticket

MAX_BUCKETS = 20_000
# A request this early (and at most half a token early) met network jitter: it is held, not refused.
JITTER = 0.25


class Account:
    """One key's bucket under one rule, and the requests that wait for it."""

    __slots__ = ("backlog", "bucket", "id", "line", "overtaken")

    def __init__(self, id: AccountId, bucket: TokenBucket) -> None:
        self.id = id
        self.bucket = bucket
        self.line: OrderedDict[Ticket, Charge] = OrderedDict()
        self.backlog = 0.0
        self.overtaken = 0.0  # what other sidecars have taken since the first in line became first

    def due(self, charge: Charge, ahead: float = 0.0) -> float:
        # A charge larger than the bucket goes when the bucket is full, and leaves a debt.
        return self.bucket.reaches(ahead + min(charge.amount, self.bucket.capacity))

    def note(self, charge: Charge, now: float) -> None:
        charge.remaining = max(0.0, self.bucket.level_at(now) - self.backlog)
        charge.full_at = self.bucket.reaches(self.bucket.capacity + self.backlog)


class Limiter:
    def __init__(self) -> None:
        self.accounts: dict[AccountId, Account] = {}
        self.outbox: dict[AccountId, float] | None = None  # in a cluster: what was taken here and is not yet told
        self._busy: Ranking[Account] = Ranking()  # by when the first in line is due
        self._idle: Ranking[Account] = Ranking()  # by when the bucket is full, and can be forgotten

    def next_deadline(self) -> float:
        return self._busy.first_rank() if self._busy else inf

    def denial(self, ticket: Ticket, now: float) -> Denial | None:
        """Why a bucket that is set to reject will not have this request, if so."""
        for charge in ticket.charges:
            if charge.limit.rejects and (account := self.accounts.get(charge.account)) and charge.limit.rate:
                wait = account.due(charge, account.backlog) - now
                if wait > min(JITTER, charge.amount / charge.limit.rate / 2):
                    account.note(charge, now)
                    return Denial(Reason.RATE, wait, charge)
        return None

    def admit(self, ticket: Ticket, now: float) -> bool:
        """Pay the ticket's buckets in turn. False: it now waits in the line of one of them."""
        for charge in ticket.charges:
            if charge.paid or charge.limit.rate is None:
                continue
            account = self._account(charge.limit, charge.key, now)
            if account.line or account.due(charge) > now:
                account.line[ticket] = charge
                account.backlog += charge.amount
            else:
                account.bucket.take(charge.amount, now)
                self._post(account.id, charge.amount)
                charge.paid = True
            account.note(charge, now)
            self._file(account)
            if not charge.paid:
                return False
        return True

    def release_due(self, now: float) -> Iterator[Ticket]:
        """The tickets whose last token has now arrived."""
        while self._busy and (due := self._busy.first_rank()) <= now:
            account = self._busy.first()
            ticket, charge = account.line.popitem(last=False)
            account.backlog -= charge.amount
            account.bucket.take(charge.amount, due)  # at `due`, so that a late timer costs no rate
            account.overtaken = 0.0
            self._post(account.id, charge.amount)
            charge.paid = True
            account.note(charge, now)
            self._file(account)
            if self.admit(ticket, now):
                yield ticket

    def wait(self, ticket: Ticket, now: float) -> float:
        """How long its buckets will hold a ticket that is, or would be, in their lines."""
        due = now
        for charge in ticket.charges:
            if not charge.paid and charge.limit.rate and (account := self.accounts.get(charge.account)):
                ahead = account.backlog
                if ticket in account.line:
                    first, last = next(iter(account.line)), next(reversed(account.line))
                    along = (ticket.serial - first.serial) / ((last.serial - first.serial) or 1)
                    ahead = (ahead - charge.amount) * min(1.0, max(0.0, along))
                due = max(due, account.due(charge, ahead))
        return due - now

    def debt_seconds(self, ticket: Ticket, now: float) -> float:
        """How long until its token budgets have made good what others overspent. Its own excess does not count."""
        seconds = 0.0
        for charge in ticket.charges:
            if charge.limit.unit == "tokens" and charge.limit.rate and (account := self.accounts.get(charge.account)):
                seconds = max(seconds, account.bucket.reaches(min(0.0, account.bucket.capacity - charge.amount)) - now)
        return seconds

    def settle(self, ticket: Ticket, tokens: int | None, now: float) -> None:
        """Correct each bucket to what was really used. `tokens` is None for a request that never ran."""
        for charge in ticket.charges:
            if charge.limit.rate is None:
                continue
            if charge.paid:
                charge.paid = False
                if difference := charge.actual(tokens) - charge.amount:
                    self.debit(charge.limit, charge.key, difference, now)
                    self._post(charge.account, difference)
            elif (account := self.accounts.get(charge.account)) and ticket in account.line:
                if ticket is next(iter(account.line)):
                    account.overtaken = 0.0
                del account.line[ticket]
                account.backlog -= charge.amount
                self._file(account)

    def debit(self, limit: Limit, key: str, amount: float, now: float) -> None:
        account = self._account(limit, key, now)
        account.bucket.take(amount, now)
        self._file(account)

    def absorb(self, limit: Limit, key: str, amount: float, now: float) -> None:
        """Debit what another sidecar took. The first in line keeps its time, or a busier sidecar could starve it."""
        if (account := self._account(limit, key, now)).line:
            account.overtaken = max(0.0, account.overtaken + amount)
        self.debit(limit, key, amount, now)

    def age_outbox(self, now: float) -> None:
        """While nobody can be told: keep only what the refill has not made good."""
        if self.outbox:
            self.outbox = {
                id: left
                for id, amount in self.outbox.items()
                if id in self.accounts and (left := min(amount, self.accounts[id].bucket.missing_at(now))) > 0
            }

    def retune(self, limits: Iterable[Limit], now: float) -> None:
        """Give the buckets new rates and sizes. Their balances stay."""
        tuning = {(limit.rule, limit.unit): (limit.rate, limit.capacity) for limit in limits if limit.rate}
        for account in self.accounts.values():
            new = tuning.get(account.id[:2])
            if new and new != (account.bucket.rate, account.bucket.capacity):
                account.bucket.retune(*new, now)
                self._file(account)

    def _post(self, id: AccountId, amount: float) -> None:
        if self.outbox is not None:
            self.outbox[id] = self.outbox.get(id, 0.0) + amount

    def _account(self, limit: Limit, key: str, now: float) -> Account:
        id = (limit.rule, limit.unit, key)
        if not (account := self.accounts.get(id)):
            assert limit.rate
            self._forget_idle(now)
            bucket = TokenBucket(limit.rate, limit.capacity, limit.capacity, now)
            account = self.accounts[id] = Account(id, bucket)
        return account

    def _file(self, account: Account) -> None:
        if account.line:
            self._idle.discard(account)
            self._busy.put(account, account.due(next(iter(account.line.values())), -account.overtaken))
        else:
            account.backlog = 0.0
            self._busy.discard(account)
            self._idle.put(account, account.bucket.reaches(account.bucket.capacity))

    def _forget_idle(self, now: float) -> None:
        """Drop full buckets and, past the cap, those nearest to full. A debt is always kept."""
        for _ in range(min(4, len(self._idle))):  # a few for each new bucket: no pause, yet it keeps up
            account = self._idle.first()
            crowded = len(self.accounts) >= MAX_BUCKETS and account.bucket.level_at(now) >= 0
            if self._idle.first_rank() > now and not crowded:
                return
            self._idle.discard(account)
            del self.accounts[account.id]
