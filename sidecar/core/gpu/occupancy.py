"""What is on the GPU now, and whose time it is."""

from collections.abc import Iterable, Iterator, Set

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS, Costs
from sidecar.core.gpu.residency import Residency
from sidecar.core.gpu.slot_discovery import SlotDiscovery
from sidecar.core.queue.holds import Hold
from sidecar.core.request import Runner, Usage
from sidecar.core.snapshot import WaitReason
from sidecar.core.ticket import Attempt, Ticket


class Gpu:
    def __init__(self, costs: Costs) -> None:
        self.fixed_slots: int | None = None
        self.running: dict[Runner, list[Attempt]] = {}  # in the order sent, spares last
        self.residency = Residency()
        self._costs = costs
        self._discoveries: Recent[str, SlotDiscovery] = Recent(MOST_MODELS)
        self._busy_seconds = 0.0
        # Time is split evenly between the attempts that hold a slot. `_share` sums up what each of them gets.
        self._working = 0
        self._share = 0.0
        self._shared_out_at = 0.0
        self._reads_abandoned_prompt = False
        self._is_in_doubt = False  # of what is loaded

    def start(self, ticket: Ticket, is_aged: bool, is_warm: bool, now: float) -> Attempt:
        self._share_out(now)
        request = ticket.request
        runner = ticket.entry.runner
        is_spare = self.free_slots(runner) <= 0
        inside = self.running.setdefault(runner, [])
        attempt = Attempt(
            ticket=ticket,
            runner=runner,
            sent=now,
            started=now,
            concurrency=len(inside) + 1,
            own_share=callers_of(inside).count(request.caller) / len(inside) if is_spare else 0.0,
            is_spare=is_spare,
            is_aged=is_aged,
            is_warm=is_warm,
            includes_others_work=self._reads_abandoned_prompt,
            awaited_load=inside[0].load if inside and inside[0].answered is None else None,
        )
        inside.append(attempt)
        self._reads_abandoned_prompt = False
        if is_spare:
            self._discoveries[runner.weights].spare_sent()
        else:
            self._give_slot(attempt)
        self.residency.start(attempt, now)
        attempt.expected_seconds = self._costs.estimate(request, runner.weights).total
        if attempt.load:
            self._is_in_doubt = True
            attempt.expected_seconds += self._costs.load_seconds(runner.weights)
        return attempt

    def answered(self, attempt: Attempt, now: float) -> None:
        if attempt.answered is None:
            attempt.answered = now
        if attempt.load:
            self._is_in_doubt = True
        if attempt.is_spare:  # it needed nobody's slot, so its time so far went to the others' account
            self._share_out(now)
            self._give_slot(attempt)
            attempt.includes_others_work = True

    def stop(self, attempt: Attempt, now: float) -> None:
        self._share_out(now)
        if not attempt.is_spare:
            attempt.gpu_seconds = self._share - attempt.share_at_start
            self._working -= 1
        attempt.ended = now
        inside = self.running[attempt.runner]
        inside.remove(attempt)
        if not inside:
            del self.running[attempt.runner]
        for successor in inside[: self.slot_count(attempt.runner)]:
            if successor.is_spare:
                self._give_slot(successor)
                successor.started = now
        if attempt.answered is None and not attempt.is_spare:
            self._reads_abandoned_prompt = True  # Ollama goes on with it, and the next request waits for that
        if attempt.load or attempt.ticket.request.unloads:
            self._is_in_doubt = True
        if attempt.ticket.request.unloads:
            self.residency.unload(attempt.runner.weights, attempt.ticket.request, now)

    def learn(self, attempt: Attempt, usage: Usage, is_contended: bool) -> None:
        """Learn from an attempt that ended with a whole answer, and correct its GPU time."""
        weights = attempt.runner.weights
        if attempt.includes_others_work:
            attempt.gpu_seconds = min(attempt.gpu_seconds, self._costs.own_seconds(attempt, usage))
        load_seconds = self._costs.learn(attempt, usage, self.slot_count(attempt.runner))
        if attempt.load or attempt.awaited_load:
            self._set_load_apart(attempt, usage, load_seconds)
        if not self.fixed_slots:
            discovery = self._discoveries.get(weights) or self._discoveries.remember(weights, SlotDiscovery())
            discovery.learn(attempt, usage, is_contended)

    def observe(self, loaded: Set[str] | None, now: float) -> None:
        self.residency.observe(loaded, self.attempts(), now)

    def take_doubt(self) -> bool:
        """Whether the loaded models may have changed since the last call."""
        was_in_doubt = self._is_in_doubt
        self._is_in_doubt = False
        return was_in_doubt

    def forget_slots(self) -> None:
        self._discoveries.clear()

    # Queries

    def attempts(self) -> Iterator[Attempt]:
        for inside in self.running.values():
            yield from inside

    def slot_count(self, runner: Runner) -> int:
        if self.fixed_slots:
            return self.fixed_slots
        discovery = self._discoveries.get(runner.weights)
        return discovery.count if discovery else 1

    def free_slots(self, runner: Runner) -> int:
        return self.slot_count(runner) - len(self.running.get(runner, ()))

    def in_the_way(self, runner: Runner) -> list[Attempt]:
        """The attempts on other runners that must end before this one can be loaded."""
        if len(self.running) == 1 and runner in self.running:  # as is usual
            return []
        clashing = [inside for other, inside in self.running.items() if self.residency.clash(runner, other)]
        return [attempt for inside in clashing for attempt in inside]

    def hold_on(self, ticket: Ticket, may_be_spare: bool) -> Hold | None:
        """Why the ticket cannot be sent now. None if it can."""
        runner = ticket.entry.runner
        loading = self.residency.loading
        if loading and self._would_delay(loading, runner):
            return Hold(WaitReason.MODEL_LOAD, callers_of([loading]), runner)
        if not self.running:
            return None
        in_the_way = self.in_the_way(runner)
        if in_the_way:
            return Hold(WaitReason.ANOTHER_MODEL, callers_of(in_the_way), runner)
        if self.free_slots(runner) > 0 or (may_be_spare and self._takes_spare(ticket)):
            return None
        return Hold(WaitReason.OTHER_CALLERS, callers_of(self.running[runner]), runner)

    def progress(self, attempt: Attempt, now: float) -> float:
        """How far an attempt has come, in the same seconds as its `expected_seconds`."""
        return 0.0 if attempt.is_spare else (now - attempt.started) / self.slot_count(attempt.runner)

    def busy_seconds(self, now: float) -> float:
        return self._busy_seconds + (now - self._shared_out_at if self.running else 0.0)

    def gpu_seconds(self, attempt: Attempt, now: float) -> float:
        if attempt.is_spare or attempt.ended is not None:
            return attempt.gpu_seconds
        return self._share_at(now) - attempt.share_at_start

    def _would_delay(self, loading: Attempt, runner: Runner) -> bool:
        if runner == loading.runner or runner.weights not in self.residency.installed:
            return False
        # While the load waits for another model's answer, one that is loaded and idle is not in its way.
        is_idle = runner not in self.running and not self.residency.needs_load(runner)
        load_waits_for_another = bool(self.running.keys() - {loading.runner})
        return not (is_idle and load_waits_for_another)

    def _takes_spare(self, ticket: Ticket) -> bool:
        inside = self.running[ticket.entry.runner]
        discovery = self._discoveries.get(ticket.entry.runner.weights)
        if self.fixed_slots or not discovery:
            return False
        if any(other.ticket.entry.lane > ticket.entry.lane for other in inside):  # one of those may have to give way
            return False
        expected = sum(other.expected_seconds for other in inside)
        return discovery.takes_spare(len(inside), expected, ticket.entry.is_light)

    def _share_out(self, now: float) -> None:
        """Due before the number of working attempts changes."""
        self._busy_seconds = self.busy_seconds(now)
        self._share = self._share_at(now)
        self._shared_out_at = now

    def _share_at(self, now: float) -> float:
        return self._share + (now - self._shared_out_at) / self._working if self._working else self._share

    def _give_slot(self, attempt: Attempt) -> None:
        attempt.is_spare = False
        attempt.share_at_start = self._share
        self._working += 1

    def _set_load_apart(self, attempt: Attempt, usage: Usage, own_load_seconds: float) -> None:
        """A load is paid for in full by whoever caused it, and by nobody who only waited for it."""
        if attempt.load:
            attempt.load_seconds = min(own_load_seconds, attempt.duration)
        elif attempt.awaited_load:
            reported = usage.load_seconds
            load_seconds = self._costs.load_seconds(attempt.runner.weights)
            loaded_at = attempt.awaited_load.began + load_seconds if reported is None else attempt.sent + reported
            attempt.load_seconds = min(max(0.0, loaded_at - attempt.started), attempt.duration)
        if attempt.load_seconds:
            attempt.gpu_seconds *= max(0.0, 1 - attempt.load_seconds / attempt.duration)
        if attempt.load and not attempt.load.payer:
            attempt.gpu_seconds += attempt.load_seconds


def callers_of(attempts: Iterable[Attempt]) -> tuple[str, ...]:
    return tuple(attempt.ticket.request.caller for attempt in attempts)
