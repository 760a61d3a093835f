"""The Python that runs the service. A venv only links to its Python, so one that the sandbox cannot see is copied."""

import shutil
import sys
import sysconfig
from pathlib import Path

_HIDDEN_FROM_SERVICE = ("/home", "/root", "/run/user", "/tmp", "/var/home", "/var/tmp")
_UNUSED = shutil.ignore_patterns("site-packages", "test", "idlelib", "ensurepip", "config-3*", "*.opt-?.pyc")
_BASE = Path(sys.base_prefix).resolve()
_PYTHON = f"bin/python{sysconfig.get_config_var('LDVERSION')}"


def is_needed() -> bool:
    is_private = any(not folder.stat().st_mode & 0o001 for folder in (_BASE, *_BASE.parents))
    return is_private or any(map(_BASE.is_relative_to, _HIDDEN_FROM_SERVICE))


def describe() -> str:
    return f"with a copy of the Python in {_BASE}" if is_needed() else f"run by {_BASE / _PYTHON}"


def command(copy: str) -> str:
    """How a shell script starts it, given where the copy would be."""
    if is_needed():
        return f'LD_LIBRARY_PATH="{copy}/{sys.platlibdir}" exec "{copy}/{_PYTHON}"'
    return f'exec "{_BASE / _PYTHON}"'


def make(target: Path) -> None:
    """The interpreter, its standard library and its shared libraries, as pyenv, uv and conda lay them out."""
    (target / "bin").mkdir(parents=True)
    shutil.copy(_BASE / _PYTHON, target / _PYTHON)
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    libraries = target / sys.platlibdir
    shutil.copytree(standard, libraries / standard.name, ignore=_UNUSED, copy_function=_copy_unless_dangling)
    for shared in standard.parent.glob("*.so*"):
        if shared.is_symlink() and shared.resolve().parent == standard.parent:
            (libraries / shared.name).symlink_to(shared.resolve().name)
        elif shared.is_file():
            shutil.copy(shared, libraries)


def _copy_unless_dangling(source: str, target: str) -> None:
    if Path(source).exists():
        shutil.copy2(source, target)  # with its time, because compiled files are checked against it
