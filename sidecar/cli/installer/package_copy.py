"""The service's own copy of the running program: the packages that pip put in its venv, and a launcher.

The sandbox cannot see home folders, and a service should not change with each `git pull`. pip has already run, as
the user and with the user's index settings, so root needs no network.
"""

import compileall
import hashlib
import platform
import shutil
import sys
import sysconfig
from pathlib import Path

import sidecar
from sidecar.cli import Failure
from sidecar.cli.installer import python_copy

PACKAGES = Path(sidecar.__file__).resolve().parents[1]

# The version is noted so that another Python counts as a change.
_LAUNCHER = """\
#!/bin/sh
# For Python {version}
here=$(dirname "$(dirname "$(readlink -f "$0")")")
{python} -I -S -X faulthandler "$here/packages" "$@"
"""


def require_venv() -> None:
    """Anywhere else, the folder lacks the dependencies or holds the whole machine's packages."""
    is_venv = sys.prefix != sys.base_prefix
    if not is_venv or Path(sysconfig.get_path("purelib")).resolve() != PACKAGES:
        raise Failure(f"the sidecar in {PACKAGES} is not installed in a venv of its own; use `./run install` or pipx")


def describe() -> str:
    return f"version {sidecar.__version__} and its dependencies from {PACKAGES},\n{python_copy.describe()}"


def make(target: Path) -> None:
    packages = target / "packages"
    shutil.copytree(PACKAGES, packages, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(packages / "sidecar/__main__.py", packages)  # so that Python can run the folder
    compileall.compile_dir(packages, quiet=2)  # the service cannot write here, and would compile at each start
    if python_copy.is_needed():
        python_copy.make(target / "python")
    launcher = target / "bin/ollama-sidecar"
    launcher.parent.mkdir()
    launcher.write_text(_launcher_text())
    launcher.chmod(0o755)
    _let_all_read(target)


def digest(packages: Path) -> str:
    """The same for the same code, run by the same Python."""
    files = sorted(path.relative_to(packages) for path in packages.rglob("*") if path.is_file())
    contents = [
        (str(file), hashlib.sha256((packages / file).read_bytes()).hexdigest()) for file in files if _is_code(file)
    ]
    return hashlib.sha256(repr((_launcher_text(), contents)).encode()).hexdigest()[:12]


def _launcher_text() -> str:
    return _LAUNCHER.format(version=platform.python_version(), python=python_copy.command("$here/python"))


def _is_code(file: Path) -> bool:
    is_note_of_pips = file.parts[0].endswith(".dist-info")  # it names the checkout and the venv, which may move
    is_derived = "__pycache__" in file.parts or file == Path("__main__.py")
    return not is_note_of_pips and not is_derived


def _let_all_read(folder: Path) -> None:
    """Whatever the user's umask was."""
    for path in folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(0o755 if path.stat().st_mode & 0o100 else 0o644)
