"""Who had the GPU while others waited, so that each of those can be told whom it waited for."""

from bisect import bisect_right

from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.ticket import Ticket

MOST_CHANGES = 8192
SAMPLES = 8  # of a wait in which the GPU changed hands more often

_Working = tuple[tuple[str, str, str], ...]  # for each request with a slot: its weights, caller and caller's name


class Occupants:
    def __init__(self) -> None:
        self._times: list[float] = []
        self._working: list[_Working] = []  # from each of those times until the next

    def note(self, gpu: Gpu, now: float) -> None:
        """Due after every event, for as long as anybody waits."""
        requests = ((each.runner.weights, each.ticket.request) for each in gpu.attempts() if not each.is_spare)
        working = tuple((weights, request.caller, request.caller_name) for weights, request in requests)
        if self._working and working == self._working[-1]:
            return
        if len(self._times) >= MOST_CHANGES:  # the older half gets coarser
            del self._times[1 : MOST_CHANGES // 2 : 2], self._working[1 : MOST_CHANGES // 2 : 2]
        self._times.append(now)
        self._working.append(working)

    def forget(self) -> None:
        self._times.clear()
        self._working.clear()

    def blame(self, ticket: Ticket, began: float, now: float) -> None:
        """Add to the ticket the seconds for which each other caller was in its way, in one stretch of its wait."""
        first = max(0, bisect_right(self._times, began) - 1)
        if len(self._times) - first <= SAMPLES:
            for index in range(first, len(self._times)):
                end = self._times[index + 1] if index + 1 < len(self._times) else now
                _add(ticket, self._working[index], end - max(began, self._times[index]))
            return
        step = (now - began) / SAMPLES
        for sample in range(SAMPLES):
            index = bisect_right(self._times, began + (sample + 0.5) * step) - 1
            _add(ticket, self._working[max(0, index)], step)


def _add(ticket: Ticket, working: _Working, seconds: float) -> None:
    """Work on another model counts only while there is none on its own, beside which that one may well fit."""
    in_the_way = [each for each in working if each[0] == ticket.entry.runner.weights] or working
    for _, caller, name in in_the_way:
        if caller != ticket.request.caller and seconds > 0:
            ticket.waited_for[name] = ticket.waited_for.get(name, 0.0) + seconds / len(in_the_way)
