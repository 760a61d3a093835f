"""A relay in front of a real Ollama that stops a stream at a chosen record, so that a test need not race it."""

import asyncio

import aiohttp
from aiohttp import web


class Stalling:
    def __init__(self, upstream):
        self.stall_after = []  # for each of the next streams, the number of its records that are passed on
        self.stalled = asyncio.Queue()  # an item for each; setting it lets the stream go on
        self._upstream = upstream

    async def __aenter__(self):
        self._http = aiohttp.ClientSession(self._upstream, connector=aiohttp.TCPConnector(force_close=True))
        self._runner = web.ServerRunner(web.Server(self._relay, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *error):
        await self._runner.cleanup()
        await self._http.close()

    async def _relay(self, request):
        try:
            async with self._http.request(request.method, request.path, data=await request.read()) as answer:
                response = web.StreamResponse(status=answer.status, headers={"Content-Type": answer.content_type})
                await response.prepare(request)
                await self._pass_on(answer, response)
                return response
        except aiohttp.ClientError:
            request.transport.abort()
            return web.Response()

    async def _pass_on(self, answer, response):
        separator = {"application/x-ndjson": b"\n", "text/event-stream": b"\n\n"}.get(answer.content_type)
        if separator and self.stall_after:
            for _ in range(self.stall_after.pop(0)):
                await response.write(await answer.content.readuntil(separator))
            go_on = asyncio.Event()
            self.stalled.put_nowait(go_on)
            await go_on.wait()
        async for chunk in answer.content.iter_any():
            await response.write(chunk)
