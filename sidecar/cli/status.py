"""`status`: who runs, who waits and why."""

import json
from argparse import Namespace

from sidecar.cli import text, view, visitor

MOST_WAITING = 20


def run(arguments: Namespace) -> None:
    service, status = visitor.connect(arguments.config, None if arguments.json else MOST_WAITING)
    if arguments.json:
        print(json.dumps(status))
        return
    console = text.console()
    console.print(*view.render(service.address, status, console), sep="\n")
