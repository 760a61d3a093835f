import csv
import io
import json
import re
from contextlib import closing
from datetime import date, timedelta

import pytest
from rich.cells import cell_len

from sidecar.service.usage.file import Row, UsageFile
from tests.support.history import of_rows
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
