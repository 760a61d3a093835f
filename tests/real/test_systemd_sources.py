"""What `install` can start from: the last release, a clone with the valkey extra, and pipx. The steps run in order."""

import pytest

from tests.support import needs
from tests.support.machine import CLONE, DRY_RUN, INSTALL, SOURCES, as_alice, booted

pytestmark = pytest.mark.xdist_group("systemd")

PACKAGES = "/opt/ollama-sidecar/build-*/packages"


@pytest.fixture(scope="module")
def machine():
    with booted() as machine:
        yield machine


def test_the_last_release_is_upgraded_by_its_documented_line_and_ollama_stays_up(machine):
    release = needs.last_release(*SOURCES.split())
    machine.run(f"cd {CLONE}; rm -r {SOURCES}; tar x; chown -R alice: .", release.decode())
    machine.run(f"{DRY_RUN}; {INSTALL}")
    assert machine.chat("bob")["done"]
    ollama = machine.show("MainPID", "ollama")

    machine.pull()
    machine.run(DRY_RUN)
    result, statuses = machine.requests_during(INSTALL)
    assert result.returncode == 0, result.stderr
    assert set(statuses) == {"200"}
    machine.run(f"diff -r --exclude=__pycache__ /checkout/sidecar/cli {PACKAGES}/sidecar/cli")
    assert machine.show("MainPID", "ollama") == ollama
    assert "packages" not in machine.run("ls /opt/ollama-sidecar").split()
    assert machine.show("ActiveState", "ollama-sidecar-drain") == "active"
    assert "bob@localhost/curl" in machine.run("ollama-sidecar usage --csv")


def test_the_service_gets_the_valkey_extra_once_the_clone_has_it_and_no_other_package(machine):
    machine.ensure_installed()
    assert "valkey" not in machine.run(f"ls {PACKAGES}").split()
    machine.run(as_alice(".venv/bin/pip install wheel -e '.[valkey]'"))
    machine.run(INSTALL)
    assert {"valkey", "wheel", "pip"} & set(machine.run(f"ls {PACKAGES}").split()) == {"valkey"}


def test_a_module_that_was_deleted_leaves_the_service(machine):
    machine.run(as_alice("touch sidecar/obsolete.py"))
    machine.run(f"{INSTALL}; test -e {PACKAGES}/sidecar/obsolete.py")
    machine.pull()
    machine.run(f"{INSTALL}; test ! -e {PACKAGES}/sidecar/obsolete.py")


def test_install_works_after_pipx_and_needs_neither_the_clone_nor_pipxs_venv_afterwards(machine):
    machine.run(as_alice("sudo ./run uninstall"))
    machine.run(as_alice("pipx install ."))
    machine.run(f"rm -r {CLONE}; /home/alice/.local/bin/ollama-sidecar install")
    machine.run("rm -r /home/alice/.local; systemctl restart ollama-sidecar")
    assert machine.is_sidecar()
    assert machine.chat()["done"]
