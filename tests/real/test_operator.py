"""An operator's jobs, with a real Ollama, the real `ollama` command and the real SDKs."""

import asyncio
import re

import ollama
import pytest

from tests.support import real_clients
from tests.support.process import command, until
from tests.support.real_clients import COMMAND, Failed, Question, ask_each
from tests.support.real_ollama import TERSE, TERSE_TOKENS, RealOllama

CLIENTS = [COMMAND, "ollama-python chat", "openai-python chat stream", "anthropic"]


@pytest.fixture(autouse=True)
def _clients():
    real_clients.prepare()


def ask(url, key=None):
    return asyncio.create_task(ask_each(CLIENTS, Question(url, TERSE, tokens=TERSE_TOKENS, key=key)))


async def assert_answered(asked):
    answers = await asked
    assert [answer for answer in answers.values() if isinstance(answer, Failed) or not answer] == []


@pytest.mark.xdist_group("real")
@pytest.mark.parametrize(
    ("config", "prefix"), [('callers: [{match: "*@localhost/*", priority: background}]', ""), ("{}", "/background")]
)
async def test_an_unchanged_script_is_made_background(start, real, config, prefix):
    sidecar = await start(config, real.url)
    await assert_answered(ask(sidecar.url + prefix))
    await until(lambda: len(sidecar.lines(priority="background")) == len(CLIENTS))


@pytest.mark.xdist_group("real")
async def test_a_batch_is_paused_while_others_are_served_and_then_resumed(start, real):
    sidecar = await start(upstream=real.url)
    await command("pause", "batch", env=sidecar.env)
    batch = [ask(f"{sidecar.url}/as/batch") for _ in range(2)]
    await sidecar.reaches(0, 2 * len(CLIENTS))
    await assert_answered(ask(sidecar.url))
    await sidecar.reaches(0, 2 * len(CLIENTS))
    await command("resume", "batch", env=sidecar.env)
    for asked in batch:
        await assert_answered(asked)


async def test_ollama_is_stopped_for_longer_than_outage_wait_and_nothing_is_lost(start):
    with RealOllama() as real:
        sidecar = await start("upstream: {outageWait: 1s}", real.url)
        before = [ask(sidecar.url) for _ in range(2)]
        await sidecar.logged(route="/api/chat")
        assert (await command("pause", "--all", "--wait", env=sidecar.env))[0] == 0
        real.kill()
        during = ask(sidecar.url)
        assert TERSE in await asyncio.to_thread(real_clients.ollama_command, sidecar.url, "list")
        assert TERSE in await (await sidecar.http.get("/v1/models")).text()
        await asyncio.sleep(4)
        assert not during.done()

        await asyncio.to_thread(real.start)
        await command("resume", "--all", env=sidecar.env)
        for asked in (*before, during):
            await assert_answered(asked)


@pytest.mark.xdist_group("real")
async def test_three_keys_are_brought_in_one_at_a_time_and_nobody_is_refused(start, real):
    sidecar = await start("auth: {required: false}\n", real.url)
    keys = dict.fromkeys(("alice", "bob", "carol"))
    for name in keys:
        keys[name] = re.search(r"osk_\w+", (await command("keys", "add", name, env=sidecar.env))[1])[0]
        for key in set(keys.values()):
            await assert_answered(ask(sidecar.url, key))
    assert "Without a key" not in (await command("status", env=sidecar.env))[1]
    await sidecar.reconfigure(sidecar.config.read_text().replace("required: false", "required: true"))
    await assert_answered(ask(sidecar.url, keys["bob"]))
    assert {line["caller"] for line in sidecar.lines(route="/api/chat")} >= keys.keys()
    assert sidecar.lines(outcome="unauthorized") == []


@pytest.mark.xdist_group("real")
@pytest.mark.parametrize(
    ("guards", "loaded_with"), [("[]", [512, 768, 1024]), ("{model: terse, numCtx: 640}", [640] * 3)]
)
async def test_a_new_num_ctx_each_time_causes_no_reload_under_a_guard(start, real, guards, loaded_with):
    sidecar = await start(f"guards: {guards}", real.url)
    client, contexts = ollama.AsyncClient(sidecar.url), []
    for context in (512, 768, 1024):
        await client.generate(TERSE, "hi", options={"num_ctx": context})
        contexts += [model.context_length for model in (await client.ps()).models if model.model == TERSE]
    assert contexts == loaded_with


@pytest.mark.xdist_group("real")
async def test_a_cap_holds_on_every_api_and_a_pinned_model_is_not_stopped(start, real):
    sidecar = await start("guards: [{model: terse, maxTokens: 2, keepAlive: 10m}]", real.url)
    names = [*CLIENTS, "openai-python responses", "openai-python completions"]
    await assert_answered(ask_each(names, Question(sidecar.url, TERSE, tokens=50)))
    counted = await until(lambda: (lines := sidecar.lines(priority="normal"))[len(names) - 1 :] and lines)
    assert {line["output_tokens"] for line in counted if not line["tokens_estimated"]} == {2}
    refusal = await asyncio.to_thread(real_clients.ollama_command, sidecar.url, "stop", TERSE)
    assert "a guard keeps terse:latest loaded" in refusal.message
