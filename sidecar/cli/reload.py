"""`reload`: have the running sidecar apply its file now, and fail if it will not."""

import json
from argparse import Namespace

from sidecar.cli import Failure, local
from sidecar.protocol.text import escaped
from sidecar.service.admin import urls


def run(arguments: Namespace) -> None:
    service, _ = local.connect(arguments.config, 0)
    code, body = service.ask("POST", urls.RELOAD)
    if code != 200:
        raise Failure(f"not applied: {escaped(json.loads(body)['error'])}", 2)
    print("The configuration is in force.")
