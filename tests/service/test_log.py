import asyncio
import json
import os
import pty
import re
import socket
import threading

from sidecar.service import systemd
from sidecar.service.log import writer as log_writer
from sidecar.service.log.request_line import sentence
from sidecar.service.log.writer import FLOOD_LINES, LogWriter
from tests.support.process import chat, user


def event(name, level="info", **fields):
    return {"event": name, "level": level, "timestamp": 0.0, **fields}


def written(events):
    source, sink = os.pipe()
    writer, output = LogWriter(sink), []
    for one in events:
        writer.write(**one)
    with os.fdopen(source) as pipe:
        reader = threading.Thread(target=lambda: output.extend(map(json.loads, pipe)))
        reader.start()
        writer.close()
        os.close(sink)
        reader.join()
    return output


def test_a_reader_that_is_stuck_stalls_nothing_and_the_loss_is_counted(monkeypatch):
    monkeypatch.setattr(log_writer, "BACKLOG", 1000)
    lines = written(event("x" * 200) for _ in range(100_000))  # far more than a pipe holds, and nobody reads yet
    dropped = sum(line.get("count", 0) for line in lines)
    assert dropped > 0
    assert dropped + sum("count" not in line for line in lines) == 100_000


def test_a_flood_of_one_warning_is_summarised_and_hides_no_other():
    lines = written([*[event("request", "warning", outcome="queue_full")] * 500, event("rare", "warning")])
    assert [line["event"] for line in lines[FLOOD_LINES - 1 : -1]] == ["request", "rare"]
    assert lines[-1]["kind"] == "queue_full"
    assert lines[-1]["count"] == 500 - FLOOD_LINES


async def test_a_request_leaves_one_line_that_reads_well_in_colour_on_a_terminal(start, ollama):
    ollama.profile.load_seconds = 0.2
    sidecar = await start()
    await sidecar.post(chat(5), headers=user("alice"))
    line = await sidecar.logged(caller="alice")
    assert len(sidecar.lines(caller="alice")) == 1
    assert line["output_tokens"] == 5
    assert line["wait_load_ms"] >= 190

    screen, terminal = pty.openpty()
    writer = LogWriter(terminal)
    writer.write(**line | {"timestamp": 0.0, "caller": "alice\x1b[2J"})
    writer.close()
    shown = os.read(screen, 4096).decode()
    assert "\x1b[32m" in shown
    assert "\x1b[2J" not in shown
    assert "qwen3:32b /api/chat, 9+5 tokens in " in shown
    assert "(model load " in shown


def test_a_line_that_cannot_be_rendered_costs_no_other():
    lines = written([event("before"), event("odd", name_of_file="\udcff"), event("after")])
    assert [line["event"] for line in lines] == ["before", "a log line could not be written", "after"]


def test_an_entry_that_the_journal_refuses_costs_no_other(monkeypatch, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(tmp_path / "journal"))
        monkeypatch.setattr(systemd, "JOURNAL_SOCKET", journal.getsockname())
        monkeypatch.setattr(systemd, "is_journal", lambda fd: True)
        writer = LogWriter()
        writer._events.extend([event("x" * (8 << 20)), event("the next")])  # so that they are one batch
        writer.close()
        assert b"the next" in journal.recv(4096, socket.MSG_DONTWAIT)


async def test_the_log_tells_a_wait_behind_own_requests_from_one_behind_other_callers(start, ollama):
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    requests = [sidecar.send(chat(30), headers=user("alice"))]
    for waiting, name in enumerate(("alice", "bob"), 1):
        await sidecar.reaches(1, waiting - 1)
        requests.append(sidecar.send(chat(30), headers=user(name) | {"X-Request-Id": name}))
    await sidecar.reaches(1, 2)
    go.set()
    await asyncio.gather(*requests)

    alice, bob = [await sidecar.logged(id=name) for name in ("alice", "bob")]
    assert bob["wait_others_ms"] == bob["wait_ms"] >= 290
    assert alice["wait_own_requests_ms"] >= 290
    assert alice["wait_others_ms"] >= 290
    assert alice["wait_own_requests_ms"] + alice["wait_others_ms"] == alice["wait_ms"]
    assert re.search(r"waited .* \(own requests .*, other callers .*\)", sentence(alice))
    assert "normal" not in sentence(alice)
    assert "/api/chat, background, " in sentence(alice | {"priority": "background"})
    assert await sidecar.metric("sidecar_wait_cause_seconds_total", cause="own_requests") >= 0.29


async def test_a_load_is_put_down_to_the_caller_who_unloaded_the_model(start, ollama):
    ollama.profile.load_seconds = 0.5
    sidecar = await start()
    await sidecar.post(headers=user("first"))
    await sidecar.post(chat() | {"keep_alive": 0}, headers=user("bob"))
    await sidecar.post(headers=user("alice"))

    line = await sidecar.logged(caller="alice")
    assert line["unloaded_by"] == "bob"
    assert line["wait_load_ms"] >= 490
    assert line["gpu_ms"] <= line["total_ms"] - 490
    assert await sidecar.metric("sidecar_gpu_seconds_total", caller="bob") >= 0.5
    assert {row["caller"]: row["gpuSeconds"] for row in (await sidecar.status())["callers"]}["bob"] >= 0.5
