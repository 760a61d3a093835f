"""The flags and variables that beat the configuration file."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sidecar.config import values
from sidecar.config.consistency import points_at_itself
from sidecar.config.load import ConfigError
from sidecar.config.settings import Settings

T = TypeVar("T")

_LISTEN = "SIDECAR_LISTEN"
_UPSTREAM = "SIDECAR_UPSTREAM"
_ALLOWED_HOSTS = "SIDECAR_ALLOWED_HOSTS"


def with_overrides(settings: Settings, listen_flag: str | None = None, upstream_flag: str | None = None) -> Settings:
    server, upstream = settings.server, settings.upstream
    if listen := _override(values.address, _LISTEN, "--listen", listen_flag):
        server = replace(server, listen=listen)
    if url := _override(values.url, _UPSTREAM, "--upstream", upstream_flag):
        upstream = replace(upstream, url=url)
    if hosts := _override(_hosts, _ALLOWED_HOSTS):
        server = replace(server, allowed_hosts=hosts)
    settings = replace(settings, server=server, upstream=upstream)
    if points_at_itself(settings):
        raise ConfigError(
            f"the sidecar is pointed at itself, at {server.listen}; "
            f"give Ollama's address in upstream.url, {_UPSTREAM} or serve's --upstream"
        )
    return settings


def variables_in_use() -> list[str]:
    return [variable for variable in (_LISTEN, _UPSTREAM, _ALLOWED_HOSTS) if _text_of(variable)]


def _override(parser: Callable[[str], T], variable: str, flag: str = "", typed: str | None = None) -> T | None:
    """The flag's value, or else the variable's."""
    name, text = (flag, typed) if typed else (variable, _text_of(variable))
    try:
        return parser(text) if text else None
    except ValueError as expected:
        raise ConfigError(f"{name}: expected {expected}") from None


def _text_of(variable: str) -> str:
    """An empty variable counts as unset, because compose passes those on."""
    return os.environ.get(variable, "").strip()


def _hosts(text: str) -> tuple[str, ...]:
    return tuple(map(values.host, text.replace(",", " ").split()))
