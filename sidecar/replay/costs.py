"""What each request costs the upstream: what it did, less what others in its way added to that."""

from collections.abc import Collection, Iterator, Mapping
from statistics import median

from msgspec import Struct
from msgspec.structs import replace

from sidecar.core.request import BYTES_PER_TOKEN
from sidecar.replay.calls import Call
from sidecar.replay.grouping import grouped, medians, percentile
from sidecar.replay.slots import PromptCache, Slots, middle, seconds_alone, seconds_in_slot

# For a request whose model never answered anybody.
GUESSED_SECONDS = 10.0
GUESSED_TOKENS = 256


class Cost(Struct, frozen=True):
    """In seconds with nothing beside it."""

    reading: float
    writing: float
    prompt_tokens: int
    output_tokens: int
    lost_bytes: int = 0  # of its prompt, that were not in its slot though an earlier request had read them
    seconds_per_lost_byte: float = 0.0
    resuming: float = 0.0  # a stream that was paused

    def reading_with(self, lost_bytes: int) -> float:
        return max(0.0, self.reading + (lost_bytes - self.lost_bytes) * self.seconds_per_lost_byte)


class Costs:
    def __init__(self, by_weights: Mapping[str, list[Call]], slots: Mapping[str, Slots], loaders: Collection[Call]):
        self._seconds: dict[Call, float] = {}
        self._own: dict[Call, Cost] = {}
        for weights, calls in by_weights.items():
            self._seconds |= seconds_alone(calls, slots[weights])
            costs = _split({call: self._seconds[call] for call in calls if call.shows_its_cost})
            self._own |= _with_switches(costs, _lost_bytes(calls, slots[weights], loaders))
        answers = [call for call in self._own if call.entry.status == 200]
        self._like = grouped(answers, lambda call: (call.runner.weights, call.entry.kind, call.sender))
        self._of_model = grouped(answers, lambda call: call.runner.weights)

    def of(self, call: Call, weights: str) -> Cost:
        """A request that was never answered by these weights borrows the cost of one like it."""
        own = self._own.get(call)
        if own and weights == call.runner.weights:
            return own
        like = self._like.get((weights, call.entry.kind, call.sender)) or self._of_model.get(weights)
        if like:
            cost = replace(self._own[like[hash(call.submitted) % len(like)]], seconds_per_lost_byte=0.0)
        else:
            cost = own or Cost(0.0, GUESSED_SECONDS, round(call.work.prompt_bytes / BYTES_PER_TOKEN), GUESSED_TOKENS)
        # One that was cut off is taken to need at least as long again.
        return cost if own else replace(cost, writing=max(cost.writing, 2 * self._seconds[call] - cost.reading))


def _split(seconds: Mapping[Call, float]) -> dict[Call, Cost]:
    """Into reading and writing. Where the answer did not show that, by the model's usual time for a token."""
    writing = {
        call: alone * min(1.0, call.entry.output_ms / 1000 / seconds_in_slot(call))
        for call, alone in seconds.items()
        if alone and call.entry.output_ms is not None
    }
    timed = sorted(_paces(writing))
    untimed = sorted(_paces(seconds)) or [0.0]
    pace = median(timed) if timed else percentile(untimed, 0.1)  # the quickest had little to read
    paused = (call for call in seconds if call.entry.streams and call.entry.interruptions)
    resuming = {call: call.entry.wasted_ms / 1000 / call.entry.interruptions for call in paused}
    usual_resuming = median(resuming.values()) if resuming else 0.0
    costs = {}
    for call, alone in seconds.items():
        entry = call.entry
        if entry.fallback_url:
            alone = max(0.0, entry.ended - entry.arrived - entry.waited)
        elif entry.wasted_ms:
            alone *= entry.gpu_seconds / (entry.gpu_seconds + entry.wasted_ms / 1000)
        written = min(alone, writing.get(call, pace * entry.output_tokens))
        tokens = (entry.prompt_tokens, entry.output_tokens)
        costs[call] = Cost(alone - written, written, *tokens, resuming=resuming.get(call, usual_resuming))
    return costs


def _paces(seconds: Mapping[Call, float]) -> Iterator[float]:
    return (each / call.entry.output_tokens for call, each in seconds.items() if each and call.entry.output_tokens)


def _lost_bytes(calls: list[Call], slots: Slots, loaders: Collection[Call]) -> dict[Call, int]:
    """For each call's first run, in the order that was recorded."""
    moments = [(at, is_end, call) for call in calls for run in call.runs for is_end, at in enumerate(middle(run))]
    cache = PromptCache(slots)
    lost: dict[Call, int] = {}
    for _, is_end, call in sorted(moments, key=lambda moment: moment[0]):
        if is_end:
            cache.give_back(call.work)
        else:
            cache = PromptCache(slots) if call in loaders else cache
            lost.setdefault(call, max(0, call.entry.shared_bytes - cache.take(call.work)))
    return lost


def _with_switches(costs: dict[Call, Cost], lost: Mapping[Call, int]) -> dict[Call, Cost]:
    """Adds what a switch costs: how much longer like requests read when they had lost their prompts."""
    long = [call for call in costs if call.work.prefix_checksums and call in lost]
    warm = medians((_habit(call), costs[call].reading) for call in long if call.entry.shared_bytes and not lost[call])

    def price(call: Call) -> float:
        if lost[call] and _habit(call) in warm:
            return max(0.0, costs[call].reading - warm[_habit(call)]) / lost[call]
        return costs[call].reading / max(1, call.work.prompt_bytes - call.entry.shared_bytes + lost[call])

    cold = [call for call in long if lost[call]] or [call for call in long if not call.entry.shared_bytes]
    prices = medians((_habit(call), price(call)) for call in cold)
    usual = median(prices.values()) if prices else 0.0
    return costs | {
        call: replace(costs[call], lost_bytes=lost[call], seconds_per_lost_byte=prices.get(_habit(call), usual))
        for call in long
    }


def _habit(call: Call) -> object:
    return call.sender, call.entry.kind
