"""What one request owes under its limits."""

from msgspec import Struct

from sidecar.core.policy import TOKENS, Account
from sidecar.core.request import Target, TicketId
from sidecar.core.snapshot import BucketReading


class Charge(Struct, eq=False):
    """What a request takes from one bucket."""

    account: Account
    amount: float
    is_paid: bool = False
    reading: BucketReading | None = None


class Bill:
    """It starts from a guess of the request's tokens, and is settled to what was used."""

    __slots__ = ("charges", "is_reserved", "reservations", "ticket")

    def __init__(self, ticket: TicketId, target: Target, tokens: int) -> None:
        self.ticket = ticket
        self.charges = [Charge(account, amount_for(account, tokens)) for account in target.buckets]
        self.reservations = {account: amount_for(account, tokens) for account in target.quotas}
        self.is_reserved = False


def amount_for(account: Account, tokens: int | None) -> int:
    """What a request of so many tokens counts for. `tokens` is None for one that never ran."""
    if tokens is None:
        return 0
    return tokens if account.unit == TOKENS else 1
