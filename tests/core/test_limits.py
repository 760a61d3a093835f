"""Token buckets and daily quotas, driven through the scheduler with a clock that the test holds."""

import random

import pytest

from sidecar.core import limiter, quotas
from sidecar.core.bucket import TokenBucket
from sidecar.core.limits import Charge, Limit
from sidecar.core.scheduler import Policy, Scheduler
from sidecar.core.ticket import Reason, Report, State, Ticket, Work

SLOW = Limit("model:qwen3:32b", "requests", 2, 0.3)


class Desk:
    """Its tickets take no slot, so only limits hold them."""

    def __init__(self):
        self.scheduler, self.now = Scheduler(Policy(capacity=10**7)), 0.0

    def ask(self, *limits, key="alice", prompt_bytes=0, max_tokens=0):
        ticket = Ticket(key, None, Work(prompt_bytes, max_tokens), charges=[Charge(limit, key) for limit in limits])
        self.scheduler.submit(ticket, self.now)
        self.scheduler.step(self.now)
        return ticket

    def end(self, ticket, tokens=0):
        self.scheduler.release(ticket, self.now, None if tokens is None else Report(output_tokens=tokens))
        self.scheduler.step(self.now)

    def advance(self, until, late=0.0):
        while self.scheduler.deadline + late <= until:
            self.now = self.scheduler.deadline + late
            self.scheduler.step(self.now)
        self.now = until


@pytest.fixture
def desk():
    return Desk()


@pytest.mark.parametrize(
    ("level", "at", "expected"),
    [(0, 1, 2), (0, 100, 10), (-4, 1, -2), (3, -5, 3)],
    ids=["refills", "capped", "debt", "backwards"],
)
def test_level(level, at, expected):
    assert TokenBucket(rate=2, capacity=10, level=level, updated=0).level_at(at) == expected


def test_the_third_request_waits_for_its_token_and_delays_nobody_else(desk):
    first, second, third = (desk.ask(SLOW) for _ in range(3))
    other = desk.ask(SLOW, key="bob")

    assert [ticket.state for ticket in (first, second, third, other)] == [State.RUNNING] * 2 + [
        State.HELD,
        State.RUNNING,
    ]
    assert first.charges[0].remaining == 1
    assert third.forecast == pytest.approx(1 / 0.3)
    desk.advance(10)
    assert third.started == pytest.approx(1 / 0.3)


def test_late_timers_cost_no_rate(desk):
    tickets = [desk.ask(Limit("global", "requests", 1, 10)) for _ in range(1001)]
    desk.advance(200, late=0.03)
    assert tickets[-1].started == pytest.approx(100.03)


def test_reject_says_exactly_when_to_come_back(desk):
    strict = SLOW._replace(rejects=True)
    desk.ask(strict), desk.ask(strict)
    desk.advance(1)

    refused = desk.ask(strict)
    assert (refused.denial.reason, refused.denial.retry_after) == (Reason.RATE, pytest.approx(1 / 0.3 - 1))
    desk.advance(1 + refused.denial.retry_after + 1e-9)
    assert desk.ask(strict).state is State.RUNNING


@pytest.mark.parametrize(("speed", "least", "most"), [(1, 1000, 1000), (1.25, 490, 801)])
def test_jitter_is_forgiven_but_speeding_is_not(desk, speed, least, most):
    strict, jitter, tickets = Limit("global", "requests", 1, 2, True), random.Random(1), []
    for index in range(1000):
        desk.advance(index / 2 / speed + jitter.uniform(0, 0.1))
        tickets.append(desk.ask(strict))
    assert least <= sum(not ticket.denial for ticket in tickets) <= most


def test_four_fifths_of_the_rate_is_never_delayed(desk):
    for index in range(round(3600 * 0.24)):
        desk.advance(index / 0.24)
        assert desk.ask(SLOW).state is State.RUNNING


def test_a_request_that_never_ran_is_not_charged(desk):
    desk.end(desk.ask(SLOW), tokens=None)
    assert desk.ask(SLOW).charges[0].remaining == 1


def test_leaving_moves_up_only_those_behind(desk):
    tickets = [desk.ask(Limit("global", "requests", 1, 1)) for _ in range(5)]
    desk.end(tickets[2], tokens=None)
    desk.advance(10)
    assert [ticket.started for ticket in tickets] == [0, 1, None, 2, 3]


def test_a_new_rate_reaches_the_held_and_keeps_the_balance(desk):
    tickets = [desk.ask(Limit("global", "requests", 1, 0.1)) for _ in range(3)]
    desk.advance(5)
    desk.scheduler.configure(Policy(), [Limit("global", "requests", 100, 1)], desk.now)
    desk.scheduler.step(desk.now)
    desk.advance(60)
    assert [ticket.started for ticket in tickets] == [0, 5.5, 6.5]


def test_a_token_budget_is_settled_to_what_was_used(desk):
    budget = Limit("global", "tokens", 600, 10)
    ticket = desk.ask(budget, max_tokens=400)
    assert 150 < ticket.charges[0].remaining < 200
    desk.end(ticket, tokens=50)
    assert desk.scheduler.limiter.accounts["global", "tokens", "alice"].bucket.level == 550


def test_a_request_larger_than_the_bucket_runs_and_leaves_a_debt(desk):
    budget = Limit("global", "tokens", 600, 10)
    huge = desk.ask(budget, prompt_bytes=40_000)
    assert huge.state is State.RUNNING
    desk.end(huge, tokens=9600)

    next_one = desk.ask(budget)
    desk.advance(2000)
    assert next_one.started == pytest.approx((9000 + next_one.charges[0].amount) / 10)


def test_idle_buckets_are_forgotten_and_a_debt_is_not(desk, monkeypatch):
    monkeypatch.setattr(limiter, "MAX_BUCKETS", 100)
    budget = Limit("global", "tokens", 600, 0.001)
    desk.end(desk.ask(budget, key="debtor"), tokens=5000)
    for index in range(2000):
        desk.end(desk.ask(budget, key=f"once{index}"), tokens=500)
    assert len(desk.scheduler.limiter.accounts) <= 100
    assert desk.ask(budget, key="debtor").state is State.HELD


def test_full_buckets_go_without_any_pressure(desk):
    for index in range(1000):
        desk.advance(index * 10)
        desk.end(desk.ask(SLOW, key=f"once{index}"))
    assert len(desk.scheduler.limiter.accounts) == 1


def test_waiting_requests_count_against_a_quota(desk):
    daily = Limit("global", "requests", 3)
    tickets = [desk.ask(SLOW, daily) for _ in range(5)]
    assert [ticket.denial and ticket.denial.reason for ticket in tickets] == [None] * 3 + [Reason.QUOTA] * 2

    desk.end(tickets[2], tokens=None)
    assert not desk.ask(SLOW, daily).denial


def test_a_quota_resets_with_the_day(desk):
    daily = Limit("global", "tokens", 100)
    desk.end(desk.ask(daily), tokens=100)
    assert desk.ask(daily).denial
    desk.scheduler.quotas.turn_to("tomorrow")
    assert not desk.ask(daily).denial


def test_one_off_identities_do_not_forgive_a_spent_quota(desk, monkeypatch):
    monkeypatch.setattr(quotas, "MAX_COUNTS", 100)
    daily = Limit("global", "tokens", 1000)
    desk.end(desk.ask(daily), tokens=1000)
    for index in range(2000):
        desk.end(desk.ask(daily, key=f"once{index}"), tokens=5)
    assert len(desk.scheduler.quotas.used) == 100
    assert desk.ask(daily).denial
