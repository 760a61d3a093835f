import asyncio
import json
import sqlite3
import time
from contextlib import closing
from pathlib import Path

from rich.cells import cell_len

from sidecar.service.usage.events import Event, Kind
from tests.support import history
from tests.support.process import bearer, chat, command, key_entry, until, user
from tests.support.terminal import Terminal

STRICT = "rateLimiting: {global: {rate: 0.001, burst: 2, whenEmpty: reject}}"


async def replay(folder, *arguments):
    return await command("replay", *arguments, env={"STATE_DIRECTORY": str(folder)})


def store(folder, *names, events=()):
    """Three requests of each, an hour ago."""
    times = iter(range(int(time.time()) - 3600, int(time.time()), 10))
    entries = [history.entry(next(times), caller=name, user=name) for name in names for _ in range(3)]
    history.write(folder / "usage.sqlite3", entries, events)


def other(folder, config):
    (folder / "other.yaml").write_text(config)
    return "--config", folder / "other.yaml"


async def test_live_traffic_is_replayed_under_the_running_sidecars_file_and_another(start, tmp_path):
    keys = f"auth: {{keys: [{key_entry('webui', 'forwardsUsers: true')}]}}\n"
    sidecar = await start(keys + STRICT)
    headers = bearer("webui-secret") | user("张伟")
    await asyncio.gather(*(sidecar.post(chat(20, "my diary " * 200), headers=headers) for _ in range(5)))

    async def all_are_stored():
        report = json.loads((await replay(sidecar.state, "--json", *other(tmp_path, keys)))[1])
        return sum(row["requests"] for row in report["callers"]) == 5 and report

    report = await until(all_are_stored)
    assert report["inForce"] == f"{sidecar.config}, which the running sidecar reads"
    assert report["other"] == str(tmp_path / "other.yaml")
    (row,) = report["callers"]
    assert row["caller"] == "webui/张伟"
    assert [row[column]["refused"] for column in ("recorded", "inForce", "other")] == [3, 3, 0]
    assert row["other"]["p95Wait"] > row["inForce"]["p95Wait"] > 0
    assert "This is a simulation" in report["caveats"][0]
    stored = (sidecar.state / "usage.sqlite3").read_bytes()
    assert b"diary" not in stored
    assert b"secret" not in stored


async def test_the_table_is_aligned_and_names_stay_text(tmp_path):
    store(tmp_path, "张伟", "\x1b[2J%s[red]", "x" * 64)
    code, out, err = await replay(tmp_path, *other(tmp_path, STRICT))
    assert (code, err) == (0, "")
    assert "\x1b" not in out
    titles, heads, *rows = (line for line in out.splitlines() if "|" in line)
    assert [title.strip() for title in titles.split("|")[1:]] == ["recorded", "in force, simulated", "other, simulated"]
    assert {row.split()[0] for row in rows} == {"张伟", r"\x1b[2J%s[red]", "x" * 10 + "…" + "x" * 21}
    assert len(set(map(cell_len, (heads, *rows)))) == 1
    assert {tuple(part.split()[2] for part in row.split("|")[1:]) for row in rows} == {("0", "0", "1")}
    assert "This is a simulation" in out


async def test_without_another_file_the_replay_stands_beside_the_record(tmp_path):
    store(tmp_path, "alice")
    out = (await replay(tmp_path))[1]
    assert "other" not in out.lower()
    assert "in force, simulated" in out
    (row,) = json.loads((await replay(tmp_path, "--json"))[1])["callers"]
    assert (row["recorded"], row["other"]) == (row["inForce"], None)


async def test_it_says_what_it_cannot_know_of_this_comparison(tmp_path):
    store(tmp_path, "alice", events=[Event(time.time() - 3590, Kind.RELOADED)])
    config = "guards: [{model: '*', numCtx: 4096}]\nrateLimiting: {global: {rate: 1, key: class_id}}"
    _, *caveats = json.loads((await replay(tmp_path, "--json", *other(tmp_path, config)))[1])["caveats"]
    assert [" ".join(caveat.split()[:3]) for caveat in caveats] == [
        "The sidecar was",
        "The guards differ,",
        "Headers are not",
    ]


async def test_there_may_be_nothing_to_replay(tmp_path):
    with closing(sqlite3.connect(path := tmp_path / "usage.sqlite3")) as db:
        db.executescript((Path(__file__).parents[1] / "service" / "usage-format-1.sql").read_text())
    format_1 = path.read_bytes()
    assert "nothing to replay" in (await replay(tmp_path, "--since", "9999d"))[1]
    assert path.read_bytes() == format_1

    path.unlink()
    history.write(path, [history.entry(time.time() - 9 * 86_400)])
    code, out, _ = await replay(tmp_path, "--json")
    assert (code, json.loads(out)["callers"]) == (0, [])
    assert "1 request since" in (await replay(tmp_path, "--since", "10d"))[1]


async def test_errors_name_their_cause(tmp_path):
    code, _, err = await replay(tmp_path)
    assert (code, f"no usage.sqlite3 in {tmp_path}" in err) == (1, True)
    store(tmp_path, "alice")
    code, out, err = await replay(tmp_path, *other(tmp_path, "rateLimiting:\n  global: {rate: fast}"))
    assert (code, out, "other.yaml, line 2" in err) == (2, "", True)
    code, _, err = await replay(tmp_path, "--config", tmp_path / "missing.yaml")
    assert (code, "missing.yaml: cannot be read" in err) == (2, True)
    code, _, err = await replay(tmp_path, "--since", "soon")
    assert (code, "--since: expected a day" in err) == (2, True)


async def test_a_terminal_shows_progress_and_can_interrupt_it(tmp_path):
    history.write(tmp_path / "usage.sqlite3", history.random_entries(30_000, days=6))
    with Terminal("replay", env={"STATE_DIRECTORY": str(tmp_path)}, rows=50) as terminal:
        await terminal.shows("Replaying", "%")
        terminal.press("C-c")
        assert "Traceback" not in await terminal.shows("exit 130")
