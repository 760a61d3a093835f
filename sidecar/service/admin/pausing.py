"""An operator's pauses, kept in the state folder so that they outlive the process."""

import asyncio
import time
from math import inf
from pathlib import Path

import msgspec
import structlog

from sidecar.protocol.text import Json
from sidecar.proxy.chores import in_slices
from sidecar.proxy.handler import Proxy
from sidecar.proxy.pauses import EVERYBODY, Selection
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.files import replace_file

log = structlog.get_logger()


class _Stored(msgspec.Struct):
    callers: Selection
    until: float | None  # Unix time


class Pausing:
    def __init__(self, path: Path, proxy: Proxy, driver: SchedulerDriver) -> None:
        self.problem: str | None = None
        self._path = path
        self._proxy = proxy
        self._pauses = proxy.tickets.pauses
        self._views = driver.views
        self._clock = driver.clock
        self._storing = asyncio.Lock()

    async def restore(self) -> None:
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=list[_Stored])
        except FileNotFoundError:
            return
        except (OSError, ValueError) as error:
            self._report(f"{self._path} cannot be read ({error}), so nobody is paused; pause them again")
            return
        for pause in stored:
            seconds = inf if pause.until is None else pause.until - time.time()
            if seconds > 0:
                await self._proxy.exchanges.pause(pause.callers, seconds)

    async def pause(self, selection: Selection, seconds: float) -> None:
        await self._proxy.exchanges.pause(selection, seconds)
        await self._store()

    async def resume(self, selection: Selection) -> Json:
        """Ends the pauses that it names. It also says which others go on holding a caller of that name."""
        ended = [paused for paused, _ in self._pauses if selection.covers(paused)]
        await self._proxy.exchanges.resume(ended)
        await self._store()
        names = (selection.text, selection.text.partition("/")[0])  # the second may be its key's
        others = [paused.text for paused, _ in self._pauses if any(map(paused.has_name, names))]
        return {"resumed": [paused.text for paused in ended], "stillHeldBy": others}

    async def rows(self) -> list[Json]:
        return [await self._row(selection, end) for selection, end in self._pauses]

    async def _row(self, selection: Selection, end: float) -> Json:
        waiting = 0
        running = self._proxy.proofs.under_way if selection == EVERYBODY else 0
        async for exchange in in_slices(list(self._proxy.exchanges)):
            submission = exchange.submission
            if submission and not submission.receipt and selection.has(exchange.caller):
                is_waiting = self._views.is_surely_waiting(submission.ticket)
                waiting += is_waiting
                running += not is_waiting
        seconds_left = round(max(0.0, end - self._clock())) if end < inf else None
        whom = {"caller": selection.text, "isPattern": selection.is_pattern}
        return whom | {"secondsLeft": seconds_left, "waiting": waiting, "running": running}

    async def _store(self) -> None:
        async with self._storing:
            ahead = time.time() - self._clock()
            stored = [_Stored(selection, end + ahead if end < inf else None) for selection, end in self._pauses]
            try:
                await asyncio.to_thread(replace_file, self._path, msgspec.json.encode(stored))
                self.problem = None
            except OSError as error:
                self._report(f"{self._path} cannot be written ({error.strerror}), so a restart would undo this change")

    def _report(self, problem: str) -> None:
        self.problem = problem
        log.error("pauses are not stored", problem=problem)
