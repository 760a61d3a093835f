"""`resume`: end a pause."""

import sys
from argparse import Namespace

from sidecar.cli import Failure, local
from sidecar.cli.text import whom
from sidecar.protocol.text import Json
from sidecar.service.admin import urls


def run(arguments: Namespace) -> None:
    caller = "*" if arguments.is_for_all else arguments.caller
    service, _ = local.connect(arguments.config, 0)
    answer = service.act("DELETE", urls.PAUSES, {"caller": caller})
    if answer["problem"]:
        print(f"Warning: {answer['problem']}", file=sys.stderr)
    if answer["stillHeldBy"]:
        raise Failure(report(caller, answer))
    print(report(caller, answer))


def report(caller: str, answer: Json) -> str:
    if answer["stillHeldBy"]:
        others = ", ".join(map(whom, answer["stillHeldBy"]))
        return f"{whom(caller)} is still held by the pause of {others}; resume that too"
    if answer["resumed"]:
        return f"Resumed {', '.join(map(whom, answer['resumed']))}."
    return "Nobody was paused." if caller == "*" else f"{whom(caller)} was not paused."
