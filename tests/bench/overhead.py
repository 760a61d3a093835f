"""What the sidecar itself costs, beside other proxies, in front of an upstream that answers at once.

./run bench overhead [--litellm PATH/TO/bin/litellm] [--only TEXT]
"""

import argparse
import asyncio
import base64
import json
import random
import secrets
import time
from contextlib import AsyncExitStack
from itertools import pairwise
from statistics import median

import aiohttp
import uvloop

from tests.bench import peers
from tests.support.process import Sidecar, bearer, chat, key_entry

ROUNDS = 9
APIS = {"Ollama": "/api/chat", "OpenAI": "/v1/chat/completions", "Anthropic": "/v1/messages"}
KEY_NAME = f"sk-{secrets.token_hex(24)}"  # LiteLLM insists on a strong key
HEADERS = {"Content-Type": "application/json", "X-User-ID": "alice", **bearer(f"{KEY_NAME}-secret")}
# Keys, a token budget, quotas and prices are on, besides the log, metrics and the store, which always are.
CONFIG = f"""
auth: {{keys: [{key_entry(KEY_NAME, "manageModels: true, forwardsUsers: true")}]}}
rateLimiting: {{global: {{rate: 1e6, tokensPerMinute: 1e12, requestsPerDay: 1e12, tokensPerDay: 1e14}}}}
prices: {{"qwen3:32b": {{input: 0.1, output: 0.42}}}}
queue: {{slots: 16}}
"""


def body(size, stream=False):
    """Up to 1 MB it is text, and beyond that a picture."""
    dice = random.Random(size)
    words = " ".join(
        dice.choice(["a", "queue", "of", "requests,", "waiting\n"]) for _ in range(min(size, 1 << 20) // 7 - 20)
    )
    request = chat(8, words, stream=stream)
    if size > 1 << 20:
        request["messages"][0]["images"] = [base64.b64encode(dice.randbytes((size - (1 << 20)) * 3 // 4)).decode()]
    return json.dumps(request).encode()


async def load(http, url, data, count, at_once):
    """The time to the first byte of each request."""

    async def client():
        times = []
        for _ in range(max(1, count // at_once)):
            began = time.perf_counter()
            async with http.post(url, data=data() if callable(data) else data, headers=HEADERS) as response:
                await response.content.readany()
                times.append(time.perf_counter() - began)
                async for _ in response.content.iter_any():
                    pass
                assert response.status < 300, (url, response.status)
        return times

    return [one for times in await asyncio.gather(*(client() for _ in range(at_once))) for one in times]


def in_pieces(data, repeats=1):
    async def pieces():
        for _ in range(repeats):
            for start in range(0, len(data), 1 << 18):
                yield data[start : start + (1 << 18)]

    return pieces


def cases():
    """(name, path, body, requests, at once, what the CPU is divided by)"""
    for api, path in APIS.items():
        yield f"{api}, 200 B", path, body(200), 1600, 16, 1
        yield f"{api}, 200 B, 8 chunks", f"{path}?chunks=8", body(200, True), 800, 16, 1
        yield f"{api}, a chunk", f"{path}?chunks=1000&gap=0.001", body(200, True), 8, 8, 1000
    yield "200 B, one at a time", "/api/chat", body(200), 500, 1, 1
    yield "200 kB", "/api/chat", body(200 << 10), 200, 4, 1
    yield "20 MB", "/api/chat", in_pieces(body(20 << 20)), 4, 1, 1
    yield "13 MB of embeddings", "/api/embed?vectors=1000", b'{"model":"qwen3:32b","input":"x"}', 8, 1, 1
    yield "2 GB upload", "/api/blobs/sha256:0", in_pieces(bytes(1 << 20), 2048), 1, 1, 1


async def cpu_table(http, servers, only):
    print(f"{'CPU in microseconds':28}", *(f"{name:>11}" for name in servers), "  sidecar/relay")
    for name, path, data, count, at_once, per in cases():
        if only not in name:
            continue
        samples = {peer: [] for peer in servers if peer != "LiteLLM" or name == "OpenAI, 200 B"}
        for _ in range(1 if count == 1 else ROUNDS):  # interleaved, so that a noisy moment hits all alike
            for peer in samples:
                server, before = servers[peer], peers.cpu_seconds(servers[peer])
                done = await load(http, server.url + path, data, count // 10 if peer == "LiteLLM" else count, at_once)
                await asyncio.sleep(0.05)
                samples[peer].append((peers.cpu_seconds(server) - before) / len(done) / per * 1e6)
        cpu = {peer: median(values) for peer, values in samples.items()}
        cells = (f"{cpu[peer]:11,.1f}" if peer in cpu else " " * 11 for peer in servers)
        print(f"{name:28}", *cells, f"{cpu['sidecar'] / cpu['bare relay']:10.2f}", flush=True)


async def first_byte(http, upstream, servers):
    urls = {"direct": upstream.url} | {name: server.url for name, server in servers.items()}
    times = {name: [] for name in urls}
    for _ in range(ROUNDS):
        for name, url in urls.items():
            times[name] += await load(http, url + APIS["OpenAI"], body(200), 20 if name == "LiteLLM" else 200, 1)
    added = (f"{name} {(median(times[name]) - median(times['direct'])) * 1000:.2f}" for name in servers)
    print("Added to the first byte, ms:", ", ".join(added))


async def stalls(http, sidecar):
    """The longest gap in a stream of a chunk every 2 ms, while a large request passes."""
    big = body(20 << 20)
    for name, path, data in (
        ("nothing else", "/api/chat", b"{}"),
        ("20 MB chat", "/api/chat", in_pieces(big)),
        ("20 MB chat with odd keys", "/api/chat", in_pieces(big.replace(b'"model"', b'"Model"', 1))),
        ("60 MB chat", "/api/chat", in_pieces(body(60 << 20))),
        ("13 MB of embeddings", "/api/embed?vectors=1000", b'{"model":"qwen3:32b","input":"x"}'),
        ("500 MB upload", "/api/blobs/sha256:0", in_pieces(bytes(1 << 20), 500)),
    ):
        url = f"{sidecar.url}/api/chat?chunks=700&gap=0.002"
        async with http.post(url, data=body(200, True), headers=HEADERS) as stream:
            other = asyncio.create_task(load(http, sidecar.url + path, data, 3, 1))
            arrivals = [time.perf_counter() async for _ in stream.content.iter_any()]
        await other
        print(f"Longest gap in another stream, {name}: {max(b - a for a, b in pairwise(arrivals)) * 1000:.0f} ms")


async def main(options):
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        http = await enter(aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)))
        upstream = await enter(peers.module("instant_upstream"))
        servers = {
            "HAProxy": await enter(peers.haproxy(upstream.url, slots=16)),
            "nginx": await enter(peers.nginx(upstream.url)),
            "bare relay": await enter(peers.module("bare_relay", upstream.url)),
            "defaults": await enter(peers.sidecar(upstream.url, "rateLimiting: {global: {rate: 1e6}}")),
            "sidecar": await enter(peers.sidecar(upstream.url, CONFIG)),
        }
        if options.litellm:
            servers["LiteLLM"] = await enter(peers.litellm(upstream.url, options.litellm, f"{KEY_NAME}-secret"))
        print("Memory at rest, MB:", ", ".join(f"{name} {Sidecar.memory(one):.0f}" for name, one in servers.items()))
        await cpu_table(http, servers, options.only)
        await first_byte(http, upstream, servers)
        if not options.only:
            await stalls(http, servers["sidecar"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--litellm")
    parser.add_argument("--only", default="")
    uvloop.run(main(parser.parse_args()))
