"""Turns and slots on the real runners, judged by the prompt tokens that they read and by the answers that overlap."""

import asyncio
import random
import re
from contextlib import contextmanager
from itertools import accumulate

import aiohttp
import pytest

from sidecar.simulation.prompt_cache import BYTES_PER_TOKEN, Entry, PromptCache
from tests.bench import workloads
from tests.support.llama_server import TOKENS_IN_A_MIB, LlamaServer
from tests.support.real_ollama import MODEL, TERSE, RealOllama

pytestmark = pytest.mark.xdist_group("real")
OPENAI = "/v1/chat/completions"


@contextmanager
def own_ollama(log_file, **env):
    """With the models of the shared one."""
    ollama = RealOllama(OLLAMA_DEBUG="1", **env)
    with log_file.open("wb") as log:
        ollama.start(log)
    try:
        yield ollama
    finally:
        ollama.kill()


async def work(url, workload):
    random.seed(0)
    async with aiohttp.ClientSession() as http:
        await workload(workloads.Client(http, url))


async def test_ollama_reads_fewer_prompt_tokens_with_turns(start, real, tmp_path):
    def tokens_read():
        return sum(map(int, re.findall(r"loading cache slot.* remaining=(\d+)", (tmp_path / "log").read_text())))

    if real.has_llama_server:
        pytest.skip("from 0.30 Ollama caches both prompts; the tests on llama-server cover its turns")
    agents = workloads.agents(2, 6, model=TERSE, words=200)
    with own_ollama(tmp_path / "log") as ollama:
        await work(ollama.url, agents)
        directly = tokens_read()
        await work((await start(upstream=ollama.url)).url, agents)
    assert 0 < tokens_read() - directly < 0.7 * directly


@pytest.mark.parametrize("slots", [1, 3])
async def test_ollamas_slots_are_found_and_all_used(start, real, tmp_path, slots):
    changes = []

    async def stream(sidecar):
        body = {
            "model": TERSE,
            "prompt": "1, 2, 3, 4, 5,",
            "raw": True,
            "options": {"num_predict": 30, "repeat_penalty": 1},
        }
        async with sidecar.http.post("/api/generate", json=body) as response:
            records = 0
            async for _ in response.content:  # the middle of each answer, since its ends may reach us late
                records += 1
                changes.append({10: 1, 20: -1}.get(records, 0))

    with own_ollama(tmp_path / "log", OLLAMA_NUM_PARALLEL=str(slots)) as ollama:
        sidecar = await start("queue: {keepAliveAfter: null}", upstream=ollama.url)
        await asyncio.gather(*(stream(sidecar) for _ in range(7)))
        assert max(accumulate(changes)) == slots
        assert [model["slots"] for model in (await sidecar.status())["models"]] == [slots]


async def test_llama_server_reads_fewer_prompt_tokens_with_turns(start, real):
    agents = workloads.agents(3, 6, path=OPENAI, words=200, grow=workloads.by_a_word)
    with LlamaServer(real.weights_file(TERSE), cache_mib=8) as runner:  # room for one agent
        await work(runner.url, agents)
        directly = runner.tokens_read()
        await work((await start(upstream=f"{runner.url}/v1")).url, agents)
        assert 0 < runner.tokens_read() - directly < 0.7 * directly


@pytest.mark.parametrize(
    ("shared_words", "order"),
    [(0, "ababab"), (0, "abcdabcdabcd"), (0, "aabbccdda"), (70, "ababab")],
    ids=["two that fit", "four that overflow", "four in turns", "two that share most"],
)
async def test_the_simulator_reads_what_llama_server_reads(real, shared_words, order):
    """Each word is one token, in the model and in the simulator. The cache has room for two prompts.

    Builds differ in whether three stay warm in it. The simulator follows the source of Ollama's, in which they do not.
    """
    dice = random.Random(1)
    words = [" the", " and", " for", " but", " not", " you", " all", " can", " her", " was", " one", " our"]
    shared = "".join(dice.choices(words, k=shared_words))
    prompts = {
        name: shared + words[n] + "".join(dice.choices(words, k=99 - shared_words)) for n, name in enumerate("abcd")
    }
    cache = PromptCache(1, ram_tokens=round(5 * TOKENS_IN_A_MIB))
    with LlamaServer(real.weights_file(TERSE), cache_mib=5) as runner:
        async with aiohttp.ClientSession(runner.url) as http:
            for name in order:
                body = {"model": MODEL, "prompt": prompts[name], "max_tokens": 1}
                async with http.post("/v1/completions", json=body) as response:
                    read = (await response.json())["timings"]["prompt_n"]
                reuse = cache.take_slot(prompts[name])
                reuse.slot.contents, reuse.slot.is_busy = Entry(prompts[name]), False
                assert read == pytest.approx(len(prompts[name]) / BYTES_PER_TOKEN - reuse.cached_tokens, abs=2), name
