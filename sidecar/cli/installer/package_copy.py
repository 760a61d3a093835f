"""The service's own copy of the running program, made with no network.

The sandbox cannot see home folders, and a service should not change with each `git pull`.
"""

import compileall
import os
import re
import shutil
import sys
import sysconfig
from importlib import metadata, resources
from pathlib import Path

import sidecar
from sidecar.cli import Failure

_HIDDEN_FROM_SERVICE = ("/home", "/root", "/run/user", "/tmp", "/var/home", "/var/tmp")
_UNUSED = shutil.ignore_patterns("site-packages", "test", "idlelib", "ensurepip", "config-3*", "*.opt-?.pyc")
_BASE = Path(sys.base_prefix).resolve()
_PYTHON = f"bin/python{sysconfig.get_config_var('LDVERSION')}"
SOURCE = Path(sidecar.__file__).resolve().parent

_LAUNCHER = """\
#!/bin/sh
here=$(dirname "$(dirname "$(readlink -f "$0")")")
{python} -I -S -X faulthandler "$here/packages" "$@"
"""


def describe() -> str:
    if not any(metadata.distributions(name="ollama-sidecar")):
        raise Failure(f"pip did not install {SOURCE}, so its dependencies are unknown; use `./run install` or pipx")
    python = f"a copy of the Python in {_BASE}" if _is_hidden(_BASE) else f"run by {_BASE / _PYTHON}"
    return f"version {sidecar.__version__} from {SOURCE}, with its dependencies,\n{python}"


def make(target: Path) -> None:
    packages = target / "packages"
    _copy_tree(SOURCE, packages / "sidecar")
    for name in ("conf", "systemd"):  # in a checkout, these are beside the package
        _copy_tree(Path(str(resources.files(f"sidecar.{name}"))), packages / "sidecar" / name)
    for distribution in _dependencies("ollama-sidecar", {}).values():
        if not distribution.read_text("RECORD"):
            raise Failure(f"{distribution.name} does not list its files; install the sidecar in a venv or with pipx")
        for file in distribution.files or ():
            if ".." not in file.parts and (source := Path(file.locate())).is_file():
                _copy(source, packages / file)
    _copy(SOURCE / "__main__.py", packages / "__main__.py")
    compileall.compile_dir(packages, quiet=2)  # the service cannot write here, and would compile at each start

    python = f'exec "{_BASE / _PYTHON}"'
    if _is_hidden(_BASE):
        _copy_python(target / "python")
        python = f'LD_LIBRARY_PATH=$here/python/{sys.platlibdir} exec "$here/python/{_PYTHON}"'
    launcher = target / "bin/ollama-sidecar"
    launcher.parent.mkdir()
    launcher.write_text(_LAUNCHER.format(python=python))
    launcher.chmod(0o755)


def _dependencies(name: str, found: dict[str, metadata.Distribution]) -> dict[str, metadata.Distribution]:
    for requirement in metadata.requires(name) or ():
        if re.search(r"extra\s*==\s*.(?!valkey)\w", requirement):
            continue
        try:
            distribution = metadata.distribution(re.split(r"[^\w.-]", requirement)[0])
        except metadata.PackageNotFoundError:  # optional, or for another version of Python
            continue
        if distribution.name not in found:
            found[distribution.name] = distribution
            _dependencies(distribution.name, found)
    return found


def _is_hidden(folder: Path) -> bool:
    is_private = any(not part.stat().st_mode & 0o001 for part in (folder, *folder.parents))
    return is_private or any(map(folder.is_relative_to, _HIDDEN_FROM_SERVICE))


def _copy_python(target: Path) -> None:
    """As pyenv, uv and conda lay it out."""
    library = Path(sysconfig.get_path("stdlib")).resolve()
    _copy(_BASE / _PYTHON, target / _PYTHON)
    _copy_tree(library, target / sys.platlibdir / library.name)
    for shared in library.parent.glob("*.so*"):
        copy = target / sys.platlibdir / shared.name
        if shared.is_symlink() and shared.resolve().parent == library.parent:
            copy.symlink_to(shared.resolve().name)
        elif shared.is_file():
            _copy(shared, copy)


def _copy_tree(source: Path, target: Path) -> None:
    if source.is_file():
        _copy(source, target)
    elif source.is_dir():
        names = {child.name for child in source.iterdir()}
        for name in names - _UNUSED(str(source), list(names)):
            _copy_tree(source / name, target / name)


def _copy(source: Path, target: Path) -> None:
    """Readable by all, whatever the source's mode. The time is kept, because compiled files are checked against it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    original = source.stat()
    os.utime(target, ns=(original.st_atime_ns, original.st_mtime_ns))
    target.chmod(0o755 if original.st_mode & 0o100 else 0o644)
