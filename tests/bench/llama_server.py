"""Agents on a real llama-server, the runner of today's Ollama: alone, and behind the sidecar with no configuration.

./run bench llama_server
"""

import asyncio
import random

import aiohttp

from tests.bench import peers
from tests.bench import workloads as w
from tests.support.llama_server import LlamaServer
from tests.support.real_ollama import OTHER_MODEL, RealOllama

# conda-forge's build reads fewer than 32 tokens ten times more slowly, each, than more. So a prompt that grows by a
# whole turn of 24 is hardly quicker warm than cold, unlike on a GPU. The last case shows that.
AGENT = {"path": "/v1/chat/completions", "grow": w.by_a_word}
# Each with the size of the cache in MiB. 26 is room for fewer than three of these agents.
CASES = {
    "4 agents that overflow the cache, 10 turns": (lambda: w.agents(4, 10, **AGENT), 26),
    "3 agents that share 70% of their prompt, 8 turns": (lambda: w.agents_of_one_tool(3, 8, **AGENT), 8192),
    "2 agents that fit in the cache, 20 turns": (lambda: w.agents(2, 20, **AGENT), 8192),
    "4 agents that overflow it, 24 new tokens a turn": (lambda: w.agents(4, 10, path=AGENT["path"]), 26),
}


async def measure(weights_file, workload, cache_mib, contender):
    """The seconds taken and the prompt tokens read, from a cold start."""
    random.seed(0)
    with LlamaServer(weights_file, cache_mib=cache_mib) as upstream:
        async with contender(upstream.url) as server, aiohttp.ClientSession() as http:
            return await workload()(w.Client(http, server.url)), upstream.tokens_read()


async def main():
    with RealOllama() as ollama:
        weights_file = ollama.weights_file(OTHER_MODEL)
    print("| Case | Seconds alone | Sidecar | Tokens read alone | Sidecar | Times fewer |")
    for name, case in CASES.items():
        seconds, tokens = await measure(weights_file, *case, peers.alone)
        our_seconds, our_tokens = await measure(weights_file, *case, lambda url: peers.sidecar(f"{url}/v1"))
        figures = f"{seconds:.0f} | {our_seconds:.0f} | {tokens:,} | {our_tokens:,} | {tokens / our_tokens:.1f}"
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    asyncio.run(main())
