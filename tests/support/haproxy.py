"""A real HAProxy on a free loopback port, running conf/haproxy.cfg with only its addresses changed."""

import asyncio
import csv
import os
import re
from contextlib import suppress

import aiohttp

from tests.support import needs
from tests.support.process import Sidecar, until

# What docs/cluster.md asks of a sidecar behind HAProxy.
BEHIND_HAPROXY = "server: {trustedProxies: [127.0.0.1]}\n"


class RealHaproxy:
    post, send = Sidecar.post, Sidecar.send

    def __init__(self, folder, sidecars):
        self.program = needs.program("haproxy")
        if os.geteuid():
            needs.missing("root, because HAProxy changes to its own user")
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.port = folder, needs.free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        addresses = iter([sidecar.address for sidecar in sidecars])
        text = (needs.ROOT / "conf/haproxy.cfg").read_text()
        for pattern, address, count in (
            (r"(bind) \S+", lambda: f"127.0.0.1:{self.port}", 1),
            (r"(stats socket) \S+", lambda: folder / "admin", 1),
            (r"(server \w+) \S+", lambda: next(addresses), len(sidecars)),
        ):
            text, found = re.subn(rf"(?m)^ +{pattern}", lambda line, new=address: f"    {line[1]} {new()}", text)
            assert found == count
        (folder / "haproxy.cfg").write_text(text)

    async def __aenter__(self):
        with (self.folder / "log").open("wb") as log:
            command = self.program, "-db", "-f", self.folder / "haproxy.cfg"
            self.process = await asyncio.create_subprocess_exec(*command, stdout=log, stderr=log)
        self.http = aiohttp.ClientSession(
            self.url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=60)
        )
        try:
            await until(self._has_started)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *error):
        await self.http.close()
        with suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    async def tell(self, command):
        reader, writer = await asyncio.open_unix_connection(self.folder / "admin")
        writer.write(f"{command}\n".encode())
        answer = await reader.read()
        writer.close()
        return answer.decode()

    async def servers(self, column):
        """One column of HAProxy's statistics, in the order of the sidecars."""
        rows = csv.DictReader((await self.tell("show stat -1 4 -1")).splitlines())
        return [row[column] for row in rows]

    async def _has_started(self):
        assert self.process.returncode is None, self.log
        with suppress(OSError):
            return await self.servers("status")
