import asyncio

from tests.support.process import command, until, user


async def test_a_pause_shows_outlives_a_restart_and_ends_by_name(start):
    first = await start()
    code, said, _ = await command("pause", "night*", "--for", "1h", env=first.env)
    assert code == 0
    assert said.startswith("Paused night* for 1h00m")
    assert (await first.logged("paused"))["callers"] == "night*"
    await first.close()

    second = await start(folder=first.folder)
    held = second.send(headers=user("nightly"))
    await second.reaches(0, 1)
    assert (await second.post(headers=user("alice"))).status == 200
    status = (await command("status", env=second.env))[1]
    assert "Paused: night*, for " in status
    assert "operator's pause" in status
    code, _, error = await command("resume", "nightly", env=second.env)
    assert code == 1
    assert "still held by the pause of night*" in error
    assert await command("resume", "night*", env=second.env) == (0, "Resumed night*.\n", "")
    assert (await held).status == 200
    assert (await second.logged(caller="nightly"))["wait_operator_ms"] > 0
    await second.close()
    assert (await (await start(folder=first.folder)).status())["pauses"] == []


async def test_a_pause_ends_by_itself(start):
    sidecar = await start()
    await command("pause", "--all", "--for", "0.5", env=sidecar.env)
    assert (await sidecar.post()).status == 200
    await sidecar.logged("resumed", callers="everybody")


async def test_wait_returns_only_when_nothing_runs(start, ollama):
    sidecar, go = await start("queue: {slots: 1}"), ollama.block()
    sent = [sidecar.send(), sidecar.send()]
    await sidecar.reaches(1, 1)
    pausing = asyncio.create_task(command("pause", "--all", "--wait", env=sidecar.env))
    await sidecar.logged("paused")
    assert not (await asyncio.wait([pausing], timeout=1))[0]
    go.set()
    assert (await pausing)[1].endswith("Nothing runs now.\n")
    await until(lambda: sum(task.done() for task in sent) == 1)
    await command("resume", "--all", env=sidecar.env)
    assert [response.status for response in await asyncio.gather(*sent)] == [200, 200]


async def test_cancel_ends_all_of_one_callers_requests(start, ollama):
    sidecar, _ = await start("queue: {slots: 1}"), ollama.block()
    batch = [sidecar.send(headers=user("batch")) for _ in range(5)]
    await sidecar.reaches(1, 4)
    other = sidecar.send(headers=user("batch2"))
    await sidecar.reaches(1, 5)
    assert await command("cancel", "--caller", "batch", env=sidecar.env) == (0, "Cancelled 5 requests of batch.\n", "")
    assert {response.status for response in await asyncio.gather(*batch)} == {409}
    assert (await other).status == 200
    assert (await command("cancel", "--caller", "batch", env=sidecar.env))[0] == 1


async def test_bad_input_and_a_stranger_are_refused(start):
    sidecar = await start()
    code, _, error = await command("pause", "x", "--for", "soon", env=sidecar.env)
    assert code == 2
    assert "for: expected seconds, or a duration" in error
    assert (await command("pause", "", env=sidecar.env))[0] == 2
    assert (await sidecar.http.put("/api/v1/admin/pauses?caller=*")).status == 401
    assert (await sidecar.status())["pauses"] == []


async def test_the_pause_of_a_caller_named_with_a_star_is_not_taken_for_everybodys(start, ollama):
    sidecar, _ = await start(), ollama.block()
    running = sidecar.send(headers=user("alice"))
    await sidecar.reaches(1, 0)
    await sidecar.http.put("/api/v1/admin/pauses?caller=*&exact", headers=sidecar.admin)
    assert "Paused: *, until resumed" in (await command("status", env=sidecar.env))[1]
    assert "1 still running" in (await command("pause", "--all", env=sidecar.env))[1]
    running.cancel()


async def test_resuming_a_caller_named_with_a_star_leaves_everybody_paused(start):
    sidecar = await start()
    for query in ("caller=*", "caller=*&exact"):
        await sidecar.http.put(f"/api/v1/admin/pauses?{query}", headers=sidecar.admin)
    await sidecar.http.delete("/api/v1/admin/pauses?caller=*&exact", headers=sidecar.admin)
    assert [(pause["caller"], pause["isPattern"]) for pause in (await sidecar.status())["pauses"]] == [("*", True)]
