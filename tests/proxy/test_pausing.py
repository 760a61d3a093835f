"""What an operator and a client see of a pause, through the real entry point."""

import asyncio
import json
from contextlib import suppress

import pytest
from aiohttp import ClientPayloadError, web

from sidecar.simulation.answers import text
from tests.support.process import chat, command, until, user
from tests.support.upstream import streams

JOB = user("agent") | {"X-Priority": "background"}
FIRST_RECORD = b'{"model":"m","created_at":"now","message":{"content":"%b"},"done":false}\n' % text(1).encode()


async def test_a_pause_is_filled_and_shown_and_its_text_is_in_no_log(start, ollama):
    ollama.profile.continues = True
    sidecar = await start("queue: {slots: 1, keepAliveAfter: 0.05}")
    await sidecar.post(chat(stream=True))
    await sidecar.logged("a model's answers can be paused")

    async with sidecar.http.post("/api/chat", json=chat(400, "a secret", stream=True), headers=JOB) as job:
        lines = [await job.content.readline() for _ in range(20)]
        go, person = ollama.block(), sidecar.send(headers=user("person"))
        await until(lambda: not ollama.script)
        status = await sidecar.reaches(1, 1)
        shown = (await command("status", env=sidecar.env))[1]
        await asyncio.sleep(0.2)
        go.set()
        lines += [line async for line in job.content]
    await person

    pieces = [json.loads(line)["message"]["content"] for line in lines]
    assert "".join(pieces) == text(400)
    assert "" in pieces[20:-1]  # a filler
    assert json.loads(lines[-1])["eval_count"] == 400
    assert [(row["caller"], row["reason"], row["interruptions"]) for row in status["waiting"]] == [
        ("agent", "paused", 1)
    ]
    assert [model["resumable"] for model in status["models"]] == [True]
    assert "can be paused" in shown
    assert (await sidecar.logged(caller="agent"))["continued"] is True
    assert await sidecar.metric("sidecar_events_total", event="continuation") == 1
    assert "secret" not in str(sidecar.log)
    assert "w1 " not in str(sidecar.log)


@pytest.mark.parametrize("template", ["opens an answer", "opens none", "refuses"])
async def test_an_answer_after_a_system_message_is_continued_only_if_the_template_allows(start, ollama, template):
    async def with_that_template(request):
        body = await request.read()
        is_render = b"_debug_render_only" in body
        if not is_render or json.loads(body)["messages"][-1]["role"] != "system" or template == "opens an answer":
            return await simulate(request)
        if template == "refuses":
            return web.json_response({"error": "a system message must come first"}, status=500)
        rendered = (await simulate(request)).text
        return web.json_response(text=rendered.replace("<end><assistant>", "<end>"))

    simulate, ollama.simulate = ollama.simulate, with_that_template
    ollama.profile.continues = True
    sidecar = await start("queue: {slots: 1}")
    await sidecar.post(chat(stream=True))
    await sidecar.logged("a model's answers can be paused")

    body = chat(8, stream=True)
    body["messages"].append({"role": "system", "content": "Be brief."})
    ollama.script.append(streams(FIRST_RECORD, then="drop"))
    async with sidecar.http.post("/api/chat", json=body) as answer:
        with suppress(ClientPayloadError):
            await answer.read()
    outcome = (await sidecar.logged(id=answer.headers["X-Request-Id"]))["outcome"]
    assert outcome == ("ok" if template == "opens an answer" else "upstream_failed")


async def test_status_says_why_a_model_cannot_be_paused(start):
    sidecar = await start()
    await sidecar.post()
    assert (await until(lambda: models(sidecar)))[0]["resumable"] is None
    await sidecar.post(chat(20, stream=True))
    await sidecar.logged("a model's answers cannot be paused")
    assert (await models(sidecar))[0]["resumable"] is False
    assert "cannot be paused: its chat template" in (await command("status", env=sidecar.env))[1]


async def models(sidecar):
    return (await sidecar.status())["models"]
