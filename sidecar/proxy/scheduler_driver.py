"""Drives the scheduler from asyncio: one clock, one timer, and a future for each request that waits."""

import asyncio
import time
from collections.abc import Callable
from math import inf

import structlog

from sidecar.core.policy import Policy
from sidecar.core.request import TicketId
from sidecar.core.scheduler import Scheduler
from sidecar.core.snapshot import Outage, State
from sidecar.proxy.calendar import today
from sidecar.proxy.chores import RESTART_SECONDS, log_fault
from sidecar.proxy.refusal import Denied
from sidecar.proxy.task_abort import TaskAbort

log = structlog.get_logger()


class Recalled(Exception):
    """The request gave way to another, and has its old place in the queue again."""


class SchedulerDriver:
    """The only holder of the scheduler. Events go through `tell`, and questions to `views`."""

    def __init__(self, policy: Policy, clock: Callable[[], float] = time.monotonic) -> None:
        self._scheduler = Scheduler(policy)
        self.views = self._scheduler.views
        self.clock = clock
        self.wants_poll = asyncio.Event()  # the upstream's models may have changed, or it may have gone
        self.has_limit_changes = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[TicketId, asyncio.Future[None]] = {}
        self._recallable: dict[TicketId, TaskAbort] = {}
        self._reporters: dict[TicketId, Callable[[], float]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._is_step_due = False
        self.outages: tuple[Outage, ...] = ()

    def tell(self) -> "SchedulerDriver":
        """`with driver.tell() as (scheduler, now):` for a block with no `await`. The scheduler decides soon after."""
        return self

    def __enter__(self) -> tuple[Scheduler, float]:
        day = today()
        if day != self.views.quota_day():
            self._scheduler.begin_day(day)
        return self._scheduler, self.clock()

    def __exit__(self, *error: object) -> None:
        self._announce(self._scheduler.take_decided())
        if not self._is_step_due:  # one step serves all the events of this round of the loop
            self._is_step_due = True
            self._loop.call_soon(self._on_events)

    async def wait_for_start(self, ticket: TicketId, abort: TaskAbort) -> None:
        """Wait until the ticket may run. Until `stop_recalls`, a recall is then thrown through `abort`."""
        while self.views.state(ticket) not in (State.RUNNING, State.SENT_AHEAD):
            denial = self.views.denial(ticket)
            if denial:
                raise Denied(denial)
            self._waiting[ticket] = self._loop.create_future()
            try:
                await self._waiting[ticket]
            finally:
                del self._waiting[ticket]
        self._recallable[ticket] = abort

    def stop_recalls(self, ticket: TicketId) -> None:
        self._recallable.pop(ticket, None)
        self._reporters.pop(ticket, None)

    def offer_pause(self, ticket: TicketId, unsent_seconds: Callable[[], float]) -> None:
        """Until `stop_recalls`, the stream may be paused whenever this is finite. Its task must not step meanwhile."""
        self._reporters[ticket] = unsent_seconds

    def _step(self, now: float) -> None:
        try:
            step = self._scheduler.step(now)
            for ticket in step.reports_wanted:
                self._scheduler.report(ticket, self._reporters[ticket]() if ticket in self._reporters else inf, now)
        except Exception as error:  # whoever happens to be stepping is not to blame, and the timer must go on
            log_fault(error)
            self._wake_at(now + RESTART_SECONDS, now)
            return
        self._announce(step.tickets)
        self._wake_at(step.deadline, now)
        if step.models_may_have_changed:
            self.wants_poll.set()
        if step.has_limit_changes:
            self.has_limit_changes.set()
        if step.outages != self.outages:
            self._log_outages(step.outages)
        if step.reports_wanted:
            self._step(now)

    def _announce(self, decided: tuple[TicketId, ...]) -> None:
        for ticket in decided:  # one that was sent can only have been recalled; one that waits looks for itself
            if ticket in self._recallable:
                self._recallable.pop(ticket).throw(Recalled(), is_urgent=False)
            elif ticket in self._waiting and not self._waiting[ticket].done():
                self._waiting[ticket].set_result(None)

    def _wake_at(self, deadline: float, now: float) -> None:
        if deadline < self._timer_at:  # a timer that comes too soon only costs an idle step
            if self._timer:
                self._timer.cancel()
            self._timer_at = deadline
            self._timer = self._loop.call_later(max(deadline - now, 0.001), self._on_timer)

    def _on_events(self) -> None:
        self._is_step_due = False
        self._step(self.clock())

    def _on_timer(self) -> None:
        self._timer = None
        self._timer_at = inf
        self._step(self.clock())

    def _log_outages(self, outages: tuple[Outage, ...]) -> None:
        before = {outage.weights: outage.cause for outage in self.outages}
        after = {outage.weights: outage.cause for outage in outages}
        self.outages = outages
        for weights in after.keys() - before.keys():
            log.warning("circuit breaker open: holding requests", cause=after[weights])
            self.wants_poll.set()
        for weights in before.keys() - after.keys():
            log.info("circuit breaker closed: requests are no longer held", cause=before[weights])
