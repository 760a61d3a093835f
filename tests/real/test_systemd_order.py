"""The order in which Ollama and the sidecar start and stop, with a start hook that calls Ollama's usual address."""

import json
import time

import pytest

from tests.support import real_ollama
from tests.support.container import wait_for
from tests.support.machine import CONFIG, CURL, DRY_RUN, INSTALL, booted, endless_answer

pytestmark = pytest.mark.xdist_group("systemd")

HOOK = f"""\
[Service]
ExecStartPost=/usr/bin/curl --silent --fail --retry 10 --retry-connrefused --retry-delay 1 \\
    --data '{{"model": "{real_ollama.MODEL}", "keep_alive": -1}}' http://127.0.0.1:11434/api/generate
"""


@pytest.fixture(scope="module")
def machine():
    with booted() as machine:
        machine.write("/etc/systemd/system/ollama.service.d/preload.conf", HOOK)
        machine.run("systemctl daemon-reload")
        yield machine


def assert_preloaded(machine):
    assert machine.show("ActiveState", "ollama") == "active"
    assert machine.show("NRestarts", "ollama") == "0"
    assert machine.is_sidecar()
    assert real_ollama.MODEL in machine.get("/api/ps").stdout


def test_the_hook_works_at_install(machine):
    machine.run(DRY_RUN)
    began = time.monotonic()
    machine.run(INSTALL)
    print(f"install took {time.monotonic() - began:.1f} s")
    assert_preloaded(machine)
    assert machine.logged("CALLER=ollama@localhost/curl")["STATUS"] == "200"


def test_the_hook_works_when_ollama_restarts_and_the_sidecar_stays_up(machine):
    pid = machine.ensure_installed().show("MainPID")
    machine.run("systemctl restart ollama")
    assert_preloaded(machine)
    assert machine.show("MainPID") == pid


def test_the_hook_works_after_a_reboot(machine):
    machine.ensure_installed().reboot()
    assert_preloaded(machine)
    assert machine.chat()["done"]


def begin_answer(machine, tokens):
    """Into /root/answer. The client is a unit with no dependencies, so that a shutdown leaves it to the end."""
    client = f"{CURL} --output /root/answer {endless_answer(tokens)}"
    machine.run(f"rm -f /root/answer; systemd-run --property=DefaultDependencies=no {client}")
    wait_for(lambda: machine.attempt("test -s /root/answer").returncode == 0)


def test_at_shutdown_a_running_answer_ends_before_ollama_is_stopped(machine):
    machine.ensure_installed().run("systemctl restart ollama")  # the order has to outlive this
    begin_answer(machine, 100)
    machine.reboot()

    assert json.loads(machine.run("tail -n 1 /root/answer"))["done"]
    log = machine.run("journalctl --boot=-1 --output=cat --unit=ollama --unit=ollama-sidecar")
    began = log.rindex("Stopping ollama-sidecar.service")
    answered = log.rindex("200 root@localhost/curl")
    assert began < answered < log.rindex("Stopped ollama-sidecar.service") < log.rindex("Stopping ollama.service")


def test_an_answer_that_outlasts_the_drain_does_not_hold_up_the_shutdown(machine):
    machine.ensure_installed().write(CONFIG, "server: {drainTimeout: 1s}")
    machine.run("systemctl restart ollama-sidecar")
    begin_answer(machine, 2000)
    machine.reboot()
    assert "error" in json.loads(machine.run("tail -n 1 /root/answer"))
    assert "timed out" not in machine.run("journalctl --boot=-1 --identifier=systemd")
