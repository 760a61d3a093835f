"""`serve`: run the proxy."""

import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import uvloop

from sidecar.cli import Failure
from sidecar.config import values
from sidecar.config.consistency import points_at_itself
from sidecar.config.load import ConfigError, parse, read, require_secrets
from sidecar.config.settings import Settings
from sidecar.service import last_good, listener, state_folder, systemd
from sidecar.service.log.setup import start_logging
from sidecar.service.reload import Source
from sidecar.service.server import serve

T = TypeVar("T")


def run(arguments: Namespace) -> None:
    try:
        settings, source = _first_settings(Source(arguments.config, None, partial(_with_overrides, arguments)))
    except ConfigError as error:
        raise Failure(str(error), 2) from None
    try:
        sockets = listener.bind(settings.server.listen)
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        mend = "choose another with --listen or SIDECAR_LISTEN"
        raise Failure(f"cannot listen on {settings.server.listen}: {why}; {mend}") from None
    log_writer = start_logging()
    try:
        uvloop.run(serve(settings, source, sockets))
    finally:
        log_writer.close()


def _first_settings(source: Source) -> tuple[Settings, Source]:
    path = source.path
    if path and systemd.holds_socket():
        return last_good.choose(source, path, state_folder.folder() / state_folder.LAST_GOOD)
    content = read(path) if path else None
    settings = source.with_flags(Settings() if content is None else parse(content, str(path)))
    require_secrets(settings)
    return settings, source._replace(content=content)


def _with_overrides(flags: Namespace, settings: Settings) -> Settings:
    server, upstream = settings.server, settings.upstream
    if listen := _override(values.address, "SIDECAR_LISTEN", "--listen", flags.listen):
        server = replace(server, listen=listen)
    if url := _override(values.url, "SIDECAR_UPSTREAM", "--upstream", flags.upstream):
        upstream = replace(upstream, url=url)
    if hosts := _override(_hosts, "SIDECAR_ALLOWED_HOSTS"):
        server = replace(server, allowed_hosts=hosts)
    settings = replace(settings, server=server, upstream=upstream)
    if points_at_itself(settings):
        raise ConfigError(
            f"the sidecar is pointed at itself, at {server.listen}; "
            "give --upstream or SIDECAR_UPSTREAM Ollama's address"
        )
    return settings


def _override(parser: Callable[[str], T], variable: str, flag: str = "", typed: str | None = None) -> T | None:
    """The flag's value, or else the variable's. An empty variable is unset, because compose passes those on."""
    name, text = (flag, typed) if typed else (variable, os.environ.get(variable, "").strip())
    try:
        return parser(text) if text else None
    except ValueError as expected:
        raise ConfigError(f"{name}: expected {expected}") from None


def _hosts(text: str) -> tuple[str, ...]:
    return tuple(map(values.host, text.replace(",", " ").split()))
