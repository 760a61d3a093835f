"""No fault in the work beside requests ends the service, and none of that work blocks the event loop."""

import asyncio
import gc
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from structlog.testing import capture_logs

from sidecar.config.settings import Settings
from sidecar.proxy.chores import keep_running
from sidecar.proxy.inbound import body, unix_peer
from sidecar.service import gc_tuning, reload
from sidecar.service.recorder import Recorder
from tests.support.process import until
from tests.support.virtual import virtual
from tests.support.world import World


@virtual
async def test_a_chore_that_fails_starts_again_and_its_message_stays_out_of_the_log():
    outcomes = [None, ExceptionGroup("two", [KeyError("a secret")]), OSError("a " + "secret")]

    async def chore():
        if error := outcomes.pop():
            raise error

    with capture_logs() as log:
        await keep_running(chore)
    assert [line["kind"] for line in log] == ["OSError", "KeyError"]
    assert "a secret" not in str(log)


async def test_a_reader_that_fails_on_one_record_loses_no_other_record_and_no_other_reader():
    first, last = [], []
    recorder = Recorder(lambda number: first.append(6 // number), last.append)
    for number in (1, 0, 2):
        recorder.add(number)
    with capture_logs() as log:
        recorder.flush()
    assert first == [6, 3]
    assert last == [1, 0, 2]
    assert [line["kind"] for line in log] == ["ZeroDivisionError"]


def reloader_of(path):
    proxy = SimpleNamespace(settings=Settings(), access=SimpleNamespace(is_closed=False))
    return reload.Reloader(reload.Source(path, b"{}", lambda settings: settings), proxy)


async def test_a_fault_in_the_parser_is_only_a_refused_file(tmp_path, monkeypatch):
    (tmp_path / "config").write_text("{}")
    monkeypatch.setattr(reload, "parse", Mock(side_effect=MemoryError))
    with capture_logs():
        assert "cannot be understood (MemoryError)" in await reloader_of(tmp_path / "config").reload()


class Blocking:
    """Stands in for a call that may block, and notes the threads that it was called on."""

    def __init__(self, result):
        self.result, self.threads, self.go = result, [], threading.Event()

    def __call__(self, *arguments):
        self.threads.append(threading.current_thread())
        assert self.go.wait(20)
        return self.result


async def test_the_file_is_read_off_the_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(reload, "read", read := Blocking(b"{}"))
    watching = asyncio.create_task(reloader_of(tmp_path / "config").watch())
    await until(lambda: read.threads)
    read.go.set()
    watching.cancel()
    assert threading.main_thread() not in read.threads


async def test_a_unix_users_name_is_looked_up_once_and_off_the_loop(monkeypatch):
    monkeypatch.setattr(unix_peer.pwd, "getpwuid", look_up := Blocking(SimpleNamespace(pw_name="alice")))
    names = unix_peer.UserNames()
    asked = asyncio.gather(names.of(1000), names.of(1000))
    await until(lambda: look_up.threads)
    look_up.go.set()
    assert await asked == ["alice", "alice"]
    assert len(look_up.threads) == 1


async def test_large_bodies_are_worked_on_off_the_loop_and_one_at_a_time_even_if_a_client_leaves():
    rewrite = Blocking(b"rewritten")
    bodies, large = body.Bodies(), SimpleNamespace(body=bytes(body.LARGE_BODY + 1), submission=True)
    first = asyncio.create_task(bodies.work_on(large, rewrite))
    await until(lambda: rewrite.threads)
    first.cancel()
    second = asyncio.create_task(bodies.work_on(large, rewrite))
    await asyncio.sleep(0)
    rewrite.go.set()
    assert await second == b"rewritten"
    assert rewrite.threads[0] is rewrite.threads[1] is not threading.main_thread()


@virtual
async def test_a_client_that_leaves_while_its_quota_is_claimed_has_no_wait_on_record():
    world = World(rateLimiting={"global": {"requestsPerDay": 5}})
    world.proxy.tickets._reserve_quotas = lambda reservations: asyncio.sleep(0.25)
    await asyncio.sleep(1000)
    request = world.send("alice")
    await asyncio.sleep(0.1)
    request.cancel()
    await asyncio.sleep(1)
    assert world.results[0].record.queue is None
    assert world.results[0].record.seconds == pytest.approx(0.1)


@pytest.mark.parametrize(("requests", "after", "collects"), [(0, 1, 0), (0, 31, 1), (9000, 31, 0), (9000, 3601, 1)])
def test_a_full_collection_waits_for_a_quiet_moment_but_not_for_ever(monkeypatch, requests, after, collects):
    monkeypatch.setattr(gc_tuning, "gc", collector := Mock(gc))
    monkeypatch.setattr(gc_tuning, "sys", Mock(sys))
    monkeypatch.setattr(gc_tuning, "time", SimpleNamespace(monotonic=iter([0, after, after]).__next__))
    gc_tuning.GcTuning().collect_if_due(requests)
    assert collector.collect.call_count == collects
