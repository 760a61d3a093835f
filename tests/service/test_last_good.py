"""A start on a file that is refused, with a socket that is handed over as systemd does it."""

import sys

import pytest

from tests.support.process import bearer, command, key_entry

_HAND_OVER = """
import os, socket, sys
listening = socket.create_server(("127.0.0.1", 0))
listening.set_inheritable(True)
os.dup2(listening.fileno(), 3)
os.execve(sys.argv[1], sys.argv[1:], os.environ | {"LISTEN_PID": str(os.getpid()), "LISTEN_FDS": "1"})
"""
LIMIT = "rateLimiting: {global: {rate: 5, burst: 9}}\n"
FAULT = "queue: {capacity: many}\n"
ALICE, BOB = bearer("alice-secret"), bearer("bob-secret")


def keys(*names):
    return f"auth: {{keys: [{', '.join(map(key_entry, names))}]}}\n"


@pytest.fixture
def restart(start, tmp_path):
    running = []

    async def restart(config, **options):
        if running:
            await running.pop().close()
        wrapper = (sys.executable, "-c", _HAND_OVER)
        running.append(await start(config, folder=tmp_path / "service", wrapper=wrapper, **options))
        return running[0]

    return restart


async def test_the_last_good_file_serves_and_the_fault_is_reported_until_it_is_mended(restart):
    sidecar = await restart(keys("alice"))
    await sidecar.reconfigure(keys("alice") + LIMIT)
    assert (await command("reload", env=sidecar.env))[0] == 0
    for _ in range(2):
        sidecar = await restart(keys("alice") + FAULT)
        assert (await sidecar.post(headers=ALICE)).headers["X-RateLimit-Limit"] == "9"
    assert (await sidecar.post()).status == 401
    assert (await sidecar.logged("started on the last good one"))["level"] == "error"
    assert "line 2: queue.capacity" in (await sidecar.status())["problems"][0]
    assert await sidecar.metric("sidecar_config_ok") == 0

    await sidecar.reconfigure(keys("alice"))
    assert (await sidecar.status())["problems"] == []
    assert await sidecar.metric("sidecar_config_ok") == 1


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        (keys("alice", "bob"), keys("alice") + FAULT),
        (LIMIT, LIMIT + keys("alice") + FAULT),
        (keys("alice", "bob"), LIMIT),
        ("admin: {publicMetrics: true}", ""),
        (None, FAULT),
    ],
    ids=["a key revoked", "the first key", "valid but without its keys", "emptied", "no good file yet"],
)
async def test_a_file_that_may_narrow_access_closes_the_service_until_it_is_mended(restart, ollama, good, bad):
    if good:
        await restart(good)
    sidecar = await restart(bad)
    for headers in (None, ALICE, BOB):
        response = await sidecar.post(headers=headers)
        assert response.status == 503
        assert "configuration has a fault" in await response.text()
    for path, status in (("/api/tags", 503), ("/sidecar/queue", 503), ("/sidecar/ready", 503), ("/metrics", 401)):
        assert (await sidecar.http.get(path)).status == status
    assert not ollama.seen
    assert (await sidecar.logged("every request is refused"))["level"] == "error"
    assert "every request is refused" in (await sidecar.status())["problems"][0]
    assert await sidecar.metric("sidecar_config_ok") == 0
    assert (await command("reload", env=sidecar.env))[0] == 2
    assert (await sidecar.post()).status == 503

    await sidecar.reconfigure(keys("alice"))
    assert [(await sidecar.post(headers=headers)).status for headers in (None, ALICE, BOB)] == [401, 200, 401]


async def test_a_secret_that_is_gone_closes_the_service_and_does_not_end_it(restart):
    config = "admin: {tokenEnv: SOME_TOKEN}"
    await restart(config, env={"SOME_TOKEN": "secret"})
    sidecar = await restart(config)
    assert (await command("reload", env=sidecar.env))[0] == 2
    assert (await sidecar.post()).status == 503
    assert "SOME_TOKEN is not set" in (await sidecar.status())["problems"][0]


async def test_by_hand_a_bad_file_is_a_plain_error_although_a_good_one_is_kept(restart):
    sidecar = await restart(LIMIT)
    await sidecar.close()
    sidecar.config.write_text(FAULT)
    code, _, error = await command("serve", "--config", sidecar.config, "--listen", "127.0.0.1:0", env=sidecar.env)
    assert code == 2
    assert "line 1: queue.capacity" in error
