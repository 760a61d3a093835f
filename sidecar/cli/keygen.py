"""`keygen`: make a key. Only its digest goes into the configuration."""

import json
import secrets
from argparse import Namespace

from sidecar.cli import Failure
from sidecar.config import values
from sidecar.protocol.text import digest


def run(arguments: Namespace) -> None:
    try:
        name = values.name(arguments.name)
    except ValueError as expected:
        raise Failure(f"NAME: expected {expected}", 2) from None
    key = f"osk_{secrets.token_hex(24)}"
    print(f"The key for {name}. It is stored nowhere, so pass it on now:\n\n  {key}\n")
    print("Add this to the configuration. Once any key is listed, every caller needs one.\n")
    entry = f'{{name: {json.dumps(name, ensure_ascii=False)}, sha256: "{digest(key)}"}}'
    print(f"auth:\n  keys:\n    - {entry}")
