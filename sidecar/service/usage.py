"""Sums up usage in memory and has a thread write it out twice a second, with the quota counts."""

import asyncio
import sqlite3
from collections.abc import Iterable
from pathlib import Path

import structlog

from sidecar.config.settings import Price
from sidecar.core.limits import AccountId, Limit
from sidecar.core.quotas import Quotas
from sidecar.proxy.days import today
from sidecar.proxy.exchange import UNKNOWN_MODEL, Record
from sidecar.proxy.waiting import event_or_timeout
from sidecar.service.usage_file import Row, UsageFile

log = structlog.get_logger()

FLUSH_SECONDS = 0.5
RETRY_SECONDS = 5.0
ROWS_A_DAY = 5000
OTHERS = "(others)"

Sums = dict[tuple[str, str, str], list[float]]


class Usage:
    def __init__(self, path: Path, quotas: Quotas) -> None:
        self.problem: str | None = None
        self._path = path
        self._quotas = quotas
        self._file: UsageFile | None = None
        self._unwritten: Sums = {}
        self._day = ""
        self._rows_today: set[tuple[str, str]] = set()
        self._stopping = asyncio.Event()

    async def restore(self, limits: Iterable[Limit]) -> None:
        self._day = today()
        self._quotas.turn_to(self._day)
        sizes = {(limit.rule, limit.unit): limit.capacity for limit in limits if limit.rate is None}
        try:
            counts, self._rows_today = await asyncio.to_thread(self._read, self._day)
        except sqlite3.Error as error:
            self._report(error)
            return
        for account, used in counts.items():
            self._quotas.add(account, used, sizes.get(account[:2], used))
        self._quotas.changed.clear()

    def add(self, record: Record, price: Price | None) -> None:
        if not record.ran:
            return
        if (day := today()) != self._day:
            self._day, self._rows_today = day, set()
        caller, model, report = (record.caller, record.model if record.model_exists else UNKNOWN_MODEL, record.report)
        if len(self._rows_today) < ROWS_A_DAY or record.is_configured:
            self._rows_today.add((caller, model))
        elif (caller, model) not in self._rows_today:
            caller = OTHERS
        cost = (report.prompt_tokens * price.input + report.output_tokens * price.output) / 1e6 if price else 0.0
        figures = [
            1,
            report.estimated,
            report.prompt_tokens,
            report.output_tokens,
            record.gpu_seconds,
            record.wait,
            cost,
        ]
        self._sum((day, caller, model), figures)

    async def keep_writing(self) -> None:
        """Until `stop`, and once more after it."""
        while not await event_or_timeout(self._stopping, RETRY_SECONDS if self.problem else FLUSH_SECONDS):
            await self.flush()
        await self.flush()
        if self._file:
            self._file.db.close()

    def stop(self) -> None:
        self._stopping.set()

    async def flush(self) -> None:
        quotas = self._quotas
        quotas.turn_to(today())
        if not self._unwritten and not quotas.changed:
            return
        sums, self._unwritten = self._unwritten, {}
        day, changed, quotas.changed = quotas.day, quotas.changed, set()
        try:
            await asyncio.to_thread(
                self._write, sums, day, {account: quotas.used.get(account, 0) for account in changed}
            )
        except sqlite3.Error as error:
            self._report(error)
            for key, figures in sums.items():
                self._sum(key, figures)
            quotas.changed |= changed & quotas.used.keys()
        else:
            if self.problem:
                log.info("usage is being stored again", file=str(self._path))
            self.problem = None

    def _sum(self, key: tuple[str, str, str], figures: list[float]) -> None:
        earlier = self._unwritten.get(key)
        self._unwritten[key] = [a + b for a, b in zip(earlier, figures, strict=True)] if earlier else figures

    def _read(self, day: str) -> tuple[dict[AccountId, float], set[tuple[str, str]]]:
        self._file = UsageFile(self._path, writable=True)
        return self._file.quotas(day), {(row[1], row[2]) for row in self._file.rows(day)}

    def _write(self, sums: Sums, day: str, counts: dict[AccountId, float]) -> None:
        if self._file and (self.problem or not self._path.exists()):  # it may have been moved aside, or mended
            self._file.db.close()
            self._file = None
        self._file = self._file or UsageFile(self._path, writable=True)
        self._file.write((Row._make((*key, *figures)) for key, figures in sums.items()), day, counts)

    def _report(self, error: sqlite3.Error) -> None:
        problem = f"{self._path} cannot be used ({error}); free some space, or move the file aside"
        if problem != self.problem:
            log.error("usage is not being stored; it is kept in memory meanwhile", problem=problem)
        self.problem = problem
