"""Ends requests that make no progress. One sweep serves them all, so a streamed chunk costs no timer."""

import asyncio
import time
from collections.abc import Iterable

from sidecar.core.ticket import State
from sidecar.protocol.routes import Kind
from sidecar.proxy.exchange import Awaiting, Exchange
from sidecar.proxy.refusal import Refusal

SWEEP = 0.25
# An answer that is not streamed is silent for all of its generation too.
UNSTREAMED_PATIENCE = 4


async def watch(exchanges: Iterable[Exchange]) -> None:
    while True:
        await asyncio.sleep(SWEEP)
        now = time.monotonic()
        for exchange in [exchange for exchange in exchanges if exchange.awaiting]:
            if exchange.ticket and exchange.ticket.is_waiting:  # a spare's silence is its wait
                exchange.seen_progress = -1
                continue
            if exchange.progress != exchange.seen_progress:
                exchange.seen_progress, exchange.seen_at = exchange.progress, now
            if refusal := _overdue(exchange, now):
                exchange.interrupts.throw(refusal)


def _overdue(exchange: Exchange, now: float) -> Refusal | None:
    settings, ticket, stalled = exchange.settings, exchange.ticket, now - exchange.seen_at
    longest_run = settings.queue.max_run
    if longest_run and ticket and ticket.state is State.RUNNING and now - (ticket.started or now) > longest_run:
        message = f"the request ran for longer than queue.maxRun ({longest_run:g} s); ask for a shorter answer"
        return Refusal(504, "ran_too_long", message, final=True)

    if exchange.awaiting is not Awaiting.UPSTREAM:
        if stalled <= settings.server.client_timeout:
            return None
        stopped = "sending its request" if exchange.awaiting is Awaiting.UPLOAD else "reading its answer"
        return Refusal(408, "client_stalled", f"the client stopped {stopped} for {stalled:.0f} s")

    patience = settings.upstream.silence_timeout
    if not patience or exchange.route.kind is Kind.MANAGES:  # a pull may be silent for as long as it takes
        return None
    if stalled <= patience * (1 if exchange.ask.streams else UNSTREAMED_PATIENCE):
        return None
    message = f"the upstream sent nothing for {stalled:.0f} s (see upstream.silenceTimeout); it may be stuck"
    return Refusal(504, "upstream_silent", message)
