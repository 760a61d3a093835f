"""An operator's whole round, on a real systemd with a real Ollama. The steps share one machine, and run in order."""

import json
import re
from pathlib import Path

import pytest

from tests.support import needs, real_ollama
from tests.support.container import VENV, Container, wait_for
from tests.support.process import chat, key_entry

pytestmark = pytest.mark.xdist_group("systemd")

CONFIG = "/etc/ollama-sidecar/config.yaml"
INSTALL = f"umask 077; {VENV}/bin/ollama-sidecar install"
CURL = "curl --silent --show-error --fail-with-body --max-time 120"
# As Ollama's install script writes it.
OLLAMA_UNIT = """\
[Unit]
Description=Ollama Service
After=network-online.target

[Service]
ExecStart=/opt/ollama/bin/ollama serve
User=ollama
Group=ollama
Restart=always
RestartSec=3
Environment="PATH=/usr/local/bin:/usr/bin:/bin"

[Install]
WantedBy=default.target
"""
OLLAMA_OVERRIDE = """\
[Service]
Environment=OLLAMA_MODELS=/models OLLAMA_NOPRUNE=1 OLLAMA_NO_CLOUD=1 "OLLAMA_NUM_PARALLEL=2"
EnvironmentFile=-/etc/default/ollama
"""


class Machine(Container):
    def show(self, name, unit="ollama-sidecar"):
        return self.run(f"systemctl show --value --property={name} {unit}")

    def files(self):
        """Everything that install may touch, with its content."""
        places = "/etc/systemd/system /etc/ollama-sidecar /usr/local/bin"
        listing = (
            f"find {places} /opt -maxdepth 2 -not -path '/opt/ollama/*'; find {places} -type f -exec md5sum {{}} +"
        )
        return sorted(self.attempt(f"set +e; {listing}").stdout.splitlines())

    def get(self, path, address="127.0.0.1:11434", options=""):
        return self.attempt(f"{CURL} {options} http://{address}{path}")

    def is_sidecar(self, address="127.0.0.1:11434"):
        wait_for(lambda: self.get("/", address).returncode == 0)
        return self.get("/sidecar/health", address).returncode == 0

    def chat(self, user="root", options="", address="127.0.0.1:11434"):
        command = f"runuser -u {user} -- {CURL} {options} --data @- http://{address}/api/chat"
        return json.loads(self.attempt(command, json.dumps(chat(model=real_ollama.MODEL))).stdout)

    def journal(self, query=""):
        lines = self.run(f"journalctl -u ollama-sidecar --all --output=json {query}").splitlines()
        return [json.loads(line) for line in lines]

    def logged(self, query):
        return wait_for(lambda: self.journal(query))[-1]

    def says(self, text, query=""):
        return [entry for entry in self.journal(query) if text in entry["MESSAGE"]]

    def requests_during(self, script):
        """Runs it while a client makes one new connection after another, and gives each one's status."""
        ask = "curl -s -o /dev/null -m 60 -w '%{http_code}\\n' http://127.0.0.1:11434/api/version || true"
        client = self.start(
            f"rm -f /run/done; for n in $(seq 2000); do {ask}; [ -e /run/done ] && break; sleep .05; done"
        )
        first = client.stdout.readline()
        try:
            result = self.attempt(script)
        finally:
            self.run("touch /run/done")
        return result, (first + client.communicate(timeout=120)[0]).split()


@pytest.fixture(scope="module")
def machine():
    prefix = Path(needs.program("ollama")).resolve().parents[1]
    models = real_ollama.HOME / ".ollama/models"
    unbooted = Machine({"/checkout": needs.ROOT, "/opt/ollama": prefix, "/models": models})
    with real_ollama.RealOllama():
        pass  # it has made the models
    with unbooted as machine:
        machine.write("/etc/systemd/system/ollama.service", OLLAMA_UNIT)
        machine.write("/etc/systemd/system/ollama.service.d/override.conf", OLLAMA_OVERRIDE)
        machine.run(f"""
            systemctl enable --now ollama
            mkdir /tmp/source; cd /checkout
            cp -r sidecar conf systemd setup.cfg pyproject.toml README.md /tmp/source
            {VENV}/bin/pip wheel --quiet --no-index --no-deps --no-build-isolation --wheel-dir /tmp/dist /tmp/source
            {VENV}/bin/pip install --quiet --no-index /tmp/dist/*.whl
            rm -r /tmp/source
        """)
        assert not machine.is_sidecar()
        machine.stock = machine.files()
        yield machine


@pytest.fixture
def installed(machine):
    if machine.show("LoadState") != "loaded":  # when a step is run alone
        machine.run(INSTALL)
    return machine


def test_a_dry_run_changes_nothing(machine):
    plan = machine.run(f"{INSTALL} --dry-run")
    assert "OLLAMA_HOST=127.0.0.1:11436" in plan
    assert "systemctl restart ollama.service" in plan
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
    machine.run(INSTALL)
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
    assert (
        installed.run("systemd-analyze verify ollama-sidecar.service ollama-sidecar.socket ollama.service 2>&1") == ""
    )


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


def test_a_failed_upgrade_brings_the_old_version_back(installed):
    module = f"{VENV}/lib/python3.11/site-packages/sidecar/cli/serve.py"
    installed.run(f"cp {module} /tmp/serve.py; echo 'import a_missing_module' >> {module}")
    before = installed.files()
    result, statuses = installed.requests_during(INSTALL)
    installed.run(f"cp /tmp/serve.py {module}")
    assert "a_missing_module" in result.stderr
    assert "was rolled back" in result.stderr
    assert set(statuses) == {"200"}
    assert installed.files() == before


def test_an_upgrade_from_a_python_under_home_disturbs_nobody(installed):
    ollama, pid, config = installed.show("MainPID", "ollama"), installed.show("MainPID"), installed.run(f"cat {CONFIG}")
    installed.run("""
        mkdir -p /home/alice/.pyenv/bin /home/alice/.pyenv/lib; cd /home/alice/.pyenv
        cp /usr/bin/python3.11 bin; cp -a /usr/lib/python3.11 lib
    """)
    upgrade = f"PYTHONPATH={VENV}/lib/python3.11/site-packages /home/alice/.pyenv/bin/python3.11 -m sidecar install"
    result, statuses = installed.requests_during(upgrade)
    assert result.returncode == 0, result.stderr
    assert set(statuses) == {"200"}
    assert installed.show("MainPID") != pid
    assert installed.run(f"readlink /proc/{installed.show('MainPID')}/exe").startswith("/opt/ollama-sidecar/python/")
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
    assert installed.get("/api/tags").returncode
    assert installed.get("/api/tags", options="-H 'x-api-key: erin-secret'").returncode == 0


def test_the_sidecar_starts_whenever_ollama_does(installed):
    installed.run("systemctl stop ollama ollama-sidecar.socket ollama-sidecar; systemctl start default.target")
    assert installed.is_sidecar()


def test_uninstall_restores_ollama_and_keeps_config_and_state(installed):
    installed.run("ollama-sidecar uninstall")
    assert installed.get("/api/version").returncode == 0
    assert not installed.is_sidecar()
    assert [line for line in installed.files() if "/etc/ollama-sidecar" not in line] == installed.stock
    installed.run(f"test -s {CONFIG}; test -s /var/lib/ollama-sidecar/usage.sqlite3")
    assert "not installed" in installed.run(f"{VENV}/bin/ollama-sidecar uninstall")
