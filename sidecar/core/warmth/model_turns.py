"""When a loaded model has to make way for another that does not fit beside it.

Ollama alone never ends a model's turn: it loads the other only once this one is idle, which may be never. We do end
it, by sending it nothing more until it has drained. That costs a load, and slots that stand empty meanwhile. So a
model that has requests waiting keeps the GPU for PAYBACK times that cost, and for longer if it has more callers than
its rival. With nothing waiting, it may still be kept for a moment for a caller who is about to come back.

    A load takes 5 s, and two batches want models that do not fit together. Each gets turns of 150 s, and so 3% of
    the time goes to loading.

A person who asks for the other model cuts in, and waits only for the requests that are running. That costs a switch
there and back, which Ollama alone would not make. So it is paid back too, with a credit of AGEING seconds of switching.
"""

from math import inf

from msgspec import Struct

from sidecar.core.estimates.costs import Costs
from sidecar.core.gpu.occupancy import Gpu
from sidecar.core.gpu.residency import Need
from sidecar.core.queue.lanes import AGEING, lane_of
from sidecar.core.queue.orders import Orders
from sidecar.core.ticket import Ticket
from sidecar.core.warmth.turns import Claim, Turns


class Stay(Struct, frozen=True):
    """A loaded model's right to stay."""

    until: float
    pauses: list[Claim] = []  # if it has nothing waiting


class ModelTurns:
    def __init__(self, orders: Orders, gpu: Gpu, costs: Costs, turns: Turns) -> None:
        self._orders = orders
        self._gpu = gpu
        self._costs = costs
        self._turns = turns
        self._paid_back_at = 0.0  # the loads for which light requests have cut in

    def start(self, ticket: Ticket, now: float) -> None:
        """Due before the GPU hears of it."""
        residency = self._gpu.residency
        theirs = ticket.entry.runner.weights
        need = residency.need(ticket.entry.runner)
        if need is Need.NOTHING:
            return
        for weights in self._orders.backlogged:
            is_in_the_way = need is Need.RELOAD if weights == theirs else residency.is_in_the_way(weights, theirs)
            waiting = self.next_without_load(weights) if is_in_the_way else None
            if waiting and _cuts_in(ticket, waiting):
                there_and_back = self.switch_seconds(weights, theirs) + self._lost_seconds(waiting, theirs)
                self._paid_back_at = max(now, self._paid_back_at) + self._turns.lengths.to_pay_back(there_and_back)
                return

    @property
    def _affordable_at(self) -> float:
        return self._paid_back_at - self._turns.lengths.to_pay_back(AGEING)

    def stay(self, weights: str, rival: Ticket, precedence: float, now: float) -> Stay | None:
        """None if the model has to make way for the rival."""
        loaded = self._gpu.residency.loaded.get(weights)
        if not loaded:
            return None
        spares = self._gpu.spares(weights)
        waiting = spares[0].ticket if spares else self.next_without_load(weights)
        if waiting and _cuts_in(rival, waiting) and precedence >= 0:
            if self._orders[weights].owes_busy_lane(waiting.request.priority):
                return Stay(inf)
            if now < self._affordable_at:
                return Stay(self._affordable_at)
        if waiting and waiting.entry.lane <= rival.entry.lane:
            length = self.length(weights, waiting, rival)
            is_far_ahead = rival.entry.runner.weights == weights and self._orders[weights].lead(waiting, rival) > length
            ends = now if is_far_ahead else loaded.since + length
            is_outranked = precedence < 0 or waiting.entry.lane == rival.entry.lane
            if not is_outranked or now < ends:
                return Stay(ends if is_outranked else inf)
        return None if waiting else self._pause(weights, loaded.since, rival, now)

    def next_without_load(self, weights: str) -> Ticket | None:
        """The most deserving ticket that the model could serve as it is loaded."""
        order = self._orders[weights]
        residency = self._gpu.residency
        head = order.head()
        if not head or residency.need(head.entry.runner) is Need.NOTHING:
            return head
        loaded = residency.loaded.get(weights)
        runners = {*order.runners(), *([loaded.runner] if loaded and loaded.runner else [])}
        tickets = (order.next_for(runner) for runner in runners if residency.need(runner) is Need.NOTHING)
        return min(filter(None, tickets), key=order.rank_of, default=None)

    def length(self, weights: str, own: Ticket, rival: Ticket) -> float:
        """Of the turn of a model that has requests waiting."""
        theirs = rival.entry.runner.weights
        least = self._turns.lengths.to_pay_back(self._lost_seconds(own, theirs))
        ratio = 1.0 if theirs == weights else self._orders[weights].weight / self._orders[theirs].weight
        max_turn = self._turns.lengths.max_turn
        length = least * max(1.0, ratio)
        return length if max_turn is None else min(length, max_turn * min(1.0, ratio))

    def switch_seconds(self, one: str, other: str) -> float:
        return max(self._costs.load_seconds(one), self._costs.load_seconds(other))

    def _lost_seconds(self, own: Ticket, theirs: str) -> float:
        """By a switch away from the ticket's model: the load, and slots that stand empty while it drains."""
        weights = own.entry.runner.weights
        draining = self._costs.estimate(own.request, weights).total * (self._gpu.slot_count(weights) - 1) / 2
        return self.switch_seconds(weights, theirs) + draining

    def _pause(self, weights: str, loaded_at: float, rival: Ticket, now: float) -> Stay | None:
        saving = self.switch_seconds(weights, rival.entry.runner.weights)
        others_waiting = max(1, len(self._orders.backlogged))
        pauses = []
        for holder in self._turns.holders(weights):
            request = holder.attempt.ticket.request
            if rival.entry.lane < lane_of(request.priority, is_light=False):
                continue
            whole_saving = saving + self._turns.prompt_saving(holder)
            began = max(loaded_at, rival.entry.at) if holder.turn_began is None else holder.turn_began
            # It holds up every model that waits, and each of those will want such a turn too.
            turn_ends = began + self._turns.lengths.by_choice(whole_saving) / others_waiting**2
            pause = self._turns.pause_for(holder, whole_saving, turn_ends, now)
            if pause:
                pauses.append(pause)
        return Stay(max(pause.until for pause in pauses), pauses) if pauses else None


def _cuts_in(rival: Ticket, waiting: Ticket) -> bool:
    """Whether only its lightness puts the rival first. What the configuration puts first is not rationed."""
    return rival.entry.is_light and not waiting.entry.is_light and rival.request.priority == waiting.request.priority
