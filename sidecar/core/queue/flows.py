"""A caller's requests for one model, sorted by kind."""

from math import inf

from sidecar.containers.ranking import Ranking
from sidecar.core.estimates.work_sum import WorkSum
from sidecar.core.request import Request, TicketId
from sidecar.core.ticket import Entry, Ticket

MOST_KINDS = 8
READING_SECONDS = 8.0  # whoever comes back later than this may well be a person, however long the answer was
QUICK_REPLIES = 2  # that a person may send after a longer pause, and still be light
STRAIGHT_BACK = 1.0  # seconds, within which only a program follows an answer with a request


class KindQueue:
    """A flow's like requests, first come, first served."""

    __slots__ = (
        "busy_run", "count", "joined", "last_cost", "left", "numbers", "refills", "rest", "served", "waiting", "work",
    )  # fmt: skip

    def __init__(self) -> None:
        self.count = 0.0  # the seconds that it has had, of its flow's
        self.numbers: dict[Ticket, int] = {}  # for each that waits or runs, how many joined before it
        self.waiting: Ranking[Ticket] = Ranking()
        self.work = WorkSum()  # of those that wait
        self.left = -inf  # when its last request ended
        self.rest = 0.0  # what was to spare of its pauses
        self.last_cost = 0.0
        self.joined = 0
        self.busy_run = 0  # of its last requests, those in a row that were not light
        self.served = 0  # since the last arrival
        self.refills = False  # its requests arrive as others leave, so there are more than can be seen

    def join(self, ticket: Ticket) -> None:
        self.rest = max(0.0, self.spare_rest(ticket.entry.at)) if self.joined else 0.0
        self.refills = self.served > 0 and bool(self.numbers)
        self.busy_run = 0 if ticket.entry.is_light else self.busy_run + 1
        self.served = 0
        self.numbers[ticket] = self.joined
        self.joined += 1

    def leave(self, ticket: Ticket, seconds: float, now: float) -> None:
        del self.numbers[ticket]
        self.left = now
        self.last_cost = seconds
        self.served += 1
        if self.served > 2:  # more than a pool's workers would be late with their next
            self.refills = False

    def spare_rest(self, now: float) -> float:
        """Negative if a request that came now would not have let anybody read the last answer."""
        if self.numbers:
            return -inf
        spare = self.rest + now - self.left - min(self.last_cost, READING_SECONDS)
        return min(spare, QUICK_REPLIES * READING_SECONDS)


class Flow:
    """One caller at one priority, on one model."""

    __slots__ = (
        "came", "chain", "count", "guessed", "head", "kinds", "left", "light_left", "present", "priority",
        "visit_seconds", "weight",
    )  # fmt: skip

    def __init__(self, request: Request) -> None:
        self.priority = request.priority
        self.weight = request.weight
        self.count = 0.0
        self.guessed = 0.0  # seconds in its count for requests that have not ended
        self.present = 0  # requests that wait or run
        self.came = 0.0  # when it last went from none of those to one
        self.visit_seconds = 0.0  # that it has had since
        self.left = -inf  # when its last request ended
        self.chain = 0  # light requests, since it last sent one that did not come straight after an answer
        self.light_left = -inf  # when its last light request ended
        self.kinds: dict[int, KindQueue] = {}
        self.head: Ticket | None = None  # with which it is ranked, while any wait

    def queue_for(self, request: Request) -> KindQueue:
        """Where the request belongs, or would belong."""
        queue = self.kinds.get(request.kind)
        if queue:
            return queue
        is_crowded = len(self.kinds) >= MOST_KINDS and all(other.numbers for other in self.kinds.values())
        return next(reversed(self.kinds.values())) if is_crowded else KindQueue()

    def join(self, ticket: Ticket) -> KindQueue:
        queue = self.queue_for(ticket.request)
        if not queue.numbers:  # it starts level with the kinds that are here
            queue.count = min((other.count for other in self.kinds.values() if other.numbers), default=0.0)
        if not queue.joined:
            if len(self.kinds) >= MOST_KINDS:
                del self.kinds[next(kind for kind, other in self.kinds.items() if not other.numbers)]
            self.kinds[ticket.request.kind] = queue
        self.chain = self.chain + ticket.entry.is_light if self._comes_straight_back(ticket.entry.at) else 0
        queue.join(ticket)
        self.present += 1
        return queue

    def leave(self, ticket: Ticket, queue: KindQueue, seconds: float, now: float) -> None:
        queue.leave(ticket, seconds, now)
        self.present -= 1
        self.left = now
        self.visit_seconds += seconds
        if ticket.entry.is_light and ticket.request.streams:
            self.light_left = now

    def is_light(self, request: Request, now: float) -> bool:
        """Light: there is no other of its kind, and the last was a while ago."""
        is_follow_up = not request.streams and now - self.light_left < STRAIGHT_BACK  # as a title, which nobody awaits
        return not is_follow_up and self.queue_for(request).spare_rest(now) >= 0

    def is_machine(self, request: Request, now: float) -> bool:
        """Of a light request: it begins a machine's next task, or its pause was only the time that other kinds took."""
        is_chained = self.chain >= QUICK_REPLIES and self._comes_straight_back(now)
        return is_chained or self.queue_for(request).busy_run > QUICK_REPLIES

    def _comes_straight_back(self, now: float) -> bool:
        return not self.present and now - self.left < STRAIGHT_BACK

    def next_ticket(self) -> Ticket | None:
        counts = {queue.waiting.first(): queue.count for queue in self.kinds.values() if queue.waiting}
        if len(counts) < 2:
            return next(iter(counts), None)
        return min(counts, key=lambda first: order_within_flow(first.id, first.entry, first.request, counts[first]))


def order_within_flow(ticket: TicketId, entry: Entry, request: Request, kind_count: float) -> tuple[int, float, int]:
    """Lower goes first. Of a caller's light requests that is a stream, since somebody is watching it."""
    return entry.lane, (not request.streams) if entry.is_light else count_for(entry, kind_count), ticket


def count_for(entry: Entry, count: float) -> float:
    """What a ticket competes with in its lane. Lower goes first."""
    if entry.is_light:
        return 0.0 if entry.is_person else 1.0
    return -inf if entry.is_paused else count
