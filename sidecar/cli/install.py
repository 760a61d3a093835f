"""`install`: give the sidecar Ollama's address, and move Ollama behind it. Run again, it is the upgrade."""

import os
import signal
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from importlib import resources
from pathlib import Path
from textwrap import indent
from typing import NamedTuple

from sidecar.cli import Failure
from sidecar.cli.installer import builds, ollama_service, paths
from sidecar.cli.installer.ollama_service import Ollama, wait_for_answer
from sidecar.cli.installer.paths import CONFIG, DRAIN, OLLAMA, SERVICE, SOCKET
from sidecar.cli.installer.plan import Change, applied, output, require_root, show_dry_run, systemctl, write
from sidecar.cli.invocation import PROGRAM
from sidecar.config.consistency import points_at_itself
from sidecar.config.load import ConfigError, load
from sidecar.config.values import Address
from sidecar.service import state_folder


class Plan(NamedTuple):
    changes: list[Change]
    commands: list[str]  # for systemctl, once the files are in place
    before_undo: list[str]
    after_undo: list[str]


def run(arguments: Namespace) -> None:
    if not arguments.dry_run:
        require_root()
    ollama = ollama_service.find()
    upstream = ollama_service.new_address(ollama)
    notes = list(disagreements(CONFIG, ollama, upstream)) if os.path.lexists(CONFIG) else []
    plan = _plan(ollama, upstream)
    if not plan:
        print("The installed program and its units are up to date. Nothing was changed, and nothing was restarted.")
    elif arguments.dry_run:
        check = f"check that a request to {ollama.address.reachable} passes, and roll back if none does"
        show_dry_run(*plan.changes, *(f"systemctl {command}" for command in plan.commands), check)
        print(f"The sidecar would serve {_listen(ollama)}, and Ollama would be behind it on {upstream}.")
        print(f"To make these changes: sudo {PROGRAM} install")
    else:
        _carry_out(plan, ollama.address, upstream)
        builds.remove_unused()
        print(f"\nThe sidecar serves {_listen(ollama)}, and Ollama is behind it on {upstream}.")
        _show_where_to_look(ollama.address)
    for note in notes:
        print(f"Note: {CONFIG} is kept as it is. {note}", file=sys.stderr)


def _show_where_to_look(address: Address) -> None:
    variable = load(CONFIG).admin.token_env
    token = f"the value of {variable}" if variable else f"sudo cat {state_folder.SYSTEM_FOLDER / state_folder.TOKEN}"
    print(f"Page:     http://{address.reachable}/sidecar/ (to see everybody, sign in with the admin token)")
    print(f"Token:    {token}")
    print("Queue:    sudo ollama-sidecar top")
    print("Log:      sudo journalctl -u ollama-sidecar -f")
    print(f"Settings: {CONFIG}")


def _plan(ollama: Ollama, upstream: Address) -> Plan | None:
    address = ollama.address
    flags = f"SIDECAR_LISTEN={_listen(ollama)} SIDECAR_UPSTREAM=http://{upstream}"
    changes = [
        *builds.changes(),
        *_command(),
        *_config(ollama, upstream),
        *_unit(paths.SERVICE_UNIT),
        *_unit(paths.DRAIN_UNIT),
        *_unit(paths.SOCKET_UNIT),
        *_unit(paths.OLLAMA_DROP_IN),
        *write(paths.SERVICE_ADDRESSES, f"[Service]\nEnvironment={flags}\n"),
    ]
    moves = [
        *write(
            paths.SOCKET_ADDRESS, f"[Socket]\nListenStream=\nListenStream={address if address.host else address.port}\n"
        ),
        *write(paths.OLLAMA_ADDRESS, f"OLLAMA_HOST={upstream}\n"),
    ]
    if not moves:
        return _upgrade(changes, upstream)
    stop = f"stop {SOCKET} {SERVICE}"
    commands = ["daemon-reload", stop, f"restart {OLLAMA}", f"start {SERVICE}"]
    as_before = f"restart {OLLAMA}" if ollama.is_running else f"stop {OLLAMA}"
    return Plan(changes + moves, commands, [stop, f"reset-failed {SOCKET} {SERVICE}"], ["daemon-reload", as_before])


def _upgrade(changes: list[Change], upstream: Address) -> Plan | None:
    """Neither the socket nor the service is ever stopped: systemd would close the connections that it holds."""
    for_ollama = [f"restart {OLLAMA}"] if ollama_service.problem(upstream) else []
    for_sidecar = [f"restart {SERVICE}"] if changes or not ollama_service.runs_as_written(SERVICE) else []
    if not for_ollama and not for_sidecar:
        return None
    commands = ["daemon-reload", *for_ollama, *for_sidecar]
    before_undo = [] if paths.DRAIN_UNIT.exists() else [f"stop {DRAIN}"]
    return Plan(changes, commands, before_undo, ["daemon-reload", *for_sidecar])


def _command() -> Iterator[Change]:
    if not os.path.lexists(paths.COMMAND):
        yield Change("link", paths.COMMAND, lambda new: new.symlink_to(paths.LAUNCHER), f"to {paths.LAUNCHER}")


def _config(ollama: Ollama, upstream: Address) -> Iterator[Change]:
    if not os.path.lexists(CONFIG):
        yield from write(CONFIG, first_config(ollama, upstream))
        last_good = state_folder.SYSTEM_FOLDER / state_folder.LAST_GOOD
        if os.path.lexists(last_good):  # if it had keys, the service would refuse a file without any
            yield Change("remove", last_good)


def _unit(path: Path) -> list[Change]:
    return write(path, (resources.files("sidecar.systemd") / path.name).read_text(), shown=False)


def _listen(ollama: Ollama) -> Address:
    return ollama.address._replace(host=ollama.address.host or "0.0.0.0")


def first_config(ollama: Ollama, upstream: Address) -> str:
    lines = [
        "# Saving this file applies it. The two addresses are only a record: `ollama-sidecar install` sets them.",
        "server:",
        f'  listen: "{_listen(ollama)}"',
        *([] if ollama.checks_host else ['  allowedHosts: ["*"]  # Ollama accepted any host name at this address']),
        "upstream:",
        f"  url: http://{upstream}",
    ]
    return "\n".join(lines) + "\n"


def disagreements(config: Path, ollama: Ollama, upstream: Address) -> Iterator[str]:
    """What a file that was there already should say instead."""
    addresses = f"server.listen to {_listen(ollama)} and upstream.url to http://{upstream}"
    try:
        settings = load(config)
    except ConfigError as error:
        raise Failure(f"{error}\nNothing was changed: mend that file, or move it away.", 2) from None
    if points_at_itself(settings):  # `check` would always fail
        raise Failure(f"{config} points the sidecar at itself; set {addresses}. Nothing was changed.", 2)
    if (settings.server.listen, settings.upstream.url) != (_listen(ollama), f"http://{upstream}"):
        yield f"The service does not use its addresses. For `check` and `--config` to agree, set {addresses}."
    if not (ollama.checks_host or settings.auth.keys or "*" in settings.server.allowed_hosts):
        yield 'Ollama accepted any host name; the sidecar refuses those not in server.allowedHosts. ["*"] accepts all.'
    if settings.auth.needs_key and not paths.SERVICE_UNIT.exists():  # at an upgrade, this is no news
        yield "It lists keys, so every caller needs one. To serve the others too, set auth.required to false."
    if ollama.slots and settings.queue.slots and settings.queue.slots < ollama.slots:
        yield f"Its queue.slots is {settings.queue.slots}, but OLLAMA_NUM_PARALLEL is {ollama.slots}."


def _carry_out(plan: Plan, address: Address, upstream: Address) -> None:
    for number in (signal.SIGTERM, signal.SIGHUP):  # they roll back, as Ctrl-C does
        signal.signal(number, signal.default_int_handler)
    began, log, has_begun = time.time(), "", False
    try:
        with applied(plan.changes):
            try:
                has_begun = True
                systemctl(*plan.commands)
                output("systemctl", "reload", SERVICE)  # it starts even on a file that it refuses, and this fails then
                wait_for_answer(upstream)
                wait_for_answer(address, "/sidecar/ready")
                wait_for_answer(address)
            except BaseException:
                log = _log_since(began)
                _try_each(plan.before_undo)
                raise
    except BaseException as error:
        _try_each(plan.after_undo if has_begun else [])
        if isinstance(error, Failure):
            more = "`sudo journalctl -u ollama -u ollama-sidecar` has the whole log"
            raise Failure(f"{error}\n{log}The install was rolled back; {more}.") from None
        raise


def _try_each(commands: list[str]) -> None:
    for command in commands:
        try:
            output("systemctl", *command.split())  # unprinted, as the terminal may be gone
        except Failure as failure:
            print(f"While rolling back, {failure}", file=sys.stderr)


def _log_since(moment: float) -> str:
    units = (f"--unit={unit}" for unit in (SERVICE, SOCKET, OLLAMA))
    with suppress(Failure):
        output("journalctl", "--sync")
        log = output("journalctl", *units, f"--since=@{moment:.3f}", "--priority=warning", "--output=cat")
        return indent("".join(log.splitlines(keepends=True)[-10:]), "    ")
    return ""
