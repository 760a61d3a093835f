import json
import os
import pty
import threading

from sidecar.service import log_writer
from sidecar.service.log_writer import FLOOD_LINES, LogWriter
from tests.support.process import chat, user


def event(name, level="info", **fields):
    return {"event": name, "level": level, "timestamp": 0.0, **fields}


def written(events):
    source, sink = os.pipe()
    writer, output = LogWriter(sink), []
    for one in events:
        writer.write(one)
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
    assert (lines[-1]["kind"], lines[-1]["count"]) == ("queue_full", 500 - FLOOD_LINES)


async def test_a_request_leaves_one_line_that_reads_well_in_colour_on_a_terminal(start, ollama):
    ollama.profile.load_seconds = 0.2
    sidecar = await start()
    await sidecar.post(chat(5), headers=user("alice"))
    line = await sidecar.logged(caller="alice")
    assert (len(sidecar.lines(caller="alice")), line["output_tokens"], line["wait_load_ms"] >= 190) == (1, 5, True)

    screen, terminal = pty.openpty()
    writer = LogWriter(terminal)
    writer.write(line | {"timestamp": 0.0, "caller": "alice\x1b[2J"})
    writer.close()
    shown = os.read(screen, 4096).decode()
    assert "\x1b[32minfo" in shown and "\x1b[2J" not in shown
    assert "qwen3:32b /api/chat, 9+5 tokens in " in shown and "(model load " in shown
