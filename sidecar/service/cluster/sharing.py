"""Keeps this sidecar's buckets and quotas in step with those of the others, and lets it go on alone when it must."""

import asyncio
import os
import secrets
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

import structlog

from sidecar.config import settings
from sidecar.core.policy import Account
from sidecar.core.snapshot import QuotaCount
from sidecar.protocol.text import Json
from sidecar.proxy.chores import event_or_timeout, log_fault
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.cluster.store import PAGE, TIMEOUT, Spends, Store, StoreError

log = structlog.get_logger()

ID_FILE = "cluster-id"
BATCH_SECONDS = 0.005  # news is gathered for this long, which keeps its cost low and out of the way of requests
HEARTBEAT_SECONDS = 1.0
RETRY_SECONDS = 0.5
FRESH_SECONDS = 1.0  # a spend that is older is charged only as far as the refill has not made it good


class Cluster:
    def __init__(self, config: settings.Cluster, driver: SchedulerDriver, folder: Path) -> None:
        assert config.url
        self.problem: str | None = None
        self._url = config.url
        self._id = _sidecar_id(folder)
        password = os.environ[config.password_env].strip() if config.password_env else None
        self._store = Store(config.url, password, self._id)
        self._driver = driver
        self._views = driver.views
        self._untold_spends: dict[Account, float] = {}
        self._untold_quotas: set[Account] = set()
        self._reservations: Counter[Account] = Counter()  # of requests that are yet to be judged
        self._write_now = asyncio.Event()
        self._next_write = asyncio.Event()  # set when it is done
        self._epoch = ""
        self._store_is_ahead = 0.0  # of our clock

    def status(self) -> Json:
        return {"url": self._url, "id": self._id, "up": not self.problem}

    async def run(self) -> None:
        while True:
            try:
                await self._join()
                async with asyncio.TaskGroup() as group:
                    for work in (self._keep_writing, self._keep_reading, self._watch_for_news, self._keep_lease):
                        group.create_task(work())
            except* Exception as errors:
                self._go_on_alone(errors.exceptions[0])
            finally:
                await self._store.hang_up()
            await asyncio.sleep(RETRY_SECONDS)

    async def flush(self) -> None:
        """Wait, though never for long, until Valkey has been told what is known here and has answered."""
        if not self.problem:
            self._write_now.set()
            await event_or_timeout(self._next_write, TIMEOUT)

    async def reserve(self, reservations: Mapping[Account, int]) -> None:
        """Reserve a request's share of its quotas, and learn of every reservation that came before."""
        self._reservations.update(reservations)
        try:
            await self.flush()
        finally:
            self._reservations -= Counter(reservations)
            self._untold_quotas.update(reservations)

    def _go_on_alone(self, error: BaseException) -> None:
        cause = str(error) if isinstance(error, StoreError) else type(error).__name__
        if not self.problem:
            log.warning("Valkey is away: going on with this sidecar's own counts", cause=cause)
            if not isinstance(error, StoreError):
                log_fault(error)
        self.problem = f"limits are not shared: Valkey at {self._url} is away ({cause})"
        self._next_write.set()
        self._next_write = asyncio.Event()

    async def _join(self) -> None:
        self._take_news()
        self._forget_refilled_spends()
        self._untold_quotas = set(self._views.quota_accounts())
        epoch = self._epoch
        await self._write([])  # no spends yet: those of a write that fails are not sent again
        if epoch != self._epoch:
            self._store.rewind()
        await self._read(wait=False)
        log.info("Valkey answers: limits are shared", url=self._url, sidecar=self._id)
        self.problem = None

    def _take_news(self) -> None:
        self._driver.has_limit_changes.clear()
        with self._driver.tell() as (scheduler, _):
            changes = scheduler.take_limit_changes()
        for account, amount in changes.spends.items():
            self._untold_spends[account] = self._untold_spends.get(account, 0.0) + amount
        self._untold_quotas |= changes.quotas

    def _forget_refilled_spends(self) -> None:
        """While nobody could be told, the refill may have made some of them good."""
        now = self._driver.clock()
        for account, amount in list(self._untold_spends.items()):
            bucket = self._views.bucket(account, now)
            left = min(amount, bucket.capacity - bucket.level) if bucket else 0.0
            if left > 0:
                self._untold_spends[account] = left
            else:
                del self._untold_spends[account]

    async def _watch_for_news(self) -> None:
        while True:
            await self._driver.has_limit_changes.wait()
            await asyncio.sleep(BATCH_SECONDS)
            if self._driver.has_limit_changes.is_set():  # unless a write has taken it meanwhile
                self._write_now.set()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._write_now.set()

    async def _keep_writing(self) -> None:
        while True:
            self._write_now.clear()
            self._take_news()
            page = list(islice(self._untold_spends, PAGE))
            await self._write([(account, self._untold_spends.pop(account)) for account in page])
            if self._untold_spends or self._untold_quotas:
                await event_or_timeout(self._write_now, BATCH_SECONDS)
            else:
                await self._write_now.wait()

    async def _write(self, spends: Spends) -> None:
        day = self._views.quota_day()
        counts = {}
        for account in (*self._reservations, *islice(self._untold_quotas, PAGE)):
            used, pending = self._views.quota_count(account)
            counts[account] = QuotaCount(used, pending + self._reservations[account])
        self._untold_quotas.difference_update(counts)
        this_write = self._next_write
        self._next_write = asyncio.Event()
        try:
            reply = await self._store.write(spends, day, counts)
        finally:
            this_write.set()  # those who wait for it go on once this has returned
        self._store_is_ahead = reply.time - self._driver.clock()
        if reply.epoch != self._epoch:
            self._epoch = reply.epoch
            self._untold_quotas |= self._views.quota_accounts()
        with self._driver.tell() as (scheduler, _):
            if self._views.quota_day() != day:
                return
            for (account, told), (most_told, elsewhere) in zip(counts.items(), reply.totals, strict=True):
                scheduler.quota_used_elsewhere(account, elsewhere)
                if most_told > told.used:  # a crash lost the last of what was used here
                    scheduler.add_quota_use(account, most_told - told.used)

    async def _keep_reading(self) -> None:
        while True:
            await self._read(wait=not self._store.is_behind)
            await asyncio.sleep(BATCH_SECONDS)

    async def _read(self, wait: bool) -> None:
        page = await self._store.read(wait)
        with self._driver.tell() as (scheduler, now):
            for stored_at, spends in page:
                spent_at = stored_at - self._store_is_ahead
                if now - spent_at < FRESH_SECONDS:
                    scheduler.spent_elsewhere(spends, now)
                else:
                    scheduler.spent_earlier_elsewhere(spends, spent_at)
            if not self._store.is_behind:
                scheduler.caught_up(now)


def _sidecar_id(folder: Path) -> str:
    """Kept beside the stored quota counts, so that after a restart they replace those in Valkey and are not added."""
    path = folder / ID_FILE
    with suppress(OSError):
        stored = path.read_text(errors="replace").strip()
        if stored:
            return stored
    made = secrets.token_hex(8)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(f"{made}\n")
    except OSError as error:
        log.warning("the cluster id was not stored; a restart may count use twice", problem=error.strerror)
    return made
