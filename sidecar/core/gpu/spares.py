"""When a request is sent ahead of a free slot, and when such a spare is taken back.

A spare finds a slot that is not yet known, keeps a model loaded that would unload when idle, and hides the time that
Ollama spends on a request before it asks for a slot.
"""

from math import inf

from sidecar.core.estimates.costs import GUESSES, Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.gpu.slot_discovery import HANDLING_SECONDS
from sidecar.core.ticket import Attempt, Rank, Ticket

MOST_SPARES = 16
# Tiny requests are mostly handling, so like ones go together until they make up this much work.
PIPELINE_SECONDS = 5 * HANDLING_SECONDS
# A stream is taken to be waiting once it has been silent for this long, and for the longest prompt before it.
SILENCE_SECONDS = 0.5


def sendable_at(gpu: Gpu, ticket: Ticket, now: float) -> float:
    """When the ticket may go to its loaded model, if nothing else changes."""
    weights = ticket.entry.runner.weights
    model = gpu.models.get(weights)
    if not model:
        return now
    if gpu.most_slots and len(model.inside) >= gpu.most_slots:
        return inf
    if gpu.free_slots(weights) > 0:
        return now
    is_full = gpu.is_full(weights)
    if not is_full and ticket.entry.is_light:
        return now
    if not ticket.entry.is_light and any(attempt.is_in_parts for attempt in model.inside):
        return inf
    if len(model.spares) >= max(MOST_SPARES, gpu.slot_count(weights)):
        return inf
    last = model.inside[-1]
    is_like = (last.ticket.request.caller, last.ticket.request.kind) == (ticket.request.caller, ticket.request.kind)
    one_by_one = max(now, model.last_sent + HANDLING_SECONDS)  # so that they get their slots in the order sent
    if not model.spares:
        would_end_first = is_like and last.expected_seconds < HANDLING_SECONDS  # and then none would ever go ahead
        return now if would_end_first or (is_full and not last.ticket.entry.is_light) else one_by_one
    is_tiny = sum(spare.expected_seconds for spare in model.spares) < PIPELINE_SECONDS
    # One for each slot, since requests that began together may end together.
    if is_full and not is_tiny and len(model.spares) >= gpu.slot_count(weights):
        return inf
    return now if is_tiny and is_like else one_by_one


def shows_full_at(gpu: Gpu, costs: Costs, weights: str) -> float:
    """When a spare will have been silent for too long to be running."""
    if gpu.residency.pending:
        return inf
    silent_until = inf
    longest_prompt = 0
    loaded_at = 0.0
    for attempt in gpu.inside(weights):
        request = attempt.ticket.request
        if attempt.answered is not None:
            continue
        longest_prompt = max(longest_prompt, request.work.prompt_bytes)
        if attempt.load:
            loaded_at = attempt.load.began + costs.load_seconds(weights)
        if attempt.is_spare and request.streams and not request.work.has_tools:
            per_byte = max(GUESSES.seconds_per_byte, costs.speed(weights).everyone.seconds_per_byte.value)
            reading = (longest_prompt + request.work.prompt_bytes) * per_byte
            silent_until = min(silent_until, max(attempt.sent, loaded_at) + SILENCE_SECONDS + reading)
    return silent_until


def outranked(spares: list[Attempt], head: Ticket | None, head_rank: Rank | None) -> list[Attempt]:
    """The spares that stand before a better request, which has come since they were sent."""
    best = (head, head_rank) if head and head_rank else None
    outranked_spares = []
    for spare in reversed(spares):
        if best and spare.sent <= best[0].entry.at and _goes_before(*best, spare):
            outranked_spares.append(spare)
        elif not best or spare.rank < best[1]:
            best = spare.ticket, spare.rank
    return outranked_spares


def _goes_before(ticket: Ticket, rank: Rank, spare: Attempt) -> bool:
    other = spare.ticket.request
    if rank.precedence == spare.rank.precedence and ticket.request.caller == other.caller:
        return ticket.entry.is_light and ticket.request.streams and not other.streams
    return rank < spare.rank
