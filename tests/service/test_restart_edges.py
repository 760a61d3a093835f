"""Restarts that find a connection in an unusual state."""

import asyncio
import signal

import pytest

from sidecar.simulation import answers
from tests.service.test_restart import ONE_SLOT, manager, restart_while_blocked, texts
from tests.support import raw
from tests.support.manager import Manager
from tests.support.process import chat
from tests.support.upstream import answers as scripted
from tests.support.upstream import streams

__all__ = ["manager"]


async def rest_of(reader, writer):
    try:
        return await asyncio.wait_for(reader.read(), 15)
    finally:
        writer.close()


async def test_a_request_that_came_on_the_heels_of_an_answered_one_is_handed_over(manager, ollama):
    old, go = await manager.start(ONE_SLOT), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    client = await raw.send(manager, raw.request(b"", "/", "GET") + raw.request(chat(), Connection="close"))
    await old.reaches(1, 1)
    await restart_while_blocked(manager, go, ONE_SLOT)
    assert answers.text(3).encode() in await rest_of(*client)
    await running


async def test_a_client_that_has_sent_ahead_is_told_by_a_close_to_send_that_again(manager, ollama):
    old, go = await manager.start(ONE_SLOT), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    client = await raw.send(manager, raw.request(chat(text="first"), Connection="keep-alive") + raw.request(chat()))
    await old.reaches(1, 1)
    await restart_while_blocked(manager, go, ONE_SLOT)
    assert b"Connection: close" in await rest_of(*client)
    assert texts(ollama)[1:] == ["first"]
    await running


async def test_a_lower_limit_on_connections_turns_away_none_that_is_handed_over(manager, ollama):
    old, go = await manager.start("queue: {slots: 1, keepAliveAfter: 0.1}"), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    clients = [await raw.send(manager, raw.request(chat(stream=True), Connection="close")) for _ in range(3)]
    for reader, _ in clients:
        assert b"200" in await reader.readline()
    await restart_while_blocked(manager, go, "server: {maxConnections: 1}")
    for rest in [await rest_of(*client) for client in clients]:
        assert b"HTTP/1.1" not in rest
        assert rest.endswith(b"0\r\n\r\n")
    await running


async def test_a_body_that_is_arriving_when_the_drain_runs_out_is_handed_over(manager):
    await manager.start("server: {drainTimeout: 0.1}")
    request = raw.request(chat(), Connection="close", Expect="100-continue")
    reader, writer = await raw.send(manager, request[:-5])
    assert b"100" in await reader.readline()
    await manager.begin_to_stop()
    await asyncio.sleep(0.5)
    writer.write(request[-5:])
    await manager.stop()
    await manager.start()
    assert answers.text(3).encode() in await rest_of(reader, writer)


async def test_with_a_socket_but_no_store_an_interrupt_tells_the_waiting_to_try_again(start, tmp_path, ollama):
    def start_without_notices(config, env, **options):
        return start(config, env=env | {"NOTIFY_SOCKET": ""}, **options)

    async with Manager(start_without_notices, tmp_path / "service") as manager:
        old, go = await manager.start(ONE_SLOT), ollama.block()
        sent = asyncio.gather(manager.post(chat()), manager.post(chat()))
        await old.reaches(1, 1)
        await manager.begin_to_stop()
        go.set()
        await manager.stop()
        assert sorted(response.status for response in await sent) == [200, 503]


async def test_a_stream_that_waits_through_a_long_drain_is_kept_alive(manager, ollama):
    config = "queue: {slots: 1, keepAliveAfter: 0.2}"
    old, go = await manager.start(config), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    await manager.begin_to_stop()
    reader, writer = await raw.send(manager, raw.request(chat(stream=True), Connection="close"))
    assert b"200" in await asyncio.wait_for(reader.readline(), 10)
    go.set()
    await manager.stop()
    await manager.start(config)
    assert b'"done":true' in await rest_of(reader, writer)
    await running


async def test_a_request_that_begins_again_counts_once_against_a_quota(manager, ollama):
    config = "server: {drainTimeout: 0.2}\nrateLimiting: {global: {requestsPerDay: 1}}"
    old, go = await manager.start(config), ollama.block()
    sent = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    await manager.stop()
    go.set()
    await manager.start(config)
    assert (await sent).status == 200


@pytest.mark.parametrize(("stop_signal", "status"), [(signal.SIGINT, b"200"), (signal.SIGTERM, b"503")])
@pytest.mark.parametrize(("path", "model"), [("/api/pull", "qwen3:32b"), ("/api/chat", "gpt-oss:120b-cloud")])
async def test_a_pull_or_a_cloud_request_does_not_begin_in_a_drain(manager, ollama, path, model, stop_signal, status):
    old, go = await manager.start("server: {drainTimeout: 5}"), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    await manager.begin_to_stop(stop_signal)
    ollama.always = streams(b'{"done":false}\n', then="hang")
    request = raw.request(chat(model=model), path, Connection="close", Expect="100-continue")
    reader, writer = await raw.send(manager, request[:-5])
    assert b"100" in await reader.readuntil(b"\r\n\r\n")
    writer.write(request[-5:])
    assert (await manager.http.get("/sidecar/health")).status == 200
    go.set()
    await manager.stop()
    assert len(ollama.seen) == 1
    ollama.always = scripted(body=b"{}")
    await manager.start()
    assert (await rest_of(reader, writer)).split()[1] == status
    assert len(ollama.seen) == 1 + (status == b"200")
    await running
