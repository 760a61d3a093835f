"""Histories that are written by hand, so that what a replay must give is plain arithmetic."""

from datetime import datetime
from random import Random

import pytest

from sidecar.config.load import parse
from sidecar.protocol.text import digest
from sidecar.proxy.refusal import Outcome
from sidecar.replay.driver import replay
from sidecar.replay.recording import Recording
from sidecar.service.usage.events import Kind, Span
from tests.support.history import entry
from tests.support.replays import figures

NOON = datetime(2027, 3, 1, 12).timestamp()
ONE_IN_TEN_SECONDS = "rateLimiting: {global: {rate: 0.1, burst: 1}}"


def by(caller, at, seconds=1.0, **fields):
    return entry(NOON + at, fields.pop("wait", 0.0), seconds, caller, user=caller, **fields)


def replayed(entries, config="{}", spans=()):
    return figures(Recording(entries, list(spans)), parse(config.encode()))


def test_a_script_that_waits_for_each_answer_builds_no_queue():
    dice = Random(1)
    entries = [by("script", 0)]
    for _ in range(99):
        entries.append(by("script", entries[-1].ended - NOON + 0.2, dice.uniform(0.5, 1.5)))
    assert 8 < replayed(entries, ONE_IN_TEN_SECONDS)["script"].p95_wait < 10


def test_a_timer_does_not_wait_and_so_builds_one():
    dice = Random(1)
    entries = [by("timer", 2 * number, dice.uniform(0.5, 1.5)) for number in range(100)]
    assert replayed(entries, ONE_IN_TEN_SECONDS)["timer"].median_wait == pytest.approx(49 * 8, abs=1)


def test_a_quota_begins_again_at_midnight():
    entries = [by("night", 12 * 3600 + 600 * number) for number in range(-8, 8)]
    night = replayed(entries, "rateLimiting: {global: {requestsPerDay: 5}}")["night"]
    assert (night.refused, night.outcomes) == (6, {"ok": 10, "quota_spent": 6})


def test_a_script_that_has_spent_its_quota_goes_on_the_next_day():
    dice = Random(1)
    entries = [by("night", 12 * 3600 - 500, 10)]
    for _ in range(99):
        entries.append(by("night", entries[-1].ended - NOON + 0.01, dice.uniform(5, 15)))
    assert replayed(entries, "rateLimiting: {global: {requestsPerDay: 5}}")["night"].outcomes["ok"] == 10


@pytest.mark.parametrize(
    ("config", "outcomes"),
    [
        ("queue: {maxWait: 25}", {"ok": 3, "waited_too_long": 7}),
        ("queue: {capacity: 4}", {"ok": 5, "queue_full": 5}),
        ("queue: {maxRun: 5}", {"ran_too_long": 10}),
        ("callers: [{match: batch, models: [gemma3]}]", {"forbidden": 10}),
    ],
)
def test_the_other_refusals(config, outcomes):
    entries = [by("batch", 0, 10, wait=10.0 * number, ticket=number) for number in range(10)]
    batch = replayed(entries, config)["batch"]
    assert (batch.outcomes, batch.refused) == (outcomes, 10 - outcomes.get("ok", 0))


def test_a_request_that_ran_too_long_ends_well_once_the_limit_is_lifted():
    entries = [by("writer", 0, 60.5, outcome="ran_too_long", status=504)]
    assert replayed(entries, "queue: {maxRun: 60}")["writer"].outcomes == {"ran_too_long": 1}
    assert replayed(entries)["writer"].outcomes == {"ok": 1}


def test_a_key_has_the_settings_of_its_name_and_a_limit_counts_all_its_users():
    entries = [by(name, 100 * number, key_name="webui") for number, name in enumerate("abc")]
    entries.append(by("keyless", 1000))
    config = f"""
        auth: {{keys: [{{name: webui, sha256: {digest("new")}, group: small}}]}}
        rateLimiting: {{groups: [{{name: small, requestsPerDay: 2, key: api_key}}]}}
    """
    assert [each.refused for each in replayed(entries, config).values()] == [0, 0, 1, 0]


def test_a_request_that_lowered_its_priority_keeps_it_low():
    entries = [by("first", 0, 10), by("meek", 1, 10, wait=9, asked_priority=2), by("last", 2, 10, wait=18)]
    found = replayed(entries, "queue: {preempt: false, slots: 1}")
    waits = {name: round(each.median_wait) for name, each in found.items()}
    assert waits == {"first": 0, "meek": 19, "last": 8}


def test_a_restart_holds_requests_for_as_long_as_it_did():
    handed_over = by("alice", 100, wait=20)._replace(wait_other_callers=0, wait_operator=20)
    spans = [Span(Kind.STARTED, "", NOON + 120, NOON + 120)]
    found = replayed([by("bob", 0), handed_over], spans=spans)
    assert (found["bob"].median_wait, found["alice"].median_wait) == (0, pytest.approx(20, abs=0.01))


def test_a_history_of_nothing_but_refusals_can_be_replayed():
    refused = {"status": 429, "outcome": "quota_spent", "prompt_tokens": 0, "output_tokens": 0}
    entries = [by(f"user{number}", number, 0, **refused) for number in range(3)]
    assert {each.median_wait for each in figures(Recording(entries, [])).values()} == {None}
    assert [each.outcomes for each in replayed(entries).values()] == [{"ok": 1}] * 3


def random_entry(dice, number):
    outcome = dice.choice([Outcome.OK] * 30 + list(Outcome))
    seconds = dice.choice([0, 0.001, dice.expovariate(1 / 3)])
    model = dice.choice("abc")
    fields = {
        "wait": dice.choice([0.0, dice.expovariate(1 / 5)]),
        "outcome": outcome,
        "status": 200 if outcome is Outcome.OK else dice.choice([200, 404, 499]),
        "model": f"{model}:latest",
        "weights": dice.choice([ord(model), ord(model), 0]),
        "options": dice.choice([None, None, '[["num_ctx",8192]]']),
        "load_seconds": dice.choice([0, 0, seconds / 2]),
        "route": dice.choice(["/api/chat", "/v1/messages", "/api/embed", "(unknown)"]),
        "output_tokens": dice.choice([0, 50]),
        "output_ms": dice.choice([None, 0, round(seconds * 500)]),
        "max_tokens": dice.choice([None, 0, 100]),
        "prompt_bytes": dice.choice([0, 20_000]),
        "shares_with": str(dice.randrange(number + 1)),
        "shared_bytes": dice.choice([0, 10_000]),
        "asked_priority": dice.randrange(3),
        "kind": dice.randrange(2),
        "id": str(number),
    }
    flags = ("streams", "is_pausable", "evicted", "upstream_stops_reading", "interruptions", "wasted_ms")
    fields |= {flag: dice.randrange(2) for flag in flags} | {"unloads": dice.random() < 0.1}
    if dice.random() < 0.05:
        fields |= {"fallback_from": "a:latest", "fallback_url": dice.choice([None, "http://other"])}
    return by(f"user{dice.randrange(4)}", dice.choice([dice.uniform(0, 200), 50]), seconds, **fields)


CONFIGS = (
    "{}",
    "queue: {slots: 1, maxWait: 10, maxRun: 3, leakRate: 2}",
    "queue: {capacity: 3, preempt: false}\nupstream: {outageWait: 0}",
    "rateLimiting: {global: {rate: 0.1, burst: 2, tokensPerMinute: 900, tokensPerDay: 9000}}",
    "fallbacks: [{model: a, to: b, afterWait: 2}, {model: b, to: x, url: 'http://other', afterWait: 1}]",
)


@pytest.mark.parametrize("seed", range(30))
def test_every_request_of_any_history_ends(seed):
    dice = Random(seed)
    entries = [random_entry(dice, number) for number in range(dice.choice([1, 5, 80]))]
    spans = [Span(Kind.PAUSED, "user1", NOON + 40, float("inf")), Span(Kind.FAILING, "away", NOON + 52, NOON + 130)]
    recording = Recording(entries, dice.sample(spans, dice.randrange(3)))
    for config in CONFIGS:
        endings = replay(recording, parse(config.encode()))
        assert len(endings) == len(entries)
        assert all(ending.wait is None or ending.wait >= 0 for ending in endings)
