"""Traffic that was recorded on a real Ollama is replayed by the real command."""

import json

import pytest

from tests.support import mixes, replays
from tests.support.process import command

pytestmark = pytest.mark.xdist_group("real")


async def test_a_replay_gives_the_waits_that_were_recorded(start, real):
    """The configuration fixes the order, which on a busy machine would otherwise hang on who wins a race."""
    config = "queue: {slots: 1, preempt: false}\ncallers: [{match: second, priority: background}]"
    sidecar = await start(config, upstream=real.url)
    client = replays.RealClient(sidecar)
    await client.warm_up()
    await mixes.Mix({"first": mixes.flood(16, 6), "second": mixes.flood(16, 6, after=0.2)}).play(client, seed=1)
    sidecar.process.terminate()  # which writes the last rows
    await sidecar.process.wait()

    _, out, _ = await command("replay", "--json", "--config", sidecar.config, env=sidecar.env)
    rows = [row for row in json.loads(out)["callers"] if row["caller"] != replays.WARM_UP]
    assert [row["requests"] for row in rows] == [16, 16]
    for row in rows:
        for figure in ("medianWait", "p95Wait"):
            assert row["other"][figure] == pytest.approx(row["recorded"][figure], rel=replays.TOLERANCE), row
