"""`reload`: have the running sidecar apply its file now, and fail if it will not."""

from argparse import Namespace

from sidecar.cli import Failure, local
from sidecar.service.admin import urls


def run(arguments: Namespace) -> None:
    service, _ = local.connect(arguments.config, 0)
    try:
        service.act("POST", urls.RELOAD)
    except Failure as failure:
        raise Failure(f"not applied: {failure}", failure.exit_code) from None
    print("The configuration is in force.")
