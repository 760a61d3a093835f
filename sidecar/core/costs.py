"""What requests cost, learned from the ones that ran: a speed for each model, a habit for each caller."""

from math import inf
from typing import NamedTuple

from sidecar.core.containers import Recent
from sidecar.core.ticket import Report, Ticket, Work

# Even an empty prompt costs something, in the template and in the request's handling.
BASE_BYTES = 100
# In tokens it is less: the JSON around a message is about as long as the template that replaces it.
TEMPLATE_BYTES = 20
# A higher cap, such as a coding agent's 32,000, says no more about the answer's length than this one.
TELLING_CAP = 1024


class Ratio:
    """A ratio of sums in which older samples count less. It is `value` until the first sample."""

    __slots__ = ("_denominator", "_memory", "_numerator", "known", "value")

    def __init__(self, value: float, memory: float) -> None:
        self.value = value
        self.known = False
        self._memory = memory
        self._numerator = self._denominator = 0.0

    def add(self, numerator: float, denominator: float = 1.0) -> None:
        self._numerator = self._numerator * self._memory + numerator
        self._denominator = self._denominator * self._memory + denominator
        self.value = self._numerator / self._denominator
        self.known = True


class Load:
    """Any number of requests, summed so that they can be priced at today's speeds in one step."""

    __slots__ = ("capped_tokens", "prompt_bytes", "uncapped")

    def __init__(self, work: Work | None = None) -> None:
        self.prompt_bytes = self.capped_tokens = self.uncapped = 0
        if work:
            self.add(work, 1)

    def add(self, work: Work, sign: int) -> None:
        self.prompt_bytes += sign * (work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.uncapped += sign
        else:
            self.capped_tokens += sign * min(work.max_tokens, TELLING_CAP)


class Habit:
    """How somebody uses a model."""

    __slots__ = ("cap_used", "output", "per_byte")

    def __init__(self) -> None:
        self.per_byte = Ratio(1 / 4000, 0.8)  # lower for those whose prompts are mostly cached
        self.output = Ratio(256, 0.99)  # tokens in an answer that has no cap
        self.cap_used = Ratio(1, 0.98)

    def learn(self, work: Work, prompt_seconds: float | None, output_tokens: int) -> None:
        if prompt_seconds is not None:
            self.per_byte.add(prompt_seconds, work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.output.add(output_tokens)
        elif work.max_tokens:
            self.cap_used.add(output_tokens, min(work.max_tokens, TELLING_CAP))


class Speed:
    """A model's speed. The first values are guesses for a large model; one answer replaces them."""

    def __init__(self) -> None:
        self.per_token = Ratio(1 / 30, 0.7)
        self.per_token_is_measured = False  # otherwise it is only an upper bound
        self.tokens_per_byte = Ratio(1 / 4.2, 0.95)
        self.reload = Ratio(0, 0.6)
        self.everyone = Habit()

    def learn_generation(self, ticket: Ticket, total: float, measured: float | None, tokens: int, slots: int) -> float:
        """Returns the part of the request's `total` seconds that went into generating."""
        if not tokens:
            return 0.0
        if measured is not None:
            self.per_token.add(min(measured, total) / slots, tokens)
            self.per_token_is_measured = True
            return min(measured, total)
        if not ticket.loads:  # the total caps the time that a token takes, and the cap creeps up if the GPU slows
            most = tokens * self.per_token.value * 1.02 if self.per_token.known else inf
            self.per_token.add(min(total / slots, most), tokens)
        return min(total, tokens * self.per_token.value * slots) if self.per_token.known else 0.0


class Estimate(NamedTuple):
    prompt: float
    output: float

    @property
    def total(self) -> float:
        return self.prompt + self.output


class Costs:
    def __init__(self) -> None:
        self._speeds: Recent[str, Speed] = Recent(256)
        self._unknown = Speed()

    def speed(self, weights: str) -> Speed:
        return self._speeds.get(weights, self._unknown)

    def price(self, load: Load, weights: str, habit: Habit) -> Estimate:
        """GPU seconds."""
        speed = self.speed(weights)
        per_byte = habit.per_byte if habit.per_byte.known else speed.everyone.per_byte
        tokens = self.output_tokens(load, weights, habit)
        return Estimate(load.prompt_bytes * per_byte.value, tokens * speed.per_token.value)

    def estimate(self, ticket: Ticket) -> Estimate:
        return self.price(Load(ticket.work), ticket.line.runner.weights, ticket.line.habit)

    def output_tokens(self, load: Load, weights: str, habit: Habit) -> float:
        everyone = self.speed(weights).everyone
        output = habit.output if habit.output.known else everyone.output
        return load.uncapped * output.value + load.capped_tokens * habit.cap_used.value

    def prompt_tokens(self, work: Work, weights: str) -> int:
        return round((work.prompt_bytes + TEMPLATE_BYTES) * self.speed(weights).tokens_per_byte.value)

    def own_seconds(self, ticket: Ticket, report: Report, now: float) -> float:
        """What a request's own work took, as far as that can be told without its total duration."""
        speed = self.speed(ticket.line.runner.weights)
        reading, generating = report.prompt_seconds, output_seconds(ticket, report, now)
        if reading is None:
            reading = self.estimate(ticket).prompt if speed.everyone.per_byte.known and not ticket.loads else inf
        if generating is None:
            generating = report.output_tokens * speed.per_token.value
        return (report.load_seconds or 0.0) + reading + generating

    def learn(self, ticket: Ticket, report: Report, now: float, slots: int) -> None:
        """Costs are kept in seconds of a fully used model: a request's duration over the number of slots."""
        assert ticket.started is not None
        weights, tokens = ticket.line.runner.weights, report.output_tokens
        speed = self._speeds.get(weights) or self._speeds.remember(weights, Speed())
        if report.prompt_tokens and not report.estimated:
            speed.tokens_per_byte.add(report.prompt_tokens, ticket.work.prompt_bytes + TEMPLATE_BYTES)
        prompt = None
        if ticket.loads or (ticket.crowd >= slots and not (ticket.tainted and report.prompt_seconds is None)):
            seconds = ticket.gpu_seconds if ticket.tainted else now - ticket.started
            prompt = seconds - speed.learn_generation(
                ticket, seconds, output_seconds(ticket, report, now), tokens, slots
            )
            if ticket.loads:
                usual = self.estimate(ticket).prompt * slots if speed.everyone.per_byte.known else 0.0
                load = prompt - usual if report.load_seconds is None else report.load_seconds
                ticket.load_seconds = max(0.0, min(prompt, load))
                speed.reload.add(ticket.load_seconds)
                prompt = None if report.load_seconds is None else prompt - ticket.load_seconds
        for habit in (ticket.line.habit, speed.everyone):
            habit.learn(ticket.work, prompt and prompt / slots, tokens)


def output_seconds(ticket: Ticket, report: Report, now: float) -> float | None:
    """How long a request spent generating, where that can be told apart from the rest."""
    if report.output_seconds is not None:
        return report.output_seconds
    if report.streamed and ticket.answered is not None:
        return now - ticket.answered
    return None
