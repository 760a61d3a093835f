"""Fills the state folder again if it is deleted or emptied while the sidecar runs."""

import asyncio
from contextlib import suppress
from pathlib import Path

from sidecar.service import state_folder

CHECK_SECONDS = 1.0


async def keep_filled(state: Path, token: str, address: str) -> None:
    while True:
        await asyncio.sleep(CHECK_SECONDS)
        with suppress(OSError):  # the usage store reports a folder that cannot be written
            await asyncio.to_thread(state_folder.put_back, state, token, address)
