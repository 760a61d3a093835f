"""A real Valkey on a free loopback port. It stores nothing on disk, so a restart loses its data."""

import asyncio
import signal
from contextlib import suppress

from valkey.asyncio import Valkey
from valkey.exceptions import ConnectionError

from tests.support import needs
from tests.support.process import until

PASSWORD = "store-password-for-tests"


class RealValkey:
    def __init__(self):
        self.program, self.port = needs.program("valkey-server"), needs.free_port()
        self.url = f"valkey://127.0.0.1:{self.port}"
        self.config = f"cluster: {{url: '{self.url}', passwordEnv: VALKEY_PASSWORD}}\n"
        self.env = {"VALKEY_PASSWORD": PASSWORD}
        self.client = Valkey.from_url(self.url, password=PASSWORD, decode_responses=True)

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *error):
        await self.kill()
        await self.client.aclose()

    async def start(self):
        options = "--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD
        self.process = await asyncio.create_subprocess_exec(self.program, *options, stdout=asyncio.subprocess.DEVNULL)
        await until(self._answers)

    async def kill(self):
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    def freeze(self):
        """It keeps its connections, and answers nothing."""
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    async def contents(self):
        readers = {"string": self.client.get, "hash": self.client.hgetall, "stream": self.client.xrange}
        keys = {key: await self.client.type(key) for key in await self.client.keys()}
        return {key: await readers[kind](key) for key, kind in keys.items() if kind != "none"}

    async def _answers(self):
        with suppress(ConnectionError):
            return await self.client.ping()
