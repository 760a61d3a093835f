"""What the dispatcher decides at one time."""

from math import inf

from msgspec import Struct

from sidecar.core.queue.holds import Hold
from sidecar.core.ticket import Attempt, Rank, Ticket
from sidecar.core.warmth.turns import Claim


class Start(Struct, frozen=True):
    ticket: Ticket
    rank: Rank
    is_in_order: bool


class Choice(Struct, eq=False):
    """One ticket to start, or attempts to recall, or neither. Whoever waits has a hold that says why."""

    start: Start | None = None
    recall: list[Attempt] = []
    ask: list[Attempt] = []  # for a report, before one of them is recalled
    dismiss: Ticket | None = None  # a proof that would need a load
    holds: dict[str, Hold] = {}  # by weights
    claims: list[Claim] = []
    draining: dict[str, Ticket] = {}  # by weights: the ticket that each such model has to make way for
    found_full: str | None = None  # weights whose spares have just shown themselves to be waiting
    choose_again_at: float = inf

    @property
    def changes_something(self) -> bool:
        return bool(self.start or self.recall or self.dismiss or self.found_full)

    def look_again(self, at: float) -> None:
        self.choose_again_at = min(self.choose_again_at, at)
