"""The variables that `serve` reads, and the Dockerfile and compose file that set them. No image is built."""

import asyncio
import json
import os
import re
import shutil
import socket
from contextlib import asynccontextmanager
from unittest.mock import Mock
from urllib.parse import urlsplit

import aiohttp
import pytest
import yaml

from sidecar.cli import Failure, keys, parser
from sidecar.config import values
from sidecar.config.settings import Settings
from tests.support.needs import ROOT
from tests.support.process import COMMAND, chat, command, until

DOCKERFILE = (ROOT / "conf/Dockerfile").read_text()
IMAGE_VARIABLES = dict(re.findall(r"\b(SIDECAR_\w+|STATE_DIRECTORY)=(\S+)", DOCKERFILE))
# As compose reads it when no variable is set.
SERVICES = yaml.safe_load(re.sub(r"\$\{\w+:-(.*?)\}", r"\1", (ROOT / "conf/compose.yaml").read_text()))["services"]


@asynccontextmanager
async def serving(state, variables, *arguments):
    """`serve` with no flag for either address. Gives its log line `serving`, and a client."""
    environment = os.environ | variables | {"STATE_DIRECTORY": str(state)}
    process = await asyncio.create_subprocess_exec(
        *COMMAND, "serve", *arguments, env=environment, stdout=asyncio.subprocess.PIPE
    )
    try:
        while (line := json.loads(await process.stdout.readline()))["event"] != "serving":
            pass
        async with aiohttp.ClientSession(f"http://{line['listen']}") as http:
            yield line, http
    finally:
        process.terminate()
        await process.communicate()


async def status_for(http, host):
    async with http.get("/api/tags", headers={"Host": host}) as response:
        return response.status


async def test_variables_beat_the_file_at_the_start_and_after_a_reload(tmp_path, ollama):
    text = "server: {listen: 127.0.0.1:1, allowedHosts: [file.example]}\nupstream: {url: 127.0.0.1:2}\n"
    (config := tmp_path / "config.yaml").write_text(text)
    variables = {
        "SIDECAR_LISTEN": "127.0.0.1:0",
        "SIDECAR_UPSTREAM": ollama.url,
        "SIDECAR_ALLOWED_HOSTS": "gpu.example, *.team.example:11435,",
    }
    hosts = ("gpu.example", "a.team.example", "file.example")
    async with serving(tmp_path, variables, "--config", config) as (line, http):
        assert line["listen"] != "127.0.0.1:1"
        assert [await status_for(http, host) for host in hosts] == [200, 200, 403]

        async def has_public_metrics():
            async with http.get("/metrics") as response:
                return response.ok

        config.write_text(text + "admin: {publicMetrics: true}")
        await until(has_public_metrics)
        assert [await status_for(http, host) for host in hosts] == [200, 200, 403]


async def test_flags_beat_variables_and_an_empty_variable_leaves_the_file_in_force(start):
    variables = {"SIDECAR_LISTEN": "not an address", "SIDECAR_UPSTREAM": "127.0.0.1:2", "SIDECAR_ALLOWED_HOSTS": ""}
    sidecar = await start("server: {allowedHosts: [file.example]}", env=variables)
    assert (await sidecar.post(headers={"Host": "file.example"})).status == 200


@pytest.mark.parametrize(
    ("variable", "text", "expected"),
    [
        ("SIDECAR_LISTEN", "127.0.0.1:port", "an address"),
        ("SIDECAR_UPSTREAM", "http://alice:secret@127.0.0.1:2", "an address"),
        ("SIDECAR_ALLOWED_HOSTS", "gpu.example;other.example", "a host name"),
    ],
)
@pytest.mark.parametrize("name", ["serve", "check"])
async def test_a_bad_variable_is_named_and_its_value_is_not(name, variable, text, expected):
    code, _, error = await command(name, env={variable: text})
    assert code == 2
    assert error.startswith(f"ollama-sidecar: {variable}: expected {expected}")
    assert text not in error


async def test_check_judges_the_addresses_that_serve_would_use(tmp_path):
    (config := tmp_path / "config.yaml").write_text("server: {listen: 127.0.0.1:11434}")
    code, _, error = await command("check", "--config", config)
    assert code == 2
    assert "pointed at itself" in error

    code, said, _ = await command("check", "--config", config, env=IMAGE_VARIABLES)
    assert code == 0
    assert "Listens on 0.0.0.0:11435, in front of http://ollama:11434." in said
    assert "Set by the environment: SIDECAR_LISTEN, SIDECAR_UPSTREAM." in said

    config.write_text("{}")
    assert (await command("check", "--config", config, env={"SIDECAR_UPSTREAM": "127.0.0.1:11435"}))[0] == 2


@pytest.mark.parametrize(
    ("sudo", "advice"), [("/usr/bin/sudo", "run it with sudo"), (None, "make user 10001 the owner")]
)
def test_keys_suggests_sudo_only_where_there_is_one(tmp_path, monkeypatch, sudo, advice):
    (config := tmp_path / "config.yaml").write_text("{}")
    monkeypatch.setenv("STATE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(keys, "replace_file", Mock(side_effect=PermissionError))  # file modes would not stop root
    monkeypatch.setattr(shutil, "which", lambda _: sudo)
    monkeypatch.setattr(os, "geteuid", lambda: 10001)
    with pytest.raises(Failure, match=advice):
        keys.run(parser().parse_args(["keys", "add", "alice", "--config", str(config)]))


async def test_with_the_compose_files_settings_open_webuis_users_are_told_apart(tmp_path, ollama):
    sidecar, webui = SERVICES["sidecar"], SERVICES["open-webui"]["environment"]
    variables = IMAGE_VARIABLES | {name: value or "" for name, value in sidecar["environment"].items()}
    assert values.url(variables["SIDECAR_UPSTREAM"]) == "http://ollama:11434"
    assert values.address(variables["SIDECAR_LISTEN"]) == ("0.0.0.0", urlsplit(webui["OLLAMA_BASE_URL"]).port)
    assert urlsplit(webui["OLLAMA_BASE_URL"]).hostname == sidecar["hostname"]
    assert webui["ENABLE_FORWARD_USER_INFO_HEADERS"] == "true"

    async with serving(tmp_path, variables, "--listen", "127.0.0.1:0", "--upstream", ollama.url) as (_, http):
        for name in ("alice", "bob"):
            user = {"X-OpenWebUI-User-Id": f"id-of-{name}", "X-OpenWebUI-User-Name": name}
            async with http.post("/api/chat", json=chat(), headers=user | {"Host": socket.gethostname()}) as response:
                assert (await response.json())["done"]
    _, output, _ = await command("usage", "--by", "caller", "--csv", env={"STATE_DIRECTORY": str(tmp_path)})
    assert sorted(re.findall(r"^(\w+)#", output, re.MULTILINE)) == ["alice", "bob"]


def test_the_compose_file_opens_only_loopback_keeps_the_state_and_waits_for_the_drain():
    sidecar = SERVICES["sidecar"]
    assert {name: service.get("ports") for name, service in SERVICES.items()} == {
        "ollama": None,
        "sidecar": ["127.0.0.1:11435:11435"],
        "open-webui": ["127.0.0.1:3000:8080"],
    }
    assert f"sidecar-state:{IMAGE_VARIABLES['STATE_DIRECTORY']}" in sidecar["volumes"]
    assert values.duration(sidecar["stop_grace_period"]) > Settings().server.drain_timeout
