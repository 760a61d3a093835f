"""Each case on a real Ollama: alone, behind HAProxy or nginx, and behind the sidecar with no configuration.

./run bench gpu [--only TEXT] [--peers NAME ...] [--chart FILE.svg] [--ollama URL --model NAME]

It starts the `ollama` that is on the path, with small models. With --ollama it uses one that runs already, and leaves
out the cases that need other models or other settings of the server.
"""

import argparse
import asyncio
import random
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

import aiohttp

from tests.bench import chart, peers
from tests.bench import workloads as w
from tests.support import continuing_models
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
    rate: int = 3  # for nginx: about what this Ollama can serve of the case's requests
    env: dict | None = None  # for an Ollama of its own, without which it is left out
    charted: bool = False

    @property
    def parallel(self):
        return int((self.env or {}).get("OLLAMA_NUM_PARALLEL", 1))


OPENAI, ANTHROPIC = "/v1/chat/completions", "/v1/messages"
CONTEXTS, MODELS = ({"num_ctx": 4096}, {"num_ctx": 8192}), ({}, {"model": OTHER_MODEL})
ONE_MODEL = {"OLLAMA_MAX_LOADED_MODELS": "1"}  # as on a card that holds only one
SMALL_CACHE = {"LLAMA_ARG_CACHE_RAM": "26"}  # MiB: room for fewer than three of these agents' prompts
FOUR_SLOTS = {"OLLAMA_NUM_PARALLEL": "4"}
CASES = [
    Case("First token behind an agent's long answer", w.chat_behind_agent, 3, charted=True),
    Case("First token behind 40 requests", w.chat_behind_flood, 3, charted=True),
    Case("First token behind a background job", w.chat_behind_background, 3),
    Case("First token among 3 agents", w.chats_among_agents, charted=True),
    Case("2 agents, 20 turns", w.agents(2, 20), charted=True),
    Case("4 agents that overflow the prompt cache, 10 turns", w.agents(4, 10), env=SMALL_CACHE, charted=True),
    Case("3 agents of one tool, 8 turns, OpenAI", w.agents_of_one_tool(3, 8, path=OPENAI)),
    Case("2 values of num_ctx, 10 turns", w.agents(2, 10, CONTEXTS), charted=True),
    Case("2 models, 10 turns, Anthropic", w.agents(2, 10, MODELS, path=ANTHROPIC), env=ONE_MODEL),
    Case("2 agents that pause for 4 s", w.agents(2, 4, gap=4)),
    Case("40 requests at once", w.flood(40, 16), 5, w.flood(6, 16), rate=6, charted=True),
    Case("40 requests at once, 4 slots", w.flood(40, 16), 5, w.flood(30, 16), rate=20, env=FOUR_SLOTS),
    Case("300 embeddings at once", w.embeddings(300), 5, w.embeddings(50), rate=500, env={}),
    Case("20 requests, one at a time", w.one_at_a_time, 3, rate=6),
    Case("GPU time, long over short requests", w.long_over_short),
]


@contextmanager
def upstream_for(case, options):
    """Yields its URL."""
    if options.ollama:
        yield options.ollama
        return
    with RealOllama(**case.env or {}) as own:
        continuing_models.make(own)
        yield own.url


async def measure(case, options):
    async with AsyncExitStack() as stack:
        url = stack.enter_context(upstream_for(case, options))
        session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(1800))
        http, clients = await stack.enter_async_context(session), {}
        await w.Client(http, url, options.model).count("warm-up", 4)
        for name in options.peers:
            server = await stack.enter_async_context(CONTENDERS[name](url, case))
            clients[name] = w.Client(http, server.url, options.model)
            if case.warm_up:
                await case.warm_up(clients[name])
        figures = {name: [] for name in clients}
        for _ in range(case.rounds):
            for name in random.sample(options.peers, len(clients)):
                figures[name].append(await case.workload(clients[name]))
    return {name: median(values) for name, values in figures.items()}


async def main(options):
    random.seed(0)
    with upstream_for(CASES[0], options) as url:
        async with aiohttp.request("GET", f"{url}/api/version") as answer:
            version = (await answer.json())["version"]
    print(f"| Ollama {version} |", " | ".join(options.peers), "|")
    charted = {}
    for case in CASES:
        if options.only in case.name and (case.env is None or not options.ollama):
            figures = await measure(case, options)
            print(f"| {case.name} |", *(f"{figure:.2f} |" for figure in figures.values()), flush=True)
            if case.charted:
                charted[case.name] = figures
    if options.chart:
        options.chart.write_text(chart.bars(f"Seconds on Ollama {version} (shorter is better)", charted))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--only", default="")
    parser.add_argument("--peers", nargs="+", choices=CONTENDERS, default=["Ollama alone", "HAProxy", "sidecar"])
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--ollama", metavar="URL")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    if bool(arguments.ollama) != bool(arguments.model):
        parser.error("--ollama and --model go together")
    asyncio.run(main(arguments))
