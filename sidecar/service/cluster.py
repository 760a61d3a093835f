"""Keeps this sidecar's buckets and quotas in step with those of the others, and lets it go on alone when it must."""

import asyncio
import os
import secrets
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import structlog

from sidecar.core.limiter import Limiter
from sidecar.core.limits import AccountId, Limit
from sidecar.core.quotas import Count
from sidecar.core.ticket import Ticket
from sidecar.proxy.handler import Proxy
from sidecar.service.cluster_store import PAGE, TIMEOUT, Spends, Store, StoreError

log = structlog.get_logger()

ID_FILE = "cluster-id"
BATCH_SECONDS = 0.005  # news is gathered for this long, which keeps its cost low and out of the way of requests
HEARTBEAT_SECONDS = 1.0
RETRY_SECONDS = 0.5
FRESH_SECONDS = 1.0  # a spend that is older is charged only as far as the refill has not made it good


class Cluster:
    def __init__(self, proxy: Proxy, folder: Path) -> None:
        settings = proxy.settings.cluster
        assert settings.url
        self.problem: str | None = None
        self._url, self._id = settings.url, _sidecar_id(folder)
        password = os.environ[settings.password_env].strip() if settings.password_env else None
        self._store = Store(settings.url, password, self._id)
        self._gate, self._admission = proxy.gate, proxy.admission
        self._limiter, self._quotas = proxy.gate.scheduler.limiter, proxy.gate.scheduler.quotas
        self._claims: Counter[AccountId] = Counter()  # of requests that are yet to be judged
        self._write_now, self._next_write = asyncio.Event(), asyncio.Event()
        self._batch: asyncio.TimerHandle | None = None
        self._epoch, self._store_is_ahead = "", 0.0
        self._replay = Limiter()
        self._untold: set[AccountId] = set()
        self._limiter.outbox, self._quotas.outbox = {}, self._untold
        self._gate.on_step, self._admission.consult = self._look_for_news, self._consult

    def status(self) -> dict[str, Any]:
        return {"url": self._url, "id": self._id, "up": not self.problem}

    async def run(self) -> None:
        while True:
            try:
                await self._join()
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._keep_writing())
                    group.create_task(self._keep_reading())
                    group.create_task(self._keep_lease())
            except* StoreError as errors:
                if not self.problem:
                    log.warning(
                        "Valkey is away: going on with this sidecar's own counts", cause=str(errors.exceptions[0])
                    )
                self.problem = f"limits are not shared: Valkey at {self._url} is away ({errors.exceptions[0]})"
                self._next_write.set()
                self._next_write = asyncio.Event()
            finally:
                await self._store.hang_up()
            await asyncio.sleep(RETRY_SECONDS)

    async def flush(self) -> None:
        """Wait, though never for long, until Valkey has been told what is known here and has answered."""
        if not self.problem:
            self._write_now.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT):
                    await self._next_write.wait()

    async def _consult(self, ticket: Ticket) -> None:
        """Claim the ticket's share of its quotas, and learn of every claim that came before."""
        self._gate.scheduler.price(ticket)
        claim = Counter({charge.account: int(charge.amount) for charge in ticket.charges if charge.limit.rate is None})
        self._claims.update(claim)
        try:
            await self.flush()
        finally:
            self._claims -= claim
            self._untold.update(claim)

    def _look_for_news(self) -> None:
        if not self._batch and (self._limiter.outbox or self._untold):
            self._batch = asyncio.get_running_loop().call_later(BATCH_SECONDS, self._write_now.set)

    async def _join(self) -> None:
        self._limiter.age_outbox(self._gate.clock())
        self._untold.clear()
        self._untold |= self._quotas.accounts()
        epoch = self._epoch
        await self._write([])  # no spends yet: those of a write that fails are not sent again
        if epoch != self._epoch:
            self._store.rewind()
        await self._read(wait=False)
        log.info("Valkey answers: limits are shared", url=self._url, sidecar=self._id)
        self.problem = None

    async def _keep_writing(self) -> None:
        while True:
            self._write_now.clear()
            if self._batch:
                self._batch.cancel()
                self._batch = None
            outbox = self._limiter.outbox or {}
            await self._write([(account, outbox.pop(account)) for account in list(islice(outbox, PAGE))])
            self._look_for_news()
            await self._write_now.wait()

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._write_now.set()

    async def _write(self, spends: Spends) -> None:
        quotas, day, counts = self._quotas, self._quotas.day, {}
        for account in (*self._claims, *islice(self._untold, PAGE)):
            used, pending = quotas.count(account)
            counts[account] = Count(used, pending + self._claims[account])
        self._untold.difference_update(counts)
        written, self._next_write = self._next_write, asyncio.Event()
        try:
            reply = await self._store.write(spends, day, counts)
        finally:
            written.set()  # those who wait for it go on once this has returned
        self._store_is_ahead = reply.time - self._gate.clock()
        if reply.epoch != self._epoch:
            self._epoch = reply.epoch
            self._untold |= quotas.accounts()
        for (account, told), (own, elsewhere) in zip(counts.items(), reply.totals, strict=True):
            if quotas.day == day and (limit := self._limit(account, daily=True)):
                quotas.learn(account, elsewhere)
                if own > told.used:  # a crash lost the last of what was used here
                    quotas.add(account, own - told.used, limit.capacity)

    async def _keep_reading(self) -> None:
        while True:
            await self._read(wait=not self._store.is_behind)
            await asyncio.sleep(BATCH_SECONDS)

    async def _read(self, wait: bool) -> None:
        page, now = await self._store.read(wait), self._gate.clock()
        for stored_at, spends in page:
            then = stored_at - self._store_is_ahead
            for account, amount in spends:
                if not (limit := self._limit(account, daily=False)):
                    continue
                if now - then < FRESH_SECONDS:
                    self._limiter.absorb(limit, account[2], amount, now)
                else:
                    self._replay.debit(limit, account[2], amount, then)
        if self._replay.accounts and not self._store.is_behind:
            replay, self._replay = self._replay, Limiter()
            for account, replayed in replay.accounts.items():
                if (left := replayed.bucket.missing_at(now)) and (limit := self._limit(account, daily=False)):
                    self._limiter.absorb(limit, account[2], left, now)
        self._gate.step()

    def _limit(self, account: AccountId, daily: bool) -> Limit | None:
        """None if this sidecar's configuration has no such limit."""
        rule, unit, _ = account
        limits = (keyed.limit for keyed in self._admission.rules.rules.get(rule, ()))
        return next((limit for limit in limits if limit.unit == unit and (limit.rate is None) == daily), None)


def _sidecar_id(folder: Path) -> str:
    """Kept beside the stored quota counts, so that after a restart they replace those in Valkey and are not added."""
    path, made = folder / ID_FILE, secrets.token_hex(8)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if path.exists() and (stored := path.read_text(errors="replace").strip()):
            return stored
        path.write_text(f"{made}\n")
    except OSError as error:
        log.warning("the cluster id was not stored; a restart may count use twice", problem=error.strerror)
    return made
