"""Turns: what is warm may overtake the fair order for a while, and the GPU may briefly wait for it.

Two things can be warm. A conversation's prompt is cached until another one runs, and a model stays loaded
until one that clashes with it runs. An agent sends its next request just after the last one ends, so nothing
of its own is waiting then; like a disk scheduler, we wait for it when that has paid before.
"""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from sidecar.core.containers import Recent
from sidecar.core.fairness import FairQueue
from sidecar.core.gpu import Gpu
from sidecar.core.rhythm import Rhythm
from sidecar.core.ticket import Runner, Ticket

# A turn may be this many times the cost of a switch, which keeps switching to about a tenth of the time.
TURN_PER_SAVING = 10


class Pause(NamedTuple):
    until: float


@dataclass(slots=True, eq=False)
class Holder:
    """The last request in a slot."""

    ticket: Ticket
    ended: float = inf  # while it runs
    paused_until: float = 0.0

    def is_continued_by(self, ticket: Ticket) -> bool:
        return self.ticket.line is ticket.line and self.ticket.conversation is ticket.conversation


class Turns:
    def __init__(self, queue: FairQueue, gpu: Gpu) -> None:
        self.max_turn = 60.0
        self.paused_seconds = 0.0
        self._queue = queue
        self._gpu = gpu
        self._holders: Recent[Runner, list[Holder]] = Recent(16)
        self._began: Recent[Runner, float] = Recent(16)

    def saving(self, ticket: Ticket) -> float:
        """What its prompt cache is worth."""
        if not ticket.conversation:
            return 0.0
        return ticket.conversation.saving(self._gpu.costs.speed(ticket.line.runner.weights))

    def reload_cost(self, one: Runner, other: Runner) -> float:
        return max(self._gpu.costs.speed(runner.weights).reload.value for runner in (one, other))

    def length(self, saving: float) -> float:
        return min(self.max_turn, TURN_PER_SAVING * saving)

    def instead_of(self, rival: Ticket, heads: dict[Runner, Ticket], now: float) -> Ticket | Pause | None:
        """What should happen before `rival`, who is next in the fair order."""
        wanted, residency = rival.line.runner, self._gpu.residency
        for runner, holders in self._holders.items():
            if runner == wanted:
                verdict = self._keep_prompts(holders, rival, now)
            elif residency.clash(wanted, runner) and not residency.needs_load(runner):
                verdict = self._keep_model(holders, heads.get(runner), rival, now)
            else:
                continue
            if verdict:
                return verdict
        return None

    def _keep_prompts(self, holders: list[Holder], rival: Ticket, now: float) -> Ticket | Pause | None:
        """The rival may have any slot that is not kept, and may be sent ahead only if none is."""
        free = self._gpu.free_slots(rival.line.runner)
        pauses = []
        for holder in holders:
            if holder.ticket.conversation and (holder.ended < inf or free <= 0):
                if holder.is_continued_by(rival):
                    return None
                verdict = self._for_conversation(holder, 0.0, rival, now)
                if isinstance(verdict, Ticket):
                    return verdict
                pauses += [verdict] if verdict else []
        return min(pauses) if pauses and len(pauses) >= free else None

    def _keep_model(
        self, holders: list[Holder], next_for_model: Ticket | None, rival: Ticket, now: float
    ) -> Ticket | Pause | None:
        pause = None
        for holder in holders:
            line = holder.ticket.line
            reload = self.reload_cost(line.runner, rival.line.runner)
            verdict = self._for_conversation(holder, reload, rival, now)
            if not verdict or (holder.ended == inf and self._gpu.free_slots(line.runner) > 0):
                verdict = self._keep(holder, next_for_model, line.rhythm, reload, rival, now) or verdict
            if isinstance(verdict, Ticket):
                return verdict
            pause = pause or verdict
        return pause

    def _for_conversation(self, holder: Holder, reload: float, rival: Ticket, now: float) -> Ticket | Pause | None:
        if not (conversation := holder.ticket.conversation):
            return None
        sequel = conversation.waiting.first() if conversation.waiting else None
        return self._keep(holder, sequel, conversation.rhythm, max(self.saving(holder.ticket), reload), rival, now)

    def _keep(
        self, holder: Holder, sequel: Ticket | None, rhythm: Rhythm, saving: float, rival: Ticket, now: float
    ) -> Ticket | Pause | None:
        """The holder's sequel, or a pause for it to come, if its turn is not over."""
        last, runner = holder.ticket, holder.ticket.line.runner
        lane = sequel.lane if sequel else last.lane | 1  # whoever comes straight back is not light
        if not saving or self._queue.precedence(rival.lane) < lane:
            return None
        until = holder.ended + patience if (patience := rhythm.patience(saving)) else now
        if not sequel and until <= now:
            return None

        # A turn begins once the holder is warm. Its cold start was in the fair order, and may outlast any turn.
        began = self._began.get(runner, now)
        cold = self._gpu.costs.estimate(sequel or last)
        time_left = began + self.max_turn - cold.output - max(0.0, cold.prompt - saving) - now
        own, other = (sequel or last).line.flow, rival.line.flow
        comparable = own is not other and own.priority == other.priority
        lead = (own.used - other.used) * own.weight - saving if comparable else now - began
        if time_left <= 0 or lead >= self.length(saving):
            return None
        if holder.ended < inf:
            self._began.remember(runner, began)
        if sequel:
            return sequel
        if holder.ended == inf:
            return Pause(inf)
        holder.paused_until = min(until, now + time_left)
        return Pause(holder.paused_until)

    def start(self, ticket: Ticket, in_order: bool, now: float) -> None:
        runner = ticket.line.runner
        if ticket.loads:
            for other in [
                other for other in self._holders if other == runner or self._gpu.residency.clash(runner, other)
            ]:
                self._began.pop(other, None)
                for holder in self._holders.pop(other):
                    self._charge_pause(holder, now)
        holders = self._holders.remember(runner, self._holders.get(runner) or [])
        vacated = [holder for holder in holders if holder.ended < inf]
        own = next((holder for holder in vacated if holder.is_continued_by(ticket)), None)
        ticket.warm = bool(own) or (ticket.spare and any(holder.is_continued_by(ticket) for holder in holders))
        if vacated and (own or len(holders) >= self._gpu.slot_count(runner)):
            replaced = own or min(vacated, key=lambda holder: (holder.paused_until > now, holder.ended))
            holders.remove(replaced)
            self._charge_pause(replaced, now)
        holders.append(Holder(ticket))
        if not in_order:
            self._began.setdefault(runner, now)
        elif not (ticket.warm and self._queue.lines):
            self._began.pop(runner, None)

    def stop(self, ticket: Ticket, whole: bool, now: float) -> None:
        runner = ticket.line.runner
        holders = self._holders.get(runner, [])
        for holder in [holder for holder in holders if holder.ticket is ticket]:
            holder.ended = now
            if not whole or len(holders) > self._gpu.slot_count(runner):  # a spare has taken its slot
                holders.remove(holder)

    def _charge_pause(self, holder: Holder, now: float) -> None:
        """Idle time is charged to the one it was kept for."""
        if holder.paused_until:
            idle = (min(now, holder.paused_until) - holder.ended) / self._gpu.slot_count(holder.ticket.line.runner)
            self.paused_seconds += idle
            self._queue.charge(holder.ticket.line.flow, idle)
