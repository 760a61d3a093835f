"""Raises an exception inside another task, at whatever that task is awaiting."""

import asyncio
from types import TracebackType


class TaskAbort:
    """`with abort:` marks where the exception comes out. Blocks may nest, and the innermost gets it."""

    __slots__ = ("_depth", "_pending", "_task")

    def __init__(self) -> None:
        task = asyncio.current_task()
        assert task
        self._task = task
        self._pending: Exception | None = None
        self._depth = 0

    def throw(self, error: Exception, *, is_urgent: bool = True) -> None:
        """Outside any block it does nothing. Only an urgent error replaces one that is still on its way."""
        if not self._depth:
            return
        if self._pending is None:
            self._task.cancel()
        if is_urgent or self._pending is None:
            self._pending = error

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._depth -= 1
        if kind is not asyncio.CancelledError or not self._pending:
            return
        try:
            was_also_cancelled = self._task.uncancel() > 0  # as when the client has left
            if not was_also_cancelled:
                raise self._pending from None
        finally:
            self._pending = None  # its traceback leads back here, and would keep the request alive
