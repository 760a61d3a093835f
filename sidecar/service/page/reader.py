"""Reads the usage file for the page, off the event loop."""

import asyncio
import sqlite3
from collections.abc import Callable, Hashable
from contextlib import closing
from pathlib import Path
from typing import Any

from sidecar.service.page.shared import Shared
from sidecar.service.usage.file import UsageFile


class Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._shared = Shared[Any]()
        self._one_at_a_time = asyncio.Lock()  # the writer and the queue's order need threads too

    async def read(self, question: Callable[..., Any], *arguments: Hashable) -> Any:
        """`question(file, *arguments)`, or None while the file cannot be read. The status says why."""

        async def in_thread() -> Any:
            async with self._one_at_a_time:
                return await asyncio.to_thread(self._read, question, arguments)

        return await self._shared.get(in_thread, (question, arguments))

    def _read(self, question: Callable[..., Any], arguments: tuple[Hashable, ...]) -> Any:
        try:
            with closing(UsageFile(self._path, writable=False)) as file:
                return question(file, *arguments)
        except (sqlite3.Error, OSError):
            return None
