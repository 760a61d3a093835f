"""Work that goes on beside the requests. No fault in it may end the service."""

import asyncio
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import structlog

T = TypeVar("T")
log = structlog.get_logger()

RESTART_SECONDS = 1.0
_SLICE = 128


async def keep_running(chore: Callable[[], Awaitable[None]]) -> None:
    """Until it returns. If it raises, that is logged and it starts again."""
    while True:
        try:
            return await chore()
        except Exception as error:
            log_fault(error)
        await asyncio.sleep(RESTART_SECONDS)


def log_fault(error: BaseException) -> None:
    """An exception's message may quote a prompt or a key, so only its kind and its place are logged."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    log.error("internal error", kind=type(error).__name__, traceback="".join(traceback.format_tb(error.__traceback__)))


async def event_or_timeout(event: asyncio.Event, seconds: float | None) -> bool:
    """A chore's pause: so many seconds, or less if it is woken."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


async def in_slices(items: Iterable[T]) -> AsyncIterator[T]:
    """Lets streams go on while a long list is worked through."""
    for index, item in enumerate(items, 1):
        yield item
        if index % _SLICE == 0:
            await asyncio.sleep(0)
