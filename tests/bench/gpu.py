"""Each case on a real Ollama: alone, behind nginx, behind HAProxy, and behind the sidecar with no configuration.

./run bench gpu [--only TEXT] [--peers NAME ...] [--chart FILE.svg]
"""

import argparse
import asyncio
import random
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp

from tests.bench import chart, peers
from tests.bench import workloads as w
from tests.support import continuing_models
from tests.support.continuing_models import PLAIN
from tests.support.real_ollama import OTHER_MODEL, RealOllama

CONTENDERS = {
    "Ollama alone": lambda url, case: peers.alone(url),
    "nginx": lambda url, case: peers.nginx(url, case.rate),
    "HAProxy": lambda url, case: peers.haproxy(url, case.parallel),
    "sidecar": lambda url, case: peers.sidecar(url),
}


class Case(NamedTuple):
    name: str
    workload: object
    rounds: int = 1
    warm_up: object = None
    parallel: int = 1
    rate: int = 3  # for nginx: about what this Ollama can serve of the case's requests
    one_model: bool = False  # as on a card that holds only one
    charted: bool = False


OPENAI, ANTHROPIC = "/v1/chat/completions", "/v1/messages"
CONTEXTS, MODELS = ({"num_ctx": 4096}, {"num_ctx": 8192}), ({}, {"model": OTHER_MODEL})
CASES = [
    Case("4 agents, 10 turns", w.agents(4, 10), charted=True),
    Case("2 agents, 20 turns", w.agents(2, 20), charted=True),
    Case("2 agents, 11 turns", w.agents(2, 11), 3),
    Case("3 agents as one caller, 10 turns, OpenAI", w.agents(3, 10, caller="team", path=OPENAI), charted=True),
    Case("2 agents, 20 turns, OpenAI, not streamed", w.agents(2, 20, path=OPENAI, stream=False)),
    Case("2 agents, 20 turns, Anthropic", w.agents(2, 20, path=ANTHROPIC), charted=True),
    Case("2 values of num_ctx, 10 turns", w.agents(2, 10, CONTEXTS), charted=True),
    Case("2 models, 10 turns", w.agents(2, 10, MODELS), one_model=True, charted=True),
    Case("2 models, 10 turns, short prompts", w.agents(2, 10, MODELS, words=10), one_model=True),
    Case("First token behind 40 requests", w.chat_behind_flood, 3),
    Case("First token among 3 agents", w.chat_among_agents),
    Case("First token behind an agent's stream", w.chat_behind_agent, 3),
    Case("First token behind a background job", w.chat_behind_background, 3),
    Case("GPU time, long over short requests", w.long_over_short),
    Case("Throughput: 40 requests at once", w.flood(40, 16), 9, w.flood(6, 16), rate=6, charted=True),
    Case("Throughput: 40 at once, 4 slots", w.flood(40, 16), 9, w.flood(30, 16), parallel=4, rate=20),
    Case("Throughput on one thread: 40 at once", w.flood(40, 16, PLAIN), 5, w.flood(6, 16, PLAIN), rate=6),
    Case("Throughput on one thread: 4 slots", w.flood(40, 16, PLAIN), 5, w.flood(30, 16, PLAIN), parallel=4, rate=20),
    Case("Throughput: 300 embeddings", w.embeddings(300), 5, w.embeddings(50), rate=500, charted=True),
    Case("Throughput: one request at a time", w.one_at_a_time, 3, rate=6),
    Case("Throughput: agents that pause for 4 s", w.agents(2, 4, gap=4)),
]


async def measure(case, names):
    env = {"OLLAMA_NUM_PARALLEL": str(case.parallel)} | ({"OLLAMA_MAX_LOADED_MODELS": "1"} if case.one_model else {})
    async with AsyncExitStack() as stack:
        ollama = stack.enter_context(RealOllama(**env))
        continuing_models.make(ollama)
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(1800))
        http, clients = await stack.enter_async_context(session), {}
        await w.Client(http, ollama.url).count("warm-up", 4)
        for name in names:
            server = await stack.enter_async_context(CONTENDERS[name](ollama.url, case))
            clients[name] = w.Client(http, server.url)
            if case.warm_up:
                await case.warm_up(clients[name])
        figures = {name: [] for name in names}
        for _ in range(case.rounds):
            for name in random.sample(names, len(names)):
                figures[name].append(await case.workload(clients[name]))
    return {name: median(values) for name, values in figures.items()}


async def main(options):
    random.seed(0)
    print("| Case |", " | ".join(options.peers), "| Best other ÷ sidecar |")
    charted = {}
    for case in CASES:
        if options.only in case.name:
            figures = await measure(case, options.peers)
            ratio = min(figure for name, figure in figures.items() if name != "sidecar") / figures["sidecar"]
            print(f"| {case.name} |", *(f"{figure:.2f} |" for figure in figures.values()), f"{ratio:.2f} |", flush=True)
            if case.charted:
                charted[case.name] = figures
    if options.chart:
        options.chart.write_text(chart.bars("Seconds to finish on a real Ollama (shorter is better)", charted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--chart", type=Path)
    asyncio.run(main(parser.parse_args()))
