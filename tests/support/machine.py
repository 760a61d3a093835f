"""An operator's machine: a container with Ollama's stock service, and alice's clone of this project."""

import json
from contextlib import contextmanager
from pathlib import Path

from tests.support import needs, real_ollama
from tests.support.container import Container, wait_for
from tests.support.process import chat

CONFIG = "/etc/ollama-sidecar/config.yaml"
CLONE = "/home/alice/ollama-sidecar"
SOURCES = "run sidecar conf systemd setup.cfg pyproject.toml README.md"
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
# The small model repeats this for as long as it is allowed to, whereas it may end a story at any time.
_LOOP = {"prompt": "one two three " * 20, "raw": True}
_LOOPING = {"temperature": 0, "repeat_penalty": 1, "num_thread": 1}


def endless_answer(tokens=10_000):
    """The arguments with which curl asks for it."""
    body = json.dumps({"model": real_ollama.MODEL, "options": _LOOPING | {"num_predict": tokens}} | _LOOP)
    return f"--no-buffer --data '{body}' http://127.0.0.1:11434/api/generate"


def as_alice(command):
    """A script that runs it in her clone, with a umask that keeps her files from everybody else."""
    return f"cd {CLONE}; umask 077; runuser -u alice -- {command}"


INSTALL = as_alice("sudo ./run install")
DRY_RUN = as_alice("./run install --dry-run")


class Machine(Container):
    def pull(self):
        """As `git pull` would, gives the clone the sources under test."""
        self.run(f"cd {CLONE}; rm -rf {SOURCES}; cd /checkout; cp -r {SOURCES} {CLONE}; chown -R alice: {CLONE}")

    def change_build(self):
        """Makes the clone a different build and has pip build it, so that the next INSTALL is a quick upgrade."""
        self.run(f"echo '# Another build.' >> {CLONE}/sidecar/__init__.py; {DRY_RUN}")

    def ensure_installed(self):
        if self.show("LoadState") != "loaded":
            self.run(INSTALL)
        return self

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


@contextmanager
def booted():
    """Ollama runs, and the sidecar is not installed yet."""
    prefix = Path(needs.program("ollama")).resolve().parents[1]
    models = real_ollama.HOME / ".ollama/models"
    unbooted = Machine({"/checkout": needs.ROOT, "/opt/ollama": prefix, "/models": models})
    with real_ollama.RealOllama():
        pass  # it has made the models
    with unbooted as machine:
        machine.write("/etc/systemd/system/ollama.service", OLLAMA_UNIT)
        machine.write("/etc/systemd/system/ollama.service.d/override.conf", OLLAMA_OVERRIDE)
        machine.run(f"systemctl enable --now ollama; mkdir {CLONE}")
        machine.pull()
        assert not machine.is_sidecar()
        machine.stock = machine.files()
        yield machine
