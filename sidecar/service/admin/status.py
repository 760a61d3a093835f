"""Who has the GPU, who waits and why, as JSON."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from sidecar import __version__
from sidecar.core.policy import Account
from sidecar.core.request import TicketId
from sidecar.protocol.models import parse_model
from sidecar.protocol.text import Json
from sidecar.proxy.calendar import next_midnight
from sidecar.proxy.chores import in_slices
from sidecar.proxy.exchange import Exchange, Submission
from sidecar.proxy.handler import Proxy
from sidecar.proxy.record import UNKNOWN_MODEL
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.admin.advice import advise
from sidecar.service.admin.keyless import Keyless
from sidecar.service.admin.queue_view import QueueView
from sidecar.service.admin.recent_records import RecentRecords

SHARE_SECONDS = 300
ADVICE_SECONDS = 3600
HISTORY_SECONDS = 120


class _Open(NamedTuple):
    """A request that has a ticket."""

    unique_id: str
    exchange: Exchange
    submission: Submission


class Status:
    def __init__(self, driver: SchedulerDriver, proxy: Proxy, recent: RecentRecords, keyless: Keyless) -> None:
        self._clock = driver.clock
        self._views = driver.views
        self._proxy = proxy
        self._exchanges = proxy.exchanges
        self._tickets = proxy.tickets
        self._health = proxy.health
        self._recent = recent
        self._keyless = keyless
        self._queue_view = QueueView(driver)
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
        requests = await self._open()
        callers = await self._callers(requests)
        waiting = await self._waiting(requests, limit, is_folded)
        quotas = await self._quotas(sorted(self._views.quota_accounts())[:limit])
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
            "callerCount": len(callers),
            "callers": callers[:limit],
            "advice": self._advice(),
            "running": self._running(requests),
            "waiting": waiting,
            "buckets": buckets,
            "quotas": quotas,
            "withoutKey": self._keyless.rows()[:limit] if self._proxy.settings.auth.reads_keys else [],
        }

    async def own_queue(self, asker: Exchange) -> Json:
        """What one caller may know: the totals, and its own requests."""
        own = await self._open(asker.caller.id)
        waiting = await self._waiting(own, None, is_folded=False)
        running = [row | {"position": 0, "estimatedWaitMs": 0} for row in self._running(own)]
        model = parse_model(asker.http.query.get("model", "")).name or self._busiest_model()
        kind = own[max(own)].exchange.info.kind if own else 0  # that of its latest request
        snapshot = self._views.snapshot(self._clock())
        return {
            "depth": snapshot.waiting,
            "running": snapshot.running,
            "estimatedWaitMs": _ms(self._tickets.forecast_for(asker, model, kind)),
            "paused": self._tickets.pauses.holds(asker.caller),
            "requests": running + waiting,
            "quotas": await self._quotas(self._tickets.quotas_of(asker.caller)),
        }

    async def _open(self, caller: str | None = None) -> dict[TicketId, _Open]:
        return {
            exchange.submission.ticket: _Open(unique_id, exchange, exchange.submission)
            async for unique_id, exchange in in_slices(self._exchanges.by_unique_id().items())
            if exchange.submission and caller in (None, exchange.caller.id)
        }

    def _resumable(self, model: str) -> Json:
        if not self._proxy.settings.queue.preempt:
            return {"resumable": False, "resumableReason": "queue.preempt is off"}
        proof = self._proxy.proofs.of(model)
        if not proof:
            return {"resumable": None, "resumableReason": "it is tried after its first streamed answer"}
        return {"resumable": proof.without_thinking is not None, "resumableReason": proof.reason or None}

    def _advice(self) -> list[str]:
        recent = self._recent.of_last(ADVICE_SECONDS)
        return advise(recent, self._proxy)

    def _busiest_model(self) -> str:
        asked = Counter(
            exchange.submission.plan.model for exchange in islice(self._exchanges, 100) if exchange.submission
        )
        return asked.most_common(1)[0][0] if asked else self._recent.last_model

    def _running(self, requests: dict[TicketId, _Open]) -> list[Json]:
        rows = []
        for ticket in self._views.running():
            attempt = self._views.attempt(ticket, self._clock())
            if attempt and ticket in requests:
                times = {"runningMs": _ms(attempt.running_seconds), "expectedMs": _ms(attempt.expected_seconds)}
                server = requests[ticket].submission.plan.server
                where = {"state": attempt.phase, "server": server.url if server else None}
                rows.append(self._row(requests[ticket]) | times | where)
        return rows

    async def _waiting(self, requests: dict[TicketId, _Open], limit: int | None, is_folded: bool) -> list[Json]:
        rows: list[Json] = []
        firsts: dict[str, Json] = {}  # by caller
        if limit == 0 or not any(map(self._views.is_waiting, requests)):
            return rows
        async for ticket, position, seconds, obstacle in self._queue_view.places(requests):
            caller = requests[ticket].exchange.caller.name
            if caller in firsts:
                firsts[caller]["behind"] += 1
                continue
            if len(rows) == limit:
                continue
            reason = f"{obstacle.reason} ({obstacle.rule})" if obstacle.rule else obstacle.reason
            place = {"position": position, "estimatedWaitMs": _ms(seconds), "reason": reason}
            rows.append(self._row(requests[ticket]) | place | {"sentAhead": obstacle.is_sent_ahead})
            if is_folded:
                firsts[caller] = rows[-1]
                firsts[caller]["behind"] = 0
            elif len(rows) == limit:
                break
        return rows

    def _row(self, request: _Open) -> Json:
        ticket = self._tickets.view(request.submission)
        return {
            "id": request.unique_id,
            "caller": request.exchange.caller.name,
            "model": request.submission.plan.model or UNKNOWN_MODEL,
            "route": request.exchange.route.name,
            "priority": request.submission.request.priority.name.lower(),
            "waitedMs": _ms(ticket.wait.total),
            "interruptions": ticket.interruptions,
            "wastedMs": _ms(ticket.wasted_seconds),
        }

    async def _buckets(self, limit: int | None) -> list[Json]:
        wall_clock_is_ahead = time.time() - self._clock()
        rows = []
        async for account in in_slices(self._views.bucket_accounts()[:limit]):
            bucket = self._views.bucket(account, self._clock())
            if bucket:
                size = {"tokens": round(bucket.level, 3), "capacity": bucket.capacity}
                refill = {"refillRate": bucket.rate, "lastRefill": _ms(bucket.updated + wall_clock_is_ahead)}
                rows.append(account._asdict() | size | refill | {"held": bucket.held})
        return rows

    async def _quotas(self, accounts: Iterable[Account]) -> list[Json]:
        """Requests that wait count as used."""
        resets = _ms(next_midnight().timestamp())
        return [
            quota.account._asdict()
            | {"limit": round(quota.capacity), "used": round(quota.taken)}
            | {"remaining": max(0, round(quota.capacity - quota.taken)), "resetsAt": resets}
            async for account in in_slices(accounts)
            if (quota := self._views.quota(account))
        ]

    async def _callers(self, requests: dict[TicketId, _Open]) -> list[Json]:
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


def _ms(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1000)
