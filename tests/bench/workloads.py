"""What users do to a real Ollama. Each workload takes a Client and returns a figure in seconds, or a ratio."""

import asyncio
import json
import random
import time
from functools import partial
from statistics import median

from tests.support.continuing_models import PLAIN
from tests.support.real_ollama import EMBEDDER, MODEL

WORDS = "the queue holds each request until a slot is free and then sends it on to be answered in order".split()  # noqa: SIM905
CONTEXT_WORDS, AGENT_TOKENS = 400, 8


def prose(words):
    return " ".join(random.choices(WORDS, k=words))


def by_a_turn(messages):
    messages += [{"role": "assistant", "content": prose(5)}, {"role": "user", "content": prose(8)}]


def by_a_word(messages):
    messages[-1]["content"] += f" {prose(1)}"


class Client:
    def __init__(self, http, url, model=None):
        """`model` takes the place of whichever a workload names."""
        self.http, self.url, self.model = http, url, model

    async def post(self, caller, path, body, **headers):
        """Returns the time to the first byte, and the answer's last line."""
        body = body | {"model": self.model or body["model"]}
        began = time.perf_counter()
        async with self.http.post(self.url + path, json=body, headers={"X-User-ID": caller, **headers}) as response:
            answer = await response.content.readany()
            first_byte = time.perf_counter() - began
            answer += await response.read()
            assert response.status == 200, answer
        return first_byte, answer.splitlines()[-1]

    def count(self, caller, tokens, stream=True, model=MODEL, **headers):
        """A request that generates exactly this many tokens: the model goes on counting."""
        body = {"model": model, "prompt": "1, 2, 3, 4, 5,", "raw": True, "stream": stream}
        options = {"num_predict": tokens, "repeat_penalty": 1}
        return self.post(caller, "/api/generate", body | {"options": options}, **headers)

    async def agent(self, caller, turns, path="/api/chat", stream=True, gap=0.1, words=CONTEXT_WORDS, **options):
        model, shared, grow = options.pop("model", MODEL), options.pop("shared", ""), options.pop("grow", by_a_turn)
        messages = [{"role": "user", "content": shared + prose(words)}]
        for _ in range(turns):
            body = {
                "model": model,
                "messages": messages,
                "stream": stream,
                "temperature": 0,
                "max_tokens": AGENT_TOKENS,
            }
            await self.post(caller, path, body | {"options": {"num_predict": AGENT_TOKENS, **options}})
            grow(messages)
            await asyncio.sleep(gap)


async def timed(*coroutines):
    began = time.perf_counter()
    await asyncio.gather(*coroutines)
    return time.perf_counter() - began


def agents(count, turns, each=({},) * 4, caller="agent{}", **options):
    return lambda client: timed(*(client.agent(caller.format(n), turns, **options, **each[n]) for n in range(count)))


def agents_of_one_tool(count, turns, **options):
    """They have 70% of their first prompt in common."""
    own = CONTEXT_WORDS * 3 // 10
    return lambda client: agents(count, turns, shared=prose(CONTEXT_WORDS - own), words=own, **options)(client)


def flood(count, tokens):
    return lambda client: timed(*(client.count("batch", tokens, False) for _ in range(count)))


def embeddings(count):
    bodies = [{"model": EMBEDDER, "input": prose(8)} for _ in range(count)]
    return lambda client: timed(*(client.post("batch", "/api/embed", body) for body in bodies))


async def one_at_a_time(client):
    return sum([await timed(client.count("batch", 16)) for _ in range(20)])


async def _first_token_during(client, work, after):
    background = asyncio.ensure_future(work)
    await asyncio.sleep(after)
    first_byte, _ = await client.count(f"chat{random.random()}", 4)
    await background
    return first_byte


def chat_behind_flood(client):
    return _first_token_during(client, flood(40, 16)(client), random.uniform(1, 1.5))


async def chats_among_agents(client):
    """The median of nine, since one chat's wait depends on the moment at which it comes."""
    working = asyncio.ensure_future(agents(3, 1000)(client))
    await asyncio.sleep(6)
    waits = []
    for _ in range(9):
        await asyncio.sleep(random.uniform(0.5, 2.5))
        waits.append((await client.count(f"chat{random.random()}", 4))[0])
    assert not working.done(), working.exception()
    working.cancel()
    await asyncio.wait([working])
    return median(waits)


def chat_behind_background(client):
    return _first_token_during(client, client.count("batch", 340, stream=False, **{"X-Priority": "background"}), 0.5)


async def chat_behind_agent(client):
    """The agent's answer has about 10 s to go. Nobody sends a priority."""
    agent, ask = f"agent{random.random()}", partial(client.count, model=PLAIN)
    for _ in range(3):
        began = time.perf_counter()
        first_byte, _ = await ask(agent, 30)
    tokens_a_second = 29 / (time.perf_counter() - began - first_byte)
    long = asyncio.create_task(ask(agent, round(11 * tokens_a_second)))
    await asyncio.sleep(1)
    first_byte, _ = await ask(f"chat{random.random()}", 4)
    await long
    return first_byte


async def long_over_short(client):
    """GPU time of a caller with long requests over that of one with short ones, while both have work waiting."""
    done = {"long": [], "short": []}

    async def one(caller, tokens):
        answer = json.loads((await client.count(caller, tokens, stream=False))[1])
        done[caller].append(answer["prompt_eval_duration"] + answer["eval_duration"])

    pairs = [(("long", 96), ("short", 16))] * 200
    tasks = [asyncio.create_task(one(*request)) for pair in pairs for request in pair]
    await asyncio.sleep(30)
    assert len(done["short"]) < len(pairs), "the short ones ran out"
    ratio = sum(done["long"]) / sum(done["short"])
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    return ratio
