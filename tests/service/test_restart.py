"""Stopping and restarting, through the real entry point."""

import asyncio
import json
import signal
import socket
import sys

import openai
import pytest
import zstandard

from sidecar.simulation import answers
from tests.support import raw
from tests.support.manager import Manager
from tests.support.process import bearer, chat, command, key_entry, until, user

ONE_SLOT = "queue: {slots: 1}"


@pytest.fixture
async def manager(start, tmp_path):
    if sys.platform != "linux":
        pytest.skip("only systemd hands clients over")
    async with Manager(start, tmp_path / "service") as manager:
        yield manager


async def begin_to_stop(sidecar):
    sidecar.process.terminate()
    await sidecar.logged("stopping")


async def restart_while_blocked(manager, go, config):
    """The answer that runs finishes in the drain."""
    await manager.begin_to_stop()
    go.set()
    await manager.stop()
    return await manager.start(config)


def texts(ollama):
    return [json.loads(seen.body)["messages"][0]["content"] for seen in ollama.seen]


async def text_of(response):
    body = await response.read()
    return "".join(json.loads(line)["message"]["content"] for line in body.splitlines())


async def test_waiting_requests_go_on_in_the_next_process_in_their_order(manager, ollama):
    config = "queue: {slots: 1, keepAliveAfter: 0.2}"
    old, go = await manager.start(config), ollama.block()
    sent = []
    for index in range(12):
        body = chat(text=f"number {index}" + " x" * (2_000_000 if index == 3 else 0), stream=True)
        sent.append(asyncio.create_task(manager.post(body, headers={"X-Request-Id": f"r{index}"})))
        await old.reaches(1, index)
    await asyncio.sleep(0.5)
    new = await restart_while_blocked(manager, go, config)

    for response in await asyncio.gather(*sent):
        assert await text_of(response) == answers.text(3)
    assert "X-Queue-Remaining-Ms" in sent[1].result().headers  # they went out early, from the old process
    assert [text.split()[1] for text in texts(ollama)] == [str(index) for index in range(12)]
    last = await new.logged(id="r11")
    assert last["wait_ms"] > 500
    assert last["wait_operator_ms"] > 0
    assert [line["id"] for line in old.log if line.get("route") == "/api/chat"] == ["r0"]
    assert manager.stored == {}


async def test_hundreds_outlive_two_restarts_a_pause_and_a_bucket_that_rejects(manager, ollama):
    ollama.profile.output_rate = 1e6
    sidecar = await manager.start("rateLimiting: {enabled: false}")
    assert (await command("pause", "--all", env=sidecar.env))[0] == 0
    sent = asyncio.gather(*(manager.post(chat(stream=index % 2 == 0)) for index in range(600)))
    await until(lambda: has_waiting(sidecar, 600))
    for _ in range(2):  # with one slot nothing is sent ahead, and so nothing is recalled and sent again
        await manager.stop()
        sidecar = await manager.start(ONE_SLOT + "\nrateLimiting: {global: {rate: 500, burst: 1, whenEmpty: reject}}")
        assert (await sidecar.logged("took over"))["requests"] == 600
    assert ollama.seen == []
    assert (await command("resume", "--all", env=sidecar.env))[0] == 0
    assert {response.status for response in await sent} == {200}
    assert len(ollama.seen) == 600


async def has_waiting(sidecar, count):
    return (await sidecar.status())["pauses"][0]["waiting"] == count


async def test_clients_that_send_one_request_after_another_notice_nothing(manager, ollama):
    ollama.profile.output_rate = 1000
    await manager.start()
    statuses, is_done = [], False

    async def loop(name):
        while not is_done:
            statuses.append((await manager.post(chat(stream=name % 2 == 0), headers=user(str(name)))).status)
            async with manager.http.get("/api/tags") as response:
                statuses.append(response.status)

    clients = asyncio.gather(*map(loop, range(6)))
    for _ in range(3):
        enough = len(statuses) + 30
        await until(lambda enough=enough: len(statuses) > enough or clients.done())
        await manager.stop()
        await manager.start()
    is_done = True
    await clients
    assert set(statuses) == {200}


async def test_every_way_to_send_a_request_is_handed_over(manager, ollama):
    config = f"{ONE_SLOT}\nguards: [{{model: '*', maxTokens: 2}}]"
    old, go = await manager.start(config), ollama.block()
    running = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    body = json.dumps(chat(text="张伟")).encode()
    chunked = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    packed = zstandard.compress(body)
    waiting = asyncio.gather(
        raw.exchange(manager, chunked, length=None, Transfer_Encoding="chunked", Content_Length=None),
        raw.exchange(manager, body, "/as/%E5%BC%A0/api/chat?x=%20", version="1.0", X_Odd="\udcff"),
        raw.exchange(manager, body, Expect="100-continue"),
        raw.exchange(manager, packed, "/v1/chat/completions", Content_Encoding="zstd"),
    )
    await old.reaches(1, 4)
    idle_reader, idle = await raw.send(manager, b"")
    head = raw.request(body, Connection="close")
    slow_reader, slow = await raw.send(manager, head[:20])
    await manager.begin_to_stop()
    go.set()
    await running
    await asyncio.sleep(0.3)
    slow.write(head[20:])
    await manager.stop()
    idle.write(head)
    new = await manager.start(config)

    for answer in (*await waiting, await idle_reader.read(), await slow_reader.read()):
        assert answer.count(b" 200 OK\r\n") == 1
        assert answers.text(2).encode() in answer
    assert texts(ollama)[1:] == ["张伟"] * 6
    assert "num_predict 3 -> 2" in (await new.logged(caller="张"))["guarded"]
    idle.close()
    slow.close()


async def test_a_key_revoked_during_the_restart_ends_its_stream_with_an_error(manager, ollama):
    def config(*names):
        return f"queue: {{slots: 1, keepAliveAfter: 0.1}}\nauth: {{keys: [{', '.join(map(key_entry, names))}]}}"

    old, go = await manager.start(config("alice", "bob")), ollama.block()
    running = asyncio.create_task(manager.post(chat(), headers=bearer("bob-secret")))
    await old.reaches(1, 0)
    reader, writer = await raw.send(manager, raw.request(chat(stream=True), "/k/alice-secret/api/chat"))
    assert b"200" in await reader.readline()
    await restart_while_blocked(manager, go, config("bob"))
    rest = await reader.read()
    assert b"not valid" in rest
    assert b"HTTP/1.1" not in rest
    assert (await running).status == 200
    assert len(ollama.seen) == 1
    writer.close()


async def test_a_client_that_leaves_during_the_restart_costs_no_gpu_time(manager, ollama):
    old, go = await manager.start(ONE_SLOT), ollama.block()
    sent = []
    for index in range(4):
        sent.append(asyncio.create_task(manager.post(chat(30, text=str(index)))))
        await old.reaches(1, index)
    await manager.begin_to_stop()
    go.set()
    await manager.stop()
    sent.pop(2).cancel()
    await manager.start(ONE_SLOT)
    assert {response.status for response in await asyncio.gather(*sent)} == {200}
    assert texts(ollama) == ["0", "1", "3"]


async def test_a_request_that_outlasts_the_drain_with_nothing_to_show_begins_again(manager, ollama):
    old, go = await manager.start("server: {drainTimeout: 0.2}"), ollama.block()
    sent = asyncio.create_task(manager.post(chat()))
    await old.reaches(1, 0)
    await manager.stop()
    go.set()
    await manager.start()
    assert await text_of(await sent) == answers.text(3)


async def test_a_stop_that_is_no_restart_tells_the_waiting_to_try_again(manager, ollama):
    old, go = await manager.start(ONE_SLOT), ollama.block()
    sent = asyncio.gather(manager.post(chat()), manager.post(chat()))
    await old.reaches(1, 1)
    await manager.begin_to_stop(signal.SIGTERM)
    go.set()
    await manager.stop()
    assert sorted(response.status for response in await sent) == [200, 503]
    assert manager.stored == {}


async def test_without_systemd_an_sdks_own_retries_are_enough(start, ollama):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    old, go = await start(ONE_SLOT, listen=address), ollama.block()
    running = old.send(chat(stream=True))
    await old.reaches(1, 0)
    async with openai.AsyncOpenAI(base_url=f"{old.url}/v1", api_key="unused") as client:

        def call():
            return asyncio.create_task(
                client.chat.completions.create(**{name: chat()[name] for name in ("model", "messages", "max_tokens")})
            )

        calls = [call(), call()]
        plain = old.send()
        await old.reaches(1, 3)
        await begin_to_stop(old)
        calls.append(call())
        await old.reaches(1, 4)
        assert (await old.http.get("/sidecar/ready")).status == 503
        go.set()
        assert await text_of(await running) == answers.text(3)
        assert (await plain).status == 503
        assert "restarting" in (await plain.result().json())["error"]
        assert await old.process.wait() == 0
        await start(listen=address)
        assert {answer.choices[0].message.content for answer in await asyncio.gather(*calls)} == {answers.text(3)}
    assert len(old.lines(outcome="shutdown")) == 4  # one try each


async def test_without_systemd_a_stream_that_could_not_be_retried_is_served_in_the_drain(start, ollama):
    sidecar, go = await start("queue: {slots: 1, keepAliveAfter: 0.1}"), ollama.block()
    running = sidecar.send()
    await sidecar.reaches(1, 0)
    early = await sidecar.http.post("/api/chat", json=chat(stream=True))
    await begin_to_stop(sidecar)
    late = sidecar.send(chat(stream=True))
    await sidecar.reaches(1, 2)
    await asyncio.sleep(0.3)
    go.set()
    assert await text_of(early) == answers.text(3)
    assert [(await running).status, (await late).status] == [200, 503]


async def test_stopping_ends_an_answer_that_outlasts_the_drain_timeout(manager):
    sidecar = await manager.start("server: {drainTimeout: 0.2}")
    reader, writer = await raw.send(manager, raw.request(chat(10**6, stream=True)))
    await reader.readline()
    await manager.stop()
    assert b"restarting" in await reader.read()
    assert (await sidecar.logged("handed over"))["requests"] == 0
    writer.close()
