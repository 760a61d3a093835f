"""`serve`: run the proxy."""

import os
from argparse import Namespace
from functools import partial

import uvloop

from sidecar.cli import Failure
from sidecar.cli.overrides import with_overrides
from sidecar.config.load import ConfigError, parse, read, require_secrets
from sidecar.config.settings import Settings
from sidecar.service import last_good, listener, state_folder, systemd
from sidecar.service.log.setup import start_logging
from sidecar.service.reload import Source
from sidecar.service.server import serve


def run(arguments: Namespace) -> None:
    with_flags = partial(with_overrides, listen_flag=arguments.listen, upstream_flag=arguments.upstream)
    try:
        settings, source = _first_settings(Source(arguments.config, None, with_flags))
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
