"""Raises an exception inside another task, at whatever that task is awaiting."""

import asyncio
from types import TracebackType


class Interrupts:
    """`with interrupts:` marks where an interruption is caught. Blocks may nest."""

    __slots__ = ("_depth", "_pending", "_task")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._pending: Exception | None = None
        self._depth = 0

    def throw(self, error: Exception, *, urgent: bool = True) -> None:
        """Only an urgent one replaces an interruption that is still on its way."""
        if not self._depth:
            return
        if self._pending is None:
            self._task.cancel()
        if urgent or self._pending is None:
            self._pending = error

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._depth -= 1
        if kind is asyncio.CancelledError and self._pending:
            pending, self._pending = self._pending, None
            if not self._task.uncancel():  # otherwise the client has left as well
                raise pending from None
