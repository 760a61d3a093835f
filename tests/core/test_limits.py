"""Token buckets and daily quotas, driven through the scheduler's door with a clock that the test holds."""

import random
from math import inf

import pytest

from sidecar.core.limits import quotas, rate_limits
from sidecar.core.limits.token_bucket import TokenBucket
from sidecar.core.policy import Account, Policy, Quota, RateLimit
from sidecar.core.request import Priority, Request, Runner, Target, Usage, Work
from sidecar.core.scheduler import Scheduler
from sidecar.core.snapshot import DenialReason, State

SLOW = RateLimit("model:qwen3:32b", "requests", 2, 0.3)
BUDGET = RateLimit("global", "tokens", 600, 10)


class Desk:
    """Unless they name a runner its tickets take no slot, so only limits hold them."""

    def __init__(self, *limits):
        self.scheduler = Scheduler(Policy())
        self.views = self.scheduler.views
        self.now = 0.0
        self.started = {}
        self.configure(*limits)

    def configure(self, *limits):
        self._buckets = tuple(limit for limit in limits if isinstance(limit, RateLimit))
        self._quotas = tuple(limit for limit in limits if isinstance(limit, Quota))
        policy = Policy(slots=1, capacity=10**7, rate_limits=self._buckets, quotas=self._quotas)
        self.scheduler.configure(policy, self.now)
        self.step()

    def ask(self, key="alice", prompt_bytes=0, max_tokens=0, runner=None, priority=Priority.NORMAL):
        buckets, daily = (
            tuple(Account(limit.rule, limit.unit, key) for limit in limits) for limits in (self._buckets, self._quotas)
        )
        request = Request(key, Work(prompt_bytes, max_tokens), priority=priority)
        ticket = self.scheduler.submit(request, Target(runner, buckets, daily), self.now)
        self.step()
        return ticket

    def end(self, ticket, tokens=0):
        self.scheduler.release(ticket, None if tokens is None else Usage(output_tokens=tokens), self.now)
        self.step()

    def step(self):
        step = self.scheduler.step(self.now)
        self.deadline = step.deadline
        self.started |= {ticket: self.now for ticket in step.tickets if self.views.state(ticket) is State.RUNNING}

    def advance(self, until, late=0.0):
        while self.deadline + late <= until:
            self.now = max(self.now, self.deadline + late)
            self.step()
        self.now = until

    def remaining(self, ticket):
        return self.views.ticket(ticket, self.now).buckets[0].remaining

    def reason(self, ticket):
        denial = self.views.denial(ticket)
        return denial and denial.reason


@pytest.mark.parametrize(
    ("level", "at", "expected"),
    [(0, 1, 2), (0, 100, 10), (-4, 1, -2), (3, -5, 3)],
    ids=["refills", "capped", "debt", "backwards"],
)
def test_level(level, at, expected):
    assert TokenBucket(rate=2, capacity=10, level=level, updated=0).level_at(at) == expected


def test_the_third_request_waits_for_its_token_and_delays_nobody_else():
    desk = Desk(SLOW)
    first, second, third = (desk.ask() for _ in range(3))
    other = desk.ask(key="bob")

    assert list(desk.started) == [first, second, other]
    assert desk.remaining(first) == 1
    assert desk.views.ticket(third, 0).forecast == pytest.approx(1 / 0.3)
    desk.advance(10)
    assert desk.started[third] == pytest.approx(1 / 0.3)


def test_late_timers_cost_no_rate():
    desk = Desk(RateLimit("global", "requests", 1, 10))
    tickets = [desk.ask() for _ in range(1001)]
    desk.advance(200, late=0.03)
    assert desk.started[tickets[-1]] == pytest.approx(100.03)


def test_reject_says_exactly_when_to_come_back():
    desk = Desk(SLOW._replace(rejects=True))
    desk.ask(), desk.ask()
    desk.advance(1)

    denial = desk.views.denial(desk.ask())
    assert denial.reason is DenialReason.RATE
    assert denial.retry_after == pytest.approx(1 / 0.3 - 1)
    desk.advance(1 + denial.retry_after + 1e-9)
    assert desk.ask() in desk.started


@pytest.mark.parametrize(("speed", "least", "most"), [(1, 1000, 1000), (1.25, 490, 801)])
def test_jitter_is_forgiven_but_speeding_is_not(speed, least, most):
    desk, jitter, tickets = Desk(RateLimit("global", "requests", 1, 2, rejects=True)), random.Random(1), []
    for index in range(1000):
        desk.advance(index / 2 / speed + jitter.uniform(0, 0.1))
        tickets.append(desk.ask())
    assert least <= sum(not desk.reason(ticket) for ticket in tickets) <= most


def test_four_fifths_of_the_rate_is_never_delayed():
    desk = Desk(SLOW)
    for index in range(round(3600 * 0.24)):
        desk.advance(index / 0.24)
        assert desk.ask() in desk.started


def test_a_request_that_never_ran_is_not_charged():
    desk = Desk(SLOW)
    desk.end(desk.ask(), tokens=None)
    assert desk.remaining(desk.ask()) == 1


def test_leaving_moves_up_only_those_behind():
    desk = Desk(RateLimit("global", "requests", 1, 1))
    tickets = [desk.ask() for _ in range(5)]
    desk.end(tickets[2], tokens=None)
    desk.advance(10)
    assert [desk.started.get(ticket) for ticket in tickets] == [0, 1, None, 2, 3]


def test_a_new_rate_reaches_the_held_and_keeps_the_balance():
    desk = Desk(RateLimit("global", "requests", 1, 0.1))
    tickets = [desk.ask() for _ in range(3)]
    desk.advance(5)
    desk.configure(RateLimit("global", "requests", 100, 1))
    desk.advance(60)
    assert [desk.started[ticket] for ticket in tickets] == [0, 5.5, 6.5]


def test_a_request_that_outlives_its_bucket_and_a_reload_does_not_bring_the_old_limit_back():
    desk = Desk(BUDGET)
    long = desk.ask(max_tokens=100)
    desk.advance(100)
    desk.ask(key="bob")
    assert [account.key for account in desk.views.bucket_accounts()] == ["bob"]

    desk.configure(RateLimit("global", "tokens", 60_000, 1000))
    desk.end(long, tokens=2500)
    assert desk.ask() in desk.started


@pytest.mark.parametrize("new_quotas", [[Quota("global", "tokens", 10_000)], []], ids=["raised", "removed"])
def test_a_queued_request_is_judged_by_the_quota_in_force(new_quotas):
    desk = Desk(Quota("global", "tokens", 100))
    first, second = (desk.ask(runner=Runner("a")) for _ in range(2))
    desk.configure(*new_quotas)
    desk.end(first, tokens=500)
    assert second in desk.started


def test_a_token_budget_is_settled_to_what_was_used():
    desk = Desk(BUDGET)
    ticket = desk.ask(max_tokens=400)
    assert 150 < desk.remaining(ticket) < 200
    desk.end(ticket, tokens=50)
    assert desk.views.bucket_levels(0) == {("global", "tokens", "alice"): 550}


def test_a_request_larger_than_the_bucket_runs_and_leaves_a_debt():
    desk = Desk(BUDGET)
    huge = desk.ask(prompt_bytes=40_000)
    assert huge in desk.started
    desk.end(huge, tokens=9600)

    next_one = desk.ask()
    guess = desk.views.prompt_tokens(next_one)
    desk.advance(2000)
    assert desk.started[next_one] == pytest.approx((9000 + guess) / 10)


def test_thousands_in_debt_cost_no_work_while_they_wait_and_little_in_any_one_step(monkeypatch):
    desk = Desk(RateLimit("global", "tokens", 60_000, 1000))
    tickets = [desk.ask(runner=Runner("a")) for _ in range(3000)]
    moves, move = [], desk.scheduler._lifecycle.move
    monkeypatch.setattr(desk.scheduler._lifecycle, "move", lambda *step: (moves.append(desk.now), move(*step)))

    desk.end(tickets[0], tokens=200_000)
    assert len(moves) <= 200
    desk.advance(1)
    moves.clear()
    for ticket in tickets[1:4]:
        while ticket not in desk.started:
            desk.advance(desk.now + 1)
        desk.end(ticket, tokens=200_000)
    assert desk.now > 500
    assert len(moves) < 20


def test_a_refund_ends_a_debt_early_and_the_debtors_keep_their_order():
    desk = Desk(BUDGET)
    tickets = [desk.ask(runner=Runner("a")) for _ in range(5)]
    desk.end(tickets[0], tokens=100_000)
    desk.scheduler.spent_elsewhere([(Account("global", "tokens", "alice"), -100_000)], 0)
    desk.advance(1)
    for ticket in tickets[1:]:
        assert ticket in desk.started
        desk.end(ticket)
    assert desk.deadline == inf


def test_idle_buckets_are_forgotten_and_a_debt_is_not(monkeypatch):
    monkeypatch.setattr(rate_limits, "MAX_BUCKETS", 100)
    desk = Desk(BUDGET._replace(rate=0.001))
    desk.end(desk.ask(key="debtor"), tokens=5000)
    for index in range(2000):
        desk.end(desk.ask(key=f"once{index}"), tokens=500)
    assert len(desk.views.bucket_accounts()) <= 100
    assert desk.views.state(desk.ask(key="debtor")) is State.HELD


def test_full_buckets_go_without_any_pressure():
    desk = Desk(SLOW)
    for index in range(1000):
        desk.advance(index * 10)
        desk.end(desk.ask(key=f"once{index}"))
    assert len(desk.views.bucket_accounts()) == 1


def test_waiting_requests_count_against_a_quota():
    desk = Desk(SLOW, Quota("global", "requests", 3))
    tickets = [desk.ask() for _ in range(5)]
    assert [desk.reason(ticket) for ticket in tickets] == [None] * 3 + [DenialReason.QUOTA] * 2

    desk.end(tickets[2], tokens=None)
    assert desk.reason(desk.ask()) is None


def test_a_quota_resets_with_the_day():
    desk = Desk(Quota("global", "tokens", 100))
    desk.end(desk.ask(), tokens=100)
    assert desk.reason(desk.ask()) is DenialReason.QUOTA
    desk.scheduler.begin_day("tomorrow")
    assert desk.reason(desk.ask()) is None


def test_one_off_identities_do_not_forgive_a_spent_quota(monkeypatch):
    monkeypatch.setattr(quotas, "MAX_COUNTS", 100)
    desk = Desk(Quota("global", "tokens", 1000))
    desk.end(desk.ask(), tokens=1000)
    for index in range(2000):
        desk.end(desk.ask(key=f"once{index}"), tokens=5)
    assert len(desk.views.quota_use()) <= 100
    assert desk.reason(desk.ask()) is DenialReason.QUOTA


def test_a_paid_debt_holds_no_request_behind_one_of_a_lower_priority():
    desk = Desk(BUDGET)
    first = desk.ask(runner=Runner("a"))
    background = [desk.ask(runner=Runner("a"), priority=Priority.BACKGROUND) for _ in range(3)]
    normal = desk.ask(runner=Runner("a"))
    desk.end(first, tokens=1000)
    desk.advance(100)
    assert normal in desk.started
    assert desk.started.keys().isdisjoint(background)
