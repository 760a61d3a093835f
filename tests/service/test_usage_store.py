import asyncio
import shutil
import sqlite3
import subprocess
import sys
import time
from datetime import date, timedelta
from unittest.mock import Mock

import pytest

from sidecar.core.policy import Account, Policy
from sidecar.core.request import Usage
from sidecar.core.snapshot import TicketView, Wait
from sidecar.proxy.record import QueueRecord, Record
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.service import state_folder
from sidecar.service.usage import store as usage
from sidecar.service.usage.file import Row, UsageFile
from tests.support.history import of_rows
from tests.support.needs import ROOT
from tests.support.process import chat, until, user

QUOTA = 'rateLimiting: {global: {requestsPerDay: 3}}\nprices: {"QWEN3:32b": {input: 1000, output: 2000}}'

ALICE = Account("global", "requests", "caller:alice")
DAY = 86400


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
    file.write(of_rows([Row("2099-01-01", f"c{n}", "m", *[1] * 7) for n in range(2000)]), "2027-01-01", {})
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


def test_a_day_goes_once_400_later_ones_are_stored_and_its_quota_counts_after_7(tmp_path):
    days = [(date(2027, 1, 1) + timedelta(days=n)).isoformat() for n in range(403)]
    file = UsageFile(tmp_path / "usage", writable=True)
    for day in days:
        file.write(of_rows([Row(day, "a", "m", *[1] * 7)]), day, {ALICE: 1})
    assert [row.day for row in rows(tmp_path / "usage")] == days[-401:]
    assert [day for day in days if file.quotas(day)] == days[-8:]

    file.write(of_rows([Row("1970-01-01", "a", "m", *[1] * 7)]), "1970-01-01", {})
    assert [row.day for row in rows(tmp_path / "usage")] == ["1970-01-01", *days[-401:]]


async def use(store, requests):
    for _ in range(requests):
        store.add(record("alice"))
        with store._driver.tell() as (scheduler, _):
            scheduler.add_quota_use(ALICE, 1)
    await store.flush()
    assert store.problem is None


def stored(path):
    """All requests, and today's quota count."""
    return sum(row.requests for row in rows(path)), UsageFile(path, writable=False).quotas(str(date.today())).get(ALICE)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("days", [500, 1, -1, -5000])
async def test_rows_and_todays_quota_counts_outlive_a_jump_of_the_clock(tmp_path, monkeypatch, days, restarts):
    store = new_store(tmp_path / "usage")
    await store.restore()
    await use(store, 5)
    wrong_time = time.time() + days * DAY
    with monkeypatch.context() as jumped:
        jumped.setattr(time, "time", lambda: wrong_time)
        if restarts:  # as at a boot, before the clock is set
            store = new_store(tmp_path / "usage")
            await store.restore()
        await use(store, 1)
    await store.flush()
    assert store._driver.views.quota_use() == {ALICE: 5}
    await use(store, 1)
    assert stored(tmp_path / "usage") == (7, 6)


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
@pytest.mark.parametrize("move", [shutil.move, lambda path, aside: (shutil.copy(path, aside), path.unlink())])
async def test_a_file_that_is_moved_aside_takes_all_its_rows_along(tmp_path, move, journal):
    path = tmp_path / "usage"
    UsageFile(path, writable=True).db.execute(f"PRAGMA journal_mode = {journal}").connection.close()
    store = new_store(path)
    await store.restore()
    await use(store, 5)
    move(path, tmp_path / "aside")
    await store.flush()
    assert stored(path) == (0, 5)
    await use(store, 3)
    assert stored(tmp_path / "aside") == (5, 5)
    assert stored(path) == (3, 8)


async def test_a_backup_that_is_put_in_the_files_place_is_added_to(tmp_path):
    store = new_store(tmp_path / "usage")
    await store.restore()
    await use(store, 2)
    shutil.copy(tmp_path / "usage", tmp_path / "backup")
    await use(store, 1)
    (tmp_path / "backup").rename(tmp_path / "usage")
    await use(store, 4)
    assert stored(tmp_path / "usage") == (6, 7)


def test_a_write_that_a_crash_cut_short_does_not_stop_a_reader(tmp_path):
    UsageFile(tmp_path / "usage", writable=True).write(
        of_rows([Row("2027-01-01", "a", "m", *[1] * 7)]), "2027-01-01", {}
    )
    # The change is too large for the cache, so a part of it has reached the file.
    script = "PRAGMA cache_size = 1; BEGIN; UPDATE usage SET caller = hex(zeroblob(1000000))"
    crash = f"import os, sqlite3; db = sqlite3.connect('usage'); db.executescript('{script}'); os._exit(0)"
    subprocess.run([sys.executable, "-c", crash], cwd=tmp_path, check=True)
    assert (tmp_path / "usage-journal").exists()
    assert [row.caller for row in rows(tmp_path / "usage")] == ["a"]


async def test_a_deleted_folder_is_made_again_though_nobody_sends_a_request(tmp_path):
    state = tmp_path / "state"
    store = new_store(state / "usage")
    await store.restore()
    await use(store, 2)
    shutil.rmtree(state)
    await store.flush()
    assert state.stat().st_mode & 0o777 == 0o700
    assert stored(state / "usage") == (0, 2)


def test_the_token_and_the_address_come_back_with_the_folder_but_a_token_alone_does_not(tmp_path):
    state = tmp_path / "state"
    state_folder.put_back(state, "secret", "127.0.0.1:1")
    assert state.stat().st_mode & 0o777 == 0o700
    assert (state / "admin-token").stat().st_mode & 0o777 == 0o600
    assert state_folder.admin_token(state) == "secret"
    assert (state / "address").read_text() == "127.0.0.1:1\n"

    (state / "admin-token").unlink()
    state_folder.put_back(state, "secret", "127.0.0.1:1")
    assert state_folder.admin_token(state) != "secret"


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
