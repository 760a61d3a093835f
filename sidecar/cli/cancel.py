"""`cancel`: end one request, or all of a caller's, running or waiting."""

import os
from argparse import Namespace
from pathlib import Path
from urllib.parse import quote

from sidecar.cli import Failure, local
from sidecar.cli.text import CUT, counted
from sidecar.protocol.text import Json, escaped
from sidecar.service.admin import urls


def run(arguments: Namespace) -> None:
    if arguments.caller is None:
        _cancel_one(arguments.id, arguments.config)
        return
    service, _ = local.connect(arguments.config, 0)
    count = service.act("DELETE", urls.REQUESTS, {"caller": arguments.caller})["cancelled"]
    if not count:
        raise Failure(f"{escaped(arguments.caller)} has no requests here; `status` lists the callers")
    print(f"Cancelled {counted(count, 'request')} of {escaped(arguments.caller)}.")


def _cancel_one(id: str, config: Path | None) -> None:
    is_cut = id.endswith(CUT)
    service, status = local.connect(config, None if is_cut else 0)
    if is_cut:  # copied from a narrow terminal
        id = _whole(id, status)
    if not id.strip("."):
        raise Failure("ID: expected a request's id, as `status` shows it", 2)
    code, _ = service.ask("DELETE", f"{urls.REQUESTS}/{quote(os.fsencode(id), safe='')}")
    if code == 404:
        raise Failure(f"no request has the id {escaped(id)}; it may have ended. `status` lists the ids")
    if code != 200:
        raise Failure(f"the sidecar at {service.address} answered {code}")
    print(f"Cancelled {id}.")


def _whole(cut: str, status: Json) -> str:
    ids: set[str] = {request["id"] for request in status["running"] + status["waiting"]}
    found = [id for id in ids if id.startswith(cut.removesuffix(CUT))]
    if len(found) > 1:
        raise Failure(f"{len(found):,} ids begin as {escaped(cut)} does; `status --json` shows them whole")
    return found[0] if found else cut
