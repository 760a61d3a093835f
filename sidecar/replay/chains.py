"""Which requests were sent because another had ended.

A script, an agent or a person waits for an answer before asking again, so when answers are slower they ask less often.
The sign of such a client is that it keeps coming back to the same number of open requests. With a client that does not
wait, that number wanders or grows.
"""

from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

from sidecar.replay.calls import Call
from sidecar.replay.grouping import grouped, percentile

SITTING_GAP = 300.0  # after such a silence, a client may behave in another way
LONGEST_GAP = 30.0  # a longer pause shrinks to this for a client that is behind its recorded times
AT_ONCE = 0.1
HEAD_START = 0.01  # a client may act on a stream's last record before the sidecar has seen its end


class Link(NamedTuple):
    call: Call
    after: Call
    gap: float

    def arrival(self, ended: float) -> float:
        """Given when the one before it has ended this time."""
        return ended + self.gap if self.gap <= LONGEST_GAP else max(self.call.entry.arrived, ended + LONGEST_GAP)


class _Arrival(NamedTuple):
    link: Link | None  # to the request that it follows, if its client waits
    burst: list[int]  # for each that came together with it, how many were then open


def links_of(calls: list[Call]) -> list[Link]:
    links = []
    for of_caller in grouped(calls, lambda call: call.sender).values():
        for sitting in _sittings(of_caller):
            arrivals = _arrivals(sitting)
            # Unlike requests that overlap are those of several programs.
            by_kind = grouped(sitting, lambda call: call.entry.kind).values()
            are_apart = len(by_kind) > 1 and _usual_peak(arrivals) > 1
            for of_client in map(_arrivals, by_kind) if are_apart else [arrivals]:
                chain = [arrival.link for arrival in of_client if arrival.link]
                if _keeps_to_a_number(of_client) and not _keeps_to_the_clock(chain):
                    links += chain
    return links


def _sittings(calls: list[Call]) -> Iterator[list[Call]]:
    first = 0
    busy_until = inf
    for index, call in enumerate(calls):
        if call.entry.arrived > busy_until + SITTING_GAP:
            yield calls[first:index]
            first = index
        busy_until = call.finished if index == first else max(busy_until, call.finished)
    yield calls[first:]


def _arrivals(calls: list[Call]) -> list[_Arrival]:
    arrivals: list[_Arrival] = []
    unfinished: list[tuple[float, int]] = []
    unfollowed: list[Call] = []
    for index, call in enumerate(calls):
        now = call.entry.arrived
        is_in_burst = index > 0 and now - calls[index - 1].entry.arrived < AT_ONCE
        while unfinished and unfinished[0][0] <= now + HEAD_START:
            unfollowed.append(calls[heappop(unfinished)[1]])
            is_in_burst = False
        heappush(unfinished, (call.finished, index))
        if is_in_burst and not (unfollowed and now - unfollowed[-1].finished < AT_ONCE):
            after = arrivals[-1].link.after if arrivals[-1].link else None
        else:
            after = unfollowed.pop() if unfollowed else None
        burst = arrivals[-1].burst if is_in_burst else []
        burst.append(len(unfinished))
        arrivals.append(_Arrival(Link(call, after, max(0.0, now - after.finished)) if after else None, burst))
    return arrivals


def _usual_peak(arrivals: list[_Arrival]) -> float:
    return percentile(sorted(arrival.burst[-1] for arrival in arrivals), 0.95)


def _keeps_to_a_number(arrivals: list[_Arrival]) -> bool:
    nearly_all = 0.75 * _usual_peak(arrivals)
    return 2 * sum(arrival.burst[-1] >= nearly_all for arrival in arrivals) > len(arrivals)


def _keeps_to_the_clock(chain: list[Link]) -> bool:
    """As a timer does, whose requests are more evenly spaced than its pauses."""
    intervals = [later.call.entry.arrived - link.call.entry.arrived for link, later in pairwise(chain)]
    intervals = [interval for interval in intervals if interval >= AT_ONCE]
    return len(intervals) > 3 and _spread(intervals) < _spread(link.gap for link in chain) / 10


def _spread(values: Iterable[float]) -> float:
    ordered = sorted(values)
    middle = median(ordered)
    return percentile(sorted(abs(value - middle) for value in ordered), 0.75)
