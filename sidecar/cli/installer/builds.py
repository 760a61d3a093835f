"""The program's folder: one folder for each build, and a link to the launcher of the one in use.

Python imports some modules late, so a process needs its own build's files until it has finished its answers.
"""

import shutil
from collections.abc import Iterator

from sidecar.cli import Failure
from sidecar.cli.installer import package_copy
from sidecar.cli.installer.paths import LAUNCHER, PROGRAM
from sidecar.cli.installer.plan import Change

_FIRST_RELEASE = ("packages", "python")  # 0.1.0 kept its one build in the folder itself


def is_installed() -> bool:
    return (PROGRAM / "packages/sidecar").is_dir() or any(PROGRAM.glob("*build-*/packages/sidecar"))


def changes() -> Iterator[Change]:
    """What makes the running program the build in use."""
    if PROGRAM.exists() and not is_installed():
        raise Failure(f"{PROGRAM} is where the service's copy goes, and holds something else; move it away")
    if package_copy.PACKAGES.is_relative_to(PROGRAM.resolve()):
        return
    package_copy.require_venv()
    digest = package_copy.digest(package_copy.PACKAGES)
    build = PROGRAM / f"build-{digest}"
    if package_copy.digest(build / "packages") != digest:  # it is missing, or damaged
        yield Change("copy the program to", build, package_copy.make, package_copy.describe())
    launcher = build / "bin/ollama-sidecar"
    if not LAUNCHER.is_symlink() or LAUNCHER.readlink() != launcher:
        yield Change("link", LAUNCHER, lambda new: new.symlink_to(launcher), f"to {launcher}")


def remove_unused() -> None:
    in_use = LAUNCHER.resolve().parents[1].name
    for folder in PROGRAM.iterdir():
        if folder.name != in_use and ("build-" in folder.name or folder.name in _FIRST_RELEASE):
            shutil.rmtree(folder, ignore_errors=True)
