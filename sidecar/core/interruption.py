"""When a request that has sent its client nothing gives way to a chat, and runs again later."""

from math import inf
from typing import NamedTuple

from sidecar.core.gpu import Gpu
from sidecar.core.ticket import Priority, Ticket

MOST_INTERRUPTIONS = 3
# A job within this share of its expected end is left to finish.
NEARLY_DONE = 0.2
LEAST_GAIN = 0.2


class Verdict(NamedTuple):
    give_way: list[Ticket]
    look_again: float = inf


def make_way(gpu: Gpu, waiting: Ticket, now: float) -> Verdict:
    runner = waiting.line.runner
    others = gpu.in_the_way(runner)
    blockers = others or gpu.running.get(runner, [])

    # A spare has not begun, so nothing is lost by taking it back.
    if spares := [ticket for ticket in blockers if ticket.spare and ticket.lane > waiting.lane]:
        return Verdict(spares)

    is_chat = waiting.priority is Priority.INTERACTIVE or (waiting.priority is Priority.NORMAL and waiting.light)
    if not is_chat or (not others and gpu.free_slots(runner) != 0):
        return Verdict([])
    delays = {ticket: _delay(gpu, ticket, now) for ticket in blockers if waiting.light or not ticket.aged}
    ready = [ticket for ticket, delay in delays.items() if delay <= 0]
    # For a slot one will do, and the youngest has the least to lose. Another model has to go as a whole.
    needed = len(others) or 1
    give_way = ready[-needed:] if len(ready) >= needed else []
    soonest = min((delay for delay in delays.values() if delay > 0), default=inf)
    return Verdict(give_way, now + max(soonest, 0.01))


def _delay(gpu: Gpu, ticket: Ticket, now: float) -> float:
    """How long until interrupting the ticket would help."""
    if (
        ticket.priority is not Priority.BACKGROUND
        or ticket.answered is not None
        or ticket.interruptions >= MOST_INTERRUPTIONS
        or ticket.work.max_tokens == 0
    ):
        return inf
    loaded_at = ticket.sent + gpu.costs.speed(ticket.line.runner.weights).reload.value
    if ticket.loads and now < loaded_at:  # hanging up would abort the load
        return loaded_at - now
    # Reading the prompt cannot be stopped, so only the generation that is left can be gained.
    left = ticket.expected - gpu.progress(ticket, now)
    near = max(LEAST_GAIN, NEARLY_DONE * ticket.expected)
    if min(left, gpu.costs.estimate(ticket).output) > near:
        return 0.0
    return left + near  # by then the estimate has been proved wrong
