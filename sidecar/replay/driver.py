"""Drives the scheduler from a timeline, and does for each call what the proxy would."""

from collections.abc import Callable
from datetime import date
from functools import partial
from math import inf

from sidecar.config.rules import Rulebook, policy_for
from sidecar.config.settings import Settings
from sidecar.core.request import Runner, Target, TicketId, Usage
from sidecar.core.scheduler import Scheduler
from sidecar.core.snapshot import Seniority, State
from sidecar.proxy.abandoned_places import AbandonedPlaces
from sidecar.proxy.attempt import Attempt
from sidecar.proxy.placing import target_for
from sidecar.proxy.refusal import Denied, Outcome, Refusal
from sidecar.proxy.upstream.client import Unreachable
from sidecar.replay.calls import Call
from sidecar.replay.costs import Cost
from sidecar.replay.figures import Ending
from sidecar.replay.recording import Recording
from sidecar.replay.stoppages import Stoppage
from sidecar.replay.timeline import Timeline
from sidecar.replay.upstream import Job, Upstream
from sidecar.replay.visit import Visit, Visits

TICK = 0.001  # the shortest timer, as in the proxy
_OUTAGE = "a recorded outage"


def replay(recording: Recording, settings: Settings, on_progress: Callable[[int], None] | None = None) -> list[Ending]:
    """How each of the recording's calls ends. `on_progress` is told how many have."""
    return _Driver(recording, settings, on_progress).run()


class _Driver:
    def __init__(self, recording: Recording, settings: Settings, on_progress: Callable[[int], None] | None) -> None:
        self._recording = recording
        self._settings = settings
        self._on_progress = on_progress
        self._rules = Rulebook(settings.rate_limiting)
        self._scheduler = Scheduler(policy_for(settings))
        self._views = self._scheduler.views
        self._timeline = Timeline(recording.calls[0].submitted)
        self._upstream = Upstream(recording, self._timeline, self._tell_loaded)
        self._visits = Visits(settings)
        self._links_after = recording.chains.for_one_replay()
        self._abandoned = AbandonedPlaces()
        self._open: dict[TicketId, Visit] = {}
        self._stoppages: list[Stoppage] = []  # that are going on
        self._endings: dict[Call, Ending] = {}
        self._has_news = False  # for the scheduler, since its last step

    def run(self) -> list[Ending]:
        timeline = self._timeline
        self._scheduler.upstream_stops_reading(self._recording.upstream_stops_reading)
        self._scheduler.models_installed(self._recording.installed)
        self._tell_loaded()
        for stoppage in self._recording.stoppages:
            timeline.at(stoppage.start, partial(self._set_stoppage, stoppage, True))
            timeline.at(max(stoppage.start, stoppage.end), partial(self._set_stoppage, stoppage, False))
        for call in self._recording.chains.unprompted:
            timeline.at(call.submitted, partial(self._arrive, call))
        deadline = inf
        while timeline.advance(deadline if self._open else inf):
            while self._has_news or deadline <= timeline.now:
                deadline = max(self._step(timeline.now), timeline.now + TICK)
        return [self._endings[call] for call in self._recording.calls]

    def _tell(self) -> tuple[Scheduler, float]:
        self._has_news = True
        return self._scheduler, self._timeline.now

    def _step(self, now: float) -> float:
        self._has_news = False
        self._follow_calendar()
        step = self._scheduler.step(now)
        for ticket in step.reports_wanted:
            can_pause = self._open[ticket].call.entry.is_pausable and self._settings.queue.preempt
            self._tell()[0].report(ticket, 0.0 if can_pause else inf, now)
        for ticket in step.tickets:  # one that was sent can only have been recalled
            self._hang_up(self._open[ticket])
        for ticket in dict.fromkeys(step.tickets):
            if self._views.state(ticket) in (State.RUNNING, State.SENT_AHEAD):
                self._send(self._open[ticket])
            elif denial := self._views.denial(ticket):
                self._refuse(self._open[ticket], Denied(denial))
        if step.models_may_have_changed:
            self._tell_loaded()
        return step.deadline

    def _follow_calendar(self) -> None:
        if self._rules.quotas:
            day = date.fromtimestamp(self._timeline.unix_time).isoformat()
            if day != self._views.quota_day():
                self._scheduler.begin_day(day)

    def _tell_loaded(self) -> None:
        scheduler, now = self._tell()
        scheduler.models_loaded(dict.fromkeys(self._upstream.loaded, 0), now)

    # One call

    def _arrive(self, call: Call) -> None:
        visit = self._visits.of(call)
        if not visit.caller.rights.allows(call.asked_model):
            self._record(call, Outcome.FORBIDDEN, None)
            return
        if call in self._recording.loads.find_model_gone:
            self._upstream.let_expire(call.runner.weights)
        self._follow_calendar()
        scheduler, now = self._tell()
        place = self._abandoned.take(visit.request, call.asked_model, now)
        earned = Seniority(place) if place else None
        visit.ticket = scheduler.submit(visit.request, self._target(visit), now, self._is_paused(visit), earned)
        self._open[visit.ticket] = visit
        if call.patience < inf:
            visit.timers.append(self._timeline.after(call.patience, partial(self._give_up, visit)))
        if self._settings.queue.max_run:
            self._watch_run(visit, self._settings.queue.max_run)

    def _target(self, visit: Visit) -> Target:
        runner = self._recording.runner(visit.call, visit.plan.model)
        return target_for(self._rules, visit.caller, visit.call.entry.route, visit.plan, runner)

    def _send(self, visit: Visit) -> None:
        call = visit.call
        runner = self._views.target(visit.ticket).runner
        cost = self._recording.costs.of(call, (runner or Runner(visit.plan.model)).weights)
        if not runner:
            visit.timers.append(self._timeline.after(cost.reading + cost.writing, partial(self._finish, visit, cost)))
        elif self._is_upstream_away():
            scheduler, now = self._tell()
            scheduler.failed(visit.ticket, _OUTAGE, True, now)
            self._refuse(visit, Unreachable(502, Outcome.UPSTREAM_AWAY, _OUTAGE))
        else:
            on_first_token = partial(self._answer, visit) if call.entry.streams else None
            visit.job = Job(call, runner, cost, visit.written, on_first_token, partial(self._finish, visit, cost))
            self._upstream.send(visit.job)

    def _answer(self, visit: Visit) -> None:
        visit.is_answered = True
        visit.plan.commit()
        scheduler, now = self._tell()
        scheduler.answered(visit.ticket, now)

    def _hang_up(self, visit: Visit) -> None:
        job = visit.job
        if job:
            visit.job = None
            self._upstream.hang_up(job)
            visit.written = job.written if visit.call.entry.streams else 0.0

    def _refuse(self, visit: Visit, refusal: Refusal) -> None:
        retry = visit.plan.after_refusal(Attempt(), refusal, self._settings)
        if retry:
            scheduler, now = self._tell()
            scheduler.retry(visit.ticket, self._target(visit), retry.delay, now)
        else:
            self._release(visit, refusal.outcome, None)

    def _finish(self, visit: Visit, cost: Cost) -> None:
        self._answer(visit)
        outcome = visit.call.entry.outcome if visit.call.shows_its_cost else Outcome.OK
        self._release(visit, outcome, visit.usage(cost, outcome == Outcome.OK, self._timeline.now))

    def _give_up(self, visit: Visit) -> None:
        if not visit.is_answered:
            self._abandoned.keep(visit.request, visit.call.asked_model, visit.ticket, self._timeline.now)
            self._cut_off(visit, visit.call.entry.outcome)

    def _watch_run(self, visit: Visit, longest: float) -> None:
        attempt = self._views.attempt(visit.ticket, self._timeline.now)
        left = longest - (attempt.running_seconds if attempt else 0.0)
        if left < 0:
            self._cut_off(visit, Outcome.RAN_TOO_LONG)
        else:
            visit.timers.append(self._timeline.after(left + TICK, partial(self._watch_run, visit, longest)))

    def _cut_off(self, visit: Visit, outcome: str) -> None:
        has_slot = self._views.state(visit.ticket) is State.RUNNING
        usage = Usage(prompt_tokens=self._views.prompt_tokens(visit.ticket), estimated=True)
        self._hang_up(visit)
        self._release(visit, outcome, usage if has_slot else None)

    def _release(self, visit: Visit, outcome: str, usage: Usage | None) -> None:
        scheduler, now = self._tell()
        view = scheduler.release(visit.ticket, usage, now)
        del self._open[visit.ticket]
        visit.job = None
        while visit.timers:
            visit.timers.pop().cancel()
        self._record(visit.call, outcome, view.wait.total + view.load_seconds if usage else None)

    def _record(self, call: Call, outcome: str, wait: float | None) -> None:
        ended = self._timeline.unix_time
        self._endings[call] = Ending(str(outcome), wait, ended)
        for link in self._links_after(call):
            # Or a script would run through the next days' requests in the moment that today's quota was spent.
            earliest = link.call.submitted if outcome == Outcome.QUOTA_SPENT else ended
            self._timeline.at(max(earliest, link.arrival(ended)), partial(self._arrive, link.call))
        if self._on_progress:
            self._on_progress(len(self._endings))

    # Pauses and outages

    def _set_stoppage(self, stoppage: Stoppage, is_going_on: bool) -> None:
        (self._stoppages.append if is_going_on else self._stoppages.remove)(stoppage)
        scheduler, now = self._tell()
        if self._is_upstream_away():
            scheduler.upstream_is_away(_OUTAGE, now)
        else:
            scheduler.upstream_is_back()
        for ticket, visit in self._open.items():
            if self._is_paused(visit) != self._views.is_suspended(ticket):
                (scheduler.suspend if self._is_paused(visit) else scheduler.resume)(ticket, now)

    def _is_paused(self, visit: Visit) -> bool:
        return any(stoppage.paused and stoppage.paused.has(visit.caller) for stoppage in self._stoppages)

    def _is_upstream_away(self) -> bool:
        return any(not stoppage.paused for stoppage in self._stoppages)
