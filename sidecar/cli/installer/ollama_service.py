"""Ollama's service as its operator set it up, read past the sidecar's own drop-in."""

import glob
import http.client
import re
import shlex
import socket
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from sidecar.cli import Failure
from sidecar.cli.installer.paths import OLLAMA, OLLAMA_ADDRESS
from sidecar.cli.installer.plan import output
from sidecar.cli.invocation import PROGRAM
from sidecar.config import values
from sidecar.config.values import Address

PATIENCE = 60.0  # Ollama looks for GPUs before it answers
_SPARE_PORTS = range(11436, 11536)  # 11435 is left to `serve`
_ASSIGNMENT = re.compile(r"^\s*(OLLAMA_\w+)\s*=(.*)$", re.MULTILINE)


class Ollama(NamedTuple):
    address: Address  # where its clients look for it: an IP address, or no host for every interface
    slots: int | None
    is_running: bool

    @property
    def checks_host(self) -> bool:
        return self.address.host.startswith("127.") or self.address.host == "::1"


def _state(unit: str, name: str) -> str:
    return output("systemctl", "show", "--value", f"--property={name}", unit).strip()


def is_running(unit: str) -> bool:
    return _state(unit, "ActiveState") not in ("inactive", "failed")


def runs_as_written(unit: str) -> bool:
    """It has started, and systemd has read its files as they are now."""
    return _state(unit, "ActiveState") == "active" and _state(unit, "NeedDaemonReload") == "no"


def find() -> Ollama:
    if (load := _state(OLLAMA, "LoadState")) != "loaded":
        raise Failure(f"systemd has no usable {OLLAMA} ({load}); for any other Ollama, use `{PROGRAM} serve`")
    if _state(OLLAMA, "NeedDaemonReload") == "yes":
        raise Failure(f"{OLLAMA} has changed on disk; run `sudo systemctl daemon-reload`, and then this again")
    environment = _environment()
    parallel = environment.get("OLLAMA_NUM_PARALLEL", "")
    return Ollama(
        address=_address(environment.get("OLLAMA_HOST") or "127.0.0.1"),
        slots=(int(parallel) or None) if parallel.isdecimal() else None,  # Ollama too ignores anything else
        is_running=is_running(OLLAMA),
    )


def _environment() -> dict[str, str]:
    """In systemd's order: the manager's variables, then Environment=, then each EnvironmentFile=."""
    texts = [output("systemctl", "show-environment"), *shlex.split(_state(OLLAMA, "Environment"))]
    for line in _state(OLLAMA, "EnvironmentFiles").splitlines():
        for path in map(Path, sorted(glob.glob(line.rpartition(" (")[0]))):  # noqa: PTH207 (an absolute pattern)
            try:
                texts.append("" if path == OLLAMA_ADDRESS else path.read_text(errors="replace"))
            except OSError as error:
                raise Failure(f"cannot read {path}, which {OLLAMA} uses: {error.strerror}; try sudo") from None
    return _variables("\n".join(texts))


def _variables(text: str) -> dict[str, str]:
    return {name: value.strip(" \t\r\"'") for name, value in _ASSIGNMENT.findall(text)}


def _address(text: str) -> Address:
    try:
        host, port = values.address(text)
        if not port:
            raise ValueError("a fixed port")
        if host in ("", "0.0.0.0", "::"):  # to Ollama, each means both IPv4 and IPv6
            return Address("", port)
        found = min(socket.getaddrinfo(host, port), key=lambda entry: entry[0])  # IPv4 first, as Ollama chooses
    except ValueError as expected:
        raise Failure(f"OLLAMA_HOST in {OLLAMA}: expected {expected}") from None
    except socket.gaierror as error:
        raise Failure(f"OLLAMA_HOST in {OLLAMA}: cannot resolve {host}: {error.strerror}") from None
    return Address(str(found[4][0]), port)


def new_address(ollama: Ollama) -> Address:
    """Where an earlier install moved it, or else a free loopback port."""
    with suppress(OSError, KeyError, ValueError):
        moved = values.address(_variables(OLLAMA_ADDRESS.read_text())["OLLAMA_HOST"])
        if moved.port != ollama.address.port:
            return moved
    for port in _SPARE_PORTS:
        if port != ollama.address.port:
            with suppress(OSError), socket.create_server(spare := Address("127.0.0.1", port)):
                return spare
    raise Failure(f"no port from {_SPARE_PORTS[0]} to {_SPARE_PORTS[-1]} is free for Ollama")


def problem(address: Address, path: str = "/") -> str | None:
    """Why a request there does not pass. The root path is relayed to Ollama, and needs neither a key nor a model."""
    try:
        with closing(http.client.HTTPConnection(*address.reachable, timeout=5)) as connection:
            connection.request("GET", path)
            status = connection.getresponse().status
    except (OSError, http.client.HTTPException) as error:
        return str(error)
    return None if status == 200 else f"status {status}"


def wait_for_answer(address: Address, path: str = "/") -> None:
    deadline = time.monotonic() + PATIENCE
    while why := problem(address, path):
        if time.monotonic() > deadline:
            raise Failure(f"http://{address.reachable}{path} did not answer within {PATIENCE:g} s: {why}")
        time.sleep(0.1)
