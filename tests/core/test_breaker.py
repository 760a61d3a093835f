from sidecar.core.breaker import FAILURES_TO_OPEN, LONGEST_COOLDOWN
from sidecar.core.scheduler import Policy, Scheduler
from sidecar.core.ticket import Reason, Report, Runner, State, Ticket


def queued(scheduler, callers, now=0.0):
    tickets = [Ticket(caller, Runner("a")) for caller in callers]
    for ticket in tickets:
        scheduler.submit(ticket, now)
    return tickets


def test_it_opens_probes_with_one_request_and_closes():
    scheduler = Scheduler(Policy(slots=4))
    for index in range(FAILURES_TO_OPEN):
        scheduler.breaker.failed(f"caller{index}", "503", 0)
    tickets = queued(scheduler, "abc")
    assert (scheduler.step(0), scheduler.breaker.state) == ([], "open")

    now = scheduler.deadline
    assert (scheduler.step(now), scheduler.breaker.state) == (tickets[:1], "half-open")
    scheduler.answered(tickets[0], now)
    assert (scheduler.step(now), scheduler.breaker.state) == (tickets[1:], "closed")


def test_one_callers_failures_never_hold_another():
    scheduler = Scheduler(Policy(slots=4))
    for _ in range(100):
        scheduler.breaker.failed("bad", "503", 0)
    queued(scheduler, ["bad"])
    assert (scheduler.step(0), scheduler.breaker.open_for_all) == ([], False)

    (innocent,) = queued(scheduler, ["good"])
    assert innocent in scheduler.step(0)


def test_an_outage_holds_in_order_backs_off_and_gives_up_after_outage_wait():
    scheduler, now, probes = Scheduler(Policy(outage_wait=60)), 0.0, []
    scheduler.breaker.unreachable("refused", now)
    tickets = queued(scheduler, "aaa")
    scheduler.step(now)
    while scheduler.tickets:
        now = scheduler.deadline
        for ticket in scheduler.step(now):
            if ticket.state is State.RUNNING:
                probes.append((now, ticket))
                scheduler.breaker.unreachable("refused", now)
                scheduler.retry(ticket, 0, now)
                scheduler.step(now)

    assert {ticket for _, ticket in probes} == {tickets[0]}
    assert probes[-1][0] - probes[-2][0] == LONGEST_COOLDOWN
    assert (now, [ticket.denial.reason for ticket in tickets]) == (60, [Reason.OUTAGE] * 3)


def test_a_slow_probe_does_not_cost_the_others_their_place():
    scheduler = Scheduler(Policy(outage_wait=60))
    scheduler.breaker.unreachable("refused", 0)
    probe, other = queued(scheduler, "ab")
    assert scheduler.step(1) == [probe]
    assert scheduler.step(600) == []

    scheduler.answered(probe, 600)
    scheduler.release(probe, 600, Report(whole=True))
    assert (scheduler.step(600), other.state) == ([other], State.RUNNING)
