"""What an operator and a client see of a pause, through the real entry point."""

import asyncio
import json

from sidecar.simulation.answers import text
from tests.support.process import chat, command, until, user

JOB = user("agent") | {"X-Priority": "background"}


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


async def test_status_says_why_a_model_cannot_be_paused(start):
    sidecar = await start()
    await sidecar.post()
    assert (await until(lambda: models(sidecar)))[0]["resumable"] is None
    await sidecar.post(chat(20, stream=True))
    await sidecar.logged("a model's answers cannot be paused")
    assert (await models(sidecar))[0]["resumable"] is False
    assert "cannot be paused: its template" in (await command("status", env=sidecar.env))[1]


async def models(sidecar):
    return (await sidecar.status())["models"]
