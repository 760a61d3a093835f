import asyncio
import os
import re

import aiohttp

from tests.support.process import COMMAND, bearer, command, until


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


async def test_the_demo_can_leave_its_page_open(tmp_path):
    pipe, env = asyncio.subprocess.PIPE, os.environ | {"TMPDIR": str(tmp_path)}
    demo = await asyncio.create_subprocess_exec(*COMMAND, "demo", "--page", stdout=pipe, env=env)
    try:
        out = (await demo.stdout.readuntil(b"Ctrl-C")).decode()
        url, token = re.search(r"Open (\S+)", out)[1], re.search(r"sign in with (\S+)", out)[1]
        async with aiohttp.ClientSession(raise_for_status=True) as http:

            async def callers(headers):
                view = await (await http.get(f"{url}view", headers=headers)).json()
                return {row["caller"] for row in view["running"] + view["waiting"]}

            async def has_work():
                return "nightly-labels" in await callers(bearer(token))

            await until(has_work)
            assert await callers({}) <= {None, "my-script"}
    finally:
        demo.terminate()
        await demo.communicate()
    assert list(tmp_path.iterdir()) == []
