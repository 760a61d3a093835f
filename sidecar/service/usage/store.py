"""Collects usage and history in memory, and has a thread write them out twice a second, with the quota counts."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path

import structlog

from sidecar.config.settings import Price
from sidecar.core.policy import Account
from sidecar.proxy.calendar import today
from sidecar.proxy.chores import event_or_timeout, log_fault
from sidecar.proxy.record import UNKNOWN_MODEL, Record
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service import state_folder
from sidecar.service.usage import waits
from sidecar.service.usage.batch import Batch
from sidecar.service.usage.entries import entry_of
from sidecar.service.usage.events import Event
from sidecar.service.usage.file import UsageFile
from sidecar.service.usage.recent_prompts import RecentPrompts
from sidecar.service.usage.totals import Sums

log = structlog.get_logger()

FLUSH_SECONDS = 0.5
RETRY_SECONDS = 5.0
ROWS_A_DAY = 5000
OTHERS = "(others)"


class UsageStore:
    def __init__(self, path: Path, driver: SchedulerDriver, price_of: Callable[[str], Price | None]) -> None:
        self.problem: str | None = None
        self.new_events: Callable[[], list[Event]] = list
        self._path = path
        self._driver = driver
        self._price_of = price_of
        self._file: UsageFile | None = None
        self._unwritten = Batch()
        self._prompts = RecentPrompts()
        self._day = ""
        self._rows_today: set[tuple[str, str]] = set()
        self._owners_today: set[str] = set()
        self._restored_day = ""
        self._stopping = asyncio.Event()

    async def restore(self) -> None:
        try:
            await self._restore_today()
        except Exception as error:
            self._report(error)

    def add(self, record: Record) -> None:
        queue = record.queue
        if not queue:
            return
        entry = entry_of(record, queue, time.time() - self._driver.clock(), self._prompts)
        self._unwritten.entries.append(entry)
        model = queue.model if queue.model_exists else UNKNOWN_MODEL
        row = self._row_for(record.caller, model, record.is_configured)
        hour = _hour_at(int(entry.ended - entry.gpu_seconds / 2), self._day)
        usage = queue.usage
        if not usage:
            self._add_to_totals(row, hour, Sums(unserved=1))
            return
        price = self._price_of(queue.model)
        cost = (usage.prompt_tokens * price.input + usage.output_tokens * price.output) / 1e6 if price else 0.0
        used = (usage.prompt_tokens, usage.output_tokens, entry.gpu_seconds)
        waited = queue.ticket.wait.total
        self._unwritten.add_usage(row, (1, usage.estimated, *used, waited, cost))
        self._add_to_totals(row, hour, Sums(1, 0, *used, cost, waits.one(waited + entry.load_seconds)))
        self._add_to_owner(record.owner, Sums(1, 0, *used, cost))
        if queue.load_payer:
            payers_row = self._row_for(queue.load_payer, model, False)
            self._unwritten.add_usage(payers_row, (0, 0, 0, 0, entry.load_seconds, 0.0, 0.0))
            self._add_to_totals(payers_row, hour, Sums(gpu_seconds=entry.load_seconds))

    async def keep_writing(self) -> None:
        """Until `stop`, and once more after it."""
        while not await event_or_timeout(self._stopping, RETRY_SECONDS if self.problem else FLUSH_SECONDS):
            await self.flush()
        await self.flush()
        if self._file:
            self._file.close()

    def stop(self) -> None:
        self._stopping.set()

    async def flush(self) -> None:
        """With a problem it tries even if there is nothing to write, so that the problem ends when its cause does."""
        try:
            self._unwritten.events += self.new_events()
            await self._restore_today()
            if self._unwritten or self.problem or not await asyncio.to_thread(self._is_in_place):
                await self._write_unwritten()
        except Exception as error:
            self._report(error)
        else:
            if self.problem:
                log.info("usage is being stored again", file=str(self._path))
            self.problem = None

    async def _restore_today(self) -> None:
        """Each day begins with no counts in memory. After a restart or a jump of the clock, the file has some."""
        views = self._driver.views
        day = today()
        if day == views.quota_day() == self._restored_day:
            return
        self._restored_day = ""
        counts, rows = await asyncio.to_thread(self._read, day)
        with self._driver.tell() as (scheduler, _):
            if views.quota_day() != day:
                return
            for account, used in counts.items():
                missing = used - views.quota_count(account).used  # the cluster's store may have restored it already
                scheduler.add_quota_use(account, max(missing, 0))
        self._begin_rows(day)
        self._rows_today |= rows
        self._restored_day = day

    async def _write_unwritten(self) -> None:
        views = self._driver.views
        if views.quota_day() != self._restored_day:  # the day has just changed, and the next flush restores it
            return
        batch = self._unwritten
        self._unwritten = Batch()
        try:
            await asyncio.to_thread(self._write, batch, views.quota_day(), views.quota_use())
        except Exception:
            batch.absorb(self._unwritten)
            self._unwritten = batch
            raise

    def _begin_rows(self, day: str) -> None:
        if day != self._day:
            self._day = day
            self._rows_today = set()
            self._owners_today = set()

    def _row_for(self, caller: str, model: str, is_configured: bool) -> tuple[str, str, str]:
        self._begin_rows(today())
        if len(self._rows_today) < ROWS_A_DAY or is_configured:
            self._rows_today.add((caller, model))
        return self._day, caller if (caller, model) in self._rows_today else OTHERS, model

    def _add_to_totals(self, row: tuple[str, str, str], hour: str, sums: Sums) -> None:
        day, caller, model = row
        for key in (("caller", day, caller), ("model", day, model), ("hour", day, hour)):
            self._unwritten.add_total(key, sums)

    def _add_to_owner(self, owner: str, sums: Sums) -> None:
        if len(self._owners_today) < ROWS_A_DAY or owner in self._owners_today:
            self._owners_today.add(owner)
            self._unwritten.add_total(("owner", self._day, owner), sums)

    def _read(self, day: str) -> tuple[dict[Account, float], set[tuple[str, str]]]:
        file = self._open()
        return file.quotas(day), file.callers_and_models(day)

    def _write(self, batch: Batch, day: str, quota_use: Mapping[Account, float]) -> None:
        self._open().write(batch, day, quota_use)

    def _is_in_place(self) -> bool:
        return self._file is not None and self._file.is_in_place()

    def _open(self) -> UsageFile:
        if self._file and (self.problem or not self._is_in_place()):  # after a problem, it may have been mended
            self._file.close()
            self._file = None
        if not self._file:
            state_folder.make(self._path.parent)
            self._file = UsageFile(self._path, writable=True)
        return self._file

    def _report(self, error: Exception) -> None:
        is_expected = isinstance(error, sqlite3.Error | OSError)
        cause = error if is_expected else type(error).__name__
        is_locked = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
        mend = "close the program that is reading it" if is_locked else "free some space, or move the file aside"
        problem = f"{self._path} cannot be used ({cause}); {mend}"
        if problem != self.problem:
            log.error("usage is not being stored; it is kept in memory meanwhile", problem=problem)
            if not is_expected:
                log_fault(error)
        self.problem = problem


@lru_cache(maxsize=8)
def _hour_at(second: int, day: str) -> str:
    """A request counts on the day on which it ends, so a time before that day counts as its first hour."""
    its_day, hour = time.strftime("%Y-%m-%d %H:00", time.localtime(second)).split()
    return hour if its_day == day else "00:00"
