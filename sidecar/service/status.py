"""Who has the GPU, who waits and why, as JSON."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterable
from itertools import islice
from typing import Any, TypeVar

from sidecar import __version__
from sidecar.core.ticket import State, Ticket
from sidecar.protocol.models import parse_model
from sidecar.proxy.exchange import UNKNOWN_MODEL, Exchange, Record
from sidecar.proxy.handler import Proxy
from sidecar.service.advice import advise

T = TypeVar("T")
Json = dict[str, Any]

RECORDS_KEPT = 2000
SHARE_SECONDS = 300
ADVICE_SECONDS = 3600
HISTORY_SECONDS = 120


class Status:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._scheduler = proxy.gate.scheduler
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
        line = f"{len(self._scheduler.tickets) - depth} running, {depth} waiting"
        return line if breaker.opened is None else f"{line}; {breaker.cause}"

    async def overview(self, limit: int | None) -> Json:
        """`limit` shortens the lists that can be long."""
        proxy, scheduler, now = self._proxy, self._scheduler, self._proxy.gate.clock()
        scheduler.gpu.account(now)
        exchanges = [(exchange, exchange.ticket) for exchange in proxy.exchanges if exchange.ticket]
        running = [self._running(x, ticket, now) for x, ticket in exchanges if ticket.state is State.RUNNING]
        breaker = scheduler.breaker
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
            "callers": self._callers(exchanges, now)[:limit],
            "advice": self._advice(now),
            "running": running,
            "waiting": await self._waiting(None, limit),
            "buckets": [bucket async for bucket in self._buckets(limit)],
        }

    async def own_queue(self, asker: Exchange) -> Json:
        """What one caller may know: the totals, and its own requests."""
        scheduler, now = self._scheduler, self._proxy.gate.clock()
        model = parse_model(asker.request.query.get("model", "")).name or self._busiest_model()
        imagined = self._proxy.admission.ticket_for(asker, model)
        running = [
            self._running(exchange, exchange.ticket, now) | {"position": 0, "estimatedWaitMs": 0}
            for exchange in self._proxy.exchanges
            if exchange.caller.id == asker.caller.id and exchange.ticket and exchange.ticket.state is State.RUNNING
        ]
        return {
            "depth": scheduler.room.depth,
            "running": len(scheduler.tickets) - scheduler.room.depth,
            "estimatedWaitMs": _ms(scheduler.forecast(imagined, now)),
            "requests": running
            + (await self._waiting(asker.caller.id, None) if asker.caller.id in scheduler.room.callers else []),
        }

    def _busiest_model(self) -> str:
        asked = Counter(exchange.model for exchange in islice(self._proxy.exchanges, 100) if exchange.ticket)
        return asked.most_common(1)[0][0] if asked else self._recent[-1][1].model if self._recent else ""

    def _running(self, exchange: Exchange, ticket: Ticket, now: float) -> Json:
        state = "sent ahead" if ticket.spare else "answering" if ticket.answered else "working"
        times = {"waitedMs": _ms(exchange.waited(now)), "runningMs": _ms(now - (ticket.started or now))}
        return _request(exchange, ticket) | times | {"state": state, "expectedMs": _ms(ticket.expected)}

    async def _waiting(self, caller: str | None, limit: int | None) -> list[Json]:
        scheduler, now = self._scheduler, self._proxy.gate.clock()
        exchanges = {exchange.ticket: exchange for exchange in self._proxy.exchanges if exchange.ticket}
        queued = [ticket for ticket in exchanges if ticket.state in (State.QUEUED, State.RESTING)]
        held = [(ticket, 0.0) for ticket in exchanges if ticket.state is State.HELD]
        lineup = await asyncio.to_thread(scheduler.forecaster.lineup, queued)
        first = scheduler.forecast(lineup[0][0], now) if lineup else 0.0
        rows: list[Json] = []
        async for position, (ticket, ahead) in _in_slices(enumerate(lineup + held, 1)):
            if len(rows) == limit:
                break
            if ticket.state not in (State.RUNNING, State.DONE) and caller in (None, ticket.caller):
                exchange = exchanges[ticket]
                paced = first + (position - 1) / (scheduler.policy.leak_rate or float("inf"))
                wait = scheduler.limiter.wait(ticket, now) if ticket.state is State.HELD else max(first + ahead, paced)
                times = {"waitedMs": _ms(exchange.waited(now)), "estimatedWaitMs": _ms(wait)}
                rows.append(_request(exchange, ticket) | times | {"position": position, "reason": self._why(ticket)})
        return rows

    def _why(self, ticket: Ticket) -> str:
        scheduler = self._scheduler
        if ticket.state is State.HELD:
            return next(f"own limit ({charge.limit.rule})" for charge in ticket.charges if not charge.paid)
        if scheduler.breaker.holds([ticket.caller]):
            return "upstream away"
        if ticket.state is State.RESTING:
            return "retry"
        runner = ticket.line.runner
        if scheduler.gpu.in_the_way(runner):
            return "another model"
        if inside := scheduler.gpu.running.get(runner):
            is_own = ticket.line.tickets.first() is not ticket or all(t.caller == ticket.caller for t in inside)
            return "own requests" if is_own else "other callers"
        return "leak rate" if scheduler.policy.leak_rate else "warm turn"

    async def _buckets(self, limit: int | None) -> AsyncIterator[Json]:
        now, wall = self._proxy.gate.clock(), time.time()
        async for account in _in_slices(list(self._scheduler.limiter.accounts.values())[:limit]):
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

    def _callers(self, exchanges: list[tuple[Exchange, Ticket]], now: float) -> list[Json]:
        seconds: dict[str, float] = {}
        for ended, record in self._recent:
            if now - ended < SHARE_SECONDS:
                seconds[record.caller] = seconds.get(record.caller, 0.0) + record.gpu_seconds
        waiting: Counter[str] = Counter()
        for exchange, ticket in exchanges:
            seconds[exchange.caller.name] = seconds.get(exchange.caller.name, 0.0) + ticket.gpu_seconds
            waiting[exchange.caller.name] += ticket.state is not State.RUNNING
        total = sum(seconds.values()) or 1.0
        return [
            {"caller": name, "gpuSeconds": round(used, 3), "share": round(used / total, 3), "waiting": waiting[name]}
            for name, used in sorted(seconds.items(), key=lambda item: (-item[1], -waiting[item[0]]))
        ]

    def _advice(self, now: float) -> list[str]:
        recent = [(ended, record) for ended, record in self._recent if now - ended < ADVICE_SECONDS]
        # Only the time in which somebody wanted the GPU counts.
        wanted, until = 0.0, 0.0
        for began, ended in sorted((ended - max(record.seconds, 0.001), ended) for ended, record in recent):
            wanted, until = wanted + max(0.0, ended - max(began, until)), max(until, ended)
        records = [record for _, record in recent]
        if any(record.outcome == "rate_limited" for record in records):
            wanted = max(wanted, recent[-1][0] - recent[0][0])
        busy = sum(record.gpu_seconds for record in records) / (wanted or 1.0)
        in_force = set(self._proxy.admission.rules.limits)
        current = [record for record in records if not record.bucket or record.bucket.limit in in_force]
        return advise(current, min(1.0, busy), self._proxy.catalog.loaded)


def _request(exchange: Exchange, ticket: Ticket) -> Json:
    return {
        "id": exchange.id,
        "caller": exchange.caller.name,
        "model": exchange.model or UNKNOWN_MODEL,
        "route": exchange.route.name,
        "priority": ticket.priority.name.lower(),
    }


def _ms(seconds: float) -> int:
    return round(seconds * 1000)


async def _in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets streams go on while a long list is worked through."""
    for index, item in enumerate(items, 1):
        yield item
        if index % 256 == 0:
            await asyncio.sleep(0)
