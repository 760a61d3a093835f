"""The figures behind the timeline and the charts, and how viewers share the work."""

import asyncio
import time
from contextlib import closing

import pytest

from sidecar.service import state_folder
from sidecar.service.page import timeline
from sidecar.service.page.charts import charts
from sidecar.service.page.shared import Shared
from sidecar.service.usage.events import Event, Kind
from sidecar.service.usage.file import UsageFile
from tests.support import history
from tests.support.process import until


def asked(tmp_path, question, argument, entries, events=()):
    history.write(tmp_path / "usage", entries, events)
    with closing(UsageFile(tmp_path / "usage", writable=False)) as file:
        return question(file, argument)


def test_the_timeline_has_runs_waits_loads_and_pauses(tmp_path):
    at = int(time.time()) - 200
    entries = [
        history.entry(at, 10, 30, "agent", runs="[[0,10],[20,40]]", interruptions=1),
        history.entry(at + 8, 2, 10, "alice", load_seconds=4),
        history.entry(at + 20, 0, 5, "alice"),
        history.entry(at + 30, 15, 0, "gave up"),
        history.entry(at, 0, 5, "on another GPU", fallback_url="http://second-gpu:11434"),
        history.entry(at - 500, 0, 5, "long ago"),
    ]
    events = [Event(at - 400, Kind.PAUSED, "night*"), Event(at, Kind.RELOADED)]
    drawn = asked(tmp_path, timeline.timeline, 300, entries, events)

    lanes = {lane.pop("caller"): lane for lane in drawn["lanes"]}
    assert lanes == {
        "agent": {
            "runs": [(at, at + 10), (at + 20, at + 40)],
            "waits": [(at + 10, at + 20)],
            "loads": [],
            "gaveWay": [at + 10],
        },
        "alice": {
            "runs": [(at + 10, at + 25)],
            "waits": [(at + 8, at + 10)],
            "loads": [(at + 10, at + 14)],
            "gaveWay": [],
        },
        "gave up": {"runs": [], "waits": [(at + 30, at + 45)], "loads": [], "gaveWay": []},
    }
    assert [(event["kind"], event["end"]) for event in drawn["events"]] == [("paused", None), ("reloaded", at)]
    assert drawn["completeSince"] is None


def test_a_crowded_timeline_is_bounded_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_ENTRIES", 500)
    drawn = asked(tmp_path, timeline.timeline, 86_400, history.random_entries(1000, days=1))
    assert [lane["caller"] is None for lane in drawn["lanes"]].count(False) == timeline.MOST_LANES
    assert len(drawn["lanes"]) == timeline.MOST_LANES + 1
    assert drawn["completeSince"] == pytest.approx(time.time() - 43_200, abs=600)


def test_the_charts_have_every_hour_and_day_and_add_up(tmp_path):
    drawn = asked(tmp_path, charts, 7, history.random_entries(300, days=2, callers=20))
    assert (len(drawn["hours"]), len(drawn["days"]), drawn["callerCount"]) == (24, 7, 20)
    assert drawn["days"][0]["medianWait"] is None
    for rows in (drawn["hours"], drawn["days"], [drawn["all"]]):
        assert sum(row["requests"] for row in rows) == 300


async def test_a_file_that_cannot_be_read_costs_only_the_history(start, tmp_path):
    (tmp_path / "damaged/state").mkdir(parents=True)
    (tmp_path / "damaged/state" / state_folder.USAGE).write_bytes(b"not a database" * 100)
    sidecar = await start(folder=tmp_path / "damaged")
    assert (await (await sidecar.http.get("/sidecar/view")).json())["you"]["use"] is None
    for query, status in (("totals?days=7", 503), ("timeline?seconds=300", 503), ("totals?days=8", 400)):
        assert (await sidecar.http.get(f"/sidecar/{query}", headers=sidecar.admin)).status == status


async def test_viewers_share_work_even_if_the_first_leaves():
    shared, go, rounds = Shared(), asyncio.Event(), []

    async def work():
        rounds.append(len(rounds) + 1)
        await go.wait()
        return rounds[-1]

    first, *others = (asyncio.create_task(shared.get(work)) for _ in range(20))
    await until(lambda: rounds)
    first.cancel()
    go.set()
    assert await asyncio.gather(*others) == [1] * 19

    async def is_fresh():
        return await shared.get(work) == 2

    await until(is_fresh)
