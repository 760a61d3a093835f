"""What the scheduler is told about a request: what it asks, where it is to run, and what it used."""

from enum import IntEnum
from typing import NamedTuple, NewType

from msgspec import Struct

from sidecar.core.policy import Account

# Of English prose. It stands in wherever nothing better has been seen.
BYTES_PER_TOKEN = 4.2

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
    prefix_checksums: tuple[int, ...] = ()  # of ever longer beginnings of the prompt


class Request(Struct, frozen=True):
    caller: str  # whom the queue is fair to
    work: Work = Work()
    size: int = 0  # bytes held in memory while it waits
    priority: Priority = Priority.NORMAL
    weight: float = 1.0
    streams: bool = False
    unloads: bool = False  # it asks for its model to be unloaded afterwards
    caller_name: str = ""  # the caller, as people read it


class Runner(NamedTuple):
    """One way to have a model loaded. Ollama loads it again when either part changes."""

    weights: str  # the same for every copy and variant of a model
    options: tuple[tuple[str, float], ...] = ()


class FallbackOffer(Struct, frozen=True):
    """The request has somewhere else to go, so it need not wait here for ever."""

    after_wait: float
    is_elsewhere: bool  # on another server, so it helps while this one is away


class Target(Struct, frozen=True):
    """Where a request is to run, and the limits that it meets there."""

    runner: Runner | None  # None: on another server, where it takes no slot of ours
    buckets: tuple[Account, ...] = ()
    quotas: tuple[Account, ...] = ()
    fallback: FallbackOffer | None = None


class Usage(Struct, frozen=True):
    """What a request used. The durations are there only if the upstream gave them."""

    whole: bool = False  # a complete, successful answer: the only kind to learn from
    prompt_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    streamed: bool = False
    load_seconds: float | None = None
    prompt_seconds: float | None = None
    output_seconds: float | None = None
