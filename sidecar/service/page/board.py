"""The queue at one moment, sorted so that any viewer's part of it can be read off without walking it again."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from sidecar.core.policy import Account
from sidecar.protocol.text import Json
from sidecar.proxy.caller import Caller
from sidecar.proxy.chores import in_slices
from sidecar.service.admin.queue_view import Place
from sidecar.service.admin.request_rows import OpenRequest
from sidecar.service.admin.status import Status

FIRSTS_KEPT = 3


@dataclass(slots=True)
class Backlog:
    """One caller's waiting requests."""

    caller: Caller
    firsts: list[tuple[OpenRequest, Place]] = field(default_factory=list)
    count: int = 0
    last_wait: float | None = None


class Board(NamedTuple):
    running: list[tuple[OpenRequest, Json]]
    depth: int
    backlogs: list[Backlog]  # by their first request's place
    by_owner: dict[str, list[Backlog]]
    callers: list[Json]
    quota_accounts: frozenset[Account]


async def draw_board(status: Status, quota_accounts: frozenset[Account]) -> Board:
    requests = await status.rows.open()
    callers = await status.callers(requests)
    places = [place async for place in status.rows.places(requests)]
    running = status.rows.running(requests)
    waiting = [place for place in places if place.ticket not in running]
    backlogs: dict[str, Backlog] = {}  # by id, since anybody can take another's name
    by_owner: dict[str, list[Backlog]] = defaultdict(list)
    # Counted anew, since some may have started or left after the order was worked out.
    async for position, place in in_slices(enumerate(waiting, 1)):
        request = requests[place.ticket]
        caller = request.exchange.caller
        backlog = backlogs.get(caller.id)
        if not backlog:
            backlog = backlogs[caller.id] = Backlog(caller)
            by_owner[caller.owner].append(backlog)
        if backlog.count < FIRSTS_KEPT:
            backlog.firsts.append((request, place._replace(position=position)))
        backlog.count += 1
        backlog.last_wait = place.seconds_to_come
    running_rows = [(requests[ticket], row) for ticket, row in running.items()]
    return Board(running_rows, len(waiting), list(backlogs.values()), dict(by_owner), callers, quota_accounts)
