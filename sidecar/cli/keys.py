"""`keys`: add, list and revoke keys in the configuration file, and put the change in force."""

import fcntl
import os
import shlex
import shutil
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from sidecar.cli import Failure, local, text
from sidecar.cli.installer import paths
from sidecar.cli.invocation import PROGRAM_AS_RUN
from sidecar.cli.keygen import new_key
from sidecar.config import values
from sidecar.config.key_editor import with_keys
from sidecar.config.load import ConfigError, load, parse, read
from sidecar.config.settings import Grant, Key, Settings
from sidecar.protocol.text import escaped
from sidecar.service.admin import urls
from sidecar.service.files import replace_file

T = TypeVar("T")

# With no key listed anybody may do anything, so this takes the place of the last one. No key has this digest.
NOBODY = Key(name="nobody", sha256="0" * 64)
_OPTIONAL = "auth: {required: false}"


class _File(NamedTuple):
    path: Path
    service: local.Service | None  # that runs on it


def run(arguments: Namespace) -> None:
    file = _find(arguments.config)
    try:
        if arguments.action == "list":
            _list(load(file.path))
            return
        with _locked(file.path):
            (_add if arguments.action == "add" else _revoke)(file.path, load(file.path), arguments)
    except ConfigError as error:
        raise Failure(f"{error}\nNothing was changed.", 2) from None
    _apply(file)


def describe(grant: Grant) -> str:
    parts = [
        grant.priority is not None and grant.priority.name.lower(),
        grant.weight and f"weight {grant.weight:g}",
        grant.group and f"group {grant.group}",
        grant.models is not None and f"only {', '.join(grant.models) or 'no model'}",
        isinstance(grant, Key) and grant.forwards_users and "forwards users",
        isinstance(grant, Key) and grant.manage_models and "manages models",
    ]
    return "; ".join(part for part in parts if isinstance(part, str))


def real_keys(settings: Settings) -> list[Key]:
    return [key for key in settings.auth.by_digest.values() if key != NOBODY]


def _list(settings: Settings) -> None:
    keys = real_keys(settings)
    rows = [[text.plain(key.name), text.plain(key.sha256[:8], "dim"), text.plain(describe(key))] for key in keys]
    console = text.console()
    console.print(*text.table(("NAME", "DIGEST", "SETTINGS"), rows, console) if rows else ["No keys."], sep="\n")
    print("\nEvery caller needs a key." if settings.auth.needs_key else "\nCallers without a key are served.")


def _add(path: Path, settings: Settings, arguments: Namespace) -> None:
    secret, key = new_key(arguments.name)
    others = [other for other in settings.auth.keys if other != NOBODY]
    namesakes = [other for other in others if other.name == key.name]
    if namesakes:  # a second key must not be a way round the first one's limits
        key = replace(namesakes[-1], sha256=key.sha256)
    key = _with_options(key, arguments)
    if key.group and key.group not in (group.name for group in settings.rate_limiting.groups):
        raise Failure(f"--group: no group is named {key.group}; add it to rateLimiting.groups in {path}", 2)
    _write(path, (*others, key))
    print(f"The key for {key.name}. It is stored nowhere, so pass it on now:\n\n  {secret}\n")
    print("Clients send it as their API key. The ollama command takes it as OLLAMA_HOST=http://HOST:PORT/k/KEY.")
    if not any(each.manage_models for each in (*others, key)):
        print("Pulling and deleting models now needs a key that is added with --manage-models.")
    if namesakes:
        revoke = f"{PROGRAM_AS_RUN} keys revoke {shlex.quote(key.name)} --keep-newest"
        print(f"The older key of that name goes on working until `{revoke}`.")
    if settings.auth.required and not settings.auth.keys:
        print(f"From now on every caller needs a key. To serve the others meanwhile, {_how_to_make_optional(path)}")


def _how_to_make_optional(path: Path) -> str:
    """One more line would break a file that says `required: true`, or that is JSON."""
    try:
        parse(read(path) + f"\n{_OPTIONAL}".encode())
    except ConfigError:
        return "set auth.required to false in the file."
    return f"add this line to the file:\n\n{_OPTIONAL}\n"


def _with_options(key: Key, flags: Namespace) -> Key:
    models = [name.strip() for names in flags.models or () for name in names.split(",")]
    return replace(
        key,
        priority=_parsed("--priority", values.priority, flags.priority) if flags.priority else key.priority,
        weight=_parsed("--weight", values.positive, flags.weight) if flags.weight else key.weight,
        group=_parsed("--group", values.name, flags.group) if flags.group else key.group,
        models=tuple(_parsed("--models", values.model_pattern, name) for name in models) or key.models,
        forwards_users=flags.forwards_users or key.forwards_users,
        manage_models=flags.manage_models or key.manage_models,
    )


def _parsed(flag: str, parser: Callable[[str], T], typed: str) -> T:
    try:
        return parser(typed)
    except ValueError as expected:
        raise Failure(f"{flag}: expected {expected}", 2) from None


def _revoke(path: Path, settings: Settings, arguments: Namespace) -> None:
    named = [key for key in real_keys(settings) if key.name == arguments.name]
    if not named:
        raise Failure(f"no key has that name; `{PROGRAM_AS_RUN} keys list` shows the names")
    revoked = named[:-1] if arguments.keep_newest else named
    kept = tuple(key for key in settings.auth.keys if key not in revoked)
    _write(path, kept or (NOBODY,))
    print(f"Revoked {text.counted(len(revoked), 'key')} of {escaped(arguments.name)}.")
    if settings.auth.required and not kept:
        print("It was the last one, so nobody is served until you add another or set auth.required: false.")


def _find(config: Path | None) -> _File:
    """The file that was named, or else the running sidecar's, or else the systemd service's."""
    service = None
    its_file = None
    with suppress(Failure):
        service, status = local.connect(config, 0)
        its_file = Path(status["config"]) if status.get("config") else None
    if service and not (config or its_file):
        raise Failure("the sidecar runs without a file to keep keys in; write {} into one, and serve with --config")
    path = config or its_file or paths.CONFIG
    if not config and not path.exists():
        raise Failure("found no running sidecar and no installed configuration; name the file with --config")
    return _File(path, service if its_file and its_file.resolve() == path.resolve() else None)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Against another `keys`. The lock is on the folder, because the file is replaced."""
    try:
        folder = os.open(path.resolve().parent, os.O_RDONLY)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)


def _write(path: Path, keys: tuple[Key, ...]) -> None:
    try:
        replace_file(path.resolve(), with_keys(read(path).decode(), str(path), keys).encode())
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: save it as UTF-8 first") from None
    except OSError as error:
        mend = f"; {_how_to_be_allowed()}" if isinstance(error, PermissionError) else ""
        raise ConfigError(f"{path}: cannot be written: {error.strerror}{mend}") from None


def _how_to_be_allowed() -> str:
    if shutil.which("sudo"):  # a container has none
        return "run it with sudo"
    return f"run it as root, or make user {os.geteuid()} the owner of the file and its folder"


def _apply(file: _File) -> None:
    if not file.service:
        print(f"Saved in {file.path}. A sidecar that runs on that file applies it within two seconds.")
        return
    try:
        file.service.act("POST", urls.RELOAD)
    except Failure as failure:
        raise Failure(f"saved in {file.path}, but not in force: {failure}") from None
    print(f"Saved in {file.path}, and in force.")
