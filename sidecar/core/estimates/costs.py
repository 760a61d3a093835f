"""What requests cost, learned from the ones that ran: a speed for each model, a habit for each kind of request.

Costs are kept in seconds of a fully used model: a request's duration over the number of slots.
"""

from collections import deque
from math import inf

from sidecar.containers.recent import Recent
from sidecar.core.estimates.work_sum import BASE_BYTES, TELLING_CAP, Estimate, Prices, WorkSum
from sidecar.core.request import BYTES_PER_TOKEN, Request, Usage, Work
from sidecar.core.ticket import Attempt

# The JSON around a message is about as long as the template that replaces it, so this is less than BASE_BYTES.
TEMPLATE_BYTES = 20
MOST_MODELS = 256
MOST_HABITS = 4096
# How much of an average is kept at each sample. A speed can change at once, as when a model spills onto the CPU.
# A length varies from one answer to the next, and takes many to know.
SPEED_MEMORY = 0.75
LENGTH_MEMORY = 0.98
# Of a time that something else can only have lengthened, the shortest of this many is believed.
FEW_SAMPLES = 3
# Until a model's first answer: about what a large model does on one consumer card.
GUESSES = Prices(seconds_per_byte=1 / 4000, seconds_per_token=1 / 30, tokens_without_cap=256, share_of_cap=1)


class Ratio:
    """A ratio of sums in which older samples count less. It is `value` until the first sample."""

    __slots__ = ("_denominator", "_memory", "_numerator", "is_known", "value")

    def __init__(self, value: float, memory: float) -> None:
        self.value = value
        self.is_known = False
        self._memory = memory
        self._numerator = 0.0
        self._denominator = 0.0

    def add(self, numerator: float, denominator: float = 1.0) -> None:
        self._numerator = self._numerator * self._memory + numerator
        self._denominator = self._denominator * self._memory + denominator
        self.value = self._numerator / self._denominator
        self.is_known = True


class Habit:
    """How somebody uses a model."""

    __slots__ = ("seconds_per_byte", "seconds_per_token", "share_of_cap", "tokens_without_cap")

    def __init__(self) -> None:
        self.seconds_per_byte = Ratio(GUESSES.seconds_per_byte, SPEED_MEMORY)  # lower where prompts are mostly cached
        # Only with several slots, where a token waits for the prompts that are read beside it.
        self.seconds_per_token = Ratio(GUESSES.seconds_per_token, SPEED_MEMORY)
        self.tokens_without_cap = Ratio(GUESSES.tokens_without_cap, LENGTH_MEMORY)
        self.share_of_cap = Ratio(GUESSES.share_of_cap, LENGTH_MEMORY)

    def learn(self, work: Work, prompt_seconds: float | None, output_tokens: int) -> None:
        if prompt_seconds is not None:
            self.seconds_per_byte.add(prompt_seconds, work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.tokens_without_cap.add(output_tokens)
        elif work.max_tokens:
            self.share_of_cap.add(output_tokens, min(work.max_tokens, TELLING_CAP))


class Speed:
    def __init__(self) -> None:
        self.seconds_per_token = Ratio(GUESSES.seconds_per_token, SPEED_MEMORY)
        self.is_measured = False  # otherwise `seconds_per_token` is only an upper bound
        self.tokens_per_byte = Ratio(1 / BYTES_PER_TOKEN, LENGTH_MEMORY)
        self.loads: deque[float] = deque(maxlen=FEW_SAMPLES)
        self.everyone = Habit()

    def learn_generation(self, attempt: Attempt, usage: Usage, seconds: float, slots: int) -> float:
        """Returns the part of the request's `seconds` that went into generating."""
        tokens = usage.output_tokens
        per_token = self.seconds_per_token
        if not tokens:
            return 0.0
        measured = attempt.generation_seconds(usage)
        if measured is not None:
            per_token.add(min(measured, seconds) / slots, tokens)
            self.is_measured = True
            return min(measured, seconds)
        if not attempt.load:  # the total caps the time that a token takes, and the cap creeps up if the GPU slows
            most = tokens * per_token.value / LENGTH_MEMORY if per_token.is_known else inf
            per_token.add(min(seconds / slots, most), tokens)
        return min(seconds, tokens * per_token.value * slots) if per_token.is_known else 0.0


class Costs:
    def __init__(self) -> None:
        self._speeds: Recent[str, Speed] = Recent(MOST_MODELS)
        self._habits: Recent[tuple[str, int, str], Habit] = Recent(MOST_HABITS)  # by caller, kind and weights
        self._unknown = Speed()

    def learn(self, attempt: Attempt, usage: Usage, slots: int) -> float:
        """Learn from a whole answer. Returns the seconds that the load took, if the attempt set one off."""
        request = attempt.ticket.request
        weights = attempt.runner.weights
        speed = self._speeds.get(weights) or self._speeds.remember(weights, Speed())
        if usage.prompt_tokens and not usage.estimated:
            speed.tokens_per_byte.add(usage.prompt_tokens, request.work.prompt_bytes + TEMPLATE_BYTES)

        key = (request.caller, request.kind, weights)
        habit = self._habits.remember(key, self._habits.get(key) or Habit())
        prompt_seconds = None
        load_seconds = 0.0
        is_blurred = attempt.includes_others_work and usage.prompt_seconds is None
        if attempt.load or (attempt.concurrency >= slots and not is_blurred):
            generating = speed.learn_generation(attempt, usage, attempt.duration, slots)
            before_generating = attempt.duration - generating
            if generating and slots > 1:
                habit.seconds_per_token.add(generating / slots, usage.output_tokens)
            if attempt.load:
                load_seconds = self._load_seconds(attempt, usage, before_generating, slots)
                speed.loads.append(load_seconds)
            if attempt.load or attempt.awaited_load or attempt.includes_others_work:
                prompt_seconds = None if usage.prompt_seconds is None else usage.prompt_seconds / slots
            else:
                prompt_seconds = before_generating / slots

        habit.learn(request.work, prompt_seconds, usage.output_tokens)
        speed.everyone.learn(request.work, prompt_seconds, usage.output_tokens)
        return load_seconds

    def learn_length(self, request: Request, weights: str, usage: Usage) -> None:
        """From an answer that came in several attempts, whose times say nothing of it."""
        key = (request.caller, request.kind, weights)
        self._habits.remember(key, self._habits.get(key) or Habit()).learn(request.work, None, usage.output_tokens)

    # Queries

    def speed(self, weights: str) -> Speed:
        return self._speeds.get(weights, self._unknown)

    def load_seconds(self, weights: str) -> float:
        return min(self.speed(weights).loads, default=0.0)

    def prices(self, request: Request, weights: str) -> Prices:
        """What is not yet known of such requests is taken from everyone's."""
        speed = self.speed(weights)
        everyone = speed.everyone
        habit = self._habits.get((request.caller, request.kind, weights), self._unknown.everyone)
        per_byte = habit.seconds_per_byte if habit.seconds_per_byte.is_known else everyone.seconds_per_byte
        uncapped = habit.tokens_without_cap if habit.tokens_without_cap.is_known else everyone.tokens_without_cap
        per_token = habit.seconds_per_token if habit.seconds_per_token.is_known else speed.seconds_per_token
        return Prices(per_byte.value, per_token.value, uncapped.value, habit.share_of_cap.value)

    def estimate(self, request: Request, weights: str) -> Estimate:
        return self.prices(request, weights).estimate(WorkSum(request.work))

    def prompt_tokens(self, work: Work, weights: str) -> int:
        return round((work.prompt_bytes + TEMPLATE_BYTES) * self.speed(weights).tokens_per_byte.value)

    def tokens(self, request: Request, weights: str) -> int:
        """Of the prompt and the answer together."""
        output = self.prices(request, weights).output_tokens(WorkSum(request.work))
        return self.prompt_tokens(request.work, weights) + round(output)

    def own_seconds(self, attempt: Attempt, usage: Usage) -> float:
        """What a request's own work took, as far as that can be told without its total duration."""
        speed = self.speed(attempt.runner.weights)
        reading = usage.prompt_seconds
        if reading is None:
            can_guess = speed.everyone.seconds_per_byte.is_known and not attempt.load
            reading = self.estimate(attempt.ticket.request, attempt.runner.weights).prompt if can_guess else inf
        generating = attempt.generation_seconds(usage)
        if generating is None:
            generating = usage.output_tokens * speed.seconds_per_token.value
        return (usage.load_seconds or 0.0) + reading + generating

    def _load_seconds(self, attempt: Attempt, usage: Usage, before_generating: float, slots: int) -> float:
        """As the upstream reports it, or else the time that the prompt took beyond the usual."""
        if usage.load_seconds is not None:
            waited = attempt.started - attempt.sent  # Ollama's figure includes that
            return max(0.0, min(before_generating, usage.load_seconds - waited))
        weights = attempt.runner.weights
        usual = 0.0
        if self.speed(weights).everyone.seconds_per_byte.is_known:
            usual = self.estimate(attempt.ticket.request, weights).prompt * slots
        return max(0.0, before_generating - usual)
