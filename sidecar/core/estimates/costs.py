"""What requests cost, learned from the ones that ran: a speed for each model, a habit for each caller.

Costs are kept in seconds of a fully used model: a request's duration over the number of slots.
"""

from math import inf

from sidecar.containers.recent import Recent
from sidecar.core.estimates.work_sum import BASE_BYTES, TELLING_CAP, Estimate, Prices, WorkSum
from sidecar.core.request import BYTES_PER_TOKEN, Request, Usage, Work
from sidecar.core.ticket import Attempt

# The JSON around a message is about as long as the template that replaces it, so this is less than BASE_BYTES.
TEMPLATE_BYTES = 20
MOST_MODELS = 256
MOST_HABITS = 4096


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

    __slots__ = ("seconds_per_byte", "share_of_cap", "tokens_without_cap")

    def __init__(self) -> None:
        self.seconds_per_byte = Ratio(1 / 4000, 0.8)  # lower for those whose prompts are mostly cached
        self.tokens_without_cap = Ratio(256, 0.99)
        self.share_of_cap = Ratio(1, 0.98)

    def learn(self, work: Work, prompt_seconds: float | None, output_tokens: int) -> None:
        if prompt_seconds is not None:
            self.seconds_per_byte.add(prompt_seconds, work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.tokens_without_cap.add(output_tokens)
        elif work.max_tokens:
            self.share_of_cap.add(output_tokens, min(work.max_tokens, TELLING_CAP))


class Speed:
    """A model's speed. The first values are guesses for a large model; one answer replaces them."""

    def __init__(self) -> None:
        self.seconds_per_token = Ratio(1 / 30, 0.7)
        self.is_measured = False  # otherwise `seconds_per_token` is only an upper bound
        self.tokens_per_byte = Ratio(1 / BYTES_PER_TOKEN, 0.95)
        self.load_seconds = Ratio(0, 0.6)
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
            most = tokens * per_token.value * 1.02 if per_token.is_known else inf
            per_token.add(min(seconds / slots, most), tokens)
        return min(seconds, tokens * per_token.value * slots) if per_token.is_known else 0.0


class Costs:
    def __init__(self) -> None:
        self._speeds: Recent[str, Speed] = Recent(MOST_MODELS)
        self._habits: Recent[tuple[str, str], Habit] = Recent(MOST_HABITS)  # by caller and weights
        self._unknown = Speed()

    def learn(self, attempt: Attempt, usage: Usage, slots: int) -> float:
        """Learn from a whole answer. Returns the seconds that the load took, if the attempt set one off."""
        request = attempt.ticket.request
        weights = attempt.runner.weights
        speed = self._speeds.get(weights) or self._speeds.remember(weights, Speed())
        if usage.prompt_tokens and not usage.estimated:
            speed.tokens_per_byte.add(usage.prompt_tokens, request.work.prompt_bytes + TEMPLATE_BYTES)

        prompt_seconds = None
        load_seconds = 0.0
        is_blurred = attempt.includes_others_work and usage.prompt_seconds is None
        if attempt.load or (attempt.concurrency >= slots and not is_blurred):
            seconds = attempt.gpu_seconds if attempt.includes_others_work else attempt.duration
            before_generating = seconds - speed.learn_generation(attempt, usage, seconds, slots)
            if attempt.load:
                load_seconds = self._load_seconds(attempt, usage, before_generating, slots)
                speed.load_seconds.add(load_seconds)
            if not attempt.load and not attempt.awaited_load:
                prompt_seconds = before_generating / slots
            elif usage.load_seconds is not None:
                prompt_seconds = max(0.0, before_generating - usage.load_seconds) / slots

        key = (request.caller, weights)
        habit = self._habits.remember(key, self._habits.get(key) or Habit())
        habit.learn(request.work, prompt_seconds, usage.output_tokens)
        speed.everyone.learn(request.work, prompt_seconds, usage.output_tokens)
        return load_seconds

    # Queries

    def speed(self, weights: str) -> Speed:
        return self._speeds.get(weights, self._unknown)

    def load_seconds(self, weights: str) -> float:
        return self.speed(weights).load_seconds.value

    def prices(self, caller: str, weights: str) -> Prices:
        """What is not yet known of the caller is taken from everyone."""
        speed = self.speed(weights)
        everyone = speed.everyone
        habit = self._habits.get((caller, weights), self._unknown.everyone)
        per_byte = habit.seconds_per_byte if habit.seconds_per_byte.is_known else everyone.seconds_per_byte
        uncapped = habit.tokens_without_cap if habit.tokens_without_cap.is_known else everyone.tokens_without_cap
        return Prices(per_byte.value, speed.seconds_per_token.value, uncapped.value, habit.share_of_cap.value)

    def estimate(self, request: Request, weights: str) -> Estimate:
        return self.prices(request.caller, weights).estimate(WorkSum(request.work))

    def prompt_tokens(self, work: Work, weights: str) -> int:
        return round((work.prompt_bytes + TEMPLATE_BYTES) * self.speed(weights).tokens_per_byte.value)

    def tokens(self, request: Request, weights: str) -> int:
        """Of the prompt and the answer together."""
        output = self.prices(request.caller, weights).output_tokens(WorkSum(request.work))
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
            return max(0.0, min(before_generating, usage.load_seconds))
        weights = attempt.runner.weights
        usual = 0.0
        if self.speed(weights).everyone.seconds_per_byte.is_known:
            usual = self.estimate(attempt.ticket.request, weights).prompt * slots
        return max(0.0, before_generating - usual)
