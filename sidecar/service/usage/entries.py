"""From a request's record to its row in the history."""

import msgspec

from sidecar.protocol.text import printable
from sidecar.proxy.record import QueueRecord, Record
from sidecar.service.usage.history import Entry


def entry_of(record: Record, queue: QueueRecord, clock_ahead: float) -> Entry:
    """`clock_ahead` is Unix time less the scheduler's."""
    ticket = queue.ticket
    usage = queue.usage
    runs = [(round(start - record.began, 4), round(end - record.began, 4)) for start, end in ticket.runs]
    return Entry(
        id=record.id,
        arrived=record.began + clock_ahead,
        ended=record.began + clock_ahead + record.seconds,
        caller=record.caller,
        source=record.source,
        priority=queue.priority,
        route=record.route,
        model=printable(queue.model),
        status=record.status,
        outcome=str(record.outcome),
        prompt_tokens=usage.prompt_tokens if usage else 0,
        output_tokens=usage.output_tokens if usage else 0,
        gpu_seconds=ticket.gpu_seconds,
        wait_own_limit=ticket.wait.own_limit or 0,  # a whole 0 takes no room
        wait_own_requests=ticket.wait.own_requests or 0,
        wait_other_callers=ticket.wait.other_callers or 0,
        wait_upstream=ticket.wait.upstream or 0,
        wait_operator=ticket.wait.operator or 0,
        load_seconds=ticket.load_seconds or 0,
        waited_for=ticket.waited_for,
        runs=msgspec.json.encode(runs).decode(),
        interruptions=ticket.interruptions,
        evicted=ticket.evicted,
        unloaded_by=queue.load_payer,
        fallback_from=queue.fallback_from and printable(queue.fallback_from),
        fallback_url=queue.fallback_url,
    )
