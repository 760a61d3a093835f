"""`top`, in a real terminal."""

import re
from urllib.parse import quote

from rich.cells import cell_len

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
        narrow = await terminal.shows("1 running, 46 waiting", "peak 46", "张伟", "研究开发", "SHARE", "q quits")
        assert_aligned(narrow, 80)
        assert r"\x1b]2;owned" in narrow
        assert r"\u202egnp" in narrow
        assert "[/x][red]" in narrow

        terminal.resize(160, 40)
        wide = await terminal.shows("研究开发部的" * 4, "[/x][red]:smile:", "own requests", "\nq quits", " 20  ")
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
