"""Where `install` puts things. The units in systemd/ name the same paths."""

from pathlib import Path

OLLAMA, SERVICE, SOCKET = "ollama.service", "ollama-sidecar.service", "ollama-sidecar.socket"
DRAIN = "ollama-sidecar-drain.service"

PROGRAM = Path("/opt/ollama-sidecar")
LAUNCHER = PROGRAM / "bin/ollama-sidecar"  # a link into the build that is in use
COMMAND = Path("/usr/local/bin/ollama-sidecar")
CONFIG = Path("/etc/ollama-sidecar/config.yaml")

UNITS = Path("/etc/systemd/system")
SERVICE_UNIT, SERVICE_ADDRESSES = UNITS / SERVICE, UNITS / f"{SERVICE}.d/10-addresses.conf"
SOCKET_UNIT, SOCKET_ADDRESS = UNITS / SOCKET, UNITS / f"{SOCKET}.d/10-address.conf"
DRAIN_UNIT = UNITS / DRAIN
OLLAMA_DROP_IN, OLLAMA_ADDRESS = UNITS / f"{OLLAMA}.d/zz-sidecar.conf", UNITS / f"{OLLAMA}.d/zz-sidecar.env"
