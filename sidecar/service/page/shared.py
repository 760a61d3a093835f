"""Work that is done once for all the pages that are open."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# A result is used again for this many times as long as it took. So cheap ones are always fresh, and dear ones take a
# tenth of the process's time, however many ask.
REUSE_FACTOR = 9
LONGEST_REUSE_SECONDS = 3.0


class Shared(Generic[T]):
    def __init__(self) -> None:
        self._results: dict[Hashable, asyncio.Task[T]] = {}

    async def get(self, work: Callable[[], Coroutine[Any, Any, T]], key: Hashable = None) -> T:
        if key not in self._results:
            self._results[key] = asyncio.create_task(self._do(work, key))
        return await asyncio.shield(self._results[key])  # a page that is closed must not stop it for the others

    async def _do(self, work: Callable[[], Coroutine[Any, Any, T]], key: Hashable) -> T:
        began = time.monotonic()
        try:
            return await work()
        finally:
            seconds = min((time.monotonic() - began) * REUSE_FACTOR, LONGEST_REUSE_SECONDS)
            asyncio.get_running_loop().call_later(seconds, self._results.pop, key)
