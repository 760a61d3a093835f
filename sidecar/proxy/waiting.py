"""The pause of every background chore: so many seconds, or less if it is woken."""

import asyncio
from contextlib import suppress


async def event_or_timeout(event: asyncio.Event, seconds: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
