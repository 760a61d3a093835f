"""Which requests were sent because another had ended.

A script, an agent or a person waits for an answer before asking again, so when answers are slower they ask less often.
The sign of such a client is that it keeps coming back to the same number of open requests. With a client that does not
wait, that number wanders or grows.
"""

from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from itertools import pairwise
from math import inf
from statistics import median
from typing import NamedTuple

from sidecar.replay.calls import REFUSED, Call
from sidecar.replay.grouping import grouped, percentile

SITTING_GAP = 300.0  # after such a silence, a client may behave in another way
# A pause gives by this share towards the recorded time, so that small differences do not add up over a day.
LEEWAY = 0.25
LONGEST_GAP = 30.0  # and a longer one shrinks to this, for a client that is far behind
AT_ONCE = 0.1
HEAD_START = 0.01  # a client may act on a stream's last record before the sidecar has seen its end


class Link(NamedTuple):
    call: Call
    after: Call
    gap: float

    def arrival(self, ended: float) -> float:
        """Given when the one before it has ended this time."""
        earliest = ended + min(self.gap * (1 - LEEWAY), LONGEST_GAP)
        return max(earliest, min(self.call.submitted, ended + self.gap * (1 + LEEWAY)))


class _Client:
    """Calls that may all have come from one program."""

    def __init__(self, calls: list[Call]) -> None:
        self.links: list[Link] = []  # if it waits for its answers
        self.as_finished: list[Call] = []
        self._open: list[int] = []  # for each call, how many were open once those that came with it were there
        unfinished: list[tuple[float, int]] = []
        refused: list[tuple[float, int]] = []  # in mid-burst: so quickly that the rest would seem to follow them
        unfollowed: list[Call] = []
        burst: list[int] = []
        after = None
        for index, call in enumerate(calls):
            now = call.submitted
            is_in_burst = index > 0 and now - calls[index - 1].submitted < AT_ONCE
            while refused and not is_in_burst:
                heappush(unfinished, refused.pop())
            while unfinished and unfinished[0][0] <= now + HEAD_START:
                unfollowed.append(calls[heappop(unfinished)[1]])
                self.as_finished.append(unfollowed[-1])
                is_in_burst = False
            heappush(refused if is_in_burst and call.entry.outcome in REFUSED else unfinished, (call.finished, index))
            if not is_in_burst:
                self._open += burst[-1:] * len(burst)
                burst = []
            burst.append(len(unfinished) + len(refused))
            if not is_in_burst or (unfollowed and now - unfollowed[-1].finished < AT_ONCE):
                after = unfollowed.pop() if unfollowed else None
            if after:
                self.links.append(Link(call, after, max(0.0, now - after.finished)))
        self._open += burst[-1:] * len(burst)
        self.as_finished += (calls[index] for _, index in sorted(unfinished + refused))

    @property
    def usual_peak(self) -> float:
        return percentile(sorted(self._open), 0.95)

    @property
    def keeps_to_a_number(self) -> bool:
        nearly_all = 0.75 * self.usual_peak
        return 2 * sum(number >= nearly_all for number in self._open) > len(self._open)

    @property
    def keeps_to_the_clock(self) -> bool:
        """As a timer does, whose requests are far more evenly spaced than its pauses."""
        intervals = [later.call.submitted - link.call.submitted for link, later in pairwise(self.links)]
        intervals = [interval for interval in intervals if interval >= AT_ONCE]
        return len(intervals) > 3 and _spread(intervals) < _spread(link.gap for link in self.links) / 10

    @property
    def has_conversations(self) -> bool:
        """If so, each request goes on from one answer in particular."""
        return 2 * sum(link.call.entry.shares_with == link.after.entry.id for link in self.links) > len(self.links)


class Chains:
    def __init__(self, calls: list[Call]) -> None:
        waiting = [client for client in _clients(calls) if client.keeps_to_a_number and not client.keeps_to_the_clock]
        links = [link for client in waiting for link in client.links]
        followers = {link.call for link in links}
        self.unprompted = [call for call in calls if call not in followers]  # they come at their recorded times
        self._links_after = grouped(links, lambda link: link.after)
        self._pools = [client.as_finished for client in waiting if not client.has_conversations]

    def for_one_replay(self) -> Callable[[Call], list[Link]]:
        """A function from a call that has ended to those that follow.

        A pool goes on when so many of its requests have ended, whichever those are.
        """
        orders = [iter(pool) for pool in self._pools]
        order_of = {call: order for pool, order in zip(self._pools, orders, strict=True) for call in pool}
        return lambda call: self._links_after.get(next(order_of[call]) if call in order_of else call, [])


def _clients(calls: list[Call]) -> Iterator[_Client]:
    for of_caller in grouped(calls, lambda call: call.sender).values():
        for sitting in _sittings(of_caller):
            whole = _Client(sitting)
            by_kind = grouped(sitting, lambda call: call.entry.kind).values()
            # Unlike requests that overlap are those of several programs.
            yield from map(_Client, by_kind) if len(by_kind) > 1 and whole.usual_peak > 1 else [whole]


def _sittings(calls: list[Call]) -> Iterator[list[Call]]:
    first = 0
    busy_until = inf
    for index, call in enumerate(calls):
        if call.submitted > busy_until + SITTING_GAP:
            yield calls[first:index]
            first = index
        busy_until = call.finished if index == first else max(busy_until, call.finished)
    yield calls[first:]


def _spread(values: Iterable[float]) -> float:
    ordered = sorted(values)
    middle = median(ordered)
    return percentile(sorted(abs(value - middle) for value in ordered), 0.75)
