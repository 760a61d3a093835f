import re

from tests.support.process import command


async def test_the_demo_shows_the_change_and_leaves_nothing(tmp_path):
    folders = dict.fromkeys(("HOME", "XDG_STATE_HOME", "STATE_DIRECTORY", "TMPDIR"), str(tmp_path))
    code, out, err = await command("demo", env=folders)

    assert code == 0
    assert err == ""
    assert "simulated" in out.splitlines()[0]
    direct, proxied = re.findall(r"answers  (\S+)", out)
    assert len(direct) == len(proxied) == 41
    assert direct.index("█") > 30
    assert proxied.index("█") < 15
    without, with_it = map(float, re.search(r"alice waited +(\S+) s +(\S+) s", out).groups())
    assert with_it < without
    assert list(tmp_path.iterdir()) == []
