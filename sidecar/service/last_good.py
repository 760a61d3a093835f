"""What the service starts on when its file is refused. To exit would leave clients hanging on systemd's socket.

The refused file may be the very edit that revoked a key. So the last good one serves only if both say the same about
access. Otherwise the service starts closed: it refuses every request, until a good file is saved.
"""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sidecar.config.access_lines import has_same_access
from sidecar.config.load import ConfigError, parse, read
from sidecar.config.settings import Settings
from sidecar.service.reload import Source, any_fault_refuses, require_keys_kept, require_startable


def choose(source: Source, path: Path, copy: Path) -> tuple[Settings, Source]:
    """The settings to start on, given the file and the copy of the last good one."""
    last_content, last = _read_copy(copy)
    content = None
    try:
        content = read(path)
        with any_fault_refuses(path):
            settings = source.with_flags(parse(content, str(path)))
        require_keys_kept(last, settings)
        require_startable(settings)
    except ConfigError as error:
        source = source._replace(content=content, copy=copy, problem=str(error))
    else:
        return settings, source._replace(content=content, copy=copy)

    try:
        last = source.with_flags(last)
        require_startable(last)
    except ConfigError:
        return source.with_flags(Settings(auth=last.auth)), source._replace(is_closed=True)
    if content and last_content and has_same_access(content, last_content):
        return last, source
    return replace(last, admin=replace(last.admin, public_metrics=False)), source._replace(is_closed=True)


def _read_copy(copy: Path) -> tuple[bytes | None, Settings]:
    with suppress(ConfigError), any_fault_refuses(copy):
        content = read(copy)
        return content, parse(content, str(copy))
    return None, Settings()
