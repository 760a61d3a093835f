"""`keygen`: make a key. Only its digest goes into the configuration."""

import secrets
from argparse import Namespace

from sidecar.cli import Failure
from sidecar.cli.invocation import PROGRAM_AS_RUN
from sidecar.config import values
from sidecar.config.key_editor import entry_for
from sidecar.config.settings import Key
from sidecar.protocol.text import digest


def run(arguments: Namespace) -> None:
    secret, key = new_key(arguments.name)
    print(f"The key for {key.name}. It is stored nowhere, so pass it on now:\n\n  {secret}\n")
    print(f"Add this at the end of the configuration; `{PROGRAM_AS_RUN} keys add NAME` would do that for you.")
    print("Once any key is listed every caller needs one, unless auth.required is false.\n")
    print(f"auth:\n  keys:\n    - {entry_for(key)}")


def new_key(typed_name: str) -> tuple[str, Key]:
    """The secret, and its entry."""
    try:
        name = values.name(typed_name.strip())
    except ValueError as expected:
        raise Failure(f"NAME: expected {expected}", 2) from None
    secret = f"osk_{secrets.token_hex(24)}"
    return secret, Key(name=name, sha256=digest(secret))
