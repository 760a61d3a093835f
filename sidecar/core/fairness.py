"""The fair order: start-time fair queueing in GPU seconds (Goyal, Vin and Cheng, 1996).

Each caller has a count of the GPU seconds it has used, divided by its weight, and the lowest count goes next.
A caller that was away starts from the count of whoever is being served, so idleness earns no credit.

Lanes come before counts. Each priority has one for light callers and, after it, one for busy callers.
A lane that has been passed over for AGEING GPU seconds goes first once, so nothing starves.
"""

from collections import OrderedDict

from sidecar.core.containers import Ranking
from sidecar.core.costs import Habit, Load
from sidecar.core.rhythm import Rhythm
from sidecar.core.ticket import Priority, Runner, Ticket

AGEING = 60.0
LANES = range(2 * len(Priority))
IDLE_FLOWS = 2048
IDLE_LINES = 8


class Flow:
    """One caller at one priority."""

    __slots__ = ("came", "last_cost", "left", "lines", "present", "priority", "used", "visit_seconds", "weight")

    def __init__(self, priority: Priority) -> None:
        self.priority = priority
        self.weight = 1.0
        self.used = 0.0
        self.present = 0  # requests queued or running
        self.came = self.visit_seconds = 0.0  # since it last had nothing here
        self.left: float | None = None
        self.last_cost = 0.0
        self.lines: dict[Runner, Line] = {}


class Line:
    """A flow's requests for one runner, first come, first served."""

    __slots__ = ("flow", "habit", "joined", "lane", "load", "refills", "rhythm", "runner", "served", "tickets")

    def __init__(self, flow: Flow, runner: Runner) -> None:
        self.flow = flow
        self.runner = runner
        self.tickets: Ranking[Ticket] = Ranking()
        self.load = Load()
        self.habit = Habit()
        self.rhythm = Rhythm()
        self.lane: int | None = None  # where it is ranked, while it has tickets
        self.joined = 0
        self.served = 0  # since the last arrival
        self.refills = False  # its requests arrive as others leave, so there are more than can be seen


class FairQueue:
    def __init__(self) -> None:
        self.slack = 60.0  # how far counts may stray from the floor before that is held against them
        self.lines: dict[Line, None] = {}  # those with tickets
        self._present: dict[tuple[str, Priority], Flow] = {}
        self._absent: OrderedDict[tuple[str, Priority], Flow] = OrderedDict()
        self._floor = [0.0 for _ in Priority]
        self._lanes: list[dict[Runner, Ranking[Line]]] = [{} for _ in LANES]
        self._passed_over = [0.0 for _ in LANES]

    def line_for(self, ticket: Ticket, runner: Runner) -> Line:
        """Where the ticket belongs. This changes nothing, so it also serves a request that is only imagined."""
        key = (ticket.caller, ticket.priority)
        flow = self._present.get(key) or self._absent.get(key) or Flow(ticket.priority)
        return flow.lines.get(runner) or Line(flow, runner)

    def count_of(self, flow: Flow, resumes: bool = False) -> float:
        """The count with which the flow competes."""
        floor = self._floor[flow.priority]
        is_waiting = resumes or any(line.tickets for line in flow.lines.values())
        return max(flow.used, floor - self.slack if is_waiting else floor)

    def is_light(self, flow: Flow, now: float) -> bool:
        """Light: away for longer than it last ran, and not far over its share."""
        return (
            not flow.present
            and (flow.left is None or now - flow.left >= flow.last_cost)
            and flow.used - self._floor[flow.priority] <= self.slack
        )

    def join(self, ticket: Ticket, resumes: bool, now: float) -> None:
        """Count a ticket as present, from now until `leave`, however often it is added and removed.

        `resumes`: its caller was away only for the moment between two requests, which is not idleness.
        """
        line, key = ticket.line, (ticket.caller, ticket.priority)
        flow = self._present[key] = line.flow
        self._absent.pop(key, None)
        if line.runner not in flow.lines and len(flow.lines) >= IDLE_LINES and not flow.present:
            flow.lines.clear()
        flow.used, flow.weight = self.count_of(flow, resumes), ticket.weight
        if not flow.present:
            flow.came, flow.visit_seconds = now, 0.0
        flow.lines[line.runner] = line
        flow.present += 1
        ticket.place = line.joined
        line.joined += 1
        line.refills, line.served = line.served > 0 and flow.present > 1, 0
        line.rhythm.arrive(now)

    def leave(self, ticket: Ticket, now: float) -> None:
        line, flow = ticket.line, ticket.line.flow
        line.rhythm.leave(now)
        line.served += 1
        line.refills &= line.served <= 2
        flow.present -= 1
        flow.visit_seconds += ticket.gpu_seconds
        flow.left, flow.last_cost = now, ticket.gpu_seconds
        if not flow.present:
            key = (ticket.caller, ticket.priority)
            self._absent[key] = self._present.pop(key)
            if len(self._absent) > IDLE_FLOWS:
                self._absent.popitem(last=False)[1].lines.clear()  # they point back to it, which would keep it alive

    def add(self, ticket: Ticket) -> None:
        ticket.line.tickets.put(ticket, ticket.serial)
        ticket.line.load.add(ticket.work, 1)
        if ticket.conversation:
            ticket.conversation.waiting.put(ticket, ticket.serial)
        self._rank(ticket.line)

    def remove(self, ticket: Ticket) -> None:
        ticket.line.tickets.discard(ticket)
        ticket.line.load.add(ticket.work, -1)
        if ticket.conversation:
            ticket.conversation.waiting.discard(ticket)
        self._rank(ticket.line)

    def start(self, ticket: Ticket, in_order: bool) -> None:
        """Take a ticket out to run it, and charge the guess of its cost."""
        flow, lane = ticket.line.flow, ticket.lane
        flow.used = max(flow.used, self._floor[flow.priority] - self.slack)
        if in_order and not (ticket.light and self._lanes[lane + 1]):
            self._floor[flow.priority] = max(self._floor[flow.priority], flow.used)
        ticket.aged, self._passed_over[lane] = self.is_overdue(lane), 0.0
        self.remove(ticket)
        self.charge(flow, ticket.expected)

    def charge(self, flow: Flow, seconds: float) -> None:
        flow.used += seconds / flow.weight
        for line in flow.lines.values():
            if line.lane is not None:
                self._rank(line)

    def age(self, served: int, seconds: float) -> None:
        """Note GPU time that went to one lane while later ones waited."""
        if self.lines:
            for lane in LANES[served + 1 :]:
                self._passed_over[lane] = self._passed_over[lane] + seconds if self._lanes[lane] else 0.0

    def is_overdue(self, lane: int) -> bool:
        return self._passed_over[lane] >= AGEING

    def precedence(self, lane: int) -> float:
        """Lower goes first. Of the overdue lanes, that is the one passed over for longest."""
        return -self._passed_over[lane] if self.is_overdue(lane) else lane

    def heads(self) -> dict[Runner, Ticket]:
        """The next ticket for each runner, the most deserving first."""
        firsts = [
            (self.precedence(lane), ranking.first_rank(), ranking.first())
            for lane, rankings in enumerate(self._lanes)
            if rankings
            for ranking in rankings.values()
        ]
        firsts.sort()
        heads: dict[Runner, Ticket] = {}
        for _, _, line in firsts:
            heads.setdefault(line.runner, line.tickets.first())
        return heads

    def _rank(self, line: Line) -> None:
        head = line.tickets.first() if line.tickets else None
        lane = head.lane if head else None
        if line.lane is not None and line.lane != lane:
            rankings = self._lanes[line.lane]
            rankings[line.runner].discard(line)
            if not rankings[line.runner]:
                del rankings[line.runner]
                if not rankings:
                    self._passed_over[line.lane] = 0.0
        line.lane = lane
        if head:
            rankings = self._lanes[head.lane]
            if line.runner not in rankings:
                rankings[line.runner] = Ranking()
            rankings[line.runner].put(line, (0.0 if head.light else line.flow.used, head.serial))
            self.lines[line] = None
        else:
            self.lines.pop(line, None)
