"""What the scheduler is told about a request: what it asks, where it is to run, and what it used."""

from bisect import bisect
from enum import IntEnum
from typing import NamedTuple, NewType

from msgspec import Struct

from sidecar.core.policy import Account

# Of English prose. It stands in wherever nothing better has been seen.
BYTES_PER_TOKEN = 4.2

# Prompts are compared at these lengths in bytes, each 6% more than the last, up to a megabyte.
PREFIX_LENGTHS = [round(512 * 1.06**step) for step in range(132)]

# How the scheduler knows a request. They count up, so the lower one arrived first.
TicketId = NewType("TicketId", int)


class Priority(IntEnum):
    INTERACTIVE = 0
    NORMAL = 1
    BACKGROUND = 2


class Work(Struct, frozen=True):
    """What a request reveals of its cost before it runs."""

    prompt_bytes: int = 0
    max_tokens: int | None = None  # 0 for an embedding, None for no cap
    prefix_checksums: tuple[int, ...] = ()  # of the prompt's beginning, at each of PREFIX_LENGTHS
    has_tools: bool = False  # so a stream may be silent while the model writes a call

    def bytes_shared_with(self, other: "Work") -> int:
        """How much of their prompts' beginning is the same, rounded down to one of PREFIX_LENGTHS."""
        ours = self.prefix_checksums
        theirs = other.prefix_checksums
        if not ours or not theirs or ours[0] != theirs[0]:
            return 0
        # Each checksum includes those before it, so all are different from the first one that is.
        same = bisect(range(min(len(ours), len(theirs))), False, key=lambda index: ours[index] != theirs[index])
        return PREFIX_LENGTHS[same - 1] if same else 0


class Request(Struct, frozen=True):
    caller: str  # whom the queue is fair to
    work: Work = Work()
    size: int = 0  # bytes held in memory while it waits
    priority: Priority = Priority.NORMAL
    weight: float = 1.0
    streams: bool = False
    unloads: bool = False  # it asks for its model to be unloaded afterwards
    kind: int = 0  # the same for like requests, such as the items of one batch
    caller_name: str = ""  # the caller, as people read it
    is_proof: bool = False  # the sidecar's own, of a model that is loaded


class Runner(NamedTuple):
    """One way to have a model loaded. Ollama loads it again when either part changes."""

    weights: str  # the same for every copy and variant of a model
    options: tuple[tuple[str, float], ...] = ()


class OtherServer(NamedTuple):
    url: str
    slots: float  # requests there at once


class FallbackOffer(Struct, frozen=True):
    """The request has somewhere else to go, so it need not wait here for ever."""

    after_wait: float
    server: OtherServer | None = None  # if it is not this one, it helps while this one is away


class Target(Struct, frozen=True):
    """Where a request is to run, and the limits that it meets there."""

    runner: Runner | None  # None: on another server, where it takes no slot of ours
    buckets: tuple[Account, ...] = ()
    quotas: tuple[Account, ...] = ()
    fallback: FallbackOffer | None = None
    server: OtherServer | None = None  # if it has no runner


class Usage(Struct, frozen=True):
    """What a request used. The durations are there only if the upstream gave them."""

    whole: bool = False  # a complete, successful answer: the only kind to learn from
    prompt_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    streamed: bool = False  # token by token, so its first byte came when generation began
    load_seconds: float | None = None
    prompt_seconds: float | None = None
    output_seconds: float | None = None
