"""Each kind of advice, from real traffic, and silence where it would be wrong."""

import asyncio
import re

import pytest

from sidecar.simulation.ollama import OTHER_MODEL
from tests.support.process import chat, until, user


@pytest.fixture(autouse=True)
def fast_gpu(ollama):
    ollama.profile.output_rate = 1000


async def advice(sidecar):
    return (await sidecar.reaches(0, 0))["advice"]


async def at_once(sidecar, count, body, headers=None):
    return await asyncio.gather(*(sidecar.post(body, headers=headers) for _ in range(count)))


@pytest.mark.parametrize("when_empty", ["hold", "reject"])
async def test_a_rate_that_is_too_low(start, when_empty):
    rate = 5 if when_empty == "hold" else 0.1
    sidecar = await start(f"rateLimiting: {{global: {{rate: {rate}, burst: 1, whenEmpty: {when_empty}}}}}")
    await at_once(sidecar, 8, chat(1))

    (said,) = await advice(sidecar)
    better = float(re.fullmatch(rf"global held or refused .* Try rate: (\S+) \(now {rate}\)\.", said)[1])
    assert better > rate
    await sidecar.reconfigure(f"rateLimiting: {{global: {{rate: {better}, burst: 1}}}}")
    assert await advice(sidecar) == []


async def test_the_rate_is_not_blamed_for_a_busy_gpu_or_a_token_budget(start):
    sidecar = await start(f"""
        rateLimiting:
          global: {{rate: 10, burst: 1}}
          models: [{{name: "{OTHER_MODEL}", rate: 10, burst: 20, tokensPerMinute: 1, whenEmpty: reject}}]
    """)
    await at_once(sidecar, 8, chat(100))
    assert await advice(sidecar) == []
    refused = [response for response in await at_once(sidecar, 9, chat(1, model=OTHER_MODEL)) if response.status == 429]
    assert len(refused) == 8
    assert await advice(sidecar) == []


async def test_a_burst_that_is_never_used_and_silence_when_all_is_well(start):
    sidecar = await start("rateLimiting: {routes: [{path: /api/embed, rate: 5000, burst: 400}]}")
    await asyncio.gather(*(at_once(sidecar, 6, chat(20, stream=True), user(name)) for name in ("alice", "bob")))
    await at_once(sidecar, 150, chat(1))  # a script: one caller, and rightly so
    assert await advice(sidecar) == []

    for _ in range(100):
        await sidecar.post({"model": "nomic-embed-text", "input": "text"}, "/api/embed")
    (said,) = await advice(sidecar)
    assert re.fullmatch(r"route:/api/embed has a burst of 400, .* Try burst: \d\.", said)


async def test_a_caller_that_forces_reloads_is_named_in_the_log_and_the_advice(start, ollama):
    sidecar = await start()
    usual, odd = ("alice", 8192), ("aider", 32768)
    for name, context in (usual, usual, odd, usual, odd, usual):
        await sidecar.post(chat(num_ctx=context), headers=user(name))

    (said,) = await advice(sidecar)
    assert said.startswith("aider forced 2 reloads of qwen3:32b by asking for num_ctx=32768")
    assert said.endswith('guards: [{model: "qwen3:32b", numCtx: 8192}]')
    await until(lambda: len(sidecar.lines(outcome="ok")) == 6)
    reloads = [(line["caller"], line["reloaded"]) for line in sidecar.lines() if "reloaded" in line]
    assert reloads == [(name, f"qwen3:32b num_ctx={context}") for name, context in (odd, usual, odd, usual)]
    assert ollama.engine.loads == 1 + len(reloads)
    assert await sidecar.metric("sidecar_events_total", event="reload") == 4


async def test_a_model_that_pushes_out_the_usual_one_and_one_partly_on_the_cpu(start, ollama):
    sidecar = await start()

    async def is_loaded(model):
        return [loaded["name"] for loaded in (await sidecar.status())["models"]] == [model]

    for name, body in [("alice", chat()), ("alice", chat()), ("titles", chat(model=OTHER_MODEL))] * 3:
        await sidecar.post(body, headers=user(name))
        await until(lambda body=body: is_loaded(body["model"]))
    (said,) = await advice(sidecar)
    assert re.match(r"titles forced \d reloads by asking for qwen3:8b, which pushes out qwen3:32b", said)

    ollama.share_on_gpu = 0.7
    (await sidecar.http.get("/sidecar/ready")).release()
    said = (await advice(sidecar))[0]
    assert "qwen3:8b is 30% on the CPU" in said
    assert "OLLAMA_CONTEXT_LENGTH=2048" in said


async def test_a_whole_team_as_one_caller(start):
    sidecar = await start()
    await at_once(sidecar, 24, chat(10, stream=True))
    (said,) = await advice(sidecar)
    assert "ENABLE_FORWARD_USER_INFO_HEADERS=true" in said
    assert "server.trustedProxies" in said


@pytest.mark.parametrize(("ram_tokens", "cure"), [(None, "Ollama 0.30 or later"), (100, "LLAMA_ARG_CACHE_RAM=32768")])
async def test_prompts_that_are_read_again_and_again(start, ollama, ram_tokens, cure):
    ollama.profile.ram_tokens, ollama.profile.prompt_rate = ram_tokens, 4000
    sidecar = await start("queue: {maxTurn: 0s}")
    for name in "aabbababab":
        await sidecar.post(chat(text=name * 4000), headers=user(name))
    (said,) = await advice(sidecar)
    assert f"on prompts that had been cached before. Try {cure}" in said
    assert "OLLAMA_NUM_PARALLEL=2" in said


@pytest.mark.parametrize(
    ("ram_tokens", "share", "is_margin"), [(100, 0.97, True), (100, 0.7, False), (None, 0.97, False)]
)
async def test_the_margin_of_vram_is_blamed_only_where_it_would_be_enough(start, ollama, ram_tokens, share, is_margin):
    ollama.profile.ram_tokens, ollama.share_on_gpu = ram_tokens, share
    sidecar = await start()
    await sidecar.post()
    (said,) = await until(lambda: advice(sidecar))
    assert "OLLAMA_KV_CACHE_TYPE=q8_0" in said
    assert ("LLAMA_ARG_FIT_TARGET=256" in said) == is_margin


async def test_a_new_num_ctx_each_time_and_keep_alive_0_are_named_with_lines_that_end_them(start, ollama):
    sidecar = await start("queue: {slots: 1}")
    ollama.engine.profile.load_seconds = 0.05

    async def make_trouble():
        for context in (1000, 2000, 3000):
            await sidecar.post(chat(num_ctx=context), headers=user("sizer"))
            await sidecar.post(chat(num_ctx=8192) | {"keep_alive": 0}, headers=user("bob"))
            await sidecar.post(chat(num_ctx=8192), headers=user("alice"))

    await make_trouble()
    sizer, bob = await advice(sidecar)
    assert sizer.startswith("sizer forced 2 reloads of qwen3:32b by asking for num_ctx=2000, num_ctx=3000")
    assert re.match(r"bob forced \d reloads of qwen3:32b by unloading it", bob)
    await sidecar.reconfigure("\n".join(said[said.index("guards:") :] for said in (sizer, bob)))
    loads = ollama.engine.loads
    await make_trouble()
    assert ollama.engine.loads == loads
    assert await advice(sidecar) == []


async def test_a_model_that_does_not_exist_is_pointed_out(start):
    sidecar = await start('rateLimiting: {models: [{name: "qwen3:23b", rate: 1}]}\nguards: {model: "qwen*", numCtx: 9}')
    assert await until(lambda: advice(sidecar)) == [
        "The configuration names qwen3:23b, and the upstream has no such model. Did you mean qwen3:32b?"
    ]
