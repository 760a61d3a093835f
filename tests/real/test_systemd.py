"""An operator's whole round, on a real systemd with a real Ollama. The steps share one machine, and run in order."""

import json
import re

import pytest

from tests.support import real_ollama
from tests.support.container import wait_for
from tests.support.machine import CLONE, CONFIG, CURL, DRY_RUN, INSTALL, OLLAMA_UNIT, as_alice, booted, endless_answer
from tests.support.process import chat, key_entry

pytestmark = pytest.mark.xdist_group("systemd")


@pytest.fixture(scope="module")
def machine():
    with booted() as machine:
        yield machine


@pytest.fixture
def installed(machine):
    return machine.ensure_installed()  # for a step that is run alone


def test_a_first_command_under_sudo_leaves_the_clone_to_its_owner(machine):
    machine.run(as_alice("sudo ./run --version"))
    assert machine.run(f"find {CLONE} -user root") == ""


def test_a_dry_run_changes_nothing(machine):
    plan = machine.run(DRY_RUN)
    assert "OLLAMA_HOST=127.0.0.1:11436" in plan
    assert "systemctl restart ollama.service" in plan
    assert plan.endswith("sudo ./run install")
    assert machine.files() == machine.stock


def test_a_failed_install_is_rolled_back(machine):
    machine.write(CONFIG, "admin: {tokenEnv: NOT_SET}")
    before = machine.files()
    result = machine.attempt(INSTALL)
    assert result.returncode == 1
    assert "NOT_SET is not set" in result.stderr
    assert "was rolled back" in result.stderr
    assert "While rolling back" not in result.stderr
    assert machine.files() == before
    assert not machine.is_sidecar()
    machine.run("rm -r /etc/ollama-sidecar")


def test_install_puts_the_sidecar_on_ollamas_address(machine):
    printed = machine.run(INSTALL)
    assert "sudo journalctl -u ollama-sidecar" in printed
    page, show_token = re.search(r"Page: +(\S+).*\nToken: +(.*)", printed).groups()
    machine.run(f'{CURL} -H "Authorization: Bearer $({show_token})" {page}totals?days=1')
    assert machine.is_sidecar()
    assert not machine.is_sidecar("127.0.0.1:11436")
    assert machine.chat()["eval_count"] == 3
    assert real_ollama.MODEL in machine.run("runuser -u bob -- /opt/ollama/bin/ollama list")
    assert "slots: found for each model" in machine.run(f"ollama-sidecar check --config {CONFIG}")
    assert machine.get("/api/tags", options="-H 'Host: gpu.example.com'").returncode  # as Ollama refused it
    assert re.search(r"\d+ running.*\d+ waiting", machine.show("StatusText"))


def test_the_service_is_sandboxed_and_its_units_are_valid(installed):
    process = installed.run(f"cd /proc/{installed.show('MainPID')}; cat status limits")
    assert not re.search(r"Uid:\s+0\s", process)
    assert re.search(r"Seccomp:\s+2", process)
    assert int(re.search(r"Max open files\s+(\d+)", process)[1]) > 1024
    verdict = installed.run("systemd-analyze security ollama-sidecar").splitlines()[-1]
    print(verdict)
    assert float(re.search(r": (\d+\.\d)", verdict)[1]) <= 1.5
    assert installed.run("systemd-analyze verify /etc/systemd/system/ollama*.service ollama-sidecar.socket 2>&1") == ""


def test_the_journal_can_be_searched_by_field_and_level(installed):
    installed.chat(options="-H 'X-User-ID: carol'")
    entry = installed.logged("CALLER=carol")
    assert re.match(r"200 carol smol:latest /api/chat, \d+\+3 tokens in .*wait", entry["MESSAGE"])
    assert {"WAIT_OWN_LIMIT_MS", "WAIT_OTHERS_MS", "WAIT_LOAD_MS"} <= entry.keys()
    installed.get("/api/tags", options="-H 'Host: gpu.example.com' -H 'X-User-ID: dave'")
    assert installed.logged("-p warning CALLER=dave")["STATUS"] == "403"
    assert not installed.journal("-p warning CALLER=carol")


def test_two_unix_users_are_two_callers(installed):
    for user in ("alice", "bob"):
        installed.chat(user)
        assert installed.logged(f"CALLER={user}@localhost/curl")["STATUS"] == "200"
    wait_for(lambda: "bob@localhost/curl" in installed.run("ollama-sidecar usage --csv"))
    assert json.loads(installed.run("ollama-sidecar status --json"))["waiting"] == []
    without_sudo = installed.run(as_alice("ollama-sidecar status"))
    assert "alice@localhost has used" in without_sudo
    assert "bob" not in without_sudo


def test_reload_applies_a_good_file_and_fails_on_a_broken_one(installed):
    pid, good = installed.show("MainPID"), installed.run(f"cat {CONFIG}") + "\nqueue:\n  capacity: 77\n"
    installed.write(CONFIG, good)
    wait_for(lambda: installed.says("queue.capacity 10000 -> 77"))
    before = len(installed.says("rate limit configuration reloaded"))
    installed.run("systemctl reload ollama-sidecar")
    wait_for(lambda: len(installed.says("rate limit configuration reloaded")) > before)

    installed.write(CONFIG, "queue: {capacity: many}")
    assert installed.attempt("systemctl reload ollama-sidecar").returncode
    wait_for(lambda: installed.says("the old one stays in force", "-p err"))
    assert installed.chat()["done"]
    assert installed.show("MainPID") == pid
    installed.write(CONFIG, good)


def test_a_restart_on_a_bad_file_leaves_nobody_hanging(installed):
    good = installed.run(f"cat {CONFIG}")
    installed.write(CONFIG, good.replace("77", "many"))
    installed.run("systemctl restart ollama-sidecar")
    assert installed.chat()["done"]
    wait_for(lambda: installed.says("started on the last good one", "-p err"))
    assert "queue.capacity" in installed.run("ollama-sidecar status")

    installed.write(CONFIG, f"{good}\nauth:\n\tkeys: [{key_entry('erin')}]\n")
    installed.run("systemctl restart ollama-sidecar")
    assert "configuration has a fault" in installed.chat()["error"]
    assert "every request is refused" in installed.run("ollama-sidecar status")
    installed.write(CONFIG, good + "\n")
    installed.run("systemctl reload ollama-sidecar")
    assert installed.chat()["done"]


def test_an_emptied_state_folder_is_filled_again(installed):
    installed.run("rm /var/lib/ollama-sidecar/*")
    wait_for(lambda: installed.attempt("ollama-sidecar status").returncode == 0)
    installed.chat("bob")
    wait_for(lambda: "bob@localhost/curl" in installed.attempt("ollama-sidecar usage --csv").stdout)


def test_restart_refuses_no_connection_and_reads_the_secrets(installed):
    pid = installed.show("MainPID")
    installed.run(f"""
        (umask 077; echo ADMIN_TOKEN=for-the-test > /etc/ollama-sidecar/secrets.env)
        echo 'admin: {{tokenEnv: ADMIN_TOKEN}}' >> {CONFIG}
    """)
    result, statuses = installed.requests_during("systemctl restart ollama-sidecar")
    assert result.returncode == 0
    assert set(statuses) == {"200"}
    assert len(statuses) > 1
    assert installed.show("MainPID") != pid
    metrics = installed.get("/metrics", options="-H 'Authorization: Bearer for-the-test'").stdout
    assert "sidecar_process_resident_memory_bytes" in metrics  # the sandbox leaves enough of /proc for it


def test_restart_lets_a_running_answer_finish(installed):
    body = json.dumps(chat(40, "Tell a long story.", real_ollama.MODEL, stream=True))
    client = installed.start(f"{CURL} --no-buffer --data '{body}' http://127.0.0.1:11434/api/chat")
    client.stdout.readline()
    installed.run("systemctl restart ollama-sidecar")
    assert json.loads(client.stdout.readlines()[-1])["done"]
    client.communicate()


def test_an_upgrade_of_ollama_leaves_the_sidecar_in_front(installed):
    pid = installed.show("MainPID")
    installed.write("/etc/systemd/system/ollama.service", OLLAMA_UNIT)
    installed.run("systemctl daemon-reload; systemctl restart ollama")
    assert installed.chat()["done"]
    assert installed.is_sidecar()
    assert installed.show("MainPID") == pid


def test_the_watchdog_replaces_a_frozen_sidecar(installed):
    short = "/run/systemd/system/ollama-sidecar.service.d/watchdog.conf"
    installed.write(short, "[Service]\nWatchdogSec=3\n")
    installed.run("systemctl daemon-reload; systemctl restart ollama-sidecar")
    pid = installed.show("MainPID")
    installed.run(f"kill -STOP {pid}")
    wait_for(lambda: installed.show("MainPID") != pid)
    installed.run(f"rm {short}; systemctl daemon-reload")
    assert installed.get("/api/version").returncode == 0
    assert installed.says("Watchdog timeout")


def test_install_restarts_nothing_when_nothing_changed(installed):
    pids = installed.show("MainPID", "ollama ollama-sidecar")
    installed.pull()
    for command in (DRY_RUN, INSTALL, "ollama-sidecar install"):
        assert "nothing was restarted" in installed.run(command)
    assert installed.show("MainPID", "ollama ollama-sidecar") == pids


def test_install_starts_a_sidecar_that_is_up_to_date_but_stopped(installed):
    installed.run("systemctl stop ollama-sidecar.socket")
    installed.run(INSTALL)
    assert installed.is_sidecar()


def test_install_only_starts_an_ollama_that_is_stopped(installed):
    pid = installed.show("MainPID")
    installed.run(f"systemctl stop ollama; {INSTALL}")
    assert installed.chat()["done"]
    assert installed.show("MainPID") == pid


def test_an_upgrade_is_one_restart_and_the_old_process_keeps_its_files_while_it_drains(installed):
    old_build = installed.run("echo /opt/ollama-sidecar/build-*")
    untouched = installed.show("InvocationID", "ollama ollama-sidecar.socket")
    installed.run(f"echo '# Another comment.' >> {CLONE}/systemd/ollama-sidecar.socket")
    installed.change_build()
    client = installed.start(f"exec {CURL} {endless_answer()}")
    client.stdout.readline()
    upgrade = installed.start(INSTALL)
    wait_for(lambda: installed.show("ActiveState") == "deactivating")
    assert f"{old_build}/packages" in installed.run(f"cat /proc/{installed.show('MainPID')}/cmdline")
    installed.run(f"test -e {old_build}/packages/sidecar/__init__.py")
    client.stdout.close()  # which ends the answer
    client.wait()

    printed = upgrade.communicate()[0]
    assert upgrade.returncode == 0
    assert re.findall("^systemctl (.*)", printed, re.MULTILINE) == ["daemon-reload", "restart ollama-sidecar.service"]
    assert installed.show("InvocationID", "ollama ollama-sidecar.socket") == untouched
    installed.run(f"test ! -e {old_build}")


def test_a_failed_upgrade_brings_the_old_version_back(installed):
    installed.run(f"echo 'import a_missing_module' >> {CLONE}/sidecar/cli/serve.py")
    before = installed.files()
    result, statuses = installed.requests_during(INSTALL)
    installed.pull()
    assert "a_missing_module" in result.stderr
    assert "was rolled back" in result.stderr
    assert set(statuses) == {"200"}
    assert installed.files() == before
    assert installed.show("ActiveState", "ollama-sidecar-drain") == "active"
    assert installed.run(f"find {CLONE} -user root") == ""  # although pip had work to do under sudo


def test_an_upgrade_from_a_python_under_home_disturbs_nobody(installed):
    ollama, pid, config = installed.show("MainPID", "ollama"), installed.show("MainPID"), installed.run(f"cat {CONFIG}")
    installed.run("""
        mkdir -p /home/alice/.pyenv/bin /home/alice/.pyenv/lib; cd /home/alice/.pyenv
        cp /usr/bin/python3.11 bin; cp -a /usr/lib/python3.11 lib
    """)
    installed.run(f"rm -r {CLONE}/.venv")
    installed.run(as_alice("env PYTHON=/home/alice/.pyenv/bin/python3.11 ./run install --dry-run"))
    result, statuses = installed.requests_during(INSTALL)
    assert result.returncode == 0, result.stderr
    assert set(statuses) == {"200"}
    assert installed.show("MainPID") != pid
    assert re.match(
        r"/opt/ollama-sidecar/build-\w+/python/", installed.run(f"readlink /proc/{installed.show('MainPID')}/exe")
    )
    assert installed.show("MainPID", "ollama") == ollama
    assert installed.run(f"cat {CONFIG}") == config


def test_install_follows_ollama_host_from_an_environment_file(installed):
    installed.write("/etc/default/ollama", 'OLLAMA_HOST="0.0.0.0:8080"\n')
    installed.run(f"rm {CONFIG}; ollama-sidecar install")
    assert installed.is_sidecar("127.0.0.2:8080")
    assert installed.is_sidecar("[::1]:8080")
    assert installed.get("/api/version").returncode
    assert installed.get("/api/version", "127.0.0.2:11436").returncode
    assert installed.chat("bob", "-A script -H 'Host: gpu.example.com'", "127.0.0.1:8080")["done"]
    installed.logged("CALLER=bob@localhost/script")  # also through a socket for both IPv4 and IPv6


def test_install_moves_back_although_the_kept_file_has_keys_and_another_address(installed):
    installed.write(CONFIG, f"server: {{listen: '0.0.0.0:8080'}}\nauth: {{keys: [{key_entry('erin')}]}}")
    result = installed.attempt("rm -f /etc/default/ollama; ollama-sidecar install")
    assert result.returncode == 0
    assert "set server.listen to 127.0.0.1:11434" in result.stderr
    assert "every caller needs one" not in result.stderr
    assert installed.get("/api/tags").returncode
    assert installed.get("/api/tags", options="-H 'x-api-key: erin-secret'").returncode == 0


def test_the_sidecar_starts_whenever_ollama_does(installed):
    installed.run("systemctl stop ollama ollama-sidecar.socket ollama-sidecar; systemctl start default.target")
    assert installed.is_sidecar()


def test_a_dry_run_of_uninstall_needs_no_root_and_changes_nothing(installed):
    before = installed.files(), installed.show("MainPID", "ollama ollama-sidecar")
    plan = installed.run("runuser -u bob -- ollama-sidecar uninstall --dry-run 2>&1")
    assert "remove /opt/ollama-sidecar\n" in plan
    assert "systemctl restart ollama.service" in plan
    assert "/k/KEY, /as/NAME or /background stop working" in plan
    assert (installed.files(), installed.show("MainPID", "ollama ollama-sidecar")) == before


def test_uninstall_restores_ollama_and_keeps_config_and_state(installed):
    assert "would write such a key to its journal" in installed.run("ollama-sidecar uninstall 2>&1")
    assert installed.get("/api/version").returncode == 0
    assert not installed.is_sidecar()
    assert [line for line in installed.files() if "/etc/ollama-sidecar" not in line] == installed.stock
    assert installed.run("systemctl list-units --all --no-legend 'ollama-sidecar*'") == ""
    installed.run(f"test -s {CONFIG}; test -s /var/lib/ollama-sidecar/usage.sqlite3")
    assert "not installed" in installed.run(as_alice("sudo ./run uninstall"))


def test_a_new_install_says_that_the_kept_file_requires_keys(machine):
    machine.write(CONFIG, f"auth: {{keys: [{key_entry('erin')}]}}")
    assert "every caller needs one" in machine.attempt(DRY_RUN).stderr


def test_the_line_that_uninstall_prints_deletes_what_it_kept(installed):
    printed = installed.run("ollama-sidecar uninstall 2>&1")
    assert "asks nobody for a key" in printed
    installed.run(re.search("sudo rm .*", printed)[0])
    assert installed.run("find /etc /var/lib -name ollama-sidecar") == ""
