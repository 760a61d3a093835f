"""Clients that leave at a random moment."""

import asyncio
import random
from contextlib import suppress

from tests.support import raw
from tests.support.process import chat


async def leave(sidecar, dice):
    """During the upload, after a random time, or after the first bytes of the answer."""
    data = raw.request(chat(dice.randint(1, 30), stream=dice.random() < 0.7), X_User_ID=f"user{dice.randrange(8)}")
    stage = dice.choice(["upload", "time", "time", "time", "answer"])
    reader, writer = await raw.send(sidecar, data[: -dice.randint(1, 50)] if stage == "upload" else data)
    with suppress(TimeoutError, ConnectionError):
        await asyncio.wait_for(reader.read(1), 0.3 if stage == "answer" else dice.expovariate(50))
    dice.choice([writer.close, writer.transport.abort])()


async def disconnects(sidecar, count, seed, at_once=20):
    async def one_after_another(dice):
        for _ in range(count // at_once):
            await leave(sidecar, dice)

    await asyncio.gather(*(one_after_another(random.Random(seed * 1000 + index)) for index in range(at_once)))
