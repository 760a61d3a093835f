"""The status for whoever lacks the admin token: what the page shows a visitor."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from sidecar.cli import Failure, local
from sidecar.cli.installer import paths
from sidecar.protocol import prefixes
from sidecar.protocol.text import Json

_PREFIX = re.compile(rf"/{prefixes.AFTER_FIRST_SLASH}/*$")
_PORTS = {"": 11434, "http": 80, "https": 443}  # as the ollama command has them


def connect(config: Path | None, limit: int | None, is_folded: bool = False) -> tuple[local.Service, Json]:
    """With the admin token if there is one to be had, and otherwise as a visitor."""
    try:
        return local.connect(config, limit, is_folded)
    except local.NoToken as no_token:
        problems = [str(no_token)]
    for service in _candidates(config):
        try:
            return service, service.view()
        except Failure as failure:
            problems.append(str(failure))
    raise Failure("\n  and ".join(dict.fromkeys(problems)))


def _candidates(config: Path | None) -> Iterator[local.Service]:
    """A key is only ever sent to the address that it was written with."""
    if config and config != paths.CONFIG:
        yield local.Service(str(local.load_settings(config).server.listen.reachable), "")
        return
    if host := os.environ.get("OLLAMA_HOST", "").strip():
        with suppress(ValueError, LookupError):  # whose message could quote the key
            yield _from_ollama_host(host)
    if not os.environ.get("STATE_DIRECTORY"):
        with suppress(OSError, ValueError):
            yield _installed()


def _from_ollama_host(text: str) -> local.Service:
    url = urlsplit(text if "://" in text else f"//{text}")
    host = url.hostname or "127.0.0.1"
    address = f"{f'[{host}]' if ':' in host else host}:{url.port or _PORTS[url.scheme]}"
    found = _PREFIX.search(url.path)
    prefix, _ = prefixes.split_prefix(found[0] if found else "/")
    base = url.path[: found.start()] if found else url.path.rstrip("/")
    return local.Service(address, prefix.key or "", base, is_tls=url.scheme == "https")


def _installed() -> local.Service:
    from sidecar.config import values  # slow to import, and seldom needed

    listen = paths.SOCKET_ADDRESS.read_text().rpartition("ListenStream=")[2].strip()
    return local.Service(str(values.address(listen).reachable), "")
