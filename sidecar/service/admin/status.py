"""Who has the GPU, who waits and why, as JSON."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import islice

from sidecar import __version__
from sidecar.core.policy import Account
from sidecar.protocol.models import parse_model
from sidecar.protocol.text import Json
from sidecar.proxy.calendar import next_midnight
from sidecar.proxy.chores import in_slices
from sidecar.proxy.exchange import Exchange
from sidecar.proxy.handler import Proxy
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.admin.advice import advise
from sidecar.service.admin.keyless import Keyless
from sidecar.service.admin.recent_records import RecentRecords
from sidecar.service.admin.request_rows import OpenRequests, RequestRows, ms

SHARE_SECONDS = 300
ADVICE_SECONDS = 3600
HISTORY_SECONDS = 120


class Status:
    def __init__(self, driver: SchedulerDriver, proxy: Proxy, recent: RecentRecords, keyless: Keyless) -> None:
        self.rows = RequestRows(driver, proxy)
        self._clock = driver.clock
        self._views = driver.views
        self._proxy = proxy
        self._exchanges = proxy.exchanges
        self._tickets = proxy.tickets
        self._health = proxy.health
        self._recent = recent
        self._keyless = keyless
        self._began = driver.clock()
        self._depths: deque[int] = deque(maxlen=HISTORY_SECONDS)

    def tick(self) -> str:
        """Due once a second. Returns a line for `systemctl status`."""
        snapshot = self._views.snapshot(self._clock())
        self._depths.append(snapshot.waiting)
        line = f"{snapshot.running} running, {snapshot.waiting} waiting"
        paused = [selection.text for selection, _ in self._tickets.pauses]
        line += f"; paused: {', '.join(paused)}" if paused else ""
        return f"{line}; {snapshot.outage_cause}" if snapshot.outages else line

    async def overview(self, limit: int | None, is_folded: bool = False) -> Json:
        """`limit` shortens the lists that can be long. Folded, each caller's first waiting request stands for all."""
        buckets = await self._buckets(limit)
        requests = await self.rows.open()
        callers = await self.callers(requests)
        waiting = await self.rows.waiting(requests, limit, is_folded)
        quotas = await self.quotas(sorted(self._views.quota_accounts())[:limit])
        return self.summary() | {
            "callerCount": len(callers),
            "callers": callers[:limit],
            "advice": self.advice(),
            "running": list(self.rows.running(requests).values()),
            "waiting": waiting,
            "buckets": buckets,
            "quotas": quotas,
            "withoutKey": self._keyless.rows()[:limit] if self._proxy.settings.auth.reads_keys else [],
        }

    def summary(self) -> Json:
        """The part that is not about callers."""
        snapshot = self._views.snapshot(self._clock())
        models = [
            {"name": model.name, "slots": snapshot.slots_of(weights), "size": model.size, "sizeVram": model.size_vram}
            | self._resumable(parse_model(model.name).name)
            for model, weights in self._health.loaded.items()
        ]
        return {
            "version": __version__,
            "uptimeSeconds": round(self._clock() - self._began),
            "upstream": {
                "url": self._health.url,
                "answers": self._health.answers,
                "breaker": snapshot.breaker,
                "cause": snapshot.outage_cause or None,
            },
            "depth": snapshot.waiting,
            "depthHistory": list(self._depths),
            "models": models,
        }

    async def own_queue(self, asker: Exchange) -> Json:
        """What one caller may know: the totals, and its own requests."""
        own = await self.rows.open(asker.caller.id)
        waiting = await self.rows.waiting(own, None, is_folded=False)
        running = [row | {"position": 0, "estimatedWaitMs": 0} for row in self.rows.running(own).values()]
        model = parse_model(asker.http.query.get("model", "")).name or self.busiest_model()
        kind = own[max(own)].exchange.info.kind if own else 0  # that of its latest request
        snapshot = self._views.snapshot(self._clock())
        accounts = self._tickets.quotas_of(asker.caller)
        return {
            "depth": snapshot.waiting,
            "running": snapshot.running,
            "estimatedWaitMs": ms(self._tickets.forecast_for(asker, model, kind)),
            "paused": self._tickets.pauses.holds(asker.caller),
            "requests": running + waiting,
            "quotas": await self.quotas(account for account in accounts if asker.caller.rights.can_meet(account.rule)),
        }

    def _resumable(self, model: str) -> Json:
        if not self._proxy.settings.queue.preempt:
            return {"resumable": False, "resumableReason": "queue.preempt is off"}
        proof = self._proxy.proofs.of(model)
        if not proof:
            return {"resumable": None, "resumableReason": "it is tried after its first streamed answer"}
        return {"resumable": proof.without_thinking is not None, "resumableReason": proof.reason or None}

    def advice(self) -> list[str]:
        recent = self._recent.of_last(ADVICE_SECONDS)
        return advise(recent, self._proxy)

    def busiest_model(self) -> str:
        asked = Counter(
            exchange.submission.plan.model for exchange in islice(self._exchanges, 100) if exchange.submission
        )
        return asked.most_common(1)[0][0] if asked else self._recent.last_model

    async def _buckets(self, limit: int | None) -> list[Json]:
        wall_clock_is_ahead = time.time() - self._clock()
        rows = []
        async for account in in_slices(self._views.bucket_accounts()[:limit]):
            bucket = self._views.bucket(account, self._clock())
            if bucket:
                size = {"tokens": round(bucket.level, 3), "capacity": bucket.capacity}
                refill = {"refillRate": bucket.rate, "lastRefill": ms(bucket.updated + wall_clock_is_ahead)}
                rows.append(account._asdict() | size | refill | {"held": bucket.held})
        return rows

    async def quotas(self, accounts: Iterable[Account]) -> list[Json]:
        """Requests that wait count as used."""
        resets = ms(next_midnight().timestamp())
        return [
            quota.account._asdict()
            | {"limit": round(quota.capacity), "used": round(quota.taken)}
            | {"remaining": max(0, round(quota.capacity - quota.taken)), "resetsAt": resets}
            async for account in in_slices(accounts)
            if (quota := self._views.quota(account))
        ]

    async def callers(self, requests: OpenRequests) -> list[Json]:
        seconds: dict[str, float] = defaultdict(float)
        for _, record, queue in self._recent.of_last(SHARE_SECONDS):
            seconds[record.caller] += queue.ticket.gpu_seconds
            if queue.load_payer:
                seconds[queue.load_payer] += queue.ticket.load_seconds
        running = set(self._views.running())
        waiting: Counter[str] = Counter()
        async for ticket, (_, exchange, submission) in in_slices(requests.items()):
            name = exchange.caller.name
            seconds[name] += self._tickets.view(submission).gpu_seconds if ticket in running else 0.0
            waiting[name] += ticket not in running and not submission.receipt
        total = sum(seconds.values()) or 1.0
        busiest_first = sorted(seconds.items(), key=lambda item: (-item[1], -waiting[item[0]]))
        return [
            {"caller": name, "gpuSeconds": round(used, 3), "share": round(used / total, 3), "waiting": waiting[name]}
            async for name, used in in_slices(busiest_first)
        ]
