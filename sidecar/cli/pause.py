"""`pause`: hold a caller's requests, or everybody's."""

import shlex
import sys
import time
from argparse import Namespace

from sidecar.cli import Failure, local
from sidecar.cli.invocation import PROGRAM_AS_RUN
from sidecar.cli.text import counted, duration, whom
from sidecar.protocol.text import Json, escaped
from sidecar.service.admin import urls

POLL_SECONDS = 0.2


def run(arguments: Namespace) -> None:
    caller = "*" if arguments.is_for_all else arguments.caller
    service, _ = local.connect(arguments.config, 0)
    length = {} if arguments.length is None else {"for": arguments.length}
    answer = service.act("PUT", urls.PAUSES, {"caller": caller} | length)
    pause = _pause_of(caller, answer)
    undo = f"`{PROGRAM_AS_RUN} resume {'--all' if caller == '*' else escaped(shlex.quote(caller))}`"
    until = (
        f"until {undo}" if pause["secondsLeft"] is None else f"for {duration(pause['secondsLeft'])}, or until {undo}"
    )
    print(f"Paused {whom(caller)} {until}.")
    if pause["waiting"] or pause["running"]:
        print(f"{counted(pause['waiting'], 'request')} held, {pause['running']:,} still running.", flush=True)
    elif caller != "*":
        print("No such caller has a request here now. If you expected one, `status` lists the names.")
    if answer["problem"]:
        print(f"Warning: {answer['problem']}", file=sys.stderr)
    if arguments.wait:
        while pause["running"]:
            time.sleep(POLL_SECONDS)
            pause = _pause_of(caller, service.act("GET", urls.PAUSES))
        print("Nothing runs now." if caller == "*" else "Nothing of theirs runs now.")


def _pause_of(caller: str, answer: Json) -> Json:
    pauses: list[Json] = answer["pauses"]
    for pause in pauses:
        if pause["caller"] == caller and pause["isPattern"] == ("*" in caller):
            return pause
    raise Failure("the pause has ended, and requests may be running")
