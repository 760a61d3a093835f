"""`uninstall`: give Ollama its address back. The configuration and the state are kept."""

import sys
from argparse import Namespace
from pathlib import Path

from sidecar.cli.installer import builds, ollama_service, paths
from sidecar.cli.installer.ollama_service import is_running
from sidecar.cli.installer.paths import OLLAMA, SERVICE, SOCKET
from sidecar.cli.installer.plan import Change, applied, remove_if_empty, require_root, show_dry_run, systemctl
from sidecar.service.state_folder import SYSTEM_FOLDER

_DROP_INS = (paths.OLLAMA_DROP_IN, paths.OLLAMA_ADDRESS, paths.SERVICE_ADDRESSES, paths.SOCKET_ADDRESS)
_UNITS = (paths.SERVICE_UNIT, paths.DRAIN_UNIT, paths.SOCKET_UNIT)
_REAL_STATE_FOLDER = SYSTEM_FOLDER.parent / "private" / SYSTEM_FOLDER.name  # with DynamicUser=, the other is a link
_WARNING = """\
Warning: without the sidecar, Ollama asks nobody for a key.
Base URLs with /k/KEY, /as/NAME or /background stop working.
Take these prefixes out of your clients: Ollama logs each path, so it would write such a key to its journal."""


def run(arguments: Namespace) -> None:
    if not arguments.dry_run:
        require_root()
    units = [Change("remove", path) for path in (*_DROP_INS, *_UNITS) if path.exists()]
    program = [Change("remove", path) for path in _program()]
    if not units and not program:
        print("The sidecar is not installed.")
        return

    stops = [f"stop {unit}" for unit in (SOCKET, SERVICE) if is_running(unit)]
    restarts = [f"restart {OLLAMA}"] if is_running(OLLAMA) else []
    if arguments.dry_run:
        show_dry_run(*_spelled(*stops), *units, *_spelled("daemon-reload", *restarts), *program)
    else:
        _carry_out(stops, units, restarts, program)
    print("The configuration and the history are kept, and a later install uses them. To delete them:")
    print(f"    sudo rm -rf {paths.CONFIG.parent} {SYSTEM_FOLDER} {_REAL_STATE_FOLDER}")
    print(_WARNING, file=sys.stderr)


def _program() -> list[Path]:
    found = []
    if paths.COMMAND.resolve() == paths.LAUNCHER.resolve():
        found.append(paths.COMMAND)
    if builds.is_installed():
        found.append(paths.PROGRAM)
    return found


def _spelled(*commands: str) -> list[str]:
    return [f"systemctl {command}" for command in commands]


def _carry_out(stops: list[str], units: list[Change], restarts: list[str], program: list[Change]) -> None:
    systemctl(*stops)
    with applied(units):
        systemctl("daemon-reload")
    for path in _DROP_INS:
        remove_if_empty(path.parent)
    if restarts:
        systemctl(*restarts)
        address = ollama_service.find().address
        ollama_service.wait_for_answer(address)
        print(f"Ollama answers on {address.reachable} again.")
    with applied(program):  # last, because this may be running from it
        pass
