"""A Debian 12 machine with a real systemd, booted by systemd-nspawn, with no network but its own loopback.

Its image is made once and cached. It holds the project's dependencies, as wheels in /wheels, and never the project.
A container runs on a copy of the image, so what a test changes outlives a reboot and is gone at the end.
"""

import configparser
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support import needs

_PACKAGES = "systemd,systemd-sysv,dbus,python3,python3-venv,curl,sudo,pipx"
# Only alice has told pip where its packages are, so a pip that runs as root finds none.
_SET_UP = """
useradd --system --user-group --create-home --home-dir /usr/share/ollama ollama
useradd --create-home bob
useradd --create-home alice && chmod 700 /home/alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/alice
mkdir -p /home/alice/.config/pip
printf '[global]\\nno-index = true\\nfind-links = /wheels\\n' > /home/alice/.config/pip/pip.conf
chown -R alice: /home/alice
"""
_BUILD_TOOLS = ("setuptools>=70.1", "wheel")
_VALKEY = ("valkey", "async-timeout")  # it needs the second on the image's Python, and maybe not on ours
_WANTS_REBOOT = 133  # the exit code of systemd-nspawn
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8", "HOME": "/root"}


class Container:
    def __init__(self, binds):
        """`binds` maps a path inside to the folder that is seen there, read-only."""
        if os.geteuid():
            needs.missing("root, to boot a container")
        self._nsenter = needs.program("nsenter")
        self._image = _image()
        self._started = []
        self._command = [
            needs.program("systemd-nspawn"),
            *("--quiet", "--register=no", "--keep-unit", "--private-network", "--console=passive", "--boot"),
            *("--link-journal=no", f"--machine=sidecar-test-{os.getpid()}"),
            *(f"--bind-ro={outside}:{inside}" for inside, outside in binds.items()),
        ]

    def __enter__(self):
        with ExitStack() as cleanup:
            self._root = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="sidecar-test-")), "root")
            subprocess.run(["cp", "--archive", "--reflink=auto", self._image, self._root], check=True)
            self._power_on()
            cleanup.callback(self._power_off)
            self._wait_for_boot()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self._cleanup.close()

    def reboot(self):
        """Returns when every unit has started again, or failed to."""
        self.attempt("systemctl reboot")  # the shutdown may end this command too
        assert self._nspawn.wait(120) == _WANTS_REBOOT
        self._power_on()
        self._wait_for_boot()

    def start(self, script):
        """A shell script as root, in the background."""
        command = [self._nsenter, "--target", self._init, "--all", "sh", "-ec", script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._started.append(subprocess.Popen(command, env=_ENVIRONMENT, text=True, **pipes))
        return self._started[-1]

    def start_on_its_network(self, *command):
        """One of this machine's own programs, in the background."""
        command = [self._nsenter, "--target", self._init, "--net", *command]
        return subprocess.Popen(command, cwd=needs.ROOT, stdout=subprocess.PIPE, text=True)

    def attempt(self, script, stdin=""):
        process = self.start(script)
        out, err = process.communicate(stdin, timeout=180)
        return subprocess.CompletedProcess(script, process.returncode, out, err)

    def run(self, script, stdin=""):
        """The output of a script that has to succeed."""
        result = self.attempt(script, stdin)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def write(self, path, text):
        self.run(f"mkdir -p {Path(path).parent}; cat > {path}", text)

    def _power_on(self):
        environment = os.environ | {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
        command = [*self._command, f"--directory={self._root}"]
        self._nspawn = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)

    def _wait_for_boot(self):
        self._init = wait_for(self._find_init)
        wait_for(lambda: self.attempt("systemctl is-system-running").stdout.strip() in ("running", "degraded"))

    def _power_off(self):
        for process in self._started:  # a shutdown would stop an nsenter that is left over, and then wait for it
            process.kill()
        self._nspawn.terminate()  # which shuts the machine down
        try:
            self._nspawn.wait(20)
        except subprocess.TimeoutExpired:
            self._nspawn.terminate()  # and a second time, kills it
            self._nspawn.wait()

    def _find_init(self):
        pid = self._nspawn.pid
        assert self._nspawn.poll() is None, "systemd-nspawn could not boot the image"
        for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
            if subprocess.run(["grep", "-qsx", "systemd", f"/proc/{child}/comm"]).returncode == 0:
                return child
        return None


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.05)
    return result


def _image():
    setup = configparser.ConfigParser()
    setup.read(needs.ROOT / "setup.cfg")
    wheels = [*setup["options"]["install_requires"].split(), *_BUILD_TOOLS, *_VALKEY]
    folder = needs.CACHE / "systemd"
    image = folder / hashlib.sha256(repr((_PACKAGES, _SET_UP, wheels)).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not image.exists():
            _build(folder / "unfinished", wheels).rename(image)
    return image


def _build(root, wheels):
    shutil.rmtree(root, ignore_errors=True)
    bootstrap = [needs.program("mmdebstrap"), "--variant=minbase", f"--include={_PACKAGES}", "bookworm", root]
    download = [sys.executable, "-m", "pip", "download", "--python-version=3.11", "--only-binary=:all:"]
    for command in (bootstrap, [*download, "--dest", root / "wheels", *wheels]):
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if result.returncode:
            needs.missing(f"Debian's and Python's packages for the image:\n{result.stderr[-1000:]}")
    subprocess.run([needs.program("chroot"), root, "sh", "-ec", _SET_UP], env=_ENVIRONMENT, check=True)
    return root
