"""Applies the configuration file when it is saved, or on SIGHUP. A file with a fault changes nothing."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from sidecar.config.load import ConfigError, parse, read, require_secrets
from sidecar.config.settings import Settings, spelled
from sidecar.proxy.chores import event_or_timeout, log_fault
from sidecar.proxy.handler import Proxy
from sidecar.service import state_folder, systemd
from sidecar.service.files import replace_file

log = structlog.get_logger()

# The content is compared, not the path's events, so editors that rename and symlinks need no special care.
POLL_SECONDS = 0.4
_NEED_RESTART = (
    ("server", "listen"),
    ("upstream", "url"),
    ("upstream", "api_key_env"),
    ("admin", "token_env"),
    ("cluster", "url"),
    ("cluster", "password_env"),
)
_NO_FILE = "nothing to reload: the sidecar was started without --config"
_CLOSED = "every request is refused until the configuration is mended"
_STAYS = "the configuration was not applied; the old one stays in force"
_ON_LAST_GOOD = "the configuration was not applied; the service has started on the last good one"
_MOST_CHANGES_SHOWN = 20


class Source(NamedTuple):
    """Where the first settings came from."""

    path: Path | None
    content: bytes | None
    with_flags: Callable[[Settings], Settings]
    copy: Path | None = None  # where the last good file is kept, if anywhere
    problem: str | None = None  # why the file was refused at the start
    is_closed: bool = False  # and no other could take its place


class Reloader:
    def __init__(self, source: Source, proxy: Proxy) -> None:
        self.path = source.path
        self._copy = source.copy
        self._fault = source.problem
        self._has_accepted_file = not source.problem
        self._handled = source.content  # as it was last read for a reload
        self._with_flags = source.with_flags
        self._proxy = proxy
        self._asked = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()
        proxy.access.is_closed = source.is_closed
        if source.problem:
            log.error(_CLOSED if source.is_closed else _ON_LAST_GOOD, problem=source.problem)
        else:
            self._keep_copy()

    @property
    def problem(self) -> str | None:
        return f"{_CLOSED}: {self._fault}" if self._fault and self._proxy.access.is_closed else self._fault

    def ask(self) -> None:
        self._asked.set()

    async def watch(self) -> None:
        content = self._handled
        while True:
            is_asked = await event_or_timeout(self._asked, POLL_SECONDS if self.path else None)
            self._asked.clear()
            previous = content
            content = await asyncio.to_thread(self._content)  # it may be on a disk that is slow, or far away
            is_settled = content == previous  # so a file that is still being written is not taken for whole
            if is_asked or (is_settled and content != self._handled):
                await self.reload()

    async def reload(self) -> str | None:
        """Returns why the file was not applied, if it was not."""
        if not self.path:
            log.warning(_NO_FILE)
            return _NO_FILE
        async with self._one_at_a_time:
            systemd.notify_reloading()
            problem = await self._try(self.path)
            if problem and problem != self._fault:
                log.error(_CLOSED if self._proxy.access.is_closed else _STAYS, problem=problem)
            self._fault = problem
            if not problem:
                self._has_accepted_file = True
                self._proxy.access.is_closed = False
                await asyncio.to_thread(self._keep_copy)
            systemd.notify("READY=1")
            return problem

    async def _try(self, path: Path) -> str | None:
        self._handled = None
        try:
            with any_fault_refuses(path):
                self._handled = await asyncio.to_thread(read, path)
                settings = await asyncio.to_thread(parse, self._handled, str(path))
                await self._apply(self._with_flags(settings))
        except ConfigError as error:
            return str(error)
        return None

    def _keep_copy(self) -> None:
        try:
            if self._copy and self._handled:
                state_folder.make(self._copy.parent)
                replace_file(self._copy, self._handled)
        except OSError as error:
            log.warning("no copy of this configuration is kept for the next start", problem=error.strerror)

    def _content(self) -> bytes | None:
        with suppress(ConfigError):
            return read(self.path) if self.path else None
        return None

    async def _apply(self, new: Settings) -> None:
        old = self._proxy.settings
        require_keys_kept(old, new)
        if not self._has_accepted_file:  # or what the start refused would pass as a setting that needs a restart
            require_startable(new)
        for section, name in _NEED_RESTART:
            current = getattr(getattr(old, section), name)
            if getattr(getattr(new, section), name) != current:
                log.warning("a changed setting needs a restart", setting=f"{section}.{spelled(name)}")
                new = replace(new, **{section: replace(getattr(new, section), **{name: current})})
        require_secrets(new)
        await self._proxy.configure(new)
        changed = list(changes(old, new, ""))
        if len(changed) > _MOST_CHANGES_SHOWN:
            changed[_MOST_CHANGES_SHOWN:] = [f"and {len(changed) - _MOST_CHANGES_SHOWN} more"]
        log.info("rate limit configuration reloaded", changes="; ".join(changed) or "none")


def require_keys_kept(old: Settings, new: Settings) -> None:
    if old.auth.needs_key and not new.auth.reads_keys:  # as a file that is half saved would
        raise ConfigError("it lists no keys; to serve callers without one, set auth.required: false")


def require_startable(settings: Settings) -> None:
    require_secrets(settings)
    if settings.cluster.url and not find_spec("valkey"):
        raise ConfigError(
            "cluster.url needs an extra: pip install '.[valkey]' in the checkout, and repeat any `install`"
        )


@contextmanager
def any_fault_refuses(path: Path) -> Iterator[None]:
    """Whatever a file does to the parser, it is only a file that is refused."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        log_fault(error)
        kind = type(error).__name__
        raise ConfigError(f"{path}: cannot be understood ({kind}); undo the last change to it") from None


def changes(old: Any, new: Any, setting: str) -> Iterator[str]:
    if old == new:
        return
    if is_dataclass(old):
        for field in fields(old):
            name = f"{setting}.{spelled(field.name)}".lstrip(".")
            yield from changes(getattr(old, field.name), getattr(new, field.name), name)
    elif isinstance(old, dict) or (type(old) is tuple and new is not None):
        before = _by_name(old)
        after = _by_name(new)
        for name in before | after:
            if name in before and name in after:
                yield from changes(before[name], after[name], f"{setting}[{name}]")
            else:
                yield f"{setting}[{name}] {'added' if name in after else 'removed'}"
        if [name for name in before if name in after] != [name for name in after if name in before]:
            yield f"{setting} reordered"  # of callers and guards, the first that matches counts
    elif setting.endswith("sha256"):
        yield f"{setting} changed"
    else:
        yield f"{setting} {_shown(old)} -> {_shown(new)}"


def _by_name(items: Any) -> dict[str, Any]:
    if isinstance(items, dict):
        return items
    named: dict[str, Any] = {}
    for item in items:
        name = next(
            (getattr(item, label) for label in ("name", "path", "model", "match") if hasattr(item, label)), str(item)
        )
        while name in named:  # somebody with two keys
            name += "'"
        named[name] = item
    return named


def _shown(value: Any) -> str:
    if value is None:
        return "unset"
    if type(value) is tuple:
        return f"[{', '.join(value)}]"
    return f"{value:g}" if isinstance(value, float) else str(getattr(value, "name", value))
