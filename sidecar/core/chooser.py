"""Who goes next: each model's fair order, bent by turns, as far as the GPU, the breakers and the leak rate allow.

It changes nothing. The dispatcher carries out what it chooses.
"""

from dataclasses import dataclass
from math import inf

from sidecar.core.breakers import Breaker, Breakers
from sidecar.core.choice import Choice, Start
from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu import spares
from sidecar.core.gpu.occupancy import Gpu, callers_of
from sidecar.core.gpu.preemption import Preemption
from sidecar.core.gpu.residency import Need
from sidecar.core.gpu.slot_discovery import HANDLING_SECONDS
from sidecar.core.queue.holds import Hold, Holds
from sidecar.core.queue.lanes import AGEING
from sidecar.core.queue.leak_rate import LeakRate
from sidecar.core.queue.orders import Orders
from sidecar.core.snapshot import WaitReason
from sidecar.core.ticket import Attempt, Rank, Ticket
from sidecar.core.warmth.model_turns import ModelTurns
from sidecar.core.warmth.turns import Claim, Turns


@dataclass
class Chooser:
    orders: Orders
    gpu: Gpu
    costs: Costs
    turns: Turns
    model_turns: ModelTurns
    preemption: Preemption
    holds: Holds
    breakers: Breakers
    leak_rate: LeakRate

    def choose(self, now: float) -> Choice:
        choice = Choice()
        pending = self.gpu.residency.pending
        if pending and pending.answered is None and pending.ended is None:
            self._make_way_for_pending(pending, choice, now)
        heads = self.orders.heads()
        if len(heads) > 1:
            heads.sort(key=self._order_of_models)
        for head in heads:
            if choice.changes_something:
                return choice
            if head.request.is_proof and not self._has_ready_model(head):
                choice.dismiss = head
                return choice
            hold = self._outage(head, choice, now) or self._serve(head, choice, now)
            if hold:
                choice.holds[head.entry.runner.weights] = hold
        for weights, model in self.gpu.models.items():
            if model.spares and not choice.changes_something:
                self._tend_spares(weights, choice, now)
        return choice

    def choose_alone(self, ticket: Ticket, now: float) -> Start | None:
        """A start for a ticket that has just joined, if nobody waits before it. Most have one."""
        runner = ticket.entry.runner
        residency = self.gpu.residency
        if self.orders.backlogged or self.breakers.have_failures or residency.pending or residency.is_overfull:
            return None
        if residency.need(runner) is not Need.NOTHING:
            return None
        choice = Choice()
        self._serve_in_loaded(ticket, True, choice, now)
        return None if choice.claims else choice.start

    def breaker_on(self, weights: str) -> Breaker | None:
        """The open breaker that holds the model's requests, if any."""
        if not self.breakers.have_failures:
            return None
        return self.breakers.holding(weights, self.holds.callers_waiting_for(weights))

    def _order_of_models(self, head: Ticket) -> tuple[float, float, int]:
        """Within a lane, the model that has gone without a start for longest."""
        order = self.orders[head.entry.runner.weights]
        return order.rank_of(head).precedence, max(order.last_start, head.entry.at), head.id

    def _precedence_of(self, ticket: Ticket) -> float:
        return self.orders[ticket.entry.runner.weights].rank_of(ticket).precedence

    def _has_ready_model(self, ticket: Ticket) -> bool:
        return self.gpu.residency.is_ready(ticket.entry.runner) and not self.breaker_on(ticket.entry.runner.weights)

    def _outage(self, head: Ticket, choice: Choice, now: float) -> Hold | None:
        breaker = self.breaker_on(head.entry.runner.weights)
        if not breaker:
            return None
        if not breaker.is_probing:
            if now >= breaker.next_probe:
                return None
            choice.look_again(breaker.next_probe)
        return Hold(WaitReason.UPSTREAM_AWAY)

    def _serve(self, head: Ticket, choice: Choice, now: float) -> Hold | None:
        """Fill in a start or a recall, or else say why the head has to wait."""
        runner = head.entry.runner
        residency = self.gpu.residency
        joins_pending = residency.pending is not None and residency.pending.runner == runner
        is_idle = runner.weights not in self.gpu.models
        is_unloaded = is_idle and (residency.is_unloading(runner.weights) or residency.is_pushed_out(runner.weights))
        if joins_pending or (residency.need(runner) is Need.NOTHING and not is_unloaded):
            return self._serve_in_loaded(head, True, choice, now)
        hold = self._serve_by_loading(head, choice, now)
        if choice.changes_something or is_unloaded or runner.weights in choice.draining:
            return hold
        instead = self.model_turns.next_without_load(runner.weights)
        if instead and instead is not head:
            self._serve_in_loaded(instead, False, choice, now)
        return hold

    # A model that is loaded

    def _serve_in_loaded(self, ticket: Ticket, is_in_order: bool, choice: Choice, now: float) -> Hold | None:
        weights = ticket.entry.runner.weights
        if weights in choice.draining and not self._passes_drain(ticket, choice.draining[weights], now):
            return Hold(WaitReason.ANOTHER_MODEL, self._callers_on(weights, choice.draining[weights]))

        if self.gpu.free_slots(weights) <= 0 and self._recall_proof(weights, ticket, choice, now):
            return Hold(WaitReason.OTHER_CALLERS, callers_of(self.gpu.inside(weights)), ticket.entry.runner)

        rank = self.orders[weights].rank_of(ticket)
        claims = [] if ticket.entry.is_paused else self.turns.claims_against(ticket, rank.precedence, now)
        choice.claims += claims
        if claims and claims[0].sequel:
            ticket = claims[0].sequel
            # Only an earlier lane takes its place.
            rank = Rank(min(rank.precedence, ticket.entry.lane), -inf, ticket.id)
            is_in_order = False
        elif claims and self._leave_no_room(claims, weights):
            return self._warm_turn(claims, choice)

        sendable_at = spares.sendable_at(self.gpu, ticket, now)
        if sendable_at > now:
            choice.look_again(sendable_at)
            if sendable_at == inf and not (self.gpu.spares(weights) and self.gpu.is_full(weights)):
                self._preempt(ticket, self.gpu.inside(weights), 1, choice, now)
            return Hold(WaitReason.OTHER_CALLERS, callers_of(self.gpu.working(weights)), ticket.entry.runner)
        return self._start(Start(ticket, rank, is_in_order), choice, now)

    def _leave_no_room(self, claims: list[Claim], weights: str) -> bool:
        """A rival may have any slot that is not claimed. It is sent ahead only if the next to be free is not."""
        free_slots = self.gpu.free_slots(weights)
        return len(claims) >= free_slots if free_slots > 0 else self.gpu.is_full(weights)

    def _passes_drain(self, ticket: Ticket, newcomer: Ticket, now: float) -> bool:
        """Ollama alone would serve it at once. So a person is not kept from a free slot, unless that goes on and on."""
        if ticket.entry.lane < newcomer.entry.lane and ticket.entry.is_light:
            return True
        is_as_light = ticket.entry.is_light and ticket.entry.lane == newcomer.entry.lane
        return is_as_light and now - newcomer.entry.at < AGEING

    def _tend_spares(self, weights: str, choice: Choice, now: float) -> None:
        if not self.gpu.is_full(weights):
            full_at = spares.shows_full_at(self.gpu, self.costs, weights)
            choice.found_full = weights if full_at <= now else None
            choice.look_again(full_at)
            return
        waiting = self.gpu.spares(weights)
        order = self.orders[weights]
        head = order.head()
        self._recall(spares.outranked(waiting, head, order.rank_of(head) if head else None), choice, now)
        person = next((spare for spare in waiting if spare.ticket.entry.is_person), None)
        if person and not person.load and not choice.recall:
            self._preempt(person.ticket, self.gpu.working(weights), 1, choice, now)

    # A model that has to be loaded

    def _serve_by_loading(self, head: Ticket, choice: Choice, now: float) -> Hold | None:
        runner = head.entry.runner
        residency = self.gpu.residency
        pending = residency.pending
        rank = self.orders[runner.weights].rank_of(head)
        if pending:  # Ollama loads one model at a time, and may be waiting for one that we keep busy
            self._make_way_for_pending(pending, choice, now, head)
            return Hold(WaitReason.MODEL_LOAD, callers_of([pending]), runner)
        if runner.weights in choice.draining:  # for a request further up
            return Hold(WaitReason.ANOTHER_MODEL, self._callers_on(runner.weights, choice.draining[runner.weights]))

        if residency.need(runner) is Need.RELOAD:
            crowds = [frozenset([runner.weights])]
        else:
            crowds = residency.crowds(runner.weights, residency.loaded.keys())
        for index, crowd in enumerate(crowds):
            hold = self._make_room(crowd, head, rank.precedence, choice, now)
            if hold or choice.recall:
                if residency.most_loaded and not crowd.isdisjoint(choice.draining):  # all must be idle at once
                    choice.draining = dict.fromkeys(frozenset().union(*crowds[:index]), head) | choice.draining
                return hold
        if choice.draining:  # it must not take the room that is being made for another
            return Hold(WaitReason.ANOTHER_MODEL, (next(iter(choice.draining.values())).request.caller,), runner)
        if spares.sendable_at(self.gpu, head, now) == inf:
            return Hold(WaitReason.OTHER_CALLERS, callers_of(self.gpu.working(runner.weights)), runner)
        return self._start(Start(head, rank, True), choice, now)

    def _make_room(
        self, crowd: frozenset[str], ticket: Ticket, precedence: float, choice: Choice, now: float
    ) -> Hold | None:
        """One of the crowd has to go. None once one is idle and has no right to stay."""
        stays = {weights: self.model_turns.stay(weights, ticket, precedence, now) for weights in sorted(crowd)}
        leavers = [weights for weights, stay in stays.items() if not stay]
        if leavers:
            leaver = min(leavers, key=lambda weights: len(self.gpu.inside(weights)))
            hold = self._drain(leaver, ticket, choice, now)
            if hold and not choice.recall:
                inside = self.gpu.inside(leaver)
                self._preempt(choice.draining[leaver], inside, len(inside), choice, now)
            return hold
        for stay in filter(None, stays.values()):
            choice.claims += stay.pauses
            choice.look_again(stay.until)
        inside = [attempt for weights in crowd for attempt in self.gpu.working(weights)]
        if inside:
            return Hold(WaitReason.ANOTHER_MODEL, callers_of(inside), ticket.entry.runner)
        kept_for = [holder.attempt for weights in crowd for holder in self.turns.holders(weights)]
        return Hold(WaitReason.WARM_TURN, callers_of(kept_for) or (ticket.request.caller,), ticket.entry.runner)

    def _drain(self, weights: str, newcomer: Ticket, choice: Choice, now: float) -> Hold | None:
        inside = self.gpu.inside(weights)
        if not inside:
            return None
        newcomer = choice.draining.setdefault(weights, newcomer)
        if self.gpu.is_full(weights):
            waiting = [spare for spare in self.gpu.spares(weights) if not spare.load]
            self._recall([one for one in waiting if not self._passes_drain(one.ticket, newcomer, now)], choice, now)
        if not choice.recall:
            self._recall_proof(weights, newcomer, choice, now)
        return Hold(WaitReason.ANOTHER_MODEL, callers_of(self.gpu.working(weights)), newcomer.entry.runner)

    def _make_way_for_pending(self, pending: Attempt, choice: Choice, now: float, behind: Ticket | None = None) -> None:
        """It was sent without knowing what is in its way. Ollama puts it off for as long as that is kept busy."""
        assert pending.load
        weights = pending.runner.weights
        joined = (attempt.ticket for attempt in self.gpu.inside(weights) if attempt.runner == pending.runner)
        newcomer = behind or min(filter(None, (*joined, self.orders[weights].head())), key=self._precedence_of)
        precedence = self._precedence_of(newcomer)
        if not pending.load.is_certain:
            suspects = [weights]
        else:
            others = [other for other in self.gpu.models if other != weights]
            is_overdue = now > pending.load.began + AGEING  # so even one that it has been seen beside is in its way
            suspects = [other for other in others if is_overdue or not self.gpu.residency.fits_beside(weights, other)]
        for other in suspects:
            stay = self.model_turns.stay(other, newcomer, precedence, now)
            if stay and not stay.pauses:
                choice.look_again(stay.until)
            elif other == weights:
                choice.draining.setdefault(other, newcomer)
            elif not choice.recall:
                self._drain(other, newcomer, choice, now)

    # Either

    def _start(self, start: Start, choice: Choice, now: float) -> Hold | None:
        if now < self.leak_rate.next_start:
            choice.look_again(self.leak_rate.next_start)
            return Hold(WaitReason.LEAK_RATE, (self.leak_rate.last_caller,), start.ticket.entry.runner)
        choice.start = start
        return None

    def _recall(self, attempts: list[Attempt], choice: Choice, now: float) -> None:
        """Never in the step that sent them, so that no two rules can undo each other for ever."""
        choice.recall = [attempt for attempt in attempts if attempt.sent < now]
        if len(choice.recall) < len(attempts):
            choice.look_again(now + HANDLING_SECONDS)

    def _preempt(self, ticket: Ticket, blockers: list[Attempt], needed: int, choice: Choice, now: float) -> None:
        verdict = self.preemption.make_way(ticket, blockers, needed, now)
        self._recall(verdict.give_way, choice, now)
        choice.ask += verdict.ask
        choice.look_again(verdict.look_again_at)

    def _recall_proof(self, weights: str, ticket: Ticket, choice: Choice, now: float) -> bool:
        """For a person, and only one who would then go first."""
        if ticket.entry.is_person:
            proofs = (attempt for attempt in self.gpu.inside(weights) if attempt.ticket.request.is_proof)
            self._recall([proof for proof in proofs if proof.rank.precedence > ticket.entry.lane], choice, now)
        return bool(choice.recall)

    def _warm_turn(self, claims: list[Claim], choice: Choice) -> Hold:
        choice.look_again(min(claim.until for claim in claims))
        holders = [claim.holder.attempt for claim in claims]
        is_idle = all(attempt.ended is not None for attempt in holders)
        reason = WaitReason.WARM_TURN if is_idle else WaitReason.OTHER_CALLERS
        return Hold(reason, callers_of(holders), holders[0].runner)

    def _callers_on(self, weights: str, otherwise: Ticket) -> tuple[str, ...]:
        return callers_of(self.gpu.working(weights)) or (otherwise.request.caller,)
