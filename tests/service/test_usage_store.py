import asyncio
import sqlite3
from datetime import date
from unittest.mock import Mock

import pytest

from sidecar.core.policy import Policy
from sidecar.core.request import Usage
from sidecar.core.snapshot import TicketView, Wait
from sidecar.proxy.record import QueueRecord, Record
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service.usage import store as usage
from sidecar.service.usage.file import Row, UsageFile
from tests.support.needs import ROOT
from tests.support.process import chat, until, user

QUOTA = 'rateLimiting: {global: {requestsPerDay: 3}}\nprices: {"QWEN3:32b": {input: 1000, output: 2000}}'


def rows(path):
    return [Row(*row) for row in UsageFile(path, writable=False).rows("")]


def record(caller):
    ran = QueueRecord("m", True, TicketView(0, 0.0, Wait(), ()), Usage(True, 1, 2))
    return Record("id", caller, "", "POST", "/api/chat", 200, "ok", None, 1.0, queue=ran)


def new_store(path):
    return usage.UsageStore(path, SchedulerDriver(Policy()), lambda model: None)


async def test_usage_and_quotas_survive_kill_9(start):
    sidecar = await start(QUOTA)
    for _ in range(2):
        await sidecar.post(chat(5), headers=user("a'; DROP TABLE usage;--"))
    await until(lambda: sum(row.requests for row in rows(sidecar.state / "usage.sqlite3")) == 2)
    await sidecar.close()

    (row,) = rows(sidecar.state / "usage.sqlite3")
    assert row[:7] == (date.today().isoformat(), "a'; DROP TABLE usage;--", "qwen3:32b", 2, 0, 18, 10)
    assert row.cost == pytest.approx(0.038)
    assert row.gpu_seconds >= 0.09
    again = await start(QUOTA, folder=sidecar.folder)
    assert [(await again.post(headers=user(row.caller))).status for _ in range(2)] == [200, 429]


def garbage(path):
    path.write_bytes(b"not a database" * 1000)


def foreign(path):
    sqlite3.connect(path).execute("CREATE TABLE recipes (name)").connection.close()


def newer(path):
    UsageFile(path, writable=True).db.execute("PRAGMA user_version = 99").connection.close()


def torn(path):
    file = UsageFile(path, writable=True)
    file.write([Row("2099-01-01", f"c{n}", "m", *[1] * 7) for n in range(2000)], "2027-01-01", {})
    file.db.close()
    with path.open("r+b") as damaged:
        damaged.seek(5 * 4096)
        damaged.write(b"\xff" * 4096)


@pytest.mark.parametrize("damage", [garbage, foreign, newer, torn])
async def test_a_bad_file_is_reported_never_overwritten_and_stops_nothing(start, tmp_path, damage):
    path = tmp_path / "state/usage.sqlite3"
    path.parent.mkdir()
    damage(path)
    before = path.read_bytes()
    sidecar = await start(folder=tmp_path)
    assert (await sidecar.post()).status == 200
    assert str(path) in (await sidecar.logged("usage is not being stored"))["problem"]
    assert await sidecar.metric("sidecar_usage_store_ok") == 0

    sidecar.process.terminate()
    assert await sidecar.process.wait() == 0
    assert path.read_bytes() == before


async def test_what_a_full_disk_refused_is_written_once_there_is_room(tmp_path):
    store = new_store(tmp_path / "usage")
    await store.restore()
    store._file.db.execute("PRAGMA max_page_count = 1")  # SQLite then fails as it does on a full disk
    for index in range(1000):
        store.add(record(f"caller{index}"))
    await store.flush()
    assert "disk is full" in store.problem

    await store.flush()
    assert store.problem is None
    assert sum(row.requests for row in rows(tmp_path / "usage")) == 1000


async def test_one_off_identities_share_a_row_and_nothing_goes_uncounted(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "ROWS_A_DAY", 50)
    for run in range(2):
        store = new_store(tmp_path / "usage")
        await store.restore()
        for index in range(500):
            store.add(record(f"once{run}-{index}"))
        store.stop()
        await asyncio.wait_for(store.keep_writing(), 10)
    stored = rows(tmp_path / "usage")
    assert len(stored) == 51
    assert sum(row.requests for row in stored) == 1000


def test_old_rows_go(tmp_path):
    file = UsageFile(tmp_path / "usage", writable=True)
    file.write([Row(day, "a", "m", *[1] * 7) for day in ("2025-11-26", "2025-11-27")], "2027-01-01", {})
    assert [row.day for row in rows(tmp_path / "usage")] == ["2025-11-27"]


def test_a_file_of_format_1_opens_whole(tmp_path):
    sqlite3.connect(tmp_path / "usage").executescript(
        (ROOT / "tests/service/usage-format-1.sql").read_text()
    ).connection.close()
    file = UsageFile(tmp_path / "usage", writable=True)
    assert list(file.rows("")) == [("2027-01-02", "alice", "qwen3:32b", 3, 1, 1200, 340, 11.5, 2.25, 0.0003)]
    assert file.quotas("2027-01-02") == {("global", "requests", "caller:alice"): 3}


async def test_a_fault_of_any_kind_loses_no_usage_and_its_alarm_ends_with_its_cause(tmp_path, monkeypatch):
    store = new_store(tmp_path / "usage")
    await store.restore()
    store.add(record("alice"))
    with monkeypatch.context() as locked:
        locked.setattr(type(tmp_path), "exists", Mock(side_effect=PermissionError(13, "Permission denied")))
        await store.flush()
    assert "Permission denied" in store.problem

    await store.flush()
    assert store.problem is None
    assert [row.caller for row in rows(tmp_path / "usage")] == ["alice"]


async def test_the_alarm_ends_when_a_bad_file_is_moved_aside_though_nobody_sends_a_request(tmp_path):
    garbage(tmp_path / "usage")
    store = new_store(tmp_path / "usage")
    await store.restore()
    assert "not a database" in store.problem
    (tmp_path / "usage").rename(tmp_path / "aside")
    await store.flush()
    assert store.problem is None
