"""From a request's record to its row in the history."""

from zlib import crc32

import msgspec

from sidecar.protocol.text import printable
from sidecar.proxy.record import QueueRecord, Record
from sidecar.service.usage.history import Entry
from sidecar.service.usage.recent_prompts import RecentPrompts

_KINDS = 1 << 23  # so that one takes three bytes


def entry_of(record: Record, queue: QueueRecord, clock_ahead: float, prompts: RecentPrompts) -> Entry:
    """`clock_ahead` is Unix time less the scheduler's."""
    ticket = queue.ticket
    usage = queue.usage
    request = queue.request
    runner = queue.loaded_as
    shares_with, shared_bytes = prompts.add(record.id, request.work)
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
        key_name=queue.key_name,
        user=queue.user,
        asked_priority=int(queue.asked_priority),
        kind=request.kind % _KINDS,
        body_bytes=request.size,
        prompt_bytes=request.work.prompt_bytes,
        shares_with=shares_with,
        shared_bytes=shared_bytes,
        max_tokens=request.work.max_tokens,
        has_tools=request.work.has_tools,
        streams=request.streams,
        is_pausable=queue.is_pausable,
        unloads=request.unloads,
        weights=crc32(runner.weights.encode(errors="replace")) if runner else 0,
        options=msgspec.json.encode(runner.options).decode() if runner and runner.options else None,
        output_ms=_output_ms(queue),
        wasted_ms=round(ticket.wasted_seconds * 1000),
        upstream_stops_reading=queue.upstream_stops_reading,
        ticket=queue.ticket_id,
    )


def _output_ms(queue: QueueRecord) -> int | None:
    usage = queue.usage
    runs = queue.ticket.runs
    if not usage or not runs or queue.ticket.was_continued:
        return None
    start, end = runs[-1]
    if usage.output_seconds is not None:  # the upstream's word, which may be any number
        return round(min(usage.output_seconds, end - start) * 1000)
    return round((end - queue.answered_at) * 1000) if usage.streamed and queue.answered_at is not None else None
