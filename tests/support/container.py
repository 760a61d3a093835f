"""A Debian 12 machine with a real systemd, booted by systemd-nspawn, with no network but its own loopback.

Its image is made once and cached. It holds the project's dependencies and never the project, and what a test
changes in it is gone when it stops.
"""

import configparser
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from tests.support import needs

VENV = "/home/alice/venv"
_PACKAGES = "systemd,systemd-sysv,dbus,python3,python3-venv,curl"
_SET_UP = f"""
useradd --system --user-group --create-home --home-dir /usr/share/ollama ollama
useradd --create-home alice && chmod 700 /home/alice
useradd --create-home bob
python3 -m venv {VENV}
{VENV}/bin/pip install --quiet --no-index --upgrade /wheels/*
"""
_ENVIRONMENT = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "LANG": "C.UTF-8", "HOME": "/root"}


class Container:
    def __init__(self, binds):
        """`binds` maps a path inside to the folder that is seen there, read-only."""
        if os.geteuid():
            needs.missing("root, to boot a container")
        self._nsenter = needs.program("nsenter")
        self._boot = [
            needs.program("systemd-nspawn"),
            *("--quiet", "--register=no", "--keep-unit", "--private-network", "--console=passive", "--boot"),
            *("--volatile=overlay", "--link-journal=no", f"--directory={_image()}"),
            f"--machine=sidecar-test-{os.getpid()}",
            *(f"--bind-ro={outside}:{inside}" for inside, outside in binds.items()),
        ]

    def __enter__(self):
        environment = os.environ | {"SYSTEMD_NSPAWN_UNIFIED_HIERARCHY": "1"}
        self._nspawn = subprocess.Popen(self._boot, env=environment, stdout=subprocess.DEVNULL)
        try:
            self._init = wait_for(self._find_init)
            wait_for(lambda: self.attempt("systemctl is-system-running").stdout.strip() in ("running", "degraded"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error):
        self._nspawn.terminate()  # which shuts the machine down
        try:
            self._nspawn.wait(20)
        except subprocess.TimeoutExpired:
            self._nspawn.terminate()  # and a second time, kills it
            self._nspawn.wait()

    def start(self, script):
        """A shell script as root, in the background."""
        command = [self._nsenter, "--target", self._init, "--all", "sh", "-ec", script]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=_ENVIRONMENT, text=True, **pipes)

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
    wheels = [*setup["options"]["install_requires"].split(), "setuptools>=70.1"]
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
