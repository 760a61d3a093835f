"""When a request that has sent its client nothing gives way to a chat, and runs again later."""

from math import inf
from typing import NamedTuple

from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.request import Priority
from sidecar.core.ticket import Attempt, Ticket

MOST_INTERRUPTIONS = 3
# A job within this share of its expected end is left to finish.
NEARLY_DONE = 0.2
LEAST_GAIN = 0.2


class Preemption(NamedTuple):
    give_way: list[Attempt]
    ask_again_at: float = inf


def make_way(gpu: Gpu, costs: Costs, waiting: Ticket, now: float) -> Preemption:
    entry = waiting.entry
    in_the_way = gpu.in_the_way(entry.runner)
    blockers = in_the_way or gpu.running.get(entry.runner, [])

    # A spare has not begun, so nothing is lost by taking it back.
    spares = [attempt for attempt in blockers if attempt.is_spare and attempt.ticket.entry.lane > entry.lane]
    if spares:
        return Preemption(spares)

    priority = waiting.request.priority
    is_chat = priority is Priority.INTERACTIVE or (priority is Priority.NORMAL and entry.is_light)
    one_slot_would_do = gpu.free_slots(entry.runner) == 0
    if not is_chat or not (in_the_way or one_slot_would_do):
        return Preemption([])

    candidates = [attempt for attempt in blockers if entry.is_light or not attempt.is_aged]
    delays = {attempt: _delay(gpu, costs, attempt, now) for attempt in candidates}
    ready = [attempt for attempt, delay in delays.items() if delay <= 0]
    # For a slot one will do, and the youngest has the least to lose. Another model has to go as a whole.
    needed = len(in_the_way) or 1
    give_way = ready[-needed:] if len(ready) >= needed else []
    soonest = min((delay for delay in delays.values() if delay > 0), default=inf)
    return Preemption(give_way, now + max(soonest, 0.01))


def _delay(gpu: Gpu, costs: Costs, attempt: Attempt, now: float) -> float:
    """How long until interrupting the attempt would help."""
    request = attempt.ticket.request
    weights = attempt.runner.weights
    if (
        request.priority is not Priority.BACKGROUND
        or attempt.answered is not None
        or attempt.ticket.interruptions >= MOST_INTERRUPTIONS
        or request.work.max_tokens == 0
    ):
        return inf
    loaded_at = attempt.sent + costs.load_seconds(weights)
    if attempt.load and now < loaded_at:  # hanging up would abort the load
        return loaded_at - now
    # Reading the prompt cannot be stopped, so only the generation that is left can be gained.
    left = attempt.expected_seconds - gpu.progress(attempt, now)
    least_gain = max(LEAST_GAIN, NEARLY_DONE * attempt.expected_seconds)
    if min(left, costs.estimate(request, weights).output) > least_gain:
        return 0.0
    return left + least_gain  # by then the estimate has been proved wrong
