"""Turns: what is warm may overtake the fair order for a while, and the GPU may briefly wait for it.

Why. A prompt is cached until another takes its slot, and getting it back takes time: it is read again, or copied from
RAM. The fair order changes callers as often as it can, which is the worst order for that.

The rule. The *holder* of a slot is the request that ran in it last. Its *saving* is the time that its sequel would
lose if somebody else went first. The holder keeps the slot until it is PAYBACK savings ahead of its *rival*,
who is next in the fair order. It never keeps it for longer than `max_turn`, and never against an earlier lane.

The pause. An agent sends its next request just after the last one ends, so nothing of its own is waiting then.
Like a disk scheduler, we keep the slot idle for it if that has paid before, at the agent's own expense.

    Two agents need 4 s to read their prompts when cold and 1 s to answer, and come back after 0.1 s.
    In the fair order they alternate, so each request takes 5 s: 12 requests a minute.
    With turns the saving is 4 s, and 30 of those are more than `max_turn`, which ends the turn after 60 s:
    one cold request and 54 warm ones in 65 s, or 51 requests a minute.

Never worse. If the sequel came before the rival, Ollama alone would not switch at all. Then the turn lasts for PAYBACK
savings even if that is over a minute, unless `max_turn` is set. model_turns.py has the same for the loading of models.
"""

from itertools import islice
from math import inf

from msgspec import Struct

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS, Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.queue.fair_order import REMEMBERED, SAMPLE
from sidecar.core.queue.flows import READING_SECONDS
from sidecar.core.queue.lanes import AGEING, lane_of
from sidecar.core.queue.orders import Orders
from sidecar.core.request import Request, Usage
from sidecar.core.ticket import Attempt, Ticket
from sidecar.core.warmth.sequences import Sequence

PAYBACK = 30  # so that switching takes about 3% of the time


class TurnLengths(Struct, frozen=True):
    max_turn: float | None = None

    def by_choice(self, saving: float) -> float:
        """Of a turn that Ollama alone would not give."""
        return min(self.longest, PAYBACK * saving)

    def to_pay_back(self, saving: float) -> float:
        """Of a turn that Ollama alone would not end."""
        return min(inf if self.max_turn is None else self.max_turn, PAYBACK * saving)

    @property
    def longest(self) -> float:
        return AGEING if self.max_turn is None else self.max_turn


class Holder(Struct, eq=False):
    """The last request in a slot."""

    attempt: Attempt
    sequence: Sequence
    lost_bytes: int  # of its prompt, by a switch before it
    turn_began: float | None  # once it, or one that it follows, has gone before a rival
    kept_until: float = 0.0  # if the slot was kept idle for it


class Claim(Struct, frozen=True):
    """A holder's right to its slot."""

    holder: Holder
    sequel: Ticket | None  # if one is waiting
    until: float = inf  # otherwise, how long the slot is kept for one to come


class Turns:
    def __init__(self, orders: Orders, gpu: Gpu, costs: Costs) -> None:
        self.lengths = TurnLengths()
        self.paused_seconds = 0.0
        self._orders = orders
        self._gpu = gpu
        self._costs = costs
        self._sequences: Recent[tuple[str, int, str], Sequence] = Recent(REMEMBERED)  # by caller, kind and weights
        self._like_callers: Recent[tuple[int, str], Sequence] = Recent(REMEMBERED)  # for one that has yet to return
        self._followed_bytes: dict[Ticket, int] = {}  # that each shares with the request that it follows
        self._holders: Recent[str, list[Holder]] = Recent(MOST_MODELS)

    def join(self, ticket: Ticket, weights: str, now: float) -> bool:
        """Returns whether its caller was away only for the moment between two requests."""
        request = ticket.request
        key = (request.caller, request.kind, weights)
        sequence = self._sequences.remember(key, self._sequences.get(key) or Sequence())
        is_first_return = not sequence.has_returned
        shared, gap = sequence.arrive(request.work, now)
        self._followed_bytes[ticket] = shared
        if is_first_return and gap < inf:
            self._like(request, weights).note_return(gap, sequence.kept_share)
        saving = max(sequence.saving(shared, self._costs.speed(weights)), self._costs.load_seconds(weights))
        return gap < min(sequence.patience(saving), READING_SECONDS)

    def leave(self, ticket: Ticket) -> None:
        del self._followed_bytes[ticket]

    def keep(self, claim: Claim, now: float) -> None:
        """Honour a claim. A turn begins once its holder is warm: its cold start was in the fair order."""
        holder = claim.holder
        if holder.turn_began is None and (claim.sequel or holder.attempt.ended is not None):
            holder.turn_began = now
        if not claim.sequel and holder.attempt.ended is not None:
            holder.kept_until = claim.until

    def start(self, attempt: Attempt, now: float) -> None:
        request = attempt.ticket.request
        weights = attempt.runner.weights
        if attempt.load and attempt.load.is_certain:
            self.forget(weights, now)
        holders = self._holders.remember(weights, self._holders.get(weights) or [])
        sequence = self._sequences.get((request.caller, request.kind, weights)) or Sequence()
        slots = self._gpu.slot_count(weights)
        before = self._predecessor(holders[-slots:] if attempt.was_spare else _vacated(holders), request, sequence)
        cached = before.attempt.ticket.request.work.bytes_shared_with(request.work) if before else 0
        lost_bytes = max(0, (self._followed_bytes[attempt.ticket] or request.work.prompt_bytes) - cached)
        follows = before is not None and before.sequence is sequence
        if follows and not self._followed_bytes[attempt.ticket]:  # it came before the one that it follows had ended
            lost_bytes = 0 if cached else lost_bytes
        if before and before.attempt.ended is not None and (follows or len(holders) >= slots):
            self._vacate(holders, before, follows, now)
        holders.append(Holder(attempt, sequence, lost_bytes, before.turn_began if before and follows else None))

    def stop(self, attempt: Attempt, is_whole: bool, now: float) -> Holder | None:
        holders = self._holders.get(attempt.runner.weights, [])
        holder = next((holder for holder in holders if holder.attempt is attempt), None)
        if holder and is_whole:
            holder.sequence.leave(attempt.ticket.request.work, now)
        spare_took_its_slot = len(holders) > self._gpu.slot_count(attempt.runner.weights)
        if holder and (spare_took_its_slot or not is_whole or attempt.ticket.request.unloads):
            holders.remove(holder)
        return holder

    def learn(self, holder: Holder, usage: Usage) -> float:
        """Returns the seconds that the attempt lost to a switch."""
        attempt = holder.attempt
        if not attempt.ticket.request.work.prefix_checksums or attempt.includes_others_work:
            return 0.0
        is_new = not self._followed_bytes[attempt.ticket]
        holder.sequence.learn(attempt, usage, holder.lost_bytes, is_new)
        if holder.lost_bytes:
            self._like(attempt.ticket.request, attempt.runner.weights).learn(attempt, usage, holder.lost_bytes, is_new)
        return 0.0 if is_new else holder.sequence.saving(holder.lost_bytes, self._costs.speed(attempt.runner.weights))

    def forget(self, weights: str, now: float) -> None:
        """The model has lost its slots."""
        for holder in self._holders.pop(weights, []):
            self._charge_pause(holder, now)

    # Queries

    def holders(self, weights: str) -> list[Holder]:
        return self._holders.get(weights, [])

    def claims_against(self, rival: Ticket, precedence: float, now: float) -> list[Claim]:
        """The claims that go before `rival`, who is next in the fair order. One that has a sequel stands alone."""
        weights = rival.entry.runner.weights
        is_full = self._gpu.free_slots(weights) <= 0
        claims = []
        for holder in self.holders(weights):
            attempt = holder.attempt
            if attempt.ticket.request.work.prefix_checksums and (is_full or attempt.ended is not None):
                claim = self._claim(holder, rival, precedence, now)
                if claim and claim.sequel:
                    return [claim]
                if claim:
                    claims.append(claim)
        return claims

    def pause_for(self, holder: Holder, saving: float, turn_ends: float, now: float) -> Claim | None:
        """A claim to keep the slot idle, if the holder's next request is likely to come in time."""
        attempt = holder.attempt
        patience = self._rhythm(holder).patience(saving)
        if not patience or turn_ends <= now or attempt.ticket.request.unloads:
            return None
        if attempt.ended is None:
            return Claim(holder, None)
        until = min(attempt.ended + patience, turn_ends)
        return Claim(holder, None, until) if until > now else None

    def prompt_saving(self, holder: Holder) -> float:
        """What the holder's next request would lose with all of its cached prompt."""
        return self._saving(holder, self._rhythm(holder).kept_share * holder.attempt.ticket.request.work.prompt_bytes)

    def expected_turn(self, request: Request, weights: str) -> float:
        """The turn that such a request is likely to begin."""
        sequence = self._sequences.get((request.caller, request.kind, weights))
        if not sequence:
            return 0.0
        saving = sequence.saving(sequence.kept_share * request.work.prompt_bytes, self._costs.speed(weights))
        return self.lengths.by_choice(saving) if sequence.patience(saving) else 0.0

    def _claim(self, holder: Holder, rival: Ticket, precedence: float, now: float) -> Claim | None:
        attempt = holder.attempt
        request = attempt.ticket.request
        lane = lane_of(request.priority, is_light=False)  # whoever comes straight back is not light
        if precedence < 0 or rival.entry.lane < lane:
            return None
        left_by_rival = request.work.bytes_shared_with(rival.request.work)
        sequel, kept_by_sequel = self._best_sequel(attempt)
        expected = self._rhythm(holder).kept_share * request.work.prompt_bytes

        saving = self._saving(holder, expected - max(left_by_rival, kept_by_sequel))
        turn_ends = self._turn_ends(holder, self._saving(holder, expected - left_by_rival), rival, now)
        pause = self.pause_for(holder, saving, turn_ends, now) if saving else None
        if pause or not sequel:
            return pause
        saving = self._saving(holder, kept_by_sequel - left_by_rival)
        began = now if holder.turn_began is None else holder.turn_began
        is_paying_back = sequel.id < rival.id and now < began + self.lengths.to_pay_back(saving)
        return Claim(holder, sequel) if is_paying_back or self._turn_ends(holder, saving, rival, now) > now else None

    def _best_sequel(self, attempt: Attempt) -> tuple[Ticket | None, int]:
        """Of the next like requests, the first that shares most with the attempt's prompt, and how much that is."""
        work = attempt.ticket.request.work
        queue = self._orders[attempt.runner.weights].queue_of(attempt.ticket)
        best = None
        most = 0
        for ticket in islice(queue.numbers, 2 * SAMPLE):
            if ticket in queue.waiting and ticket.entry.runner == attempt.runner:
                shared = work.bytes_shared_with(ticket.request.work)
                if shared > most:
                    best = ticket
                    most = shared
        return best, most

    def _turn_ends(self, holder: Holder, saving: float, rival: Ticket, now: float) -> float:
        """The last moment at which a request may start in the holder's turn."""
        request = holder.attempt.ticket.request
        weights = holder.attempt.runner.weights
        began = now if holder.turn_began is None else holder.turn_began
        own = self._orders[weights].flow_for(request)
        other = self._orders[weights].flow_for(rival.request)
        has_comparable_count = own is not other and own.priority == other.priority
        lead = (own.count - other.count) * own.weight - saving if has_comparable_count else now - began
        if not saving or lead >= self.lengths.by_choice(saving):
            return now
        cold = self._costs.estimate(request, weights)
        warm_seconds = cold.output + max(0.0, cold.prompt - saving)
        return began + self.lengths.longest - warm_seconds

    def _saving(self, holder: Holder, lost_bytes: float) -> float:
        attempt = holder.attempt
        sequence = holder.sequence
        if not sequence.is_timed:
            sequence = self._like_callers.get((attempt.ticket.request.kind, attempt.runner.weights), sequence)
        return sequence.saving(lost_bytes, self._costs.speed(attempt.runner.weights))

    def _rhythm(self, holder: Holder) -> Sequence:
        """Until a caller has come back once, it is expected to do as others did who sent like requests."""
        if holder.sequence.has_returned:
            return holder.sequence
        attempt = holder.attempt
        return self._like_callers.get((attempt.ticket.request.kind, attempt.runner.weights), holder.sequence)

    def _like(self, request: Request, weights: str) -> Sequence:
        key = (request.kind, weights)
        return self._like_callers.remember(key, self._like_callers.get(key) or Sequence())

    def _predecessor(self, holders: list[Holder], request: Request, sequence: Sequence) -> Holder | None:
        """Whose slot a request gets: as Ollama chooses, the one with most of its prompt."""

        def fit(holder: Holder) -> tuple[int, bool, float]:
            shared = holder.attempt.ticket.request.work.bytes_shared_with(request.work)
            return shared, holder.sequence is sequence, -holder.kept_until

        return max(holders, key=fit, default=None)

    def _vacate(self, holders: list[Holder], holder: Holder, was_followed: bool, now: float) -> None:
        holders.remove(holder)
        self._charge_pause(holder, now)
        if holder.kept_until and not was_followed and not holder.sequence.has_returned:
            self._rhythm(holder).note_return(inf, 0.0)

    def _charge_pause(self, holder: Holder, now: float) -> None:
        """Idle time is charged to the one it was kept for."""
        attempt = holder.attempt
        if holder.kept_until and attempt.ended is not None:
            weights = attempt.runner.weights
            idle = (min(now, holder.kept_until) - attempt.ended) / self._gpu.slot_count(weights)
            self.paused_seconds += idle
            self._orders.charge_caller(attempt.ticket.request, weights, idle)


def _vacated(holders: list[Holder]) -> list[Holder]:
    return [holder for holder in holders if holder.attempt.ended is not None]
