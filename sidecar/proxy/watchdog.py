"""Ends requests that make no progress. One sweep serves them all, so a streamed chunk costs no timer."""

import asyncio
from collections.abc import Iterable

from sidecar.core.snapshot import State
from sidecar.protocol.routes import Kind
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.refusal import Outcome, Refusal
from sidecar.proxy.scheduler_driver import SchedulerDriver

SWEEP_SECONDS = 0.25
# An answer that is not streamed is silent for all of its generation too.
UNSTREAMED_PATIENCE = 4


class _Stall:
    """Times for how long a count of progress has stood still."""

    def __init__(self) -> None:
        self._progress: int | None = None
        self._since = 0.0

    def seconds(self, progress: int | None, now: float) -> float:
        """`progress` is None while none is expected."""
        if progress is None or progress != self._progress:
            self._progress = progress
            self._since = now
        return now - self._since


class _Stalls:
    def __init__(self) -> None:
        self.upload = _Stall()
        self.reader = _Stall()
        self.upstream = _Stall()


class Watchdog:
    def __init__(self, exchanges: Iterable[Exchange], driver: SchedulerDriver) -> None:
        self._exchanges = exchanges
        self._views = driver.views
        self._clock = driver.clock
        self._stalls: dict[Exchange, _Stalls] = {}

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._sweep(self._clock())

    def _sweep(self, now: float) -> None:
        watched = [exchange for exchange in self._exchanges if exchange.awaiting and not self._waits(exchange)]
        self._stalls = {exchange: self._stalls.get(exchange) or _Stalls() for exchange in watched}
        for exchange, stalls in self._stalls.items():
            refusal = (
                self._ran_too_long(exchange, now)
                or _client_stalled(exchange, stalls, now)
                or _upstream_silent(exchange, stalls, now)
            )
            if refusal:
                exchange.abort.throw(refusal)

    def _waits(self, exchange: Exchange) -> bool:
        """Inside the upstream, so its silence is its wait."""
        if not exchange.submission:
            return False
        ticket = exchange.submission.ticket
        return self._views.is_waiting(ticket) or self._views.awaits_other_model(ticket)

    def _ran_too_long(self, exchange: Exchange, now: float) -> Refusal | None:
        longest = exchange.settings.queue.max_run
        if not longest or not exchange.submission or self._views.state(exchange.submission.ticket) is not State.RUNNING:
            return None
        attempt = self._views.attempt(exchange.submission.ticket, now)
        if not attempt or attempt.running_seconds <= longest:
            return None
        message = f"the request ran for longer than queue.maxRun ({longest:g} s); ask for a shorter answer"
        return Refusal(504, Outcome.RAN_TOO_LONG, message, is_final=True)


def _client_stalled(exchange: Exchange, stalls: _Stalls, now: float) -> Refusal | None:
    uploaded = exchange.progress if exchange.awaiting is Awaiting.UPLOAD else None
    taken = exchange.http.writer.output_size - exchange.unsent_bytes if exchange.unsent_bytes else None
    for activity, seconds in (
        ("sending its request", stalls.upload.seconds(uploaded, now)),
        ("reading its answer", stalls.reader.seconds(taken, now)),
    ):
        if seconds > exchange.settings.server.client_timeout:
            return Refusal(408, Outcome.CLIENT_STALLED, f"the client stopped {activity} for {seconds:.0f} s")
    return None


def _upstream_silent(exchange: Exchange, stalls: _Stalls, now: float) -> Refusal | None:
    seconds = stalls.upstream.seconds(exchange.progress if exchange.awaiting is Awaiting.UPSTREAM else None, now)
    patience = exchange.settings.upstream.silence_timeout
    if not patience or exchange.route.kind is Kind.MANAGES:  # a pull may be silent for as long as it takes
        return None
    if seconds <= patience * (1 if exchange.info.streams else UNSTREAMED_PATIENCE):
        return None
    message = f"the upstream sent nothing for {seconds:.0f} s (see upstream.silenceTimeout); it may be stuck"
    return Refusal(504, Outcome.UPSTREAM_SILENT, message)
