import re

from tests.support.process import command


async def test_the_demo_shows_the_change_and_leaves_nothing(tmp_path):
    folders = dict.fromkeys(("HOME", "XDG_STATE_HOME", "STATE_DIRECTORY", "TMPDIR"), str(tmp_path))
    code, out, err = await command("demo", env=folders)

    assert code == 0
    assert err == ""
    assert "simulated" in out.splitlines()[0]
    behind_agent, paused, behind_batch, overtaking = re.findall(r"the GPU  (\S+)", out)
    assert behind_agent.index("█") > 20 > paused.index("█")
    assert re.search(r"the agent's answer was +whole +whole", out)
    assert len(behind_batch) == len(overtaking) == 41
    assert behind_batch.index("█") > 30
    assert overtaking.index("█") < 15
    assert list(tmp_path.iterdir()) == []
