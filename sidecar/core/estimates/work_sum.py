"""Requests summed up, and the prices that turn such a sum into seconds."""

from msgspec import Struct

from sidecar.core.request import Work

# Even an empty prompt costs something, in the template and in the request's handling.
BASE_BYTES = 100
# A higher cap, such as a coding agent's 32,000, says no more about the answer's length than this one.
TELLING_CAP = 1024


class WorkSum:
    """Any number of requests, summed so that they can be priced at today's speeds in one step."""

    __slots__ = ("capped_tokens", "prompt_bytes", "uncapped")

    def __init__(self, work: Work | None = None) -> None:
        self.prompt_bytes = 0
        self.capped_tokens = 0  # the sum of the caps
        self.uncapped = 0  # how many have none
        if work:
            self.add(work)

    def add(self, work: Work, times: int = 1) -> None:
        self.prompt_bytes += times * (work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.uncapped += times
        else:
            self.capped_tokens += times * min(work.max_tokens, TELLING_CAP)

    def remove(self, work: Work) -> None:
        self.add(work, -1)


class Estimate(Struct, frozen=True):
    """GPU seconds."""

    prompt: float
    output: float

    @property
    def total(self) -> float:
        return self.prompt + self.output


class Prices(Struct, frozen=True):
    """What one caller's requests to one model cost, as far as is known today."""

    seconds_per_byte: float
    seconds_per_token: float
    tokens_without_cap: float
    share_of_cap: float

    def output_tokens(self, work: WorkSum) -> float:
        return work.uncapped * self.tokens_without_cap + work.capped_tokens * self.share_of_cap

    def estimate(self, work: WorkSum) -> Estimate:
        return Estimate(work.prompt_bytes * self.seconds_per_byte, self.output_tokens(work) * self.seconds_per_token)
