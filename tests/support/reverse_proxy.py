"""A reverse proxy that serves one server under a sub-path, and nothing else."""

from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer


@asynccontextmanager
async def reverse_proxy(url, sub_path):
    async def forward(request):
        headers = {name: value for name, value in request.headers.items() if name != "Host"}
        headers["X-Forwarded-For"] = request.remote
        path = request.raw_path.removeprefix(sub_path)
        async with http.request(request.method, url + path, headers=headers, allow_redirects=False) as answer:
            return web.Response(status=answer.status, headers=answer.headers, body=await answer.read())

    application = web.Application()
    application.router.add_route("*", sub_path + "/{path:.*}", forward)
    async with aiohttp.ClientSession() as http, TestServer(application) as server:
        yield f"http://127.0.0.1:{server.port}"
