"""What is inside the upstream now, which of it has a slot, and whose time it is."""

from collections.abc import Iterable, Iterator, Mapping

from sidecar.containers.recent import Recent
from sidecar.core.estimates.costs import MOST_MODELS, Costs
from sidecar.core.gpu.residency import Residency
from sidecar.core.gpu.slot_discovery import SlotDiscovery
from sidecar.core.gpu.time_share import TimeShare
from sidecar.core.request import Usage
from sidecar.core.snapshot import State
from sidecar.core.ticket import Attempt, Rank, Ticket


class Model:
    """One model's attempts, for as long as it has any."""

    __slots__ = ("clock", "inside", "last_sent", "spares")

    def __init__(self) -> None:
        self.inside: list[Attempt] = []  # in the order sent
        self.spares: list[Attempt] = []  # those of them that are not known to have a slot
        self.clock = TimeShare()
        self.last_sent = 0.0


class Gpu:
    def __init__(self, costs: Costs) -> None:
        self.most_slots: int | None = None
        self.stops_reading = False  # whether the upstream gives up a prompt when its client leaves
        self.models: dict[str, Model] = {}  # by weights
        self.residency = Residency()
        self.promoted: list[Attempt] = []  # spares that have got a slot; the lifecycle takes them
        self._costs = costs
        self._discoveries: Recent[str, SlotDiscovery] = Recent(MOST_MODELS)
        self._clock = TimeShare()
        self._abandoned: str | None = None  # weights on which a prompt is still being read for nobody
        self._wants_poll = False

    def set_most_slots(self, most: int | None) -> None:
        if most != self.most_slots:
            self.most_slots = most
            self.forget_slots()  # none beyond the old ceiling was ever tried

    def start(self, ticket: Ticket, rank: Rank, now: float) -> Attempt:
        request = ticket.request
        runner = ticket.entry.runner
        is_spare = self.free_slots(runner.weights) <= 0
        model = self.models.get(runner.weights)
        if not model:
            model = self.models[runner.weights] = Model()
        in_its_way = model.inside if is_spare else ()
        attempt = Attempt(
            ticket=ticket,
            runner=runner,
            rank=rank,
            sent=now,
            started=now,
            concurrency=len(model.inside) + 1,
            own_share=_share_of(request.caller, in_its_way),
            was_spare=is_spare,
            includes_others_work=self._abandoned == runner.weights,
            awaited_load=model.inside[0].load if model.inside and model.inside[0].answered is None else None,
        )
        self.residency.start(attempt, now)
        attempt.expected_seconds = self._costs.estimate(request, runner.weights).total
        if attempt.load:
            self._wants_poll = True
            attempt.expected_seconds += self._costs.load_seconds(runner.weights)
            attempt.own_share = _share_of(request.caller, list(self.attempts()))
        model.inside.append(attempt)
        model.last_sent = now
        if is_spare:
            model.spares.append(attempt)
        else:
            self._give_slot(model, attempt, now)
        return attempt

    def answered(self, attempt: Attempt, has_failed: bool, now: float) -> None:
        if attempt.answered is not None:  # and now it has failed in mid-answer
            return
        attempt.answered = now
        attempt.is_delivering = not has_failed
        self._wants_poll |= attempt.load is not None
        if not has_failed:
            self.residency.answered(attempt)
        if attempt.is_spare:
            self._promote(self.models[attempt.runner.weights], attempt, now)
            if not has_failed:  # it needed nobody's slot
                attempt.includes_others_work = True
                self._discovery(attempt.runner.weights).doubt()
        elif attempt.was_spare and attempt.started > attempt.sent and attempt.ticket.request.streams:
            self._discovery(attempt.runner.weights).is_full = True

    def stop(self, attempt: Attempt, now: float) -> None:
        weights = attempt.runner.weights
        model = self.models[weights]
        attempt.ended = now
        model.inside.remove(attempt)
        if attempt.is_spare:
            model.spares.remove(attempt)
        else:
            attempt.seconds = model.clock.change_workers(-1, now) - attempt.shares_at_start[0]
            of_the_gpu = self._clock.change_workers(-1, now) - attempt.shares_at_start[1]
            attempt.gpu_share = min(1.0, of_the_gpu / attempt.seconds) if attempt.seconds else 1.0
            is_abandoned = attempt.answered is None and not attempt.ticket.request.is_proof
            self._abandoned = weights if is_abandoned else None
            for successor in model.spares[:1]:
                successor.includes_others_work |= is_abandoned
        self._fill_slots(weights, now)
        if not model.inside:
            del self.models[weights]
        request = attempt.ticket.request
        if request.unloads:
            self.residency.unload(weights, request, now)
        self._wants_poll |= request.unloads or attempt.load is not None or self.residency.pending is not None

    def learn(self, attempt: Attempt, usage: Usage, now: float) -> None:
        """Learn from an attempt that ended with a whole answer, and correct its start and its time."""
        weights = attempt.runner.weights
        latest_start = self._discovery(weights).learn(attempt, usage, self.inside(weights))
        if attempt.was_spare and latest_start < attempt.started:  # it did not wait for as long as it seemed to
            attempt.started = latest_start
            attempt.includes_others_work = True
        if attempt.includes_others_work:
            own_seconds = min(attempt.duration, self._costs.own_seconds(attempt, usage))
            attempt.seconds = min(attempt.seconds, own_seconds)
            if attempt.was_spare and attempt.started == attempt.sent:  # it had a slot before the clocks knew of that
                attempt.seconds = max(attempt.seconds, own_seconds / self.slot_count(weights))
        load_seconds = self._costs.learn(attempt, usage, self.slot_count(weights))
        if attempt.load or attempt.awaited_load:
            self._set_load_apart(attempt, usage, load_seconds)
        self._fill_slots(weights, now)

    def note_full(self, weights: str) -> None:
        self._discovery(weights).is_full = True

    def observe(self, contexts: Mapping[str, int] | None, now: float) -> None:
        pending = self.residency.pending
        self.residency.observe(contexts, self.attempts(), now)
        if pending and pending.load and pending.ended is None and pending.load.began > pending.started:
            self._restart(self.models[pending.runner.weights], pending.load.began, now)

    def take_wish_to_poll(self) -> bool:
        """Whether the loaded models may have changed since the last call."""
        wants_poll = self._wants_poll
        self._wants_poll = False
        return wants_poll

    def forget_slots(self) -> None:
        self._discoveries.clear()

    # Queries

    def attempts(self) -> Iterator[Attempt]:
        for model in self.models.values():
            yield from model.inside

    def inside(self, weights: str) -> list[Attempt]:
        return self.models[weights].inside if weights in self.models else []

    def working(self, weights: str) -> list[Attempt]:
        return [attempt for attempt in self.inside(weights) if not attempt.is_spare]

    def spares(self, weights: str) -> list[Attempt]:
        return self.models[weights].spares if weights in self.models else []

    def slot_count(self, weights: str) -> int:
        """As far as has been seen."""
        discovery = self._discoveries.get(weights)
        seen = discovery.count if discovery else 1
        model = self.models.get(weights)
        return max(seen, model.clock.workers) if model else seen

    def free_slots(self, weights: str) -> int:
        return self.slot_count(weights) - len(self.inside(weights))

    def is_full(self, weights: str) -> bool:
        """Whether its spares are known to be waiting, so that recalling one loses nothing."""
        discovery = self._discoveries.get(weights)
        return discovery is not None and discovery.is_full

    def may_be_running(self, ticket: Ticket) -> bool:
        """Whether it is a spare that may have found a slot without showing it."""
        return ticket.state is State.SENT_AHEAD and not self.is_full(ticket.entry.runner.weights)

    def awaits_other_model(self, ticket: Ticket) -> bool:
        pending = self.residency.pending
        is_unanswered = ticket.attempt is not None and ticket.attempt.answered is None
        if not pending or not is_unanswered or pending.runner != ticket.entry.runner:
            return False
        return any(attempt.runner != pending.runner for attempt in self.attempts())

    def progress(self, attempt: Attempt, now: float) -> float:
        """How far an attempt has come, in the same seconds as its `expected_seconds`."""
        return 0.0 if attempt.is_spare else (now - attempt.started) / self.slot_count(attempt.runner.weights)

    def busy_seconds(self, now: float) -> float:
        return self._clock.busy_seconds(now)

    def gpu_seconds(self, attempt: Attempt, now: float) -> float:
        if attempt.is_spare or attempt.ended is not None:
            return attempt.gpu_seconds
        return self._clock.share(now) - attempt.shares_at_start[1]

    def _discovery(self, weights: str) -> SlotDiscovery:
        discovery = self._discoveries.get(weights)
        return discovery or self._discoveries.remember(weights, SlotDiscovery())

    def _fill_slots(self, weights: str, now: float) -> None:
        model = self.models.get(weights)
        while model and model.spares and model.clock.workers < self.slot_count(weights):
            model.spares[0].started = now
            self._promote(model, model.spares[0], now)

    def _promote(self, model: Model, spare: Attempt, now: float) -> None:
        model.spares.remove(spare)
        self._give_slot(model, spare, now)
        self.promoted.append(spare)

    def _give_slot(self, model: Model, attempt: Attempt, now: float) -> None:
        attempt.is_spare = False
        attempt.shares_at_start = model.clock.change_workers(1, now), self._clock.change_workers(1, now)

    def _restart(self, model: Model, began: float, now: float) -> None:
        """Until the load began, its attempts were waiting for another model to go."""
        for attempt in model.inside:
            if not attempt.is_spare and attempt.answered is None and attempt.started < began:
                attempt.started = began
                attempt.shares_at_start = model.clock.share(now), self._clock.share(now)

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
            attempt.seconds *= 1 - attempt.load_seconds / attempt.duration
        if attempt.load and not attempt.load.payer:
            attempt.seconds += attempt.load_seconds


def callers_of(attempts: Iterable[Attempt]) -> tuple[str, ...]:
    return tuple(attempt.ticket.request.caller for attempt in attempts)


def _share_of(caller: str, attempts: list[Attempt] | tuple[()]) -> float:
    return callers_of(attempts).count(caller) / len(attempts) if attempts else 0.0
