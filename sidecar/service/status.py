"""Who has the GPU, who waits and why, as JSON."""

import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from itertools import islice
from typing import Any

from sidecar import __version__
from sidecar.core.ticket import State, Ticket
from sidecar.protocol.models import parse_model
from sidecar.proxy.exchange import UNKNOWN_MODEL, Exchange, Record
from sidecar.proxy.handler import Proxy
from sidecar.service.advice import advise
from sidecar.service.lineup import WAITING, Lineup, in_slices

Json = dict[str, Any]

RECORDS_KEPT = 2000
SHARE_SECONDS = 300
ADVICE_SECONDS = 3600
HISTORY_SECONDS = 120


class Status:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._scheduler = proxy.gate.scheduler
        self._lineup = Lineup(proxy.gate)
        self._began = proxy.gate.clock()
        self._recent: deque[tuple[float, Record]] = deque(maxlen=RECORDS_KEPT)
        self._history: deque[int] = deque(maxlen=HISTORY_SECONDS)

    def add(self, record: Record) -> None:
        if record.queued:
            self._recent.append((self._proxy.gate.clock(), record))

    def tick(self) -> str:
        """Due once a second. Returns a line for `systemctl status`."""
        depth, breaker = self._scheduler.room.depth, self._scheduler.breaker
        self._history.append(depth)
        self._lineup.forget()
        line = f"{len(self._scheduler.tickets) - depth} running, {depth} waiting"
        return line if breaker.opened is None else f"{line}; {breaker.cause}"

    async def overview(self, limit: int | None) -> Json:
        """`limit` shortens the lists that can be long."""
        proxy, scheduler, breaker = self._proxy, self._scheduler, self._scheduler.breaker
        buckets = [bucket async for bucket in self._buckets(limit)]
        callers = await self._callers()
        waiting = await self._waiting(self._exchanges(), limit)
        now = proxy.gate.clock()
        return {
            "version": __version__,
            "uptimeSeconds": round(now - self._began),
            "upstream": {
                "url": proxy.upstream.url,
                "answers": proxy.catalog.answers,
                "breaker": breaker.state,
                "cause": breaker.cause or None,
            },
            "depth": scheduler.room.depth,
            "depthHistory": list(self._history),
            "models": [
                {"name": m.name, "slots": proxy.catalog.slots(m), "size": m.size, "sizeVram": m.size_vram}
                for m in proxy.catalog.loaded
            ],
            "callerCount": len(callers),
            "callers": callers[:limit],
            "advice": self._advice(now),
            "running": self._running(self._exchanges()),
            "waiting": waiting,
            "buckets": buckets,
        }

    async def own_queue(self, asker: Exchange) -> Json:
        """What one caller may know: the totals, and its own requests."""
        scheduler, own = self._scheduler, self._exchanges(asker.caller.id)
        waiting = await self._waiting(own, None)
        model = parse_model(asker.request.query.get("model", "")).name or self._busiest_model()
        imagined = self._proxy.admission.ticket_for(asker, model)
        return {
            "depth": scheduler.room.depth,
            "running": len(scheduler.tickets) - scheduler.room.depth,
            "estimatedWaitMs": _ms(scheduler.forecast(imagined, self._proxy.gate.clock())),
            "requests": [row | {"position": 0, "estimatedWaitMs": 0} for row in self._running(own)] + waiting,
        }

    def _exchanges(self, caller: str | None = None) -> dict[Ticket, Exchange]:
        return {x.ticket: x for x in self._proxy.exchanges if x.ticket and (not caller or x.ticket.caller == caller)}

    def _busiest_model(self) -> str:
        asked = Counter(exchange.model for exchange in islice(self._proxy.exchanges, 100) if exchange.ticket)
        return asked.most_common(1)[0][0] if asked else self._recent[-1][1].model if self._recent else ""

    def _running(self, exchanges: dict[Ticket, Exchange]) -> list[Json]:
        now, loading = self._proxy.gate.clock(), self._scheduler.gpu.residency.loading
        rows = []
        for ticket in [ticket for ticket in exchanges if ticket.state is State.RUNNING]:
            busy = "answering" if ticket.answered else "loading" if ticket is loading else "working"
            times = {"runningMs": _ms(now - (ticket.started or now)), "expectedMs": _ms(ticket.expected)}
            rows.append(
                _request(exchanges[ticket], ticket, now) | times | {"state": "sent ahead" if ticket.spare else busy}
            )
        return rows

    async def _waiting(self, exchanges: dict[Ticket, Exchange], limit: int | None) -> list[Json]:
        rows: list[Json] = []
        if limit != 0 and any(ticket.state in WAITING for ticket in exchanges):
            async for ticket, position, wait in self._lineup.of(exchanges):
                place = {"position": position, "estimatedWaitMs": _ms(wait), "reason": self._lineup.reason(ticket)}
                rows.append(_request(exchanges[ticket], ticket, self._proxy.gate.clock()) | place)
                if len(rows) == limit:
                    break
        return rows

    async def _buckets(self, limit: int | None) -> AsyncIterator[Json]:
        now, wall = self._proxy.gate.clock(), time.time()
        async for account in in_slices(list(self._scheduler.limiter.accounts.values())[:limit]):
            (rule, unit, key), bucket = account.id, account.bucket
            yield {
                "key": key,
                "rule": rule,
                "unit": unit,
                "tokens": round(bucket.level_at(now), 3),
                "capacity": bucket.capacity,
                "refillRate": bucket.rate,
                "lastRefill": _ms(wall - now + bucket.updated),
                "held": len(account.line),
            }

    async def _callers(self) -> list[Json]:
        now = self._proxy.gate.clock()
        self._scheduler.gpu.account(now)
        seconds: dict[str, float] = {}
        for ended, record in self._recent:
            if now - ended < SHARE_SECONDS:
                seconds[record.caller] = seconds.get(record.caller, 0.0) + record.gpu_seconds
        waiting: Counter[str] = Counter()
        async for exchange in in_slices(list(self._proxy.exchanges)):
            if ticket := exchange.ticket:
                name = exchange.caller.name
                seconds[name] = seconds.get(name, 0.0) + ticket.gpu_seconds
                waiting[name] += ticket.state in WAITING
        total = sum(seconds.values()) or 1.0
        return [
            {"caller": name, "gpuSeconds": round(used, 3), "share": round(used / total, 3), "waiting": waiting[name]}
            async for name, used in in_slices(sorted(seconds.items(), key=lambda item: (-item[1], -waiting[item[0]])))
        ]

    def _advice(self, now: float) -> list[str]:
        recent = [(ended, record) for ended, record in self._recent if now - ended < ADVICE_SECONDS]
        return advise(recent, self._proxy.admission.rules.limits, self._proxy.catalog.loaded)


def _request(exchange: Exchange, ticket: Ticket, now: float) -> Json:
    return {
        "id": exchange.id,
        "caller": exchange.caller.name,
        "model": exchange.model or UNKNOWN_MODEL,
        "route": exchange.route.name,
        "priority": ticket.priority.name.lower(),
        "waitedMs": _ms(exchange.waited(now)),
    }


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
