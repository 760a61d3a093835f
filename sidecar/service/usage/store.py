"""Sums up usage in memory and has a thread write it out twice a second, with the quota counts."""

import asyncio
import sqlite3
from collections.abc import Callable, Mapping
from operator import add
from pathlib import Path

import structlog

from sidecar.config.settings import Price
from sidecar.core.policy import Account
from sidecar.proxy.calendar import today
from sidecar.proxy.chores import event_or_timeout, log_fault
from sidecar.proxy.record import UNKNOWN_MODEL, Record
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.usage.file import Row, UsageFile

log = structlog.get_logger()

FLUSH_SECONDS = 0.5
RETRY_SECONDS = 5.0
ROWS_A_DAY = 5000
OTHERS = "(others)"

_Figures = tuple[float, ...]  # in the order of a Row's
_Sums = dict[tuple[str, str, str], _Figures]  # by day, caller and model


class UsageStore:
    def __init__(self, path: Path, driver: SchedulerDriver, price_of: Callable[[str], Price | None]) -> None:
        self.problem: str | None = None
        self._path = path
        self._driver = driver
        self._price_of = price_of
        self._file: UsageFile | None = None
        self._unwritten: _Sums = {}
        self._day = ""
        self._rows_today: set[tuple[str, str]] = set()
        self._stopping = asyncio.Event()

    async def restore(self) -> None:
        self._day = today()
        try:
            counts, self._rows_today = await asyncio.to_thread(self._read, self._day)
            with self._driver.tell() as (scheduler, _):
                for account, used in counts.items():
                    scheduler.add_quota_use(account, used)
        except Exception as error:
            self._report(error)

    def add(self, record: Record) -> None:
        queue = record.queue
        if not queue or not queue.usage:
            return
        usage = queue.usage
        model = queue.model if queue.model_exists else UNKNOWN_MODEL
        price = self._price_of(queue.model)
        cost = (usage.prompt_tokens * price.input + usage.output_tokens * price.output) / 1e6 if price else 0.0
        counts = (1, usage.estimated, usage.prompt_tokens, usage.output_tokens)
        figures = (*counts, queue.ticket.gpu_seconds, queue.ticket.wait.total, cost)
        self._sum(self._row_for(record.caller, model, record.is_configured), figures)
        if queue.load_payer:
            self._sum(self._row_for(queue.load_payer, model, False), (0, 0, 0, 0, queue.ticket.load_seconds, 0.0, 0.0))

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
        if not self._unwritten and not self.problem:
            return
        sums = self._unwritten
        self._unwritten = {}
        views = self._driver.views
        try:
            await asyncio.to_thread(self._write, sums, views.quota_day() or today(), views.quota_use())
        except Exception as error:
            self._report(error)
            for key, figures in sums.items():
                self._sum(key, figures)
        else:
            if self.problem:
                log.info("usage is being stored again", file=str(self._path))
            self.problem = None

    def _row_for(self, caller: str, model: str, is_configured: bool) -> tuple[str, str, str]:
        if today() != self._day:
            self._day = today()
            self._rows_today = set()
        if len(self._rows_today) < ROWS_A_DAY or is_configured:
            self._rows_today.add((caller, model))
        return self._day, caller if (caller, model) in self._rows_today else OTHERS, model

    def _sum(self, key: tuple[str, str, str], figures: _Figures) -> None:
        earlier = self._unwritten.get(key)
        self._unwritten[key] = tuple(map(add, earlier, figures)) if earlier else figures

    def _read(self, day: str) -> tuple[dict[Account, float], set[tuple[str, str]]]:
        self._file = UsageFile(self._path, writable=True)
        return self._file.quotas(day), {(caller, model) for _, caller, model, *_ in self._file.rows(day)}

    def _write(self, sums: _Sums, day: str, quota_use: Mapping[Account, float]) -> None:
        if self._file and (self.problem or not self._path.exists()):  # it may have been moved aside, or mended
            self._file.close()
            self._file = None
        self._file = self._file or UsageFile(self._path, writable=True)
        self._file.write((Row._make((*key, *figures)) for key, figures in sums.items()), day, quota_use)

    def _report(self, error: Exception) -> None:
        is_expected = isinstance(error, sqlite3.Error | OSError)
        cause = error if is_expected else type(error).__name__
        problem = f"{self._path} cannot be used ({cause}); free some space, or move the file aside"
        if problem != self.problem:
            log.error("usage is not being stored; it is kept in memory meanwhile", problem=problem)
            if not is_expected:
                log_fault(error)
        self.problem = problem
