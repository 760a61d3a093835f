"""The floor for this stack: aiohttp and uvloop passing bytes on, and nothing else. Arguments: PORT UPSTREAM."""

import sys

import aiohttp
import uvloop
from aiohttp import web

HOP_BY_HOP = {"host", "connection", "transfer-encoding"}


def passing(headers):
    return {name: value for name, value in headers.items() if name.lower() not in HOP_BY_HOP}


async def application(upstream):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)

    async def relay(request):
        body = request.content if request.path.startswith("/api/blobs/") else await request.read()
        url = upstream + request.raw_path
        async with session.request(request.method, url, data=body, headers=passing(request.headers)) as answer:
            response = web.StreamResponse(status=answer.status, headers=passing(answer.headers))
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
            return response

    app = web.Application(client_max_size=0)
    app.router.add_route("*", "/{path:.*}", relay)
    return app


if __name__ == "__main__":
    port, upstream = sys.argv[1:]
    web.run_app(application(upstream), host="127.0.0.1", port=int(port), access_log=None, loop=uvloop.new_event_loop())
