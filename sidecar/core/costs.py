"""What requests cost, learned from the ones that ran: a speed for each model, a habit for each caller."""

from math import inf
from typing import NamedTuple

from sidecar.core.containers import Recent
from sidecar.core.ticket import Report, Ticket, Work

# Even an empty prompt costs something, in the template and in the request's handling.
BASE_BYTES = 100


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
            self.capped_tokens += sign * work.max_tokens


class Habit:
    """How somebody uses a model."""

    __slots__ = ("cap_used", "output", "per_byte")

    def __init__(self) -> None:
        self.per_byte = Ratio(1 / 4000, 0.8)  # lower for those whose prompts are mostly cached
        self.output = Ratio(256, 0.95)  # tokens in an answer that has no cap
        self.cap_used = Ratio(1, 0.95)

    def learn(self, work: Work, prompt_seconds: float | None, output_tokens: int) -> None:
        if prompt_seconds is not None:
            self.per_byte.add(prompt_seconds, work.prompt_bytes + BASE_BYTES)
        if work.max_tokens is None:
            self.output.add(output_tokens)
        elif work.max_tokens:
            self.cap_used.add(output_tokens, work.max_tokens)


class Speed:
    """A model's speed. The first values are guesses for a large model; one answer replaces them."""

    def __init__(self) -> None:
        self.per_token = Ratio(1 / 30, 0.7)
        self.per_token_is_measured = False  # otherwise it is only an upper bound
        self.tokens_per_byte = Ratio(1 / 4.2, 0.95)
        self.reload = Ratio(0, 0.6)
        self.everyone = Habit()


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
        capped = load.capped_tokens * habit.cap_used.value
        if not habit.cap_used.known:  # a huge cap says little about the answer's length
            capped = min(capped, 1024 * load.prompt_bytes / BASE_BYTES)
        return load.uncapped * output.value + capped

    def prompt_tokens(self, work: Work, weights: str) -> int:
        return round((work.prompt_bytes + BASE_BYTES) * self.speed(weights).tokens_per_byte.value)

    def own_seconds(self, ticket: Ticket, report: Report, now: float) -> float:
        """What a request's own work took, as far as that can be told without its total duration."""
        speed = self.speed(ticket.line.runner.weights)
        reading, generating = report.prompt_seconds, output_seconds(ticket, report, now)
        if reading is None:
            reading = self.estimate(ticket).prompt if speed.everyone.per_byte.known and not ticket.loads else inf
        if generating is None:
            generating = report.output_tokens * speed.per_token.value
        return (report.load_seconds or 0.0) + reading + generating

    def learn(self, ticket: Ticket, report: Report, now: float) -> None:
        assert ticket.started is not None
        weights, tokens = ticket.line.runner.weights, report.output_tokens
        speed = self._speeds.get(weights) or self._speeds.remember(weights, Speed())
        if report.prompt_tokens and not report.estimated:
            speed.tokens_per_byte.add(report.prompt_tokens, ticket.work.prompt_bytes + BASE_BYTES)
        if ticket.tainted and report.prompt_seconds is None:
            return

        # Requests that ran side by side shared the GPU.
        share = ticket.gpu_seconds / (now - ticket.started) if now > ticket.started else 1.0
        generating = output_seconds(ticket, report, now)
        if tokens and generating is not None:
            speed.per_token.add(min(generating * share, ticket.gpu_seconds), tokens)
            speed.per_token_is_measured = True
        elif tokens and not ticket.loads:
            # Only the total is known. It caps the time a token takes, which creeps up if the GPU slows.
            bound = min(ticket.gpu_seconds / tokens, speed.per_token.value * 1.2)
            speed.per_token.add(bound if speed.per_token.known else ticket.gpu_seconds / tokens, tokens)
        known = speed.per_token.value * tokens if speed.per_token.known else 0.0
        before = max(0.0, ticket.gpu_seconds - (known if generating is None else generating * share))

        prompt: float | None = before
        if ticket.loads:
            if report.load_seconds is None:
                usual = self.estimate(ticket).prompt if speed.everyone.per_byte.known else 0.0
                ticket.load_seconds, prompt = max(0.0, before - usual), None
            else:
                ticket.load_seconds = min(report.load_seconds, before)
                prompt = before - ticket.load_seconds
            speed.reload.add(ticket.load_seconds)
        ticket.line.habit.learn(ticket.work, prompt, tokens)
        speed.everyone.learn(ticket.work, prompt, tokens)


def output_seconds(ticket: Ticket, report: Report, now: float) -> float | None:
    """How long a request spent generating, where that can be told apart from the rest."""
    if report.output_seconds is not None:
        return report.output_seconds
    if report.streamed and ticket.answered is not None:
        return now - ticket.answered
    return None
