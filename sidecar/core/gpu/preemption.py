"""When a machine's request gives way to a person, and which one.

A request that has sent its client nothing runs again later, and loses the time that it has had. A stream is paused, if
the proxy reports that it can be continued. It loses the reading of its prompt, and any tool call that was half written.

What is lost is bounded twice. Each second of useful work earns machines an allowance of WASTE_SHARE, and nothing gives
way that would lose too much of what is left. And a request that has lost more than it kept MOST_SETBACKS times runs on.

    An agent has streamed for 20 s, and reads its prompt in 7 s. A batch item has run for 3 s in the other slot.
    A person comes, and both have long to go. The batch item gives way, since it loses 3 s and not 7.
"""

from math import inf

from msgspec import Struct

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS, SPEED_MEMORY, Costs, Ratio
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.gpu.spares import SILENCE_SECONDS
from sidecar.core.ticket import Attempt, Ticket

PATIENCE = 2.0  # a person's, in seconds
MOST_SETBACKS = 5
WASTE_SHARE = 0.09
MOST_ALLOWANCE = 240.0
LARGEST_BITE = 0.25  # of the allowance, for one person: when it runs low, what is cheap to interrupt still gives way


class Verdict(Struct, frozen=True):
    give_way: list[Attempt] = []
    ask: list[Attempt] = []  # streams on which a report is needed first
    look_again_at: float = inf


class Preemption:
    def __init__(self, gpu: Gpu, costs: Costs) -> None:
        self.is_on = True
        self._gpu = gpu
        self._costs = costs
        self._allowance = MOST_ALLOWANCE
        self._rereading: Recent[str, Ratio] = Recent(MOST_MODELS)  # seconds for a byte of a paused stream's prompt

    def note_work(self, attempt: Attempt) -> None:
        if not attempt.ticket.entry.is_person:
            self._allowance = min(MOST_ALLOWANCE, self._allowance + WASTE_SHARE * attempt.gpu_seconds)

    def note_waste(self, seconds: float) -> None:
        self._allowance -= (1 + WASTE_SHARE) * seconds  # which had been noted as work

    def note_rereading(self, attempt: Attempt) -> None:
        """The attempt has continued a stream, and its first word has come."""
        weights = attempt.runner.weights
        if not attempt.load:
            ratio = self._rereading.remember(weights, self._rereading.get(weights) or Ratio(0.0, SPEED_MEMORY))
            ratio.add(attempt.reread_seconds, attempt.ticket.request.work.prompt_bytes + 1)

    def make_way(self, person: Ticket, blockers: list[Attempt], needed: int, now: float) -> Verdict:
        """Of the attempts in the person's way, `needed` have to go: one for a slot, and all for another model."""
        if not self.is_on or not person.entry.is_person:
            return Verdict()
        candidates = [attempt for attempt in blockers if self._may_give_way(attempt, person)]
        if len(candidates) < needed:
            return Verdict()
        later = Verdict(look_again_at=now + SILENCE_SECONDS)
        wait = sorted(self._seconds_left(attempt, now) for attempt in blockers)[needed - 1]
        if wait <= PATIENCE and now - person.entry.at < PATIENCE:
            return later
        unreported = [attempt for attempt in candidates if attempt.is_delivering and attempt.report.at < now]
        if unreported:
            return Verdict(ask=unreported)

        losses = {attempt: self._loss(attempt, now) for attempt in candidates}
        give_way = sorted(candidates, key=losses.__getitem__)[:needed]
        loss = sum(losses[attempt] for attempt in give_way)
        # What the configuration puts first is not rationed.
        is_rationed = any(attempt.ticket.request.priority == person.request.priority for attempt in give_way)
        return Verdict(give_way) if loss < (self._most_loss if is_rationed else inf) else later

    def is_likely(self, attempt: Attempt, person: Ticket, now: float) -> bool:
        """That the attempt would give way at once. A stream is expected to once its model has continued one."""
        if not self.is_on or attempt.is_spare or not self._may_give_way(attempt, person):
            return False
        can_go_on = not attempt.is_delivering or attempt.runner.weights in self._rereading
        return can_go_on and self._seconds_left(attempt, now) > PATIENCE and self._loss(attempt, now) < self._most_loss

    @property
    def _most_loss(self) -> float:
        return max(self._allowance * LARGEST_BITE, PATIENCE)

    def _may_give_way(self, attempt: Attempt, person: Ticket) -> bool:
        ticket = attempt.ticket
        is_here_by_right = attempt.rank.precedence < person.entry.lane  # its lane had been passed over for too long
        is_embedding = ticket.request.work.max_tokens == 0
        return not (ticket.entry.is_person or is_here_by_right or is_embedding or ticket.setbacks >= MOST_SETBACKS)

    def _seconds_left(self, attempt: Attempt, now: float) -> float:
        """One that has overrun its estimate is taken to need as long again."""
        left = abs(attempt.expected_seconds - self._gpu.progress(attempt, now))
        return left * self._gpu.slot_count(attempt.runner.weights)

    def _loss(self, attempt: Attempt, now: float) -> float:
        """In seconds of the GPU. It is infinite if the attempt cannot give way now, or that would not help."""
        request = attempt.ticket.request
        weights = attempt.runner.weights
        estimate = self._costs.estimate(request, weights)
        slots = self._gpu.slot_count(weights)
        if attempt.is_delivering:
            rereading = self._rereading.get(weights)
            prompt = rereading.value * request.work.prompt_bytes if rereading else estimate.prompt
            return prompt + attempt.report.unsent_seconds / slots

        progress = self._gpu.progress(attempt, now)
        is_loading = attempt.load and now < attempt.started + self._costs.load_seconds(weights)
        is_only_reading = estimate.output * slots < PATIENCE and progress < 2 * attempt.expected_seconds
        has_failed = attempt.answered is not None
        if has_failed or is_loading or attempt is self._gpu.residency.pending:  # hanging up would abort a load
            return inf
        if self._gpu.stops_reading:
            return progress
        return inf if is_only_reading else max(progress, estimate.prompt)
