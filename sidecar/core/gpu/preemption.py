"""When a request that has sent its client nothing gives way to a chat, and runs again later."""

from math import inf
from typing import NamedTuple

from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.request import Priority
from sidecar.core.ticket import Attempt, Ticket

MOST_INTERRUPTIONS = 3
NEARLY_DONE = 0.2  # a job within this share of its expected end is left to finish
LEAST_GAIN = 0.2


class Preemption(NamedTuple):
    give_way: list[Attempt]
    ask_again_at: float = inf


def make_way(gpu: Gpu, costs: Costs, waiting: Ticket, blockers: list[Attempt], needed: int, now: float) -> Preemption:
    """Of the attempts in the ticket's way, `needed` have to go: one for a slot, and all for another model."""
    priority = waiting.request.priority
    is_light = waiting.entry.is_light
    if not (priority is Priority.INTERACTIVE or (priority is Priority.NORMAL and is_light)):
        return Preemption([])
    candidates = [attempt for attempt in blockers if is_light or attempt.rank.precedence >= 0]  # not here by ageing
    delays = {attempt: _delay(gpu, costs, attempt, now) for attempt in candidates}
    ready = [attempt for attempt, delay in delays.items() if delay <= 0]
    give_way = ready[-needed:] if len(ready) >= needed else []  # the youngest has the least to lose
    return Preemption(give_way, now + min((delay for delay in delays.values() if delay > 0), default=inf))


def _delay(gpu: Gpu, costs: Costs, attempt: Attempt, now: float) -> float:
    """How long until interrupting the attempt would help."""
    request = attempt.ticket.request
    weights = attempt.runner.weights
    if (
        request.priority is not Priority.BACKGROUND
        or attempt.answered is not None
        or attempt is gpu.residency.pending
        or attempt.ticket.interruptions >= MOST_INTERRUPTIONS
        or request.work.max_tokens == 0
    ):
        return inf
    loaded_at = attempt.started + costs.load_seconds(weights)
    if attempt.load and now < loaded_at:  # hanging up would abort the load
        return loaded_at - now
    left = attempt.expected_seconds - gpu.progress(attempt, now)
    gain = left if gpu.stops_reading else min(left, costs.estimate(request, weights).output)
    least_gain = max(LEAST_GAIN, NEARLY_DONE * attempt.expected_seconds)
    if gain > least_gain:
        return 0.0
    return left + least_gain  # by then the estimate has been proved wrong
