import shutil
import socket
import subprocess
import sys
import zipfile

import pytest

from tests.support.needs import ROOT
from tests.support.process import command


async def test_check_prints_the_limits_in_force():
    code, output, _ = await command("check", "--config", ROOT / "conf/qwen3-32b.yaml")
    assert code == 0
    assert "model:qwen3:32b: 0.3 requests a second, burst 2, by user_id, holds when empty" in output
    assert "global: 100 requests a second, burst 1000" in (await command("check"))[1]


@pytest.mark.parametrize("name", ["check", "serve"])
async def test_a_bad_or_missing_file_is_exit_2_and_one_line(name, tmp_path):
    (path := tmp_path / "config.yaml").write_text("queue:\n  slot: 2\n")
    assert await command(name, "--config", path) == (
        2,
        "",
        f"ollama-sidecar: {path}, line 2: queue: unknown setting 'slot'; did you mean slots?\n",
    )
    assert (await command(name, "--config", tmp_path / "absent"))[0] == 2


async def test_a_port_in_use_and_a_bad_flag_are_explained():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, error = await command("serve", "--listen", taken.getsockname()[1])
    assert code == 1
    assert "Address already in use; choose another with --listen" in error
    assert "--upstream: expected an address" in (await command("serve", "--upstream", "ftp://x"))[2]


async def test_flags_beat_the_file(start):
    sidecar = await start("server: {listen: 127.0.0.1:1}\nupstream: {url: 127.0.0.1:2}")
    assert (await sidecar.post()).status == 200


async def test_the_wheel_carries_every_module_the_examples_the_units_and_the_page(tmp_path, start):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    wanted = {str(path.relative_to(source)) for path in source.glob("sidecar/**/*.py")}
    wanted |= {
        f"sidecar/{path.relative_to(source)}"
        for folder in ("conf", "systemd")
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    assert wanted - packed == set()

    installed = tmp_path / "installed"
    install = ("install", "-q", "--no-deps", "--target", installed, next(tmp_path.glob("*.whl")))
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    (installed / "sidecar/service/page/static/only-here.css").touch()
    sidecar = await start(env={"PYTHONPATH": str(installed), "PYTHONSAFEPATH": "1"})
    assert (await sidecar.http.get("/sidecar/static/only-here.css")).status == 200
    assert "static/main.js" in await (await sidecar.http.get("/sidecar/")).text()
    for file in (ROOT / "sidecar/service/page/static").iterdir():
        assert await (await sidecar.http.get(f"/sidecar/static/{file.name}")).read() == file.read_bytes()
