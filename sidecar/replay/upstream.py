"""The upstream as the history shows it. Like Ollama, it loads a model once those in its way are idle."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf

from msgspec import Struct

from sidecar.core.request import Runner
from sidecar.replay.calls import Call
from sidecar.replay.costs import Cost
from sidecar.replay.recording import Recording
from sidecar.replay.slots import PromptCache, Slots
from sidecar.replay.timeline import Timeline, Timer

RACE_SECONDS = 1.0  # requests that are sent closer together than this may get their slots in any order
POLL_SECONDS = 0.01  # the scheduler has acted on a request's end before it sees what that did to the models


class Job(Struct, eq=False):
    """One attempt. Its amounts are seconds of work with nothing beside it."""

    call: Call
    runner: Runner
    cost: Cost
    written_before: float  # by attempts that were paused
    on_first_token: Callable[[], None] | None
    on_end: Callable[[], None] | None  # None once its client has hung up
    reading: float = 0.0
    writing: float = 0.0
    done: float = 0.0
    # When it came, found its model loaded, got a slot, and had read its prompt.
    sent: float = 0.0
    ready: float = 0.0
    started: float | None = None
    read: float | None = None

    @property
    def written(self) -> float:
        return self.written_before + max(0.0, self.done - self.reading)

    @property
    def to_next_stage(self) -> float:
        return self.reading + (0.0 if self.read is None else self.writing) - self.done


class _Model:
    def __init__(self, runner: Runner, slots: Slots) -> None:
        self.runner = runner
        self.slots = slots
        self.cache = PromptCache(slots)
        self.is_ready = True
        self.unloads_when_idle = False
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.updated = 0.0
        self.timer: Timer | None = None

    @property
    def is_idle(self) -> bool:
        return not self.running and not self.waiting

    def next_job(self) -> Job:
        """The first that came, unless it lost its race when it was recorded."""
        job = self.waiting[0]
        if job.call.was_overtaken:
            rivals = [other for other in self.waiting if other.sent < job.sent + RACE_SECONDS]
            job = min(rivals, key=lambda other: other.call.runs[-1][0] if other.call.runs else inf)
        self.waiting.remove(job)
        return job


class Upstream:
    def __init__(self, recording: Recording, timeline: Timeline, tell_loaded: Callable[[], None]) -> None:
        self._recording = recording
        self._loads = recording.loads
        self._timeline = timeline
        self._tell_loaded = tell_loaded
        self._pending: deque[Job] = deque()  # whose models are not loaded
        self.loaded: dict[str, _Model] = {}
        for runner in recording.loads.at_first:
            self._add_model(runner)

    def send(self, job: Job) -> None:
        job.sent = job.ready = self._timeline.now
        if not self._join(job):
            self._pending.append(job)
            self._load_pending()

    def hang_up(self, job: Job) -> None:
        job.on_first_token = job.on_end = None
        if job in self._pending:
            self._pending.remove(job)
            self._load_pending()
            return
        model = self.loaded[job.runner.weights]
        self._catch_up(model)
        if job.started is None:
            model.waiting.remove(job)
        elif job.read is None and not self._recording.upstream_stops_reading:
            job.writing = 0.0
        else:
            self._free_slot(model, job)
        self._go_on(model)

    def let_expire(self, weights: str) -> None:
        if weights in self.loaded and self.loaded[weights].is_idle:
            self._unload(weights)
            self._tell_loaded()

    # Slots

    def _join(self, job: Job) -> bool:
        model = self.loaded.get(job.runner.weights)
        if not model or model.runner != job.runner:
            return False
        model.unloads_when_idle |= bool(job.call.entry.unloads)
        self._catch_up(model)
        model.waiting.append(job)
        self._go_on(model)
        return True

    def _catch_up(self, model: _Model) -> None:
        """Due before the number of its running jobs changes, and `_go_on` after."""
        progress = (self._timeline.now - model.updated) / model.slots.slowdown(len(model.running))
        model.updated = self._timeline.now
        for job in model.running:
            job.done += progress

    def _go_on(self, model: _Model) -> None:
        while model.is_ready and model.waiting and len(model.running) < model.slots.number:
            self._give_slot(model, model.next_job())
        if model.timer and (model.is_ready or model.is_idle):
            model.timer.cancel()
        if model.running:
            job = min(model.running, key=lambda job: job.to_next_stage)
            seconds = job.to_next_stage * model.slots.slowdown(len(model.running))
            model.timer = self._timeline.after(seconds, partial(self._end_stage, model, job))
        elif model.is_idle:
            if model.unloads_when_idle or not model.is_ready:  # a load that nobody waits for is given up
                self._unload(model.runner.weights)
            self._load_pending()

    def _give_slot(self, model: _Model, job: Job) -> None:
        call = job.call
        cached = model.cache.take(call.work)
        if job.written_before:
            job.reading = max(job.cost.resuming, job.cost.seconds_per_lost_byte * (call.work.prompt_bytes - cached))
        else:
            job.reading = job.cost.reading_with(max(0, call.entry.shared_bytes - cached))
        job.writing = max(0.0, job.cost.writing - job.written_before)
        job.started = self._timeline.now
        model.running.append(job)

    def _free_slot(self, model: _Model, job: Job) -> None:
        model.running.remove(job)
        model.cache.give_back(job.call.work)

    def _end_stage(self, model: _Model, job: Job) -> None:
        self._catch_up(model)
        if job.read is None:
            job.read = self._timeline.now
            tell = job.on_first_token
        else:
            self._free_slot(model, job)
            tell = job.on_end
        if tell:
            tell()
        self._go_on(model)

    # Loads

    def _load_pending(self) -> None:
        while self._pending and all(model.is_ready for model in self.loaded.values()):
            job = self._pending[0]
            weights = job.runner.weights
            if weights not in self.loaded or self.loaded[weights].runner != job.runner:
                in_the_way = [other for other in self.loaded if other == weights or self._clash(weights, other)]
                if not all(self.loaded[other].is_idle for other in in_the_way):
                    return
                for other in in_the_way:
                    self._unload(other)
                self._load(job)
            self._pending = deque(other for other in self._pending if not self._join(other))

    def _clash(self, weights: str, other: str) -> bool:
        return {weights, other} <= self._recording.installed and self._loads.clash(weights, other)

    def _load(self, job: Job) -> None:
        model = self._add_model(job.runner)
        model.is_ready = False
        seconds = self._loads.seconds_for(job.call, job.runner.weights)
        model.timer = self._timeline.after(seconds, partial(self._end_load, model))
        self._timeline.after(POLL_SECONDS, self._tell_loaded)

    def _end_load(self, model: _Model) -> None:
        model.is_ready = True
        for job in model.waiting:
            job.ready = self._timeline.now
        self._catch_up(model)
        self._go_on(model)
        self._load_pending()

    def _add_model(self, runner: Runner) -> _Model:
        self.loaded[runner.weights] = _Model(runner, self._recording.slots.get(runner.weights, Slots()))
        return self.loaded[runner.weights]

    def _unload(self, weights: str) -> None:
        self._tell_loaded()  # the scheduler takes a load to have begun when it last saw the model that was in its way
        del self.loaded[weights]
        self._timeline.after(POLL_SECONDS, self._tell_loaded)
