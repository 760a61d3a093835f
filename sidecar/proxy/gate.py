"""Drives the scheduler from asyncio: one clock, one timer, and a future for each request that waits."""

import asyncio
import time
from collections.abc import Callable
from math import inf

import structlog

from sidecar.core.scheduler import Policy, Scheduler
from sidecar.core.ticket import Report, State, Ticket
from sidecar.proxy.interrupts import Interrupts
from sidecar.proxy.refusal import refusal_for

log = structlog.get_logger()


class Recalled(Exception):
    """The request gave way to another, and has its old place in the queue again."""


class Gate:
    def __init__(self, policy: Policy, clock: Callable[[], float] = time.monotonic) -> None:
        self.scheduler = Scheduler(policy)
        self.clock = clock
        self.on_load: Callable[[], None] = lambda: None  # called when the loaded models need looking at
        self.on_step: Callable[[], None] = lambda: None  # called after every change to the scheduler's state
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[Ticket, asyncio.Future[None]] = {}
        self._sent: dict[Ticket, Interrupts] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = inf
        self._breaker_was_open = False

    def submit(self, ticket: Ticket) -> None:
        self.scheduler.submit(ticket, self.clock())
        self.step()

    async def turn(self, ticket: Ticket, interrupts: Interrupts) -> None:
        """Wait until the ticket may run. Until it is answered, it may be recalled through `interrupts`."""
        self._sent.pop(ticket, None)
        while ticket.state is not State.RUNNING:
            if ticket.denial:
                raise refusal_for(ticket.denial, self.scheduler.breaker.cause)
            self._waiting[ticket] = self._loop.create_future()
            try:
                await self._waiting[ticket]
            finally:
                del self._waiting[ticket]
        self._sent[ticket] = interrupts

    def answered(self, ticket: Ticket, healthy: bool = True) -> None:
        self.scheduler.answered(ticket, self.clock(), healthy)
        if ticket.loads:
            self.on_load()
        if self._breaker_was_open:
            self.step()

    def retry(self, ticket: Ticket, delay: float) -> None:
        del self._sent[ticket]
        self.scheduler.retry(ticket, delay, self.clock())
        self.step()

    def release(self, ticket: Ticket, report: Report | None = None) -> None:
        self._sent.pop(ticket, None)
        if ticket.state is not State.DONE:
            self.scheduler.release(ticket, self.clock(), report)
            if ticket.loads:
                self.on_load()
            self.step()

    def step(self) -> None:
        """Let the scheduler decide, and tell those concerned. Due after every change to its state."""
        scheduler, now = self.scheduler, self.clock()
        for ticket in scheduler.step(now):
            if interrupts := self._sent.pop(ticket, None):
                interrupts.throw(Recalled(), urgent=False)
            elif (waiter := self._waiting.get(ticket)) and not waiter.done():
                waiter.set_result(None)
            if ticket.loads:
                self.on_load()
        if scheduler.deadline < self._timer_at:  # a timer that comes too soon only costs an idle step
            if self._timer:
                self._timer.cancel()
            self._timer_at = scheduler.deadline
            self._timer = self._loop.call_later(max(scheduler.deadline - now, 0.001), self._on_timer)
        if self._breaker_was_open != (scheduler.breaker.opened is not None):
            self._breaker_was_open = not self._breaker_was_open
            if self._breaker_was_open:
                log.warning("circuit breaker open: holding requests", cause=scheduler.breaker.cause)
            else:
                log.info("circuit breaker closed: the upstream answers again")
        self.on_step()

    def _on_timer(self) -> None:
        self._timer, self._timer_at = None, inf
        self.step()
