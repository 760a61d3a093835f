"""The requests that run or wait, each as a row of the status."""

from collections.abc import AsyncIterator
from typing import NamedTuple

from sidecar.core.request import TicketId
from sidecar.protocol.text import Json
from sidecar.proxy.chores import in_slices
from sidecar.proxy.exchange import Exchange, Submission
from sidecar.proxy.handler import Proxy
from sidecar.proxy.record import UNKNOWN_MODEL
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.admin.queue_view import Place, QueueView


class OpenRequest(NamedTuple):
    """A request that has a ticket."""

    unique_id: str
    exchange: Exchange
    submission: Submission


OpenRequests = dict[TicketId, OpenRequest]


class RequestRows:
    def __init__(self, driver: SchedulerDriver, proxy: Proxy) -> None:
        self._clock = driver.clock
        self._views = driver.views
        self._exchanges = proxy.exchanges
        self._tickets = proxy.tickets
        self._queue_view = QueueView(driver)

    async def open(self, caller: str | None = None) -> OpenRequests:
        return {
            exchange.submission.ticket: OpenRequest(unique_id, exchange, exchange.submission)
            async for unique_id, exchange in in_slices(self._exchanges.by_unique_id().items())
            if exchange.submission and caller in (None, exchange.caller.id)
        }

    def running(self, requests: OpenRequests) -> dict[TicketId, Json]:
        rows = {}
        for ticket in self._views.running():
            attempt = self._views.attempt(ticket, self._clock())
            if attempt and ticket in requests:
                times = {"runningMs": ms(attempt.running_seconds), "expectedMs": ms(attempt.expected_seconds)}
                server = requests[ticket].submission.plan.server
                where = {"state": attempt.phase, "server": server.url if server else None}
                rows[ticket] = self._row(requests[ticket]) | times | where
        return rows

    async def waiting(self, requests: OpenRequests, limit: int | None, is_folded: bool) -> list[Json]:
        rows: list[Json] = []
        firsts: dict[str, Json] = {}  # by caller
        if limit == 0:
            return rows
        async for place in self.places(requests):
            caller = requests[place.ticket].exchange.caller.name
            if caller in firsts:
                firsts[caller]["behind"] += 1
                continue
            if len(rows) == limit:
                continue
            rows.append(self.waiting_row(requests[place.ticket], place))
            if is_folded:
                firsts[caller] = rows[-1]
                firsts[caller]["behind"] = 0
            elif len(rows) == limit:
                break
        return rows

    async def places(self, requests: OpenRequests) -> AsyncIterator[Place]:
        if any(map(self._views.is_waiting, requests)):
            async for place in self._queue_view.places(requests):
                yield place

    def waiting_row(self, request: OpenRequest, place: Place) -> Json:
        obstacle = place.obstacle
        return self._row(request) | {
            "position": place.position,
            "estimatedWaitMs": ms(place.seconds_to_come),
            "reason": f"{obstacle.reason} ({obstacle.rule})" if obstacle.rule else obstacle.reason,
            "sentAhead": obstacle.is_sent_ahead,
        }

    def _row(self, request: OpenRequest) -> Json:
        ticket = self._tickets.view(request.submission)
        return {
            "id": request.unique_id,
            "caller": request.exchange.caller.name,
            "model": request.submission.plan.model or UNKNOWN_MODEL,
            "route": request.exchange.route.name,
            "priority": request.submission.request.priority.name.lower(),
            "waitedMs": ms(ticket.wait.total),
            "interruptions": ticket.interruptions,
            "wastedMs": ms(ticket.wasted_seconds),
        }


def ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
