"""`uninstall`: give Ollama its address back. The configuration and the state are kept."""

from argparse import Namespace

from sidecar.cli.installer import ollama_service, paths
from sidecar.cli.installer.ollama_service import is_running
from sidecar.cli.installer.paths import OLLAMA, SERVICE, SOCKET
from sidecar.cli.installer.plan import Change, applied, remove_if_empty, require_root, systemctl
from sidecar.service.state_folder import SYSTEM_FOLDER

_DROP_INS = (paths.OLLAMA_DROP_IN, paths.OLLAMA_ADDRESS, paths.SERVICE_ADDRESSES, paths.SOCKET_ADDRESS)


def run(arguments: Namespace) -> None:
    require_root()
    units = [path for path in (*_DROP_INS, paths.SERVICE_UNIT, paths.SOCKET_UNIT) if path.exists()]
    program = [paths.COMMAND] if paths.COMMAND.resolve() == paths.LAUNCHER.resolve() else []
    program += [paths.PROGRAM] if paths.OWN_PACKAGE.is_dir() else []
    if not units and not program:
        print("The sidecar is not installed.")
        return

    systemctl(*(f"stop {unit}" for unit in (SOCKET, SERVICE) if is_running(unit)))
    with applied([Change("remove", path) for path in units]):
        systemctl("daemon-reload")
    for path in _DROP_INS:
        remove_if_empty(path.parent)
    if is_running(OLLAMA):
        systemctl(f"restart {OLLAMA}")
        ollama_service.wait_for_answer(address := ollama_service.find().address)
        print(f"Ollama answers on {address.reachable} again.")
    with applied([Change("remove", path) for path in program]):  # last, because this may be running from it
        print(f"{paths.CONFIG.parent} and {SYSTEM_FOLDER} are kept.")
