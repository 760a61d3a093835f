"""An operator's pause, as it bears on tickets.

One that waits is set aside at once. One that runs is paused if it is a stream that can be continued, and else finishes.
"""

from math import inf

from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.gpu.spares import SILENCE_SECONDS
from sidecar.core.lifecycle import Lifecycle
from sidecar.core.request import TicketId
from sidecar.core.snapshot import State
from sidecar.core.ticket import Ticket


class Suspensions:
    def __init__(self, lifecycle: Lifecycle, gpu: Gpu) -> None:
        self.running: dict[Ticket, None] = {}  # suspended, and not yet stopped
        self._lifecycle = lifecycle
        self._gpu = gpu

    def suspend(self, ticket: Ticket, now: float) -> None:
        self._lifecycle.set_suspended(ticket, True, now)
        if self._may_be_running(ticket):
            self.running[ticket] = None
        elif ticket.state is State.SENT_AHEAD:
            self._lifecycle.recall(ticket, now)
        elif ticket.state in (State.QUEUED, State.QUEUED_ELSEWHERE, State.IN_DEBT, State.BACKING_OFF):
            self._lifecycle.wait_again(ticket, now)

    def resume(self, ticket: Ticket, now: float) -> None:
        self._lifecycle.set_suspended(ticket, False, now)
        self.running.pop(ticket, None)
        if ticket.state is State.SUSPENDED:
            self._lifecycle.enter(ticket, now)

    def pause_streams(self, now: float) -> list[TicketId]:
        """Returns those on which a report is needed first."""
        unreported = []
        for ticket in list(self.running):
            attempt = ticket.attempt
            if not attempt or not self._may_be_running(ticket):
                del self.running[ticket]
                if ticket.state is State.SENT_AHEAD:
                    self._lifecycle.recall(ticket, now)
            elif attempt.is_delivering and attempt.report.at < now:
                unreported.append(ticket.id)
            elif attempt.is_delivering and attempt.report.unsent_seconds < inf:
                del self.running[ticket]
                self._lifecycle.recall(ticket, now)
        return unreported

    def look_again_at(self, now: float) -> float:
        return now + SILENCE_SECONDS if self.running else inf

    def _may_be_running(self, ticket: Ticket) -> bool:
        return ticket.state is State.RUNNING or self._gpu.may_be_running(ticket)
