"""The history in the usage file: what it holds, its bounds, and the way from format 1."""

import math
import sqlite3
import statistics
import subprocess
import sys
import time
from contextlib import closing
from datetime import date, timedelta
from random import Random

import pytest

from sidecar.service.usage import events, history, totals, waits
from sidecar.service.usage.batch import Batch
from sidecar.service.usage.events import Event, Kind, Span
from sidecar.service.usage.file import UsageFile
from tests.support import history as made
from tests.support import needs
from tests.support.process import bearer, chat, command, key_entry, until, user

DAY = 86_400


def read(path, query):
    with closing(UsageFile(path, writable=False)) as file:
        return query(file.db)


def entries(path):
    return read(path, lambda db: list(history.since(db, 0)))


async def test_each_queued_request_leaves_a_row_with_no_prompt_answer_or_key(start, ollama):
    keys = f"auth: {{keys: [{key_entry('alice')}, {key_entry('batch')}]}}"
    sidecar, go = await start(f"queue: {{slots: 1, preempt: false}}\n{keys}"), ollama.block()
    began = time.time()
    first = sidecar.send(chat(20, "a private question"), headers=bearer("batch-secret"))
    await sidecar.reaches(1, 0)
    second = sidecar.send(chat(5, "a private question"), "/k/alice-secret/api/chat")
    leaver = sidecar.send(headers=bearer("batch-secret"))
    await sidecar.reaches(1, 2)
    leaver.cancel()
    go.set()
    await first
    answer = await (await second).json()
    path = sidecar.state / "usage.sqlite3"
    left, batch, alice = await until(lambda: len(found := entries(path)) == 3 and found)

    assert (left.outcome, left.stretches) == ("client_left", [])
    assert (alice.id, alice.caller, alice.output_tokens) == (second.result().headers["X-Request-Id"], "alice", 5)
    assert began < batch.arrived < alice.arrived < batch.stretches[0][1] <= alice.stretches[0][0] + 0.001 < time.time()
    assert alice.waited == pytest.approx(alice.stretches[0][0] - alice.arrived, abs=0.05)
    assert alice.waited_for == (await sidecar.logged(caller="alice"))["waited_for"] == "batch"
    by_caller = read(path, lambda db: totals.report(db, "caller", "2000-01-01"))
    assert [(total.name, total.requests, total.unserved) for total in by_caller] == [("batch", 1, 1), ("alice", 1, 0)]
    for secret in ("private", "-secret", answer["message"]["content"]):
        assert secret.encode() not in path.read_bytes()


async def test_pauses_reloads_outages_and_starts_are_recorded(start, ollama):
    sidecar = await start()

    def kinds():
        spans = read(sidecar.state / "usage.sqlite3", lambda db: events.overlapping(db, 0, math.inf))
        return [(span.kind, span.end < math.inf) for span in spans]

    await command("pause", "night*", env=sidecar.env)
    await until(lambda: (Kind.PAUSED, False) in kinds())
    await sidecar.reconfigure("queue: {slots: 1}")
    await command("resume", "--all", env=sidecar.env)
    await until(lambda: (Kind.PAUSED, True) in kinds())
    await ollama.down()
    held = sidecar.send()
    await until(lambda: (Kind.FAILING, False) in kinds())
    await ollama.up()
    await held
    expected = [(kind, True) for kind in (Kind.STARTED, Kind.PAUSED, Kind.RELOADED, Kind.FAILING)]
    await until(lambda: kinds() == expected)


def test_a_start_ends_the_pause_that_a_killed_process_left_open(tmp_path):
    made.write(tmp_path / "u", [], [Event(1, Kind.PAUSED, "a"), Event(5, Kind.STARTED), Event(6, Kind.PAUSED, "a")])
    assert read(tmp_path / "u", lambda db: events.overlapping(db, 2, 4)) == [Span(Kind.PAUSED, "a", 1, 5)]
    assert read(tmp_path / "u", lambda db: events.overlapping(db, 9, 9)) == [Span(Kind.PAUSED, "a", 6, math.inf)]


def test_the_history_is_bounded_in_size_and_the_totals_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MOST_ROWS", 100)
    written = list(made.random_entries(300, days=3))
    made.write(tmp_path / "u", written)
    assert [entry.id for entry in entries(tmp_path / "u")] == [entry.id for entry in written[-100:]]
    assert read(tmp_path / "u", lambda db: totals.overall(db, "caller", "2000-01-01")).requests == 300


def test_the_history_is_bounded_in_age_but_not_by_a_clock_that_jumps(tmp_path):
    made.write(tmp_path / "old", [made.entry(time.time() - ago * DAY) for ago in range(120, -1, -1)])
    assert len(entries(tmp_path / "old")) == history.DAYS_KEPT + 1

    made.write(tmp_path / "new", made.random_entries(50, days=5))
    with closing(UsageFile(tmp_path / "new", writable=True)) as file:
        file.write(Batch(), (date.today() + timedelta(days=5000)).isoformat(), {})
    assert len(entries(tmp_path / "new")) == 50


@pytest.mark.parametrize("seed", range(20))
def test_a_percentile_is_right_to_within_its_bin(seed):
    dice = Random(seed)
    seconds = sorted(dice.choice([0, dice.lognormvariate(1, 2)]) for _ in range(dice.randint(1, 500)))
    halves = (waits.packed(sum(map(waits.one, seconds[start::2]))) for start in (0, 1))
    median, p95 = waits.percentiles(waits.unpacked(waits.joined(*halves)), 0.5, 0.95)
    assert median == pytest.approx(statistics.median_low(seconds), rel=0.025, abs=0.01)
    assert p95 == pytest.approx(seconds[math.ceil(0.95 * len(seconds)) - 1], rel=0.025, abs=0.01)


def format_1(path, rows):
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript((needs.ROOT / "tests/service/usage-format-1.sql").read_text())
        more = (("2027-01-01", f"caller{n}", "m", 1, 0, 2, 3, 0.5, 0.0, 0.0) for n in range(rows))
        db.executemany("INSERT INTO usage VALUES (?,?,?,?,?,?,?,?,?,?)", more)


def test_a_reader_sees_totals_of_format_1_and_leaves_the_file_as_it_is(tmp_path):
    format_1(tmp_path / "u", 0)
    before = (tmp_path / "u").read_bytes()
    (total,) = read(tmp_path / "u", lambda db: totals.report(db, "caller", "2000-01-01"))
    assert (total.name, total.requests, total.gpu_seconds, total.median_wait) == ("alice", 3, 11.5, None)
    assert entries(tmp_path / "u") == []
    assert (tmp_path / "u").read_bytes() == before


MIGRATE_AND_DIE = """
import os, sys
from itertools import count
from pathlib import Path
from sidecar.service.usage.batch import Batch
from sidecar.service.usage.file import UsageFile

file, steps = UsageFile(Path(sys.argv[1]), writable=True), count()
file.db.execute("PRAGMA cache_size = 5")  # so that pages reach the file before the commit
file.db.set_trace_callback(lambda statement: next(steps) == int(sys.argv[2]) and os.kill(os.getpid(), 9))
file.write(Batch(), "2027-01-02", {})
"""


def test_a_kill_at_any_step_of_the_migration_loses_and_doubles_nothing(tmp_path):
    formats_left = []
    for step in range(100):
        format_1(path := tmp_path / str(step), 3000)
        has_finished = subprocess.run([sys.executable, "-c", MIGRATE_AND_DIE, path, str(step)]).returncode == 0
        formats_left.append(read(path, lambda db: db.execute("PRAGMA main.user_version").fetchone()[0]))
        with closing(UsageFile(path, writable=True)) as file:
            file.write(Batch(), "2027-01-02", {})
            assert len(file.rows("").fetchall()) == 3001
            assert totals.overall(file.db, "caller", "2000-01-01").requests == 3003
            assert list(file.quotas("2027-01-02").values()) == [3]
        if has_finished:
            break
    assert formats_left == sorted(formats_left)
    assert formats_left.count(1) > 8
    assert formats_left[-1] == 2


@pytest.mark.parametrize("ending", ["terminate", "kill"])
async def test_a_file_that_the_last_release_wrote_opens_with_every_row_and_todays_quota_counts(start, tmp_path, ending):
    config = "rateLimiting: {global: {requestsPerDay: 3}}"
    subprocess.run(["tar", "x"], input=needs.last_release("sidecar"), cwd=tmp_path, check=True)
    old = await start(config, env={"PYTHONPATH": str(tmp_path), "PYTHONSAFEPATH": "1"})
    for name in ("alice", "alice", "张伟"):
        await old.post(chat(5), headers=user(name))
    path = old.state / "usage.sqlite3"
    await until(lambda: read(path, lambda db: db.execute("SELECT sum(used) FROM quotas").fetchone()) == (3,))
    rows = (await command("usage", "--json", env={"STATE_DIRECTORY": str(old.state)}))[1]
    getattr(old.process, ending)()
    await old.process.wait()
    assert path.with_name("usage.sqlite3-wal").exists() == (ending == "kill")

    new = await start(config, folder=old.folder)
    await until(lambda: read(path, lambda db: db.execute("PRAGMA main.user_version").fetchone()) == (2,))
    assert (await command("usage", "--json", env=new.env))[1] == rows
    assert rows.count('"caller"') == 2
    assert [(await new.post(headers=user("alice"))).status for _ in range(2)] == [200, 429]
