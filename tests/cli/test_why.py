import time
from datetime import date, datetime, timedelta

import pytest

from sidecar.cli import Failure, recorded
from sidecar.cli.installer import paths
from sidecar.service import state_folder
from sidecar.service.usage.events import Event, Kind
from tests.support.history import entry, write
from tests.support.process import chat, command, until, user

YESTERDAY = date.today() - timedelta(days=1)
THREE = datetime.fromisoformat(f"{YESTERDAY} 15:00").timestamp()
HOSTILE = "\x1b[2J[bold]张伟"


@pytest.fixture
def why(tmp_path):
    afternoon = [
        entry(THREE - 20, 0, 50, "batch", id="long"),
        entry(THREE - 15, 45, 10, HOSTILE, id="odd", waited_for="batch"),
        entry(THREE - 10, 50, 5, id="slow", waited_for="batch", wait_other_callers=42, wait_operator=8, load_seconds=2),
        entry(THREE - 5, 30, 0, "bob", id="gone", outcome="client_left", status=499),
    ]
    pause = [Event(THREE - 10, Kind.PAUSED, "alice"), Event(THREE - 2, Kind.RESUMED, "alice")]
    write(tmp_path / "usage.sqlite3", afternoon, pause)

    async def why(*arguments):
        code, out, err = await command("why", *arguments, env={"STATE_DIRECTORY": str(tmp_path)})
        assert "\x1b" not in out + err
        return code, " ".join((out + err).split())

    return why


async def test_why_tells_what_a_request_waited_for_and_for_whom(why):
    assert await why("[slow]") == (
        0,
        f"alice asked qwen3:32b on {YESTERDAY:%A %Y-%m-%d} at 14:59:50, with normal priority. "
        "It waited 52s: 42s behind other callers (mostly batch), 8.0s for an operator's pause or a restart "
        "and 2.0s for the loading of its model. "
        r"Meanwhile, the GPU worked 40s for batch and 10s for \x1b[2J[bold]张伟. "
        "An operator had paused alice, from 14:59:50 to 14:59:58. "
        "It ran for 3.0s, in which the model read 800 tokens and wrote 200. "
        "At 15:00:45, after 55s, it was answered.",
    )
    assert "It did not wait. It ran for 50s" in (await why("long"))[1]
    assert "At 15:00:25, after 30s, its client gave up." in (await why("gone"))[1]


async def test_why_tells_what_the_gpu_was_doing_at_a_time(why):
    code, said = await why("--at", "yesterday", "15:00")
    assert code == 0
    assert "at 15:00:00, the GPU was working for batch (qwen3:32b, request long). The queue had 3 requests" in said
    assert "From 14:55:00 to 15:05:00, the GPU worked 50s for batch, 10s for" in said
    assert "The longest waits were 52s for alice (request slow), 45s for" in said
    assert "the GPU was idle. Nobody was waiting." in (await why("--at", f"{YESTERDAY}T18:30"))[1]
    assert "Nothing was recorded" in (await why("--at", "2020-01-01 9:30"))[1]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["'; DROP TABLE requests; --\x1b\udcff"], 1, "no request that has ended has the id"),
        (["--at", "teatime"], 2, "--at: expected a time such as 15:00"),
        (["--at", "25:00"], 2, "--at: expected a time"),
        (["--at", "2999-01-01 10:00"], 2, "is still to come"),
    ],
)
async def test_errors_name_their_cause(why, arguments, code, words):
    found, said = await why(*arguments)
    assert found == code
    assert words in said


def test_a_time_with_no_day_is_the_last_such_time():
    for hours in (-1, 1):
        typed = time.strftime("%H:%M:%S", time.localtime(time.time() + hours * 3600))
        assert 0 < time.time() - recorded.moment(typed) < 86_400


def test_days_as_people_type_them():
    typed = {"7d": 7, "Yesterday ": 1, "today": 0, "14 days": 14, str(YESTERDAY): 1, None: 30}
    assert {text: (date.today() - recorded.first_day(text, 30)).days for text in typed} == typed
    with pytest.raises(Failure, match="such as 7d"):
        recorded.first_day("-1d", 30)


async def test_the_id_in_an_answers_header_is_explained_while_the_service_runs(start, ollama):
    sidecar, go = await start("queue: {slots: 1, preempt: false}"), ollama.block()
    first = sidecar.send(chat(30), headers=user("batch"))
    await sidecar.reaches(1, 0)
    second = sidecar.send(headers=user("alice"))
    await sidecar.reaches(1, 1)
    go.set()
    await first
    id = (await second).headers["X-Request-Id"]

    async def explained():
        return (await command("why", id, env=sidecar.env))[1]

    assert "behind other callers (mostly batch)" in await until(explained)


async def test_a_request_is_in_the_queue_until_it_goes_to_another_server(why, tmp_path):
    away = {"fallback_from": "qwen3:32b", "fallback_url": "http://127.0.0.1:9", "ended": THREE + 3700}
    write(tmp_path / "usage.sqlite3", [entry(THREE + 3570, 60, 0, "carol", **away)])
    assert "The queue had 1 request: 1 from carol." in (await why("--at", "yesterday", "16:00"))[1]
    assert "Nobody was waiting." in (await why("--at", "yesterday", "16:01"))[1]


async def test_one_callers_many_requests_are_not_counted_as_callers(why, tmp_path):
    write(tmp_path / "usage.sqlite3", [entry(THREE + 3590 + index, 0, 30, "batch") for index in range(8)])
    assert "and so on for 4 more. Nobody" in (await why("--at", "yesterday", "16:00"))[1]


async def test_the_history_of_a_trial_does_not_pass_for_the_installed_services(start, tmp_path, monkeypatch):
    trial, own, system = await start(), tmp_path / "own", tmp_path / "system"
    for folder in (own, system):
        folder.mkdir()
        write(folder / "usage.sqlite3", [entry(THREE, 0, 1)])
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setattr(state_folder, "folder", lambda: own)
    monkeypatch.setattr(state_folder, "SYSTEM_FOLDER", system)
    monkeypatch.setattr(paths, "SERVICE_UNIT", tmp_path / "unit")
    assert recorded.find().parent == own
    paths.SERVICE_UNIT.touch()
    assert recorded.find().parent == system
    (own / "address").write_text(trial.url.removeprefix("http://"))
    assert recorded.find().parent == own
