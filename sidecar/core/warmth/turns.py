"""Turns: what is warm may overtake the fair order for a while, and the GPU may briefly wait for it.

Why. A conversation's prompt is cached until another one takes its slot, and a model stays loaded until one that
clashes with it runs. The fair order changes callers as often as it can, which is the worst order for both.

The rule. The *holder* of a slot is the request that ran in it last. Its *saving* is the time that its sequel would
lose if somebody else went first: the prompt read again, or the model loaded again. The holder keeps the slot until
it is TURN_PER_SAVING savings ahead of its *rival*, who is next in the fair order. It never keeps it for longer than
`max_turn`, and never against a rival in an earlier lane.

The pause. An agent sends its next request just after the last one ends, so nothing of its own is waiting then.
Like a disk scheduler, we keep the slot idle for it if that has paid before, at the agent's own expense.

    Two agents need 4 s to read their prompts when cold and 1 s to answer, and come back after 0.1 s.
    In the fair order they alternate, so each request takes 5 s: 12 requests a minute.
    With turns the saving is 4 s, so a turn lasts until the holder is 40 s ahead. It starts 40 s behind, and so
    `max_turn` ends it first, after 60 s: one cold request and 54 warm ones in 65 s, or 51 requests a minute.
"""

from math import inf

from msgspec import Struct

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.queue.fair_order import ABSENT_FLOWS, FairOrder, lane_of
from sidecar.core.request import Runner, Usage
from sidecar.core.ticket import Attempt, Ticket
from sidecar.core.warmth.conversations import Conversation, Conversations
from sidecar.core.warmth.think_time import ThinkTime

# A turn may be this many times the cost of a switch, which keeps switching to about a tenth of the time.
TURN_PER_SAVING = 10
MOST_RUNNERS = 16


class Sequence(Struct, frozen=True):
    """What the requests that follow each other have in common."""

    caller: str
    think_time: ThinkTime  # of the caller on this runner
    conversation: Conversation | None


class Holder(Struct, eq=False):
    """The last request in a slot."""

    attempt: Attempt
    sequence: Sequence
    kept_until: float = 0.0  # if the slot was kept idle for it


class Claim(Struct, frozen=True):
    """A holder's right to its slot."""

    holder: Holder
    sequel: Ticket | None  # if one is waiting
    until: float = inf  # otherwise, how long the slot is kept for one to come


class Turns:
    def __init__(self, order: FairOrder, gpu: Gpu, costs: Costs) -> None:
        self.max_turn = 0.0
        self.paused_seconds = 0.0
        self._order = order
        self._gpu = gpu
        self._costs = costs
        self._conversations = Conversations()
        self._think_times: Recent[tuple[str, Runner], ThinkTime] = Recent(ABSENT_FLOWS)
        self._sequences: dict[Ticket, Sequence] = {}
        self._holders: Recent[Runner, list[Holder]] = Recent(MOST_RUNNERS)
        self._began: Recent[Runner, float] = Recent(MOST_RUNNERS)  # of the turn under way

    def join(self, ticket: Ticket, runner: Runner, now: float) -> float:
        """Returns how long its caller may have been away and still be in the middle of something."""
        caller = ticket.request.caller
        think_time = self._think_times.get((caller, runner)) or ThinkTime()
        self._think_times.remember((caller, runner), think_time)
        think_time.arrive(now)
        conversation = self._conversations.join(ticket.request, runner)
        self._sequences[ticket] = Sequence(caller, think_time, conversation)
        if conversation:
            conversation.think_time.arrive(now)
        return max(self._saving(conversation, runner), think_time.patience(self._costs.load_seconds(runner.weights)))

    def leave(self, ticket: Ticket, now: float) -> None:
        sequence = self._sequences.pop(ticket)
        sequence.think_time.leave(now)
        if sequence.conversation:
            sequence.conversation.think_time.leave(now)

    def add(self, ticket: Ticket) -> None:
        conversation = self.conversation_of(ticket)
        if conversation:
            conversation.waiting.put(ticket, ticket.id)

    def remove(self, ticket: Ticket) -> None:
        conversation = self.conversation_of(ticket)
        if conversation:
            conversation.waiting.discard(ticket)

    def keep(self, claim: Claim, now: float) -> None:
        """Honour a claim. A turn begins once its holder is warm: its cold start was in the fair order."""
        holder = claim.holder
        if holder.attempt.ended is None:
            return
        if holder.attempt.runner not in self._began:
            self._began.remember(holder.attempt.runner, now)
        if not claim.sequel:
            holder.kept_until = claim.until

    def start(self, attempt: Attempt, is_in_order: bool, now: float) -> None:
        runner = attempt.runner
        if attempt.load:
            self._forget_evicted(runner, now)
        sequence = self._sequences[attempt.ticket]
        holders = self._holders.remember(runner, self._holders.get(runner) or [])
        replaced = self._replaced(holders, sequence, runner, now)
        if replaced:
            holders.remove(replaced)
            self._charge_pause(replaced, now)
        holders.append(Holder(attempt, sequence))
        if not is_in_order:
            self._began.remember(runner, self._began.get(runner, now))
        elif not attempt.is_warm or not self._order.backlogged:
            self._began.pop(runner, None)

    def stop(self, attempt: Attempt, is_whole: bool) -> None:
        if not is_whole or self._has_too_many_holders(attempt.runner):
            self._drop(attempt)

    def learn(self, attempt: Attempt, usage: Usage) -> None:
        conversation = self.conversation_of(attempt.ticket)
        if conversation:
            conversation.learn(attempt, usage)
        if self._has_too_many_holders(attempt.runner):  # the answer may have shown that there are fewer slots
            self._drop(attempt)

    # Queries

    def conversation_of(self, ticket: Ticket) -> Conversation | None:
        sequence = self._sequences.get(ticket)
        return sequence.conversation if sequence else None

    def is_warm(self, ticket: Ticket) -> bool:
        """Whether the slot that the ticket would get has just run its predecessor."""
        runner = ticket.entry.runner
        would_be_spare = self._gpu.free_slots(runner) <= 0
        if not would_be_spare and self._gpu.residency.needs_load(runner):
            return False
        sequence = self._sequences[ticket]
        for holder in self._holders.get(runner, ()):
            if holder.sequence == sequence and (would_be_spare or holder.attempt.ended is not None):
                return True
        return False

    def claims_against(self, rival: Ticket, now: float) -> list[Claim]:
        """The claims that go before `rival`, who is next in the fair order."""
        wanted = rival.entry.runner
        residency = self._gpu.residency
        for runner, holders in self._holders.items():
            if runner == wanted:
                claims = self._claims_for_prompts(holders, rival, now)
            elif residency.clash(wanted, runner) and not residency.needs_load(runner):
                claims = self._claims_for_model(holders, rival, now)
            else:
                continue
            if claims:
                return claims
        return []

    def leave_no_room(self, claims: list[Claim], rival: Ticket) -> bool:
        """The rival may have any slot that is not claimed, and may be sent ahead only if none is."""
        runner = rival.entry.runner
        return claims[0].holder.attempt.runner != runner or len(claims) >= self._gpu.free_slots(runner)

    def expected_turn(self, ticket: Ticket) -> float:
        """The turn that the ticket's conversation is likely to get."""
        conversation = self.conversation_of(ticket)
        saving = self._saving(conversation, ticket.entry.runner)
        return self.length(saving) if conversation and conversation.think_time.patience(saving) else 0.0

    def length(self, saving: float) -> float:
        return min(self.max_turn, TURN_PER_SAVING * saving)

    def switch_cost(self, one: Runner, other: Runner) -> float:
        return max(self._costs.load_seconds(one.weights), self._costs.load_seconds(other.weights))

    def _saving(self, conversation: Conversation | None, runner: Runner) -> float:
        return conversation.saving(self._costs.speed(runner.weights)) if conversation else 0.0

    def _claims_for_prompts(self, holders: list[Holder], rival: Ticket, now: float) -> list[Claim]:
        is_full = self._gpu.free_slots(rival.entry.runner) <= 0
        claims = []
        for holder in holders:
            if holder.sequence.conversation and (is_full or holder.attempt.ended is not None):
                if holder.sequence == self._sequences[rival]:  # the fair order agrees with the turn
                    return []
                claim = self._claim_for_conversation(holder, 0.0, rival, now)
                if claim and claim.sequel:
                    return [claim]
                if claim:
                    claims.append(claim)
        return claims

    def _claims_for_model(self, holders: list[Holder], rival: Ticket, now: float) -> list[Claim]:
        """Any request for the loaded runner will do as a sequel, though the holder's own conversation goes first."""
        claims = []
        for holder in holders:
            runner = holder.attempt.runner
            saving = self.switch_cost(runner, rival.entry.runner)
            claim = self._claim_for_conversation(holder, saving, rival, now)
            has_room_beside = holder.attempt.ended is None and self._gpu.free_slots(runner) > 0
            if not claim or has_room_beside:
                sequel = self._order.next_for(runner)
                claim = self._claim(holder, sequel, holder.sequence.think_time, saving, rival, now) or claim
            if claim and claim.sequel:
                return [claim]
            if claim:
                claims.append(claim)
        return claims

    def _claim_for_conversation(self, holder: Holder, least_saving: float, rival: Ticket, now: float) -> Claim | None:
        conversation = holder.sequence.conversation
        if not conversation:
            return None
        sequel = conversation.waiting.first() if conversation.waiting else None
        saving = max(least_saving, self._saving(conversation, holder.attempt.runner))
        return self._claim(holder, sequel, conversation.think_time, saving, rival, now)

    def _claim(
        self, holder: Holder, sequel: Ticket | None, think_time: ThinkTime, saving: float, rival: Ticket, now: float
    ) -> Claim | None:
        if not saving:
            return None
        turn_ends = self._turn_ends(holder, sequel, saving, rival, now)
        if turn_ends <= now:
            return None
        if sequel:
            return Claim(holder, sequel)
        patience = think_time.patience(saving)
        if not patience:
            return None
        if holder.attempt.ended is None:
            return Claim(holder, None)
        until = min(holder.attempt.ended + patience, turn_ends)
        return Claim(holder, None, until) if until > now else None

    def _turn_ends(self, holder: Holder, sequel: Ticket | None, saving: float, rival: Ticket, now: float) -> float:
        """The last moment at which a request may start in the holder's turn."""
        runner = holder.attempt.runner
        request = (sequel or holder.attempt.ticket).request
        # Whoever comes straight back is not light.
        lane = sequel.entry.lane if sequel else lane_of(request.priority, is_light=False)
        if self._order.precedence(rival.entry.lane) < lane:
            return now

        began = self._began.get(runner, now)
        own = self._order.flow_for(request)
        other = self._order.flow_for(rival.request)
        has_comparable_count = own is not other and own.priority == other.priority
        lead = (own.count - other.count) * own.weight - saving if has_comparable_count else now - began
        if lead >= self.length(saving):
            return now

        cold = self._costs.estimate(request, runner.weights)
        warm_seconds = cold.output + max(0.0, cold.prompt - saving)
        return began + self.max_turn - warm_seconds

    def _replaced(self, holders: list[Holder], sequence: Sequence, runner: Runner, now: float) -> Holder | None:
        """Whose slot a request gets: its predecessor's, an unused one, or the one that is least in demand."""
        vacated = [holder for holder in holders if holder.attempt.ended is not None]
        for holder in vacated:
            if holder.sequence == sequence:
                return holder
        if not vacated or len(holders) < self._gpu.slot_count(runner):
            return None
        return min(vacated, key=lambda holder: (holder.kept_until > now, holder.attempt.ended))

    def _has_too_many_holders(self, runner: Runner) -> bool:
        """As when a spare has taken the slot of a request that ended."""
        return len(self._holders.get(runner, ())) > self._gpu.slot_count(runner)

    def _drop(self, attempt: Attempt) -> None:
        holders = self._holders.get(attempt.runner, [])
        holders[:] = [holder for holder in holders if holder.attempt is not attempt]

    def _forget_evicted(self, loading: Runner, now: float) -> None:
        for runner in list(self._holders):
            if runner == loading or self._gpu.residency.clash(loading, runner):
                self._began.pop(runner, None)
                for holder in self._holders.pop(runner):
                    self._charge_pause(holder, now)

    def _charge_pause(self, holder: Holder, now: float) -> None:
        """Idle time is charged to the one it was kept for."""
        attempt = holder.attempt
        if holder.kept_until and attempt.ended is not None:
            idle = (min(now, holder.kept_until) - attempt.ended) / self._gpu.slot_count(attempt.runner)
            self.paused_seconds += idle
            self._order.charge(attempt.ticket.request, idle)
