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
from sidecar.proxy.handler import Proxy
from sidecar.proxy.waiting import event_or_timeout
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
_MOST_CHANGES_SHOWN = 20


class Source(NamedTuple):
    """Where the first settings came from."""

    path: Path | None
    content: bytes | None
    with_flags: Callable[[Settings], Settings]


class Reloader:
    def __init__(self, source: Source, proxy: Proxy) -> None:
        self.problem: str | None = None
        self._path, self._handled, self._with_flags = source
        self._proxy = proxy
        self._asked = asyncio.Event()
        self._one_at_a_time = asyncio.Lock()

    def ask(self) -> None:
        self._asked.set()

    async def watch(self) -> None:
        content = self._handled
        while True:
            asked = await event_or_timeout(self._asked, POLL_SECONDS if self._path else None)
            self._asked.clear()
            previous, content = content, self._content()
            # Unchanged for one poll, so that a file that is still being written is not taken for whole.
            if asked or self._handled != content == previous:
                await self.reload()

    async def reload(self) -> str | None:
        """Returns why the file was not applied, if it was not."""
        if not self._path:
            log.warning(problem := "nothing to reload: the sidecar was started without --config")
            return problem
        async with self._one_at_a_time:
            systemd.notify_reloading()
            try:
                self._handled = None
                content = self._handled = read(self._path)
                await self._apply(self._with_flags(await asyncio.to_thread(parse, content, str(self._path))))
                self.problem = None
            except ConfigError as error:
                if str(error) != self.problem:
                    log.error("the configuration was not applied; the old one stays in force", problem=str(error))
                self.problem = str(error)
            systemd.notify("READY=1")
            return self.problem

    def _content(self) -> bytes | None:
        with suppress(OSError):
            return self._path.read_bytes() if self._path else None
        return None

    async def _apply(self, new: Settings) -> None:
        old = self._proxy.settings
        if old.auth.keys and not new.auth.keys:
            raise ConfigError("it lists no keys, and turning authentication off takes a restart")
        for section, name in _NEED_RESTART:
            if getattr(getattr(new, section), name) != (current := getattr(getattr(old, section), name)):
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
    elif isinstance(old, dict) or type(old) is tuple:
        before, after = _by_name(old), _by_name(new)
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
        name = next((getattr(item, label) for label in ("name", "path", "model") if hasattr(item, label)), str(item))
        while name in named:  # somebody with two keys
            name += "'"
        named[name] = item
    return named


def _shown(value: Any) -> str:
    return (
        "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(getattr(value, "name", value))
    )
