"""`status` and `cancel`, and how they find the service."""

import asyncio
import json
import re
import shutil
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from sidecar.cli import main
from sidecar.cli.installer import paths
from sidecar.service import state_folder
from tests.support.process import command, key_entry, until, user
from tests.support.reverse_proxy import reverse_proxy
from tests.support.upstream import answers

FIXED = "queue: {slots: 1}"


@pytest.fixture
def machine(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, where the system's folder and file can be stand-ins."""
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.delenv("OLLAMA_HOST", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(state_folder, "SYSTEM_FOLDER", tmp_path / "system/state")
    monkeypatch.setattr(paths, "CONFIG", tmp_path / "system/config.yaml")
    monkeypatch.setattr(paths, "SOCKET_ADDRESS", tmp_path / "system/10-address.conf")

    async def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ollama-sidecar", *map(str, arguments)])
        return await asyncio.to_thread(main), *capsys.readouterr()

    def leave(address):
        state_folder.admin_token(state_folder.folder())
        (state_folder.folder() / state_folder.ADDRESS).write_text(address)

    def lose_sudo():
        def as_another_user(path, read=Path.read_text, **options):  # file modes would not stop a test run by root
            if path.is_relative_to(state_folder.SYSTEM_FOLDER):
                raise PermissionError
            return read(path, **options)

        monkeypatch.setattr(Path, "read_text", as_another_user)

    return SimpleNamespace(run=run, leave=leave, lose_sudo=lose_sudo, system=tmp_path / "system")


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


async def test_status_shows_who_waits_and_cancel_ends_one(start, ollama, machine):
    sidecar = await start(FIXED, folder=machine.system)
    ollama.block()
    sent = {}
    for waiting, name in enumerate(("nightly", "alice", "bob", "carol")):
        sent[name] = sidecar.send(headers=user(name) | {"X-Request-Id": f"job:{name}"})
        await sidecar.reaches(1, waiting)

    code, out, _ = await machine.run("status")
    assert code == 0
    assert "1 running, 3 waiting" in out
    rows = [line.split() for line in out.splitlines() if "job:" in line]
    assert [(row[0], row[2]) for row in rows] == [("run", "nightly"), ("1", "alice"), ("2", "bob"), ("3", "carol")]
    assert all(row[-2:] == ["other", "callers"] for row in rows[1:])

    assert await machine.run("cancel", "job:bob") == (0, "Cancelled job:bob.\n", "")
    assert (await sent["bob"]).status == 409
    assert json.loads((await machine.run("status", "--json"))[1])["depth"] == 2

    for id, message in (
        ("job:bob", "it may have ended"),
        ("../../../delete?x", "no request has the id"),
        ("", "expected a request's id"),
        ("job:…", "3 ids begin"),
    ):
        code, _, err = await machine.run("cancel", id)
        assert code
        assert message in err
    assert len(ollama.seen) == 1

    assert (await machine.run("cancel", "job:ni…"))[0] == 0
    assert [(await sent[name]).status for name in ("nightly", "alice", "carol")] == [409, 200, 200]
    assert ollama.seen[0].hung_up


async def test_status_stays_light_and_ignores_proxies(start, ollama):
    sidecar = await start(FIXED)
    ollama.block()
    sent = [sidecar.send() for _ in range(31)]
    await sidecar.reaches(1, 30)
    proxies = dict.fromkeys(("http_proxy", "HTTP_PROXY", "all_proxy"), ollama.url) | {"no_proxy": "", "NO_PROXY": ""}

    code, out, imports = await command("status", env=sidecar.env | proxies | {"PYTHONPROFILEIMPORTTIME": "1"})

    assert code == 0
    assert "30 waiting" in out
    assert "and 10 more" in out
    assert "rich" in imports
    assert "aiohttp" not in imports
    assert "yaml" not in imports
    assert len(ollama.seen) == 1
    for task in sent:
        task.cancel()


async def test_a_stale_address_does_not_hide_the_system_service(start, ollama, machine, dead_address):
    system = await start(folder=machine.system)
    ollama.always = answers(200, b"[]")
    for stale in (dead_address, system.address, f"127.0.0.1:{ollama.port}", "127.0.0.1:not-a-port"):
        machine.leave(stale)
        code, out, _ = await machine.run("status")
        assert code == 0
        assert f"at {system.address}" in out
    assert [seen.headers["Authorization"] == system.admin["Authorization"] for seen in ollama.seen] == [False]

    # The user's own comes first.
    own = await start()
    shutil.copytree(own.state, state_folder.folder(), dirs_exist_ok=True)
    assert f"at {own.address}" in (await machine.run("status"))[1]
    assert f"at {system.address}" in (await machine.run("status", "--config", system.config))[1]


async def test_it_says_what_is_missing(machine, dead_address):
    code, _, err = await machine.run("status")
    assert code == 1
    assert "start one with `ollama-sidecar serve`" in err

    machine.leave(dead_address)
    assert f"no sidecar answers at {dead_address}" in (await machine.run("cancel", "abc"))[2]

    machine.lose_sudo()
    assert "run it with sudo" in (await machine.run("status"))[2]

    code, _, err = await machine.run("status", "--config", "missing.yaml")
    assert code == 2
    assert "missing.yaml: cannot be read" in err


async def test_a_token_from_the_environment(start, machine, monkeypatch, tmp_path):
    sidecar = await start("admin: {tokenEnv: OPS_TOKEN}", folder=machine.system, env={"OPS_TOKEN": "sesame"})
    assert "OPS_TOKEN is not set" in (await machine.run("status"))[2]
    monkeypatch.setenv("OPS_TOKEN", "wrong")
    assert "refused the admin token" in (await machine.run("status"))[2]
    monkeypatch.setenv("OPS_TOKEN", "se\nsame")
    code, _, err = await machine.run("status")
    assert code == 1
    assert "same" not in err
    monkeypatch.setenv("OPS_TOKEN", "sesame")
    assert (await machine.run("status"))[0] == 0

    shutil.rmtree(sidecar.state)
    (config := tmp_path / "own.yaml").write_text(f"server: {{listen: {sidecar.port}}}\nadmin: {{tokenEnv: OPS_TOKEN}}")
    assert (await machine.run("status", "--config", config))[0] == 0


async def test_status_warns(start, ollama, machine):
    ollama.share_on_gpu = 0.75
    sidecar = await start(folder=machine.system)
    await sidecar.post()
    sidecar.config.write_text("queue: {capacty: 1}")

    async def warns():
        out = (await machine.run("status"))[1]
        return "Advice: qwen3:32b is 25% on the CPU" in out and "Problem:" in out and "capacty" in out

    await until(warns)
    await ollama.down()
    (await sidecar.http.get("/sidecar/ready")).release()
    problems = [line for line in (await machine.run("status"))[1].splitlines() if line.startswith("Problem:")]
    assert len(problems) == 2
    assert ollama.url in problems[0]


async def test_without_sudo_status_shows_what_a_visitor_sees(start, ollama, machine):
    config = f"{FIXED}\nserver: {{trustedProxies: [127.0.0.1]}}\nrateLimiting: {{global: {{requestsPerDay: 50}}}}"
    sidecar = await start(config, folder=machine.system)
    await sidecar.post(headers=user("mine"))
    ollama.block()
    sent = [sidecar.send(headers=user("theirs") | {"X-Forwarded-For": "10.0.0.9"}) for _ in range(3)]
    await sidecar.reaches(1, 2)
    sent.append(sidecar.send(headers=user("mine") | {"X-Request-Id": "my-job"}))
    await sidecar.reaches(1, 3)
    paths.SOCKET_ADDRESS.write_text(f"[Socket]\nListenStream=\nListenStream={sidecar.port}\n")
    machine.lose_sudo()

    async def has_use():
        out = (await machine.run("status"))[1]
        return "has used 1 request" in out and out

    out = await until(has_use)
    assert "1 running, 3 waiting" in out
    assert "Quota: 48 of 50 requests left today" in out
    assert re.search(r"my-job +mine", out)
    assert "(someone else) +1" in out
    assert "theirs" not in out + (await machine.run("status", "--json"))[1]
    assert "run it with sudo" in (await machine.run("pause", "mine"))[2]
    for task in sent:
        task.cancel()


async def test_a_key_goes_only_to_the_address_that_it_is_written_with(start, ollama, machine, monkeypatch):
    sidecar = await start(f"auth: {{keys: [{key_entry('alice')}]}}")
    paths.SOCKET_ADDRESS.parent.mkdir()
    paths.SOCKET_ADDRESS.write_text(f"ListenStream=127.0.0.1:{ollama.port}\n")
    async with reverse_proxy(sidecar.url, "/gpu") as proxy:
        for host in (f"{sidecar.address}/k/alice-secret", f"{proxy}/gpu/k/alice-secret/background/"):
            monkeypatch.setenv("OLLAMA_HOST", host)
            assert "alice has used" in (await machine.run("status"))[1]

    for host, message in (
        (sidecar.url, "this server needs an API key"),
        (f"{sidecar.url}/k/wrong-secret", "this API key is not valid"),
        (f"https://{sidecar.address}/k/alice-secret", "no sidecar answers"),  # it never falls back to plain HTTP
        ("http://127.0.0.1:alice-secret", "is not a sidecar"),
    ):
        monkeypatch.setenv("OLLAMA_HOST", host)
        code, _, err = await machine.run("status")
        assert code == 1
        assert message in err
        assert "secret" not in err
    assert [(seen.target, "Authorization" in seen.headers) for seen in ollama.seen] == [("/sidecar/view", False)] * 4


async def test_the_admin_token_never_goes_to_ollama_host(start, ollama, machine, monkeypatch):
    sidecar = await start(folder=machine.system)
    monkeypatch.setenv("OLLAMA_HOST", ollama.url)
    assert (await machine.run("status"))[0] == 0
    await sidecar.close()
    assert f"no sidecar answers at {sidecar.address}" in (await machine.run("status"))[2]
    assert ollama.seen == []
