"""Answers that are paused on a real Ollama reach the real clients as they do uninterrupted."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from ollama import AsyncClient

from tests.support import continuing_models as models
from tests.support import streamed_answers as clients
from tests.support.process import chat, user
from tests.support.real_ollama import RealOllama
from tests.support.stalling import Stalling
from tests.support.streamed_answers import Asked

pytestmark = pytest.mark.xdist_group("continuing")

BACKGROUND = {"X-Priority": "background"}
PROSE = Asked(models.PLAIN, "What is the capital of France, and what is it known for?", 28)
CODE = Asked(models.PLAIN, "def fibonacci(n):\n    if n <= 1:\n        return n\n    else:\n", 24)
CLASS = Asked(models.PLAIN, "Write a Python class Point with x and y.", 32)
CHINESE = Asked(models.PLAIN, "今天天气很好。\n" * 6, 36)
THOUGHT = Asked(models.THINKER, "Why is the sea salty?", 70)
CALL = Asked(models.CALLER, "Weather in Paris?", 70, has_tool=True)
BRIEF = "Answer in whole sentences."
CHATS = (clients.ollama_chat, clients.openai_chat, clients.openai_responses, clients.anthropic_messages)


async def proved(sidecar, model):
    await sidecar.post(chat(2, model=model, stream=True), headers=user("earlier"))
    return await sidecar.logged("a model's answers", model=model)


@pytest.mark.parametrize(
    ("asked", "client", "stalls"),
    [
        pytest.param(PROSE, clients.ollama_chat, [3, 6, 9], id="prose"),
        pytest.param(CLASS, clients.anthropic_messages, [12, 12], id="code"),
        pytest.param(CODE, clients.ollama_raw, [1, 7], id="raw code"),
        pytest.param(CHINESE, clients.ollama_raw, [2, 5], id="Chinese"),
        pytest.param(PROSE._replace(cap=8), clients.openai_chat, [8], id="at its cap"),
        pytest.param(
            PROSE._replace(last_system=BRIEF), clients.anthropic_messages, [3, 6], id="after a system message"
        ),
        *(pytest.param(THOUGHT, client, [7, 22], id=f"in and after thinking, {client.__name__}") for client in CHATS),
        *(pytest.param(CALL, client, [6, 6], id=f"before a call, {client.__name__}") for client in CHATS),
    ],
)
async def test_a_paused_answer_is_the_same_answer(start, real, asked, client, stalls):
    direct = await asyncio.to_thread(client, real.url, asked, {})
    assert (bool(direct.thinking), bool(direct.calls)) == (asked is THOUGHT, asked is CALL)
    async with Stalling(real.url) as stalling:
        sidecar = await start("queue: {slots: 1, keepAliveAfter: 0.05}", upstream=stalling.url)
        assert "reason" not in await proved(sidecar, asked.model)
        stalling.stall_after = list(stalls)
        answering = asyncio.create_task(asyncio.to_thread(client, sidecar.url, asked, BACKGROUND))
        for number in range(len(stalls)):
            await asyncio.wait_for(stalling.stalled.get(), 60)
            assert (await sidecar.post(chat(1, model=asked.model), headers=user(f"person{number}"))).status == 200
        assert await answering == direct
    line = await sidecar.logged(priority="background")
    assert (line["interruptions"], line["continued"]) == (len(stalls), True)
    assert (line["prompt_tokens"], line["output_tokens"]) == (direct.prompt_tokens, direct.output_tokens)


@pytest.mark.parametrize(("model", "reason"), [(models.WRONG_TOKENIZER, "read back"), (models.CLOSES_TURN, "template")])
async def test_a_model_that_would_go_wrong_is_never_continued(start, real, model, reason):
    async with Stalling(real.url) as stalling:
        sidecar = await start("queue: {slots: 1}", upstream=stalling.url)
        assert reason in (await proved(sidecar, model))["reason"]
        stalling.stall_after = [3]
        answering = sidecar.send(chat(8, "Tell a story", model, stream=True), headers=BACKGROUND)
        go_on = await stalling.stalled.get()
        person = sidecar.send(chat(1, model=model), headers=user("person"))
        assert not (await asyncio.wait([person], timeout=3))[0]
        go_on.set()
        await asyncio.gather(answering, person)
    assert "interruptions" not in await sidecar.logged(priority="background")


async def test_a_proof_does_not_extend_the_models_stay(start, real):
    async def expiry():
        return (await AsyncClient(real.url).ps()).models[0].expires_at

    model = models.THINKER
    for loaded in (await AsyncClient(real.url).ps()).models:
        await AsyncClient(real.url).generate(loaded.model, keep_alive=0)
    async with Stalling(real.url) as stalling:
        sidecar = await start("queue: {slots: 1}", upstream=stalling.url)
        stalling.stall_after = [1]
        answering = sidecar.send(chat(2, model=model, stream=True) | {"keep_alive": "100s"})
        go_on = await stalling.stalled.get()
        await asyncio.sleep(2)  # while the template is tried, which takes no slot
        go_on.set()
        await answering
        began = datetime.now(UTC)
        await sidecar.logged("a model's answers can be paused")
    assert await expiry() - timedelta(seconds=100) - began < (datetime.now(UTC) - began) / 2
    assert len(sidecar.lines(route="/api/chat")) == 1  # and nobody was charged for it
    assert sidecar.lines(route="/api/generate") == []


async def test_ollama_is_killed_in_mid_answer_and_the_client_gets_the_whole_text(start, real):
    asked = PROSE._replace(cap=60)
    ollama = RealOllama()
    ollama.start()
    try:
        direct = await asyncio.to_thread(clients.ollama_chat, ollama.url, asked, {})
        sidecar = await start(upstream=ollama.url)
        await proved(sidecar, asked.model)
        parts = []
        options = {"num_predict": asked.cap}
        async for part in await AsyncClient(sidecar.url).chat(
            asked.model, asked.messages, stream=True, options=options
        ):
            parts.append(part)
            if len(parts) == 3:
                ollama.kill()
                await sidecar.logged("circuit breaker open")
                await asyncio.to_thread(ollama.start)
    finally:
        ollama.kill()
    assert "".join(part.message.content for part in parts) == direct.text
    assert parts[-1].eval_count == direct.output_tokens
    assert (await sidecar.logged(continued=True))["outcome"] == "ok"
