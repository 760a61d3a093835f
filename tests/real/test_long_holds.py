"""The real clients, with their timeouts shortened, held and then answered or failed by the simulated Ollama."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation import answers as shapes
from sidecar.simulation.ollama import DEFAULT_TOKENS
from tests.support import needs, real_clients
from tests.support.process import until
from tests.support.real_clients import CALLS, COMMAND, NODE, STREAMED, Question, ask_each, not_failed_with
from tests.support.upstream import answers, streams

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # OpenAI's completions, which Ollama still serves

TIMEOUT = 2
KEEP_ALIVE = "queue: {slots: 1, keepAliveAfter: 0.1}"
TEXT = shapes.text(DEFAULT_TOKENS)
# Nothing can be sent to a Python client that does not stream.
CAN_BE_KEPT = [name for name in CALLS if name in STREAMED or name in NODE]
HAVE_TIMEOUTS = [name for name in CAN_BE_KEPT if name != COMMAND]
PROXIED = [COMMAND, "openai-python chat stream"]
FRONT = """
global
    maxconn 50
listen front
    mode http
    bind fd@{fd}
    option forwardfor
    timeout connect 30s
    timeout client 60s
    timeout server {timeout}s
    server sidecar {sidecar}
"""


@pytest.fixture(autouse=True)
def _clients():
    real_clients.prepare()


async def block(sidecar, ollama):
    """Occupies the GPU. Await the returned function to free it."""
    go, blocker = ollama.block(), sidecar.send()
    await until(lambda: not ollama.script)

    async def free():
        go.set()
        await blocker

    return free


@asynccontextmanager
async def impatient_proxy(sidecar):
    """The URL of an HAProxy that gives up after TIMEOUT of silence. It is the only timeout the ollama command has."""
    config = sidecar.folder / "haproxy.cfg"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config.write_text(FRONT.format(fd=listener.fileno(), timeout=TIMEOUT, sidecar=sidecar.address))
        command = needs.program("haproxy"), "-db", "-f", config
        process = await asyncio.create_subprocess_exec(*command, pass_fds=[listener.fileno()])
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            await process.wait()


def ask_directly_and_through(front, sidecar):
    return asyncio.gather(
        ask_each(HAVE_TIMEOUTS, Question(sidecar.url, timeout=TIMEOUT)), ask_each(PROXIED, Question(front))
    )


async def test_every_client_survives_three_times_its_timeout(start, ollama):
    sidecar = await start(KEEP_ALIVE)
    free = await block(sidecar, ollama)
    async with impatient_proxy(sidecar) as front:
        asking = ask_directly_and_through(front, sidecar)
        await sidecar.reaches(1, len(HAVE_TIMEOUTS) + len(PROXIED))
        await asyncio.sleep(3 * TIMEOUT)
        await free()
        assert await asking == [dict.fromkeys(HAVE_TIMEOUTS, TEXT), dict.fromkeys(PROXIED, TEXT)]


def shape_for(ollama, route, body):
    return shapes.shape_of(route.name)(route.name, body, ollama.job_for(route, body))


async def test_every_client_survives_three_times_its_timeout_in_mid_stream(start, ollama):
    async def writes_a_tool_call(request):
        route = MODEL_ROUTES.get(request.path)
        if not route:
            return await ollama.simulate(request)
        shape = shape_for(ollama, route, await request.json())
        response = web.StreamResponse(headers={"Content-Type": route.api.stream_type})
        await response.prepare(request)
        await response.write(shape.opening() + shape.piece(TEXT[:5]))
        await asyncio.sleep(3 * TIMEOUT)
        await response.write(shape.piece(TEXT[5:]))
        await response.write_eof(shape.closing())
        return response

    ollama.always = writes_a_tool_call
    sidecar = await start("queue: {keepAliveAfter: 0.1}")
    assert await ask_each(STREAMED, Question(sidecar.url, timeout=TIMEOUT)) == dict.fromkeys(STREAMED, TEXT)


async def test_without_keep_alive_every_client_gives_up(start, ollama):
    sidecar = await start("queue: {slots: 1, keepAliveAfter: null}")
    free = await block(sidecar, ollama)
    async with impatient_proxy(sidecar) as front, asyncio.timeout(60):
        direct, proxied = await ask_directly_and_through(front, sidecar)
    await free()
    assert not_failed_with("time", direct) == not_failed_with("504", proxied) == {}


async def test_a_failure_after_early_headers_is_an_error_in_every_client(start, ollama):
    sidecar = await start(KEEP_ALIVE)
    free = await block(sidecar, ollama)
    asking = asyncio.create_task(ask_each(CAN_BE_KEPT, Question(sidecar.url)))
    await sidecar.reaches(1, len(CAN_BE_KEPT))
    await asyncio.sleep(0.5)  # past keepAliveAfter
    ollama.always = answers(500, b'{"error":"out of memory"}')
    await free()
    assert not_failed_with("out of memory", await asking) == {}


@pytest.mark.parametrize(
    ("then", "inside_a_record"),
    [("drop", False), ("drop", True), ("end", False)],
    ids=["connection broken", "connection broken inside a record", "clean end, as when Ollama swallows an error"],
)
async def test_a_failure_in_mid_stream_is_an_error_in_every_client(start, ollama, then, inside_a_record):
    async def fails(request):
        route, body = MODEL_ROUTES.get(request.path), await request.read()
        if not route:
            return await ollama.simulate(request)
        shape = shape_for(ollama, route, json.loads(body))
        sent = shape.opening() + shape.piece("half ") + (shape.piece("of it")[:-20] if inside_a_record else b"")
        return await streams(sent, then=then, content_type=route.api.stream_type)(request)

    ollama.always = fails
    sidecar = await start()
    results = await ask_each(STREAMED, Question(sidecar.url))
    # Half a record is a syntax error to the client, which then reads no further.
    assert not_failed_with("" if inside_a_record else "before its answer was complete", results) == {}
