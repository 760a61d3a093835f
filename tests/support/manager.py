"""What systemd does for the sidecar: it holds the listening socket, and stores a descriptor between two processes.

tests/real/test_systemd_restart.py checks the same against systemd itself.
"""

import asyncio
import fcntl
import os
import signal
import socket
from contextlib import suppress

import aiohttp


class Manager:
    def __init__(self, start, folder):
        self._start, self._folder = start, folder
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self._notices = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._notices.bind("")
        self._notices.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.stored = {}
        self.sidecar = None

    async def __aenter__(self):
        asyncio.get_running_loop().add_reader(self._notices, self._read_notices)
        connector = aiohttp.TCPConnector(limit=0)
        self.http = aiohttp.ClientSession(self.url, connector=connector, timeout=aiohttp.ClientTimeout(total=120))
        return self

    async def __aexit__(self, *error):
        asyncio.get_running_loop().remove_reader(self._notices)
        await self.http.close()
        self._listener.close()
        self._notices.close()
        self.flush_store()

    async def start(self, config="{}"):
        named = {"ollama-sidecar.socket": self._listener.fileno()} | self.stored
        copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 10) for descriptor in named.values()]
        moves = " ".join(f"{3 + index}<&{copy}-" for index, copy in enumerate(copies))
        env = {"LISTEN_FDS": str(len(named)), "LISTEN_FDNAMES": ":".join(named)}
        env["NOTIFY_SOCKET"] = "@" + self._notices.getsockname()[1:].decode()
        wrapper = ("bash", "-c", f'LISTEN_PID=$$ exec "$@" {moves}', "-")
        try:
            self.sidecar = await self._start(config, env=env, wrapper=wrapper, pass_fds=copies, folder=self._folder)
        finally:
            for copy in copies:
                os.close(copy)
        return self.sidecar

    async def begin_to_stop(self, stop_signal=signal.SIGINT):
        """By default for a restart."""
        self.sidecar.process.send_signal(stop_signal)
        await self.sidecar.logged("stopping")

    async def stop(self):
        if not self.sidecar.lines("stopping"):
            await self.begin_to_stop()
        assert await self.sidecar.process.wait() == 0
        await self.sidecar.close()
        self._read_notices()

    def flush_store(self):
        while self.stored:
            os.close(self.stored.popitem()[1])

    async def post(self, body, path="/api/chat", **options):
        response = await self.http.post(path, json=body, **options)
        await response.read()
        return response

    def _read_notices(self):
        with suppress(BlockingIOError):
            while True:
                message, descriptors, _, _ = socket.recv_fds(self._notices, 4096, 1)
                fields = dict(line.split("=", 1) for line in message.decode().splitlines())
                if "FDSTORE" in fields:
                    assert not self.stored
                    self.stored[fields["FDNAME"]] = descriptors[0]
                elif "FDSTOREREMOVE" in fields:
                    os.close(self.stored.pop(fields["FDNAME"]))
