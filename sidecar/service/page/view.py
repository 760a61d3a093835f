"""The GPU and the queue now, as the page shows them to a visitor or to an operator."""

import asyncio
from collections.abc import Iterator

from sidecar.core.policy import Account
from sidecar.protocol.text import Json
from sidecar.proxy.caller import Caller
from sidecar.proxy.chores import in_slices
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.pauses import EVERYBODY
from sidecar.service.admin.endpoints import Endpoints
from sidecar.service.admin.request_rows import OpenRequest, ms
from sidecar.service.page.board import FIRSTS_KEPT, Backlog, Board, draw_board
from sidecar.service.page.charts import own_use
from sidecar.service.page.owner import owner_of
from sidecar.service.page.privacy import Privacy
from sidecar.service.page.reader import Reader
from sidecar.service.page.shared import Shared

ROWS_FOR_OPERATOR = 50
ROWS_FOR_VISITOR = 10


class View:
    def __init__(self, endpoints: Endpoints, reader: Reader) -> None:
        self._endpoints = endpoints
        self._proxy = endpoints.proxy
        self._status = endpoints.status
        self._reader = reader
        self._board = Shared[Board]()
        self._notes = Shared[Json]()
        self._turn = asyncio.Lock()

    async def for_operator(self, visit: Exchange) -> Json:
        notes = await self._notes.get(self._operators_notes)
        board = await self._board_in_turn()
        waiting = (shown for backlog in board.backlogs[:ROWS_FOR_OPERATOR] for shown in self._rows(backlog, 1))
        return (
            self._status.summary()
            | self._outlook(visit, board)
            | notes
            | {
                "isOperator": True,
                "running": [row | self._times(request, is_running=True) for request, row in board.running],
                "waiting": [row | self._times(request, is_running=False) for request, row in waiting],
                "callers": board.callers[:ROWS_FOR_OPERATOR],
                "callerCount": len(board.callers),
            }
        )

    async def for_visitor(self, visit: Exchange) -> Json:
        owner = owner_of(visit)
        use = await self._reader.read(own_use, owner) if owner else None
        board = await self._board_in_turn()
        privacy = Privacy(visit.caller.rights, self._proxy.catalog, self._proxy.settings.admin.public_status)
        outlook = self._outlook(visit, board)
        callers = privacy.callers(board.callers)
        return (
            privacy.summary(self._status.summary())
            | outlook
            | {
                "isOperator": False,
                "estimatedFor": privacy.model(outlook["estimatedFor"]),
                "running": [privacy.request(row, each.exchange.caller.owner == owner) for each, row in board.running],
                "waiting": self._visitors_rows(board, owner, privacy),
                "callers": callers[:ROWS_FOR_VISITOR],
                "callerCount": len(callers),
                "you": await self._you(visit.caller, board, privacy) | {"use": use} if owner else None,
            }
        )

    async def _board_in_turn(self) -> Board:
        """All who waited for a new board would go on at once, and together keep the streams waiting."""
        board = await self._board.get(lambda: draw_board(self._status, self._endpoints.driver.views.quota_accounts()))
        async with self._turn:
            await asyncio.sleep(0)
        return board

    async def _operators_notes(self) -> Json:
        problems = self._endpoints.chores_status()["problems"]
        return {"advice": self._status.advice(), "problems": problems, "pauses": await self._endpoints.pausing.rows()}

    def _times(self, request: OpenRequest, is_running: bool) -> Json:
        """For the timeline, since the history has only requests that have ended. All are seconds ago."""
        now = self._endpoints.driver.clock()
        began = request.exchange.began
        ticket = self._proxy.tickets.view(request.submission)
        runs = list(ticket.runs)
        if is_running:
            runs.append((min(now, began + ticket.wait.total + sum(end - start for start, end in runs)), now))
        return {"arrivedAgo": now - began, "runsAgo": [(now - start, now - end) for start, end in runs]}

    def _outlook(self, visit: Exchange, board: Board) -> Json:
        model = self._status.busiest_model()
        return {
            "gpuIsBusy": any(not row["server"] for _, row in board.running),
            "estimatedWaitMs": ms(self._proxy.tickets.forecast_for(visit, model, 0)),
            "estimatedFor": model,
            "depth": board.depth,  # not the summary's, which is newer than the rows
            "waitingCallers": len(board.backlogs),
            "everybodyIsPaused": EVERYBODY in self._proxy.tickets.pauses,
        }

    def _visitors_rows(self, board: Board, owner: str | None, privacy: Privacy) -> list[Json]:
        """The head of the queue, and the visitor's own requests wherever they are."""
        own = board.by_owner.get(owner, []) if owner else []
        others = [backlog for backlog in board.backlogs[:ROWS_FOR_VISITOR] if backlog.caller.owner != owner]
        rows = [privacy.request(row, False) for backlog in others for _, row in self._rows(backlog, 1)]
        for backlog in own[:ROWS_FOR_VISITOR]:
            rows += [privacy.request(row, True) for _, row in self._rows(backlog, FIRSTS_KEPT)]
        return sorted(rows, key=lambda row: row["position"])

    def _rows(self, backlog: Backlog, most: int) -> Iterator[tuple[OpenRequest, Json]]:
        """The last of them stands for the rest too."""
        shown = backlog.firsts[:most]
        for number, (request, place) in enumerate(shown, 1):
            behind = backlog.count - number if number == len(shown) else 0
            rest = {"behind": behind, "lastWaitMs": ms(backlog.last_wait) if behind else None}
            yield request, self._status.rows.waiting_row(request, place) | rest

    async def _you(self, visitor: Caller, board: Board, privacy: Privacy) -> Json:
        backlogs = board.by_owner.get(visitor.owner, [])
        callers = [backlog.caller for backlog in backlogs[:ROWS_FOR_VISITOR]]
        callers += [each.exchange.caller for each, _ in board.running if each.exchange.caller.owner == visitor.owner]
        return {
            "name": _name(visitor),
            "hasKey": bool(visitor.key),
            "waiting": sum(backlog.count for backlog in backlogs),
            "isPaused": any(map(self._proxy.tickets.pauses.holds, (visitor, *callers))),
            "quotas": privacy.quotas(await self._quotas(visitor, callers, board))[:ROWS_FOR_VISITOR],
        }

    async def _quotas(self, visitor: Caller, callers: list[Caller], board: Board) -> list[Json]:
        """Of the visitor's programs and users, the emptiest first. The browser's stands in for one still unused."""
        quotas_of = self._proxy.tickets.quotas_of
        accounts = {account for caller in callers for account in quotas_of(caller)}
        accounts |= await self._used_today(visitor, board)
        counted = {(account.rule, account.unit) for account in accounts}
        accounts |= {
            account for account in quotas_of(visitor) if visitor.key or (account.rule, account.unit) not in counted
        }
        rows = await self._status.quotas(sorted(accounts))
        return sorted(rows, key=lambda row: row["remaining"] / max(row["limit"], 1))

    async def _used_today(self, visitor: Caller, board: Board) -> set[Account]:
        """By a key's users, or by the programs at a place. A key may be named after a place, and then ids are alike."""
        key = visitor.key
        has_callers = key.forwards_users if key else visitor.place not in self._proxy.settings.auth.names
        if not has_callers:
            return set()
        beginning = f"caller:{_name(visitor)}/"
        return {account async for account in in_slices(board.quota_accounts) if account.key.startswith(beginning)}


def _name(visitor: Caller) -> str:
    """With which the ids of all its own callers begin."""
    return visitor.key.name if visitor.key else visitor.place
