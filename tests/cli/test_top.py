"""`top`, in a real terminal."""

import re
from urllib.parse import quote

import pytest
from rich.cells import cell_len

from sidecar.cli.text import shortened
from tests.support.process import command, user
from tests.support.terminal import Terminal

NAMES = ("\x1b]2;owned\x07\x1b[2J", "[/x][red]:smile:", "\u202egnp.exe\x9b1m", "W" * 500, "张伟", "研究开发部的" * 9)


def assert_aligned(screen, columns):
    lines = screen.splitlines()
    rows = [line for line in lines if re.match(r" *(#|run|\d+)  ", line)]
    assert len(rows) > len(NAMES)
    assert len({cell_len(re.split("MODEL|qwen3", row)[0]) for row in rows}) == 1
    assert max(map(cell_len, lines)) <= columns
    assert lines[0].startswith("ollama-sidecar")
    assert lines[-1].startswith("q quits")


async def test_top_shows_any_name_as_text_at_any_size(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    ollama.block()
    sent = [sidecar.send(headers=user("nightly"))]
    await sidecar.reaches(1, 0)
    for number, name in enumerate(NAMES):
        sent.append(sidecar.send(headers={"X-OpenWebUI-User-Id": str(number), "X-OpenWebUI-User-Name": quote(name)}))
    await sidecar.reaches(1, len(NAMES))
    sent += [sidecar.send(headers=user("nightly")) for _ in range(40)]
    await sidecar.reaches(1, 46)

    with Terminal("top", env=sidecar.env) as terminal:
        narrow = await terminal.shows(
            "1 running, 46 waiting", "peak 46", "张伟", "研究", "nightly +39", "SHARE", "q quits"
        )
        assert_aligned(narrow, 80)
        assert r"\x1b]2;owned" in narrow
        assert "more" not in narrow.partition("SHARE")[0]
        assert r"\u202egnp" in narrow
        assert "[/x][red]" in narrow

        terminal.resize(160, 40)
        wide = await terminal.shows("研究开发部的" * 4, "[/x][red]:smile:", "own requests", "\nq quits")
        assert_aligned(wide, 160)
        assert "owned" not in terminal.title()

        terminal.resize(20, 4)
        await terminal.shows("ollama-sidecar")
        terminal.resize(80, 24)
        terminal.press("q")
        assert " icanon " in await terminal.shows("exit 0", "icanon")
    for task in sent:
        task.cancel()


async def test_top_outlives_a_restart(start):
    first = await start()
    with Terminal("top", env=first.env) as terminal:
        await terminal.shows(f"at {first.address}", "0 running, 0 waiting")
        await first.close()
        await terminal.shows("Lost the sidecar")
        (first.state / "admin-token").unlink()
        second = await start(folder=first.folder)
        await terminal.shows(f"at {second.address}")
        terminal.press("C-c")
        assert " icanon " in await terminal.shows("exit 130", "icanon")


async def test_top_needs_a_terminal(tmp_path):
    code, _, err = await command("top", env={"STATE_DIRECTORY": str(tmp_path)})
    assert code == 2
    assert "use `status`" in err


async def test_a_key_press_pauses_resumes_or_cancels_the_selected_caller_and_no_other(start, ollama):
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    running = sidecar.send(headers=user("*"))
    await sidecar.reaches(1, 0)
    starred, other = sidecar.send(headers=user("*")), sidecar.send(headers=user("other"))
    await sidecar.reaches(1, 2)

    with Terminal("top", env=sidecar.env) as terminal:
        await terminal.shows("q quits")
        for key in ("Down", "Down", "Up", "p"):
            terminal.press(key)
        await terminal.shows("* <", "Paused: ", "operator's pause")
        assert [row["reason"] for row in (await sidecar.status())["waiting"]] == ["other callers", "operator's pause"]
        terminal.press("r")
        await terminal.shows("Resumed")
        terminal.press("c")
        await terminal.shows("Press c again")
        terminal.press("c")
        await terminal.shows("Cancelled 2 requests")
    go.set()
    assert [(await request).status for request in (running, starred, other)] == [409, 409, 200]


@pytest.mark.parametrize(
    "names",
    [
        ["root@localhost/claude-cli", "root@localhost/curl", "batch@localhost/python-urllib"],
        ["worker-17@localhost/python-urllib", "worker-18@localhost/python-urllib"],
        [f"{'a' * 25}{digit}{'b' * 25}" for digit in range(3)],
        ["研究开发部的研究开发部的张", "研究开发部的研究开发部的李"],
    ],
)
def test_names_that_are_cut_still_differ(names):
    short = shortened(names, 16).values()
    assert len(set(short)) == len(names)
    assert max(map(cell_len, short)) <= 16


async def test_top_without_the_token_shows_a_visitors_view_and_cannot_act(start, ollama, tmp_path):
    sidecar = await start("{queue: {slots: 1}, server: {trustedProxies: [127.0.0.1]}}")
    ollama.block()
    sent = [sidecar.send(headers=user(f"theirs{n}") | {"X-Forwarded-For": "10.0.0.9"}) for n in range(30)]
    await sidecar.reaches(1, 29)
    sent.append(sidecar.send(headers=user("mine")))
    await sidecar.reaches(1, 30)

    with Terminal("top", env={"STATE_DIRECTORY": str(tmp_path), "OLLAMA_HOST": sidecar.url}, rows=16) as terminal:
        assert "theirs" not in await terminal.shows("30 waiting", "(someone else)", "mine", "run it with sudo")
        for key in ("Down", "p", "q"):
            terminal.press(key)
        await terminal.shows("exit 0")
    assert (await sidecar.status())["pauses"] == []
    for task in sent:
        task.cancel()
