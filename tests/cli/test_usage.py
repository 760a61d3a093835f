import csv
import io
import json
import re
from contextlib import closing
from datetime import date, datetime, timedelta

import pytest
from rich.cells import cell_len

from sidecar.service.usage.file import Row, UsageFile
from tests.support.history import entry, of_rows, write
from tests.support.process import chat, command, until, user

TODAY = date.today()


def day(ago):
    return (TODAY - timedelta(days=ago)).isoformat()


def store(folder, *entries):
    with closing((file := UsageFile(folder / "usage.sqlite3", writable=True)).db):
        file.write(
            of_rows([Row(day(ago), name, "qwen3:32b", 2, 1, 300, 40, 1.5, 0.25, 0.001) for ago, name in entries]),
            day(0),
            {},
        )


async def usage(folder, *arguments):
    return await command("usage", *arguments, env={"STATE_DIRECTORY": str(folder)})


async def test_usage_is_read_while_the_service_runs_and_after_it_is_killed(start):
    sidecar = await start('prices: {"qwen3:32b": {output: 1000}}')
    for _ in range(2):
        await sidecar.post(chat(5), headers=user("alice"))

    async def both_are_stored():
        rows = json.loads((await usage(sidecar.state, "--json"))[1])
        return sum(row["requests"] for row in rows) == 2 and rows

    rows = await until(both_are_stored)
    assert {(row["caller"], row["model"]) for row in rows} == {("alice", "qwen3:32b")}
    assert sum(row["outputTokens"] for row in rows) == 10
    assert sum(row["cost"] for row in rows) == pytest.approx(0.01)
    await sidecar.close()
    assert await both_are_stored() == rows


async def test_the_table_is_aligned_and_has_totals(tmp_path):
    store(tmp_path, (40, "long ago"), (1, "张伟"), (0, "\x1b[2J%s[red]"))
    *lines, _, source = (await usage(tmp_path))[1].splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [[day(1), "张伟"], [day(0), r"\x1b[2J%s[red]"]]
    assert lines[3].split() == ["total", "4", "2", "600", "80", "3.0", "0.5", "0.0020"]
    assert len(set(map(cell_len, lines))) == 1
    assert str(tmp_path) in source
    assert "long ago" in (await usage(tmp_path, "--since", day(40)))[1]
    assert "Nothing was used" in (await usage(tmp_path, "--since", day(-1)))[1]


async def test_no_cell_of_the_csv_is_a_formula(tmp_path):
    harmless = ["张伟", 'a,"b"', "root@localhost/python-requests"]
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", "a\n=1", "a;=1", 'a;"=1', "a,=1", "\uff1d1"]
    store(tmp_path, *((0, name) for name in harmless + formulas))
    out = (await usage(tmp_path, "--csv"))[1]

    rows = list(csv.DictReader(io.StringIO(out)))
    assert len(rows) == len(harmless + formulas)
    assert {*harmless, "'=1+1"} <= {row["caller"] for row in rows}
    assert {(row["promptTokens"], float(row["gpuSeconds"]), float(row["cost"])) for row in rows} == {
        ("300", 1.5, 0.001)
    }
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(out), delimiter=delimiter) for cell in row]
        assert [cell for cell in cells if re.match(r"\s*[-=+@\uff1d]", cell)] == []


async def test_errors_name_their_cause(tmp_path):
    code, _, err = await usage(tmp_path, "--since", "last week")
    assert code == 2
    assert "--since: expected a day" in err
    code, _, err = await usage(tmp_path)
    assert code == 1
    assert f"no usage.sqlite3 in {tmp_path}" in err
    assert list(tmp_path.iterdir()) == []

    (path := tmp_path / "usage.sqlite3").write_bytes(damaged := b"not a database" * 100)
    code, _, err = await usage(tmp_path, "--csv")
    assert code == 1
    assert f"{path} cannot be read" in err
    assert path.read_bytes() == damaged


@pytest.fixture
def two_days(tmp_path):
    nine = datetime.fromisoformat(f"{day(1)} 09:00").timestamp()
    alice = [entry(nine + 60 * n, wait=n + 1, seconds=18) for n in range(20)]
    batch = [entry(nine - 86_400 + 3600 * n + 1, seconds=1800, caller="=张伟\x1b", model="m") for n in range(3)]
    write(tmp_path / "usage.sqlite3", batch + alice)
    return tmp_path


async def test_totals_have_the_median_and_p95_wait_and_how_busy_the_gpu_was(two_days):
    async def totals(by, since="7d"):
        return json.loads((await usage(two_days, "--by", by, "--since", since, "--json"))[1])

    batch, alice = await totals("caller")
    assert (batch["caller"], batch["gpuSeconds"], batch["p95Wait"]) == ("=张伟\x1b", 5400, 0)
    assert [alice["requests"], alice["medianWait"], alice["p95Wait"]] == pytest.approx([20, 10, 19], rel=0.025)
    assert [row["model"] for row in await totals("model")] == ["m", "qwen3:32b"]
    assert [row["caller"] for row in await totals("caller", "yesterday")] == ["alice"]
    days = {row["day"]: row["busy"] for row in await totals("day")}
    assert days == pytest.approx({day(2): 5400 / 86_400, day(1): 360 / 86_400}, rel=0.05)
    (hour,) = await totals("hour", "yesterday")
    assert hour["hour"] == "09:00"
    assert 0.05 <= hour["busy"] <= 0.1  # of yesterday's hour, and of as much of today's as has passed


async def test_totals_are_text_in_the_table_and_in_csv(two_days):
    head, *lines = (await usage(two_days, "--by", "caller"))[1].split("\n\n")[0].splitlines()
    assert re.split(r"\s\s+", head)[-4:] == ["GPU TIME", "BUSY", "MEDIAN WAIT", "P95 WAIT"]
    assert [line.split()[:2] for line in lines] == [[r"=张伟\x1b", "3"], ["alice", "20"], ["total", "23"]]
    assert len({cell_len(line) for line in (head, *lines)}) == 1
    rows = list(csv.DictReader(io.StringIO((await usage(two_days, "--by", "caller", "--csv"))[1])))
    assert [row["caller"] for row in rows] == [r"'=张伟\x1b", "alice"]
    assert "Nothing was used" in (await usage(two_days, "--by", "hour", "--since", "today"))[1]
