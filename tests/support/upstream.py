"""The simulated Ollama on a loopback port, with a record of what it was sent and a script for misbehaving."""

import asyncio
from collections import deque
from types import SimpleNamespace

from aiohttp import web

from sidecar.simulation.ollama import SimulatedOllama


class ScriptedOllama(SimulatedOllama):
    def __init__(self, profile):
        super().__init__(profile)
        self.profile = profile
        self.seen = []  # every request but the sidecar's own looks
        self.script = deque()  # handlers for the next requests, one each
        self.always = None  # a handler for those that the script does not cover
        self.inside = self.most_inside = 0
        self.port = 0

    async def __aenter__(self):
        await self.up()
        return self

    async def __aexit__(self, *error):
        await self.down()

    async def up(self):
        self._runner = web.AppRunner(self.application(), shutdown_timeout=0.01, auto_decompress=False)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}"

    async def down(self):
        if self._runner.server:
            for site in list(self._runner.sites):
                await site.stop()
            for connection in self._runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
            await self._runner.cleanup()

    async def simulate(self, request):
        return await super().handle(request)

    async def handle(self, request):
        if request.headers.get("User-Agent") == "ollama-sidecar":
            return self._preflight(request) if request.method == "OPTIONS" else await self.simulate(request)
        seen = SimpleNamespace(method=request.method, target=request.raw_path, headers=request.headers, body=None)
        seen.hung_up = False
        self.seen.append(seen)
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)
        try:
            if not request.path.startswith("/api/blobs/"):
                seen.body = await request.read()
            return await (self.script.popleft() if self.script else self.always or self.simulate)(request)
        except (asyncio.CancelledError, ConnectionError):
            seen.hung_up = True
            raise
        finally:
            self.inside -= 1

    def _preflight(self, request):
        origin = request.headers["Origin"]
        if not origin.startswith("http://localhost"):
            return web.Response(status=403)
        return web.Response(status=204, headers={"Access-Control-Allow-Origin": origin})

    def block(self):
        """The next request is answered only once the returned event is set."""
        go = asyncio.Event()

        async def blocked(request):
            await go.wait()
            return await self.simulate(request)

        self.script.append(blocked)
        return go


def answers(status=200, body=b'{"error":"scripted"}', **headers):
    async def handler(request):
        fields = {"Content-Type": "application/json"} | {k.replace("_", "-"): v for k, v in headers.items()}
        return web.Response(status=status, body=body, headers=fields)

    return handler


def streams(*chunks, then="end", content_type="application/x-ndjson"):
    """Sends the chunks, then ends cleanly ("end"), breaks the connection ("drop") or goes silent ("hang")."""

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": content_type})
        if chunks:
            await response.prepare(request)
        for chunk in chunks:
            await response.write(chunk)
            await asyncio.sleep(0.05)
        if then == "drop":
            request.transport.abort()
        if then == "hang":
            await asyncio.Event().wait()
        return response

    return handler


def pauses(go):
    """Sends one token, and the rest once `go` is set."""

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        await response.write(b'{"done":false}\n')
        await go.wait()
        await response.write_eof(b'{"done":true}\n')
        return response

    return handler
