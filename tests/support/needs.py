"""Real parts that a test needs. A missing one skips the test, except in CI, where it fails it."""

import os
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ollama-sidecar-tests"
LAST_RELEASE = "0683492"  # 0.1.0


def missing(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    path = os.pathsep.join((os.environ["PATH"], "/usr/sbin"))
    return shutil.which(name, path=path) or missing(f"`{name}` on PATH")


def last_release(*paths):
    """Its files, as a tar archive."""
    archive = subprocess.run([program("git"), "archive", LAST_RELEASE, *paths], cwd=ROOT, capture_output=True)
    return archive.stdout or pytest.skip("needs a clone with the whole history")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
