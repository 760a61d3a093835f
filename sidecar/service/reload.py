"""Applies the configuration file when it is saved, or on SIGHUP. A file with a fault changes nothing."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import structlog

from sidecar.config.load import ConfigError, parse, read, require_secrets
from sidecar.config.settings import Settings, spelled
from sidecar.proxy.chores import event_or_timeout, log_fault
from sidecar.proxy.handler import Proxy
from sidecar.service import systemd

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
_MOST_CHANGES_SHOWN = 20


class Source(NamedTuple):
    """Where the first settings came from."""

    path: Path | None
    content: bytes | None
    with_flags: Callable[[Settings], Settings]


class Reloader:
    def __init__(self, source: Source, proxy: Proxy) -> None:
        self.problem: str | None = None
        self.path = source.path
        self._handled = source.content  # as it was last read for a reload
        self._with_flags = source.with_flags
        self._proxy = proxy
        self._asked = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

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
            if problem and problem != self.problem:
                log.error("the configuration was not applied; the old one stays in force", problem=problem)
            self.problem = problem
            systemd.notify("READY=1")
            return problem

    async def _try(self, path: Path) -> str | None:
        self._handled = None
        try:
            self._handled = await asyncio.to_thread(read, path)
            settings = await asyncio.to_thread(parse, self._handled, str(path))
            await self._apply(self._with_flags(settings))
        except ConfigError as error:
            return str(error)
        except Exception as error:  # whatever a file does to the parser, it is only a file that is refused
            log_fault(error)
            return f"{path}: cannot be understood ({type(error).__name__}); undo the last change to it"
        return None

    def _content(self) -> bytes | None:
        with suppress(ConfigError):
            return read(self.path) if self.path else None
        return None

    async def _apply(self, new: Settings) -> None:
        old = self._proxy.settings
        if old.auth.needs_key and not new.auth.reads_keys:  # as a file that is half saved would
            raise ConfigError("it lists no keys; to serve callers without one, set auth.required: false")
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
