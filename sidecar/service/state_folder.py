"""The state folder: the admin token, the address being served, and stored usage."""

import os
import secrets
from pathlib import Path

TOKEN = "admin-token"
ADDRESS = "address"
USAGE = "usage.sqlite3"
SYSTEM_FOLDER = Path("/var/lib/ollama-sidecar")


def folder() -> Path:
    given = os.environ.get("STATE_DIRECTORY")
    if given:
        return Path(given.partition(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ollama-sidecar"


def admin_token(state: Path) -> str:
    """The token in the folder, made at first use and readable by its owner alone."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(state / TOKEN, "a+", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.seek(0)
        token = file.read().strip()
        if not token:
            token = secrets.token_urlsafe(32)
            print(token, file=file)
    return token
