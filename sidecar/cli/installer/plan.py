"""Changes to the machine as data, so that the same list is printed, applied and rolled back."""

import os
import shutil
import subprocess
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

from sidecar.cli import Failure
from sidecar.cli.invocation import PROGRAM


class Change(NamedTuple):
    verb: str
    path: Path
    make: Callable[[Path], object] | None = None  # None removes it
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.verb} {self.path}\n{indent(self.detail, '    ')}".rstrip()


def write(path: Path, text: str, shown: bool = True) -> list[Change]:
    """The change that gives the file this text, unless it has it."""
    if path.is_file() and path.read_bytes() == text.encode():
        return []
    return [Change("write", path, lambda new: new.write_bytes(text.encode()), text if shown else "")]


@contextmanager
def applied(changes: Sequence[Change]) -> Iterator[None]:
    """Keeps what was there until the block has ended well, and otherwise puts it back."""
    with ExitStack() as undo:
        for change in changes:
            print(change, flush=True)
            try:
                _apply(change, undo)
            except OSError as error:
                raise Failure(f"cannot {change.verb} {change.path}: {error}") from None
        yield
        undo.pop_all()
    for change in changes:
        _remove(_beside(change.path, "old"))


def _apply(change: Change, undo: ExitStack) -> None:
    path, new, old = change.path, _beside(change.path, "new"), _beside(change.path, "old")
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        undo.callback(remove_if_empty, path.parent)
    for left_by_a_crash in (new, old):
        _remove(left_by_a_crash)
    if change.make:
        undo.callback(_remove, new)
        change.make(new)
    if os.path.lexists(path):
        path.rename(old)
        undo.callback(old.rename, path)
    if change.make:
        new.rename(path)
        undo.callback(_remove, path)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.sidecar-{suffix}")  # systemd ignores hidden files


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def require_root() -> None:
    if os.geteuid():
        raise Failure("this changes system files: run it with sudo")
    os.umask(0o022)  # the service is not root, and has to read what is written


def output(*command: str) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise Failure(f"{command[0]} was not found; without systemd, use `{PROGRAM} serve`") from None
    if result.returncode:
        raise Failure(f"`{' '.join(command)}` failed: {result.stderr.strip()}")
    return result.stdout


def show_dry_run(*steps: object) -> None:
    print(*steps, sep="\n")
    print("\nThis was a dry run: nothing was changed.")


def systemctl(*commands: str) -> None:
    for command in commands:
        print(f"systemctl {command}", flush=True)
        output("systemctl", *command.split())
