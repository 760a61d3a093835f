"""The state folder: the admin token, the address being served, stored usage, and the last good configuration."""

import os
import secrets
from contextlib import suppress
from pathlib import Path

TOKEN = "admin-token"
ADDRESS = "address"
USAGE = "usage.sqlite3"
LAST_GOOD = "last-good.yaml"
SYSTEM_FOLDER = Path("/var/lib/ollama-sidecar")


def folder() -> Path:
    given = os.environ.get("STATE_DIRECTORY")
    if given:
        return Path(given.partition(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ollama-sidecar"


def make(state: Path) -> None:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)


def admin_token(state: Path) -> str:
    """The token in the folder, made at first use and readable by its owner alone."""
    make(state)
    with open(state / TOKEN, "a+", opener=_open_privately) as file:
        file.seek(0)
        token = file.read().strip()
        if not token:
            token = secrets.token_urlsafe(32)
            print(token, file=file)
    return token


def put_back(state: Path, token: str, address: str) -> None:
    """Writes what `status` needs, if the folder was deleted or emptied.

    A token that was deleted alone stays away, because that is how to get a new one at the next start.
    """
    if (state / ADDRESS).exists():
        return
    make(state)
    for name, text in ((TOKEN, token), (ADDRESS, address)):
        with suppress(FileExistsError), open(state / name, "x", opener=_open_privately) as file:
            print(text, file=file)


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
