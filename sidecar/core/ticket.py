"""A request as the core sees it, and what the core is told when it ends."""

from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from sidecar.core.conversations import Conversation
    from sidecar.core.fairness import Line
    from sidecar.core.limits import Charge


class Priority(IntEnum):
    INTERACTIVE = 0
    NORMAL = 1
    BACKGROUND = 2


class State(Enum):
    NEW = auto()
    HELD = auto()  # by one of its caller's own buckets
    QUEUED = auto()  # behind other requests
    RESTING = auto()  # out of the queue for a moment: after a failed attempt, or in its caller's debt
    RUNNING = auto()
    DONE = auto()


class Reason(Enum):
    """Why the core turned a request away."""

    RATE = auto()
    QUOTA = auto()
    FULL = auto()
    MAX_WAIT = auto()
    OUTAGE = auto()


class Denial(NamedTuple):
    reason: Reason
    retry_after: float = 0.0
    charge: "Charge | None" = None


class Runner(NamedTuple):
    """One way to have a model loaded. Ollama reloads it when either part changes."""

    weights: str
    options: tuple[tuple[str, float], ...] = ()


class Work(NamedTuple):
    """What a request reveals of its cost before it runs."""

    prompt_bytes: int = 0
    max_tokens: int | None = None  # 0 for an embedding, None for no cap
    marks: tuple[int, ...] = ()  # checksums of ever longer prefixes of the prompt


class Report(NamedTuple):
    """What a request did. The durations are there only if the upstream gave them."""

    whole: bool = False  # a complete, successful answer: the only kind to learn from
    prompt_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    streamed: bool = False
    load_seconds: float | None = None
    prompt_seconds: float | None = None
    output_seconds: float | None = None


@dataclass(slots=True, eq=False)
class Ticket:
    caller: str
    runner: Runner | None  # None: it runs on another machine, so it meets limits but takes no slot
    work: Work = field(default_factory=Work)
    size: int = 0  # bytes held in memory while it waits
    priority: Priority = Priority.NORMAL
    weight: float = 1.0
    charges: "list[Charge]" = field(default_factory=list)

    # The rest is written by the core alone.
    state: State = State.NEW
    denial: Denial | None = None
    serial: int = 0
    depth: int = 0  # how many were waiting when it arrived
    forecast: float = 0.0

    arrived: float = 0.0
    admitted: float | None = None  # past its buckets
    in_debt: bool = False
    debt_seconds: float = 0.0
    sent: float = 0.0
    started: float | None = None  # holding a slot
    answered: float | None = None  # the upstream's first byte

    line: "Line" = field(init=False)
    conversation: "Conversation | None" = None
    light: bool = False  # its caller has hardly used the GPU lately
    place: int = 0  # how many joined its line before it
    expected: float = 0.0  # GPU seconds charged in advance
    crowd: int = 0  # requests inside the upstream for its model when it was sent, itself included
    spare: bool = False  # sent ahead, to wait inside the upstream
    aged: bool = False  # it goes because it was passed over for so long
    loads: bool = False  # its model had to be loaded
    evicts: bool = False  # and pushed another out
    warm: bool = False  # its prompt was the last one that the model saw
    tainted: bool = False  # its duration includes work that was not its own

    gpu_seconds: float = 0.0
    load_seconds: float = 0.0
    wasted_seconds: float = 0.0
    interruptions: int = 0
    was_recalled: bool = False

    @property
    def lane(self) -> int:
        """Each priority has two lanes, and the one for light callers comes first."""
        return 2 * self.priority + (not self.light)

    @property
    def is_waiting(self) -> bool:
        """Here, or as a spare inside the upstream."""
        return self.spare or self.state not in (State.RUNNING, State.DONE)

    def waited(self, now: float) -> float:
        return (now if self.started is None else self.started) - self.arrived

    def held(self, now: float) -> float:
        """The part of the wait that is due to its caller's own limits."""
        admission = (now if self.admitted is None else self.admitted) - self.arrived
        return min(admission + self.debt_seconds, self.waited(now))
