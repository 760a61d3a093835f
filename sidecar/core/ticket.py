"""A request while the scheduler has it, its attempts, and the moves that it may make."""

from math import inf
from typing import NamedTuple

from msgspec import Struct

from sidecar.core.limits.bill import Bill
from sidecar.core.request import Request, Runner, Target, TicketId, Usage
from sidecar.core.snapshot import Denial, State, Wait

_STARTS = (State.RUNNING, State.SENT_AHEAD, State.IN_DEBT)
_QUEUES = (State.QUEUED, State.SUSPENDED)
_GIVES_UP = (State.UNPLACED, State.DONE)
MOVES = {
    State.UNPLACED: (*_STARTS, *_QUEUES, State.QUEUED_ELSEWHERE, State.HELD, State.DONE),
    State.HELD: (*_STARTS, *_QUEUES, State.QUEUED_ELSEWHERE, *_GIVES_UP),
    State.QUEUED: (*_STARTS, State.SUSPENDED, *_GIVES_UP),
    State.QUEUED_ELSEWHERE: (State.RUNNING, State.SUSPENDED, *_GIVES_UP),
    State.SUSPENDED: (*_STARTS, State.QUEUED, State.QUEUED_ELSEWHERE, *_GIVES_UP),
    State.IN_DEBT: (*_QUEUES, *_GIVES_UP),
    State.BACKING_OFF: (*_QUEUES, *_GIVES_UP),
    State.SENT_AHEAD: (State.RUNNING, *_QUEUES, *_GIVES_UP),
    State.RUNNING: (*_GIVES_UP, State.DELIVERING, *_QUEUES, State.BACKING_OFF),
    State.DELIVERING: (State.DONE,),
    State.DONE: (),
}
WAITING = (*_QUEUES, State.SENT_AHEAD, State.HELD, State.IN_DEBT, State.BACKING_OFF, State.QUEUED_ELSEWHERE)


class IllegalMove(Exception):
    pass


class Entry(Struct, frozen=True):
    """How a ticket came into the queue for this GPU. It holds until the ticket is interrupted, or leaves its target."""

    runner: Runner
    at: float
    is_light: bool  # it came alone, and after a pause
    lane: int  # lower goes first
    is_person: bool = False  # so machines give way to it, and it gives way to nobody
    is_paused: bool = False  # its client has a part of the answer, so it is first in its lane


_NO_ENTRY = Entry(Runner(""), 0.0, False, 0)


class Ticket(Struct, eq=False):
    """Every part of the core reads it. The dispatcher gives it its entry, and lifecycle.py writes the rest."""

    id: TicketId
    request: Request
    depth: int  # how many were waiting when it arrived
    target: Target
    bill: Bill
    since: float  # of its state
    state: State = State.UNPLACED
    forecast: float | None = 0.0
    denial: Denial | None = None
    is_suspended: bool = False  # it starts no attempt, and a stream that can be continued is paused
    entry: Entry = _NO_ENTRY
    attempt: "Attempt | None" = None  # on this GPU: the one under way, or the one that was delivered

    # Over all its attempts and targets.
    wait: Wait = Wait()  # until `since`
    excused_wait: float = 0.0  # it does not count towards `max_wait`
    kept_seconds: float = 0.0  # of the GPU, for the parts of its answer that came before a pause
    wasted_seconds: float = 0.0
    interruptions: int = 0
    setbacks: int = 0  # interruptions by which it lost more than it kept
    has_delivered: bool = False  # an attempt that was given up had begun the answer, so every later one continues it
    evicted: bool = False
    waited_for: dict[str, float] = {}  # seconds, by the names of other callers
    runs: list[tuple[float, float]] = []  # of attempts that were given up

    @property
    def has_begun(self) -> bool:
        """If so it would have finished with Ollama alone, and no limit on waiting may end it."""
        return self.interruptions > 0 or self.has_delivered

    def has_paid_for(self, target: Target) -> bool:
        has_same_limits = (target.buckets, target.quotas) == (self.target.buckets, self.target.quotas)
        return has_same_limits and self.bill.is_reserved and all(charge.is_paid for charge in self.bill.charges)

    def move(self, state: State, now: float) -> None:
        if state not in MOVES[self.state]:
            raise IllegalMove(f"from {self.state.name} to {state.name}")
        self.state = state
        self.since = now


class Load(Struct, eq=False):
    """The loading of a model, which one attempt set off."""

    began: float  # once the models in its way had gone
    evicts: bool  # it pushed out another model, or the same one with other options
    payer: Request | None = None  # another caller's request that made it needful, by unloading the model
    is_certain: bool = True  # otherwise the options may turn out to be those that are loaded


class Rank(NamedTuple):
    """Where a ticket stands in its model's fair order. Lower goes first."""

    precedence: float
    flow_count: float
    ticket: TicketId


class Report(NamedTuple):
    """What the proxy said of a stream, when it was last asked."""

    at: float = -inf
    unsent_seconds: float = 0.0  # of work that its client has seen nothing of; infinite if it cannot be continued


class Attempt(Struct, eq=False):
    """One try of a ticket on this GPU. It is never reset: the next try is a new one. The gpu package writes it."""

    ticket: Ticket
    runner: Runner
    rank: Rank  # with which it was chosen
    sent: float
    started: float  # when it got a slot, which for a spare is after it was sent
    concurrency: int  # requests inside the upstream for its model when it was sent, itself included
    own_share: float  # of the requests that it found in its way, the part that were its caller's
    was_spare: bool
    includes_others_work: bool  # so its duration says little of its own cost
    is_spare: bool = True  # sent ahead, and not known to have a slot
    load: Load | None = None  # that it set off
    awaited_load: Load | None = None  # that another had set off
    answered: float | None = None  # the upstream's first byte, or its failure
    is_delivering: bool = False  # its answer is going to the client
    report: Report = Report()
    ended: float | None = None

    # Seconds of its model, which the attempts that have its slots share evenly.
    expected_seconds: float = 0.0  # charged in advance
    seconds: float = 0.0  # once it has ended
    load_seconds: float = 0.0
    reread_seconds: float = 0.0
    gpu_share: float = 1.0  # less, if other models ran beside it
    shares_at_start: tuple[float, float] = (0.0, 0.0)  # of its model's clock, and of the GPU's

    def generation_seconds(self, usage: Usage) -> float | None:
        """How long it spent generating, where that can be told apart from the rest."""
        if usage.output_seconds is not None:
            return usage.output_seconds
        if usage.streamed and self.answered is not None and self.ended is not None:
            return self.ended - self.answered
        return None

    @property
    def is_in_parts(self) -> bool:
        """Whether it sends the upstream several requests in a row, between which a spare would take its slot."""
        return self.answered is None and (self.ticket.has_delivered or self.ticket.request.is_proof)

    @property
    def duration(self) -> float:
        """From getting its slot to its end."""
        assert self.ended is not None
        return self.ended - self.started

    @property
    def runs(self) -> tuple[tuple[float, float], ...]:
        """From getting its slot to its end, if it has had both."""
        return () if self.is_spare or self.ended is None else ((self.started, self.ended),)

    @property
    def gpu_seconds(self) -> float:
        return self.seconds * self.gpu_share

    def wait_inside(self, now: float) -> Wait:
        """Its wait inside the upstream, for a slot or for another model to go."""
        seconds = (now if self.is_spare else self.started) - self.sent
        return Wait(own_requests=seconds * self.own_share, other_callers=seconds * (1 - self.own_share))
