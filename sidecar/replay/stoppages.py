"""The times in which requests were held whatever the configuration said: pauses, restarts and outages."""

from typing import NamedTuple

from sidecar.proxy.pauses import EVERYBODY, Selection
from sidecar.replay.calls import Call
from sidecar.service.usage.events import Kind, Span

_OF_ONE_MODEL = "for "  # how the cause begins when the upstream is there, and one model fails


class Stoppage(NamedTuple):
    start: float
    end: float
    paused: Selection | None  # None for an outage


def stoppages_of(spans: list[Span], calls: list[Call]) -> list[Stoppage]:
    last = max(call.entry.ended for call in calls)
    lasting = [span._replace(end=min(span.end, last)) for span in spans if span.start < last]
    pauses = [Stoppage(span.start, span.end, Selection(span.name)) for span in lasting if span.kind is Kind.PAUSED]
    failures = [span for span in lasting if span.kind is Kind.FAILING and not span.name.startswith(_OF_ONE_MODEL)]
    held = [call for call in calls if call.entry.wait_operator and not any(_holds(pause, call) for pause in pauses)]
    restarts = (_restart(span.start, held) for span in lasting if span.kind is Kind.STARTED)
    return [*pauses, *filter(None, restarts), *(Stoppage(span.start, span.end, None) for span in failures)]


def _holds(pause: Stoppage, call: Call) -> bool:
    entry = call.entry
    is_meanwhile = entry.arrived <= pause.end and entry.ended >= pause.start
    names = filter(None, (entry.caller, entry.key_name))
    return is_meanwhile and pause.paused is not None and any(map(pause.paused.has_name, names))


def _restart(started: float, held: list[Call]) -> Stoppage | None:
    """Only the requests that were handed over show how long it took."""
    waits = [call.entry.wait_operator for call in held if call.entry.arrived <= started <= call.entry.ended]
    return Stoppage(started - max(waits), started, EVERYBODY) if waits else None
