"""A restart, an upgrade and a stop on a real systemd with a real Ollama, while calls of the official SDKs wait."""

import json
import sys
import time

import pytest

from tests.support import real_ollama
from tests.support.container import wait_for
from tests.support.machine import CONFIG, INSTALL, booted

pytestmark = pytest.mark.xdist_group("systemd")

CALLS = 100


@pytest.fixture(scope="module")
def machine():
    with booted() as machine:
        machine.ensure_installed().write(CONFIG, "queue: {keepAliveAfter: 1s}")
        machine.run("systemctl reload ollama-sidecar")
        yield machine


def waiting(machine):
    status = json.loads(machine.run("ollama-sidecar status --json"))
    return [request["id"] for request in status["waiting"]]


def with_calls_waiting(machine, script):
    """Runs it while a pause holds the calls. Returns how each call ended, and their ids."""
    machine.run("ollama-sidecar pause --all")
    program = (sys.executable, "-m", "tests.support.sdk_calls", "http://127.0.0.1:11434", real_ollama.MODEL, str(CALLS))
    calls = machine.start_on_its_network(*program)
    try:
        wait_for(lambda: len(waiting(machine)) == CALLS, timeout=180)
        queued = waiting(machine)
        time.sleep(1.5)  # the streams get their headers
        machine.run(script)
        return json.loads(calls.communicate(timeout=300)[0]), queued
    finally:
        calls.kill()


@pytest.mark.parametrize("is_upgrade", [False, True], ids=["restart", "upgrade"])
def test_no_waiting_call_is_lost(machine, is_upgrade):
    old_build = machine.run("echo /opt/ollama-sidecar/build-*")
    if is_upgrade:
        machine.change_build()
    restart = INSTALL if is_upgrade else "systemctl restart ollama-sidecar"
    endings, queued = with_calls_waiting(machine, f"{restart}; ollama-sidecar resume --all")

    assert endings == [True] * CALLS
    assert (machine.run("echo /opt/ollama-sidecar/build-*") != old_build) == is_upgrade
    this_process = f"_PID={machine.show('MainPID')}"
    assert machine.says("took over", this_process)[0]["REQUESTS"] == str(CALLS)
    wait_for(lambda: len(machine.journal(f"{this_process} MODEL={real_ollama.MODEL} STATUS=200")) >= CALLS)
    assert set(queued) <= {entry.get("REQUEST_ID") for entry in machine.journal(this_process)}
    assert machine.show("NFileDescriptorStore") == "0"


def test_a_stop_tells_each_waiting_call_why_it_ends(machine):
    machine.write(CONFIG, "queue: {keepAliveAfter: null}")
    machine.run("systemctl reload ollama-sidecar")
    endings, _ = with_calls_waiting(machine, "systemctl stop ollama-sidecar.socket")
    assert all("try again in a moment" in ending for ending in endings)
