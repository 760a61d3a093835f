"""Stored usage when a reader locks the file, at midnight, and when daylight saving time begins."""

import sqlite3
import time
from contextlib import closing
from datetime import date, datetime

import pytest
from msgspec.structs import replace

from sidecar.service.usage import totals
from tests.service.test_history import read
from tests.service.test_usage_store import new_store, record, rows
from tests.support import history as made


async def test_a_reader_that_locks_the_file_is_named_and_costs_nothing(tmp_path):
    store = new_store(tmp_path / "usage")
    await store.restore()
    with closing(sqlite3.connect(tmp_path / "usage")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM usage").fetchall()
        store.add(record("alice"))
        await store.flush()
        assert "close the program that is reading it" in store.problem
    await store.flush()
    assert store.problem is None
    assert [row.requests for row in rows(tmp_path / "usage")] == [1]


async def test_a_request_that_runs_over_midnight_counts_in_an_hour_of_the_day_that_has_it(tmp_path, monkeypatch):
    day = date.today().isoformat()
    monkeypatch.setattr(time, "time", lambda: datetime.fromisoformat(f"{day} 00:01").timestamp())
    store = new_store(tmp_path / "usage")
    await store.restore()
    plain = record("alice")
    queue = replace(plain.queue, ticket=replace(plain.queue.ticket, gpu_seconds=600.0))
    store.add(replace(plain, began=time.monotonic() - 600, seconds=600.0, queue=queue))
    await store.flush()
    assert [total.name for total in read(tmp_path / "usage", lambda db: totals.report(db, "hour", day))] == ["00:00"]


@pytest.fixture
def in_berlin(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("day", ["2026-03-29", "2026-10-25"])
def test_an_hour_is_as_busy_on_a_day_when_the_clocks_change(tmp_path, monkeypatch, in_berlin, day):
    three = datetime.fromisoformat(f"{day} 15:00").timestamp()
    made.write(tmp_path / "usage", [made.entry(three, seconds=900)])
    monkeypatch.setattr(time, "time", lambda: three + 1800)
    assert [total.busy for total in read(tmp_path / "usage", lambda db: totals.report(db, "hour", day))] == [0.5]
