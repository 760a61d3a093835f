"""What `install` plans, copies and rolls back. Only the systemd tests in tests/real really install."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
from importlib import resources
from pathlib import Path

import pytest

from sidecar.cli import Failure, install, main
from sidecar.cli.installer import builds, package_copy, paths
from sidecar.cli.installer.ollama_service import Ollama, new_address
from sidecar.cli.installer.plan import Change, applied, write
from sidecar.config.load import parse
from sidecar.config.values import Address
from tests.support import needs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")

BEHIND = Address("127.0.0.1", 11436)
LOCAL, PUBLIC = Ollama(Address("127.0.0.1", 11434), None, True), Ollama(Address("", 11434), 4, True)


@pytest.fixture
def dry_run(tmp_path, monkeypatch, capsys):
    """`install --dry-run`, with a systemctl that shows these properties of ollama.service and can do nothing else."""
    if paths.CONFIG.exists() or paths.SERVICE_UNIT.exists():
        pytest.skip("the plan depends on the sidecar that is installed on this machine")
    systemctl = tmp_path / "systemctl"
    systemctl.write_text('#!/bin/sh\ncase $1 in show) printenv "${3#*=}";; show-environment) ;; *) exit 1;; esac\n')
    systemctl.chmod(0o755)
    stock = {"LoadState": "loaded", "NeedDaemonReload": "no", "ActiveState": "active"}
    stock |= {"Environment": "PATH=/usr/bin", "EnvironmentFiles": "", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    monkeypatch.setattr(package_copy, "PACKAGES", Path(sysconfig.get_path("purelib")).resolve())  # as if not editable
    monkeypatch.setattr(sys, "argv", ["ollama-sidecar", "install", "--dry-run"])

    def run(**properties):
        for name, value in (stock | properties).items():
            monkeypatch.setenv(name, value)
        return main(), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("environment", "listens", "any_host"),
    [
        ("", "127.0.0.1:11434", False),
        ("OLLAMA_HOST=", "127.0.0.1:11434", False),
        ("OLLAMA_HOST=0.0.0.0", "11434", True),
        ('"NOTE=OLLAMA_HOST=1 2" "OLLAMA_HOST= :8080 "', "8080", True),
        ("OLLAMA_HOST=http://localhost", "127.0.0.1:80", False),
        ("OLLAMA_HOST=192.168.1.5:9000/path", "192.168.1.5:9000", True),
        ('"OLLAMA_HOST=[::1]:9000"', "[::1]:9000", False),
    ],
)
def test_the_socket_takes_the_address_that_ollama_had(dry_run, environment, listens, any_host):
    code, plan, _ = dry_run(Environment=environment)
    assert code == 0
    assert f"ListenStream={listens}\n" in plan
    assert ('allowedHosts: ["*"]' in plan) == any_host


def test_the_last_environment_file_wins(dry_run, tmp_path):
    (tmp_path / "a.env").write_text("OLLAMA_HOST=:1\nTOKEN=secret\n")
    (tmp_path / "b.env").write_text('OLLAMA_HOST="127.0.0.1:2"\n# OLLAMA_HOST=:3\n')
    files = f"{tmp_path}/*.env (ignore_errors=no)\n{tmp_path}/absent (ignore_errors=yes)"
    _, plan, _ = dry_run(Environment="OLLAMA_HOST=:4", EnvironmentFiles=files)
    assert "ListenStream=127.0.0.1:2\n" in plan
    assert "secret" not in plan


@pytest.mark.parametrize(
    ("properties", "says"),
    [
        ({"LoadState": "not-found"}, "no usable ollama.service (not-found)"),
        ({"NeedDaemonReload": "yes"}, "systemctl daemon-reload"),
        ({"Environment": "OLLAMA_HOST=:0"}, "expected a fixed port"),
        ({"Environment": "OLLAMA_HOST=:99999"}, "OLLAMA_HOST in ollama.service: expected an address"),
        ({"PATH": "/nonexistent"}, "without systemd, use `ollama-sidecar serve`"),
    ],
)
def test_what_cannot_be_installed_is_explained(dry_run, properties, says):
    code, plan, error = dry_run(**properties)
    assert (code, plan) == (1, "")
    assert says in error


def test_ollama_moves_to_a_port_that_is_free_and_not_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr("sidecar.cli.installer.ollama_service.OLLAMA_ADDRESS", earlier := tmp_path / "earlier.env")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        own, free = needs.free_port(), needs.free_port()
        monkeypatch.setattr("sidecar.cli.installer.ollama_service._SPARE_PORTS", [taken.getsockname()[1], own, free])
        ollama = LOCAL._replace(address=Address("", own))
        assert new_address(ollama).port not in (own, taken.getsockname()[1])
        earlier.write_text("OLLAMA_HOST=127.0.0.1:1234\n")
        assert new_address(ollama).port == 1234


@pytest.mark.parametrize("ollama", [LOCAL, PUBLIC, LOCAL._replace(address=Address("::1", 80))])
def test_the_first_config_is_valid_and_agrees_with_ollama(tmp_path, ollama):
    (config := tmp_path / "config.yaml").write_text(install.first_config(ollama, BEHIND))
    assert parse(config.read_bytes()).queue.slots is None
    assert list(install.disagreements(config, ollama, BEHIND)) == []


def test_a_kept_config_is_compared_with_ollama(tmp_path):
    (config := tmp_path / "config.yaml").write_text("queue: {slots: 1}")
    addresses, hosts, slots = install.disagreements(config, PUBLIC, BEHIND)
    assert "0.0.0.0:11434" in addresses
    assert "allowedHosts" in hosts
    assert "OLLAMA_NUM_PARALLEL is 4" in slots
    for text, says in (("queue: {slots: some}", "line 1"), ("server: {listen: 11434}", "at itself")):
        config.write_text(text)
        with pytest.raises(Failure, match=says):
            list(install.disagreements(config, PUBLIC, BEHIND))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_text() for path in folder.rglob("*")}


@pytest.fixture
def changes(tmp_path):
    (tmp_path / "tree").mkdir()
    for name in ("replaced", "same", "tree/leaf"):
        (tmp_path / name).write_text("old")
    written = {"replaced": "new", "same": "old", "folder/added": "new"}
    writes = [change for name, text in written.items() for change in write(tmp_path / name, text)]
    return [*writes, Change("remove", tmp_path / "tree")]


def test_applied_changes_leave_nothing_else_behind(tmp_path, changes):
    with applied(changes):
        assert len(changes) == 3
    assert contents(tmp_path) == {"replaced": "new", "same": "old", "folder": False, "folder/added": "new"}


def test_changes_are_undone_by_an_interruption_or_a_failed_write(tmp_path, changes):
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt), applied(changes):
        raise KeyboardInterrupt
    assert contents(tmp_path) == before
    full_disk = Change("write", tmp_path / "same", lambda new: (new.touch(), Path("/dev/full").write_text("new")))
    with pytest.raises(Failure, match=r"cannot write .*same: .*No space left"), applied([*changes, full_disk]):
        pass
    assert contents(tmp_path) == before


@pytest.fixture
def packages(tmp_path, monkeypatch):
    """A private venv's packages: the sidecar, and one dependency."""
    folder = tmp_path / "site-packages"
    shutil.copytree(needs.ROOT / "sidecar", folder / "sidecar")
    (folder / "dependency-1.dist-info").mkdir(mode=0o700)
    (folder / "dependency.py").touch(mode=0o600)
    folder.chmod(0o700)
    monkeypatch.setattr(package_copy, "PACKAGES", folder)
    return folder


def test_the_copy_runs_by_itself_and_all_can_read_it(tmp_path, packages):
    package_copy.make(tmp_path / "made")
    shutil.rmtree(packages)
    copy = (tmp_path / "made").rename(tmp_path / "moved here")
    (tmp_path / "link").symlink_to(copy / "bin/ollama-sidecar")
    assert subprocess.check_output([tmp_path / "link", "--version"], text=True).startswith("ollama-sidecar ")
    assert {path.stat().st_mode & 0o777 for path in copy.rglob("*")} == {0o644, 0o755}


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setattr(builds, "PROGRAM", tmp_path / "opt")
    monkeypatch.setattr(builds, "LAUNCHER", tmp_path / "opt/bin/ollama-sidecar")
    monkeypatch.setattr(package_copy, "require_venv", lambda: None)
    return tmp_path / "opt"


def install_build():
    with applied(list(builds.changes())):
        return builds.LAUNCHER.resolve().parents[1]


def test_a_build_is_current_until_its_code_or_its_python_changes(packages, program, monkeypatch):
    build = install_build()
    (packages / "dependency-1.dist-info/direct_url.json").write_text("another checkout")
    (packages / "dependency.py").touch()
    assert not list(builds.changes())
    with monkeypatch.context() as upgraded:
        upgraded.setattr("platform.python_version", lambda: "3.99.0")
        assert list(builds.changes())
    (build / "packages/dependency.py").unlink()
    assert [change.path for change in builds.changes()] == [build]


def test_the_old_build_stays_in_its_place_until_it_is_removed_as_unused(packages, program):
    old = install_build()
    (packages / "dependency.py").write_text("VERSION = 2")
    new = install_build()
    assert (old / "packages/dependency.py").read_text() == ""
    assert (new / "packages/dependency.py").read_text() == "VERSION = 2"
    builds.remove_unused()
    assert set(program.iterdir()) == {program / "bin", new}


def test_a_folder_that_holds_something_else_is_left_alone(packages, program):
    (program / "bin").mkdir(parents=True)
    (program / "bin/ollama-sidecar").write_text("somebody's venv")
    with pytest.raises(Failure, match="holds something else"):
        list(builds.changes())


def test_a_checkout_is_not_copied():
    with pytest.raises(Failure, match=r"use `./run install` or pipx"):
        package_copy.require_venv()


def test_the_units_name_the_paths_that_install_writes():
    units = resources.files("sidecar.systemd")
    assert f"ExecStart={paths.LAUNCHER} serve --config {paths.CONFIG}" in (units / paths.SERVICE).read_text()
    assert f"EnvironmentFile={paths.OLLAMA_ADDRESS}\n" in (units / paths.OLLAMA_DROP_IN.name).read_text()
