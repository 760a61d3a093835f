import asyncio
import signal

from tests.support.process import bearer, chat, command, key_entry, until
from tests.support.upstream import answers, pauses


def limited(rate, burst=1):
    return f"rateLimiting: {{global: {{rate: {rate}, burst: {burst}}}}}\n"


def with_keys(*names):
    return f"queue: {{slots: 1}}\nauth: {{keys: [{', '.join(map(key_entry, names))}]}}"


async def test_new_limits_reach_held_requests_and_balances_and_streams_survive(start):
    sidecar = await start(limited(0.001))
    stream, held = sidecar.send(chat(250, stream=True)), sidecar.send()
    await sidecar.reaches(1, 1)

    line = await sidecar.reconfigure(limited(0.001, burst=50))
    assert "rate limit" in line["event"]
    assert line["changes"] == "rateLimiting.global.burst 1 -> 50"
    assert (await sidecar.status())["buckets"][0]["tokens"] < 0.1
    await sidecar.reconfigure('rateLimiting: {models: [{name: "qwen3:32b", rate: 5}]}')
    assert (await held).headers["X-RateLimit-Limit"] == "5"
    assert b'"done":true' in await (await stream).read()


async def test_renaming_editors_and_symlinks_work(start, tmp_path):
    sidecar = await start()
    target, link = tmp_path / "elsewhere.yaml", tmp_path / "link"
    target.write_text(limited(7))
    link.symlink_to(target)
    link.rename(sidecar.config)
    await until(lambda: len(sidecar.lines("reloaded")) == 1)

    (tmp_path / "swap").write_text(limited(8))
    (tmp_path / "swap").rename(target)
    await sidecar.logged("reloaded", changes="rateLimiting.global.rate 7 -> 8")


async def test_a_bad_file_changes_nothing_and_is_logged_once(start):
    sidecar = await start(limited(5, 9))
    for count, spoil in enumerate(
        (lambda path: path.write_text(""), lambda path: path.write_text(limited(1)[:-5]), lambda path: path.unlink()), 1
    ):
        spoil(sidecar.config)
        await until(lambda count=count: len(sidecar.lines("was not applied")) == count)
    assert (await command("reload", env=sidecar.env))[0] == 2  # it has now read the same fault once more
    await sidecar.post(path="/api/show")
    await sidecar.logged(route="/api/show")  # and the log has caught up
    assert len(sidecar.lines("was not applied")) == 3
    assert (await sidecar.post()).headers["X-RateLimit-Limit"] == "9"
    assert await sidecar.metric("sidecar_config_ok") == 0


async def test_no_file_ends_the_service_or_cuts_a_stream(start, ollama):
    sidecar, go = await start(), ollama.block()
    stream = sidecar.send(chat(stream=True))
    for text in ("queue: &q {<<: {<<: *q}}", f"queue: {{maxBytes: {'9' * 310}}}", "[" * 1_000_000, "\0"):
        sidecar.config.write_text(text)
        assert (await command("reload", env=sidecar.env))[0] == 2
    go.set()
    assert b'"done":true' in await (await stream).read()


async def test_a_setting_that_needs_a_restart_says_so_and_the_rest_applies(start):
    sidecar = await start()
    await sidecar.reconfigure(limited(1, 4) + "admin: {tokenEnv: SOME_TOKEN}")
    assert (await sidecar.logged("needs a restart"))["setting"] == "admin.tokenEnv"
    assert (await sidecar.post()).headers["X-RateLimit-Limit"] == "4"


async def test_a_revoked_key_loses_its_waiting_requests_and_keys_never_turn_off_by_accident(start, ollama):
    sidecar, go = await start(with_keys("alice", "bob")), ollama.block()
    running = sidecar.send(headers=bearer("alice-secret"))
    await sidecar.reaches(1, 0)
    revoked, kept = (sidecar.send(headers=bearer(f"{name}-secret")) for name in ("alice", "bob"))
    await sidecar.reaches(1, 2)

    assert (await sidecar.reconfigure(with_keys("bob")))["changes"] == "auth.keys[alice] removed"
    assert (await revoked).status == 401
    assert "revoked" in await (await revoked).text()
    sidecar.config.write_text(with_keys())
    assert "it lists no keys" in (await sidecar.logged("was not applied"))["problem"]
    assert (await sidecar.post()).status == 401
    code, _, error = await command("reload", env=sidecar.env)
    assert code == 2
    assert "auth.required: false" in error
    sidecar.config.write_text(with_keys("bob", "carol"))
    assert (await command("reload", env=sidecar.env))[0] == 0
    assert (await sidecar.http.get("/api/tags", headers=bearer("carol-secret"))).status == 200
    go.set()
    assert (await running).status == 200
    assert (await kept).status == 200


async def test_100_reloads_under_load_lose_no_request(start, ollama):
    ollama.profile.output_rate = 2000
    sidecar, statuses, done = await start(), [], False

    async def load(stream):
        while not done:
            statuses.append((await sidecar.post(chat(stream=stream))).status)

    clients = asyncio.gather(*(load(index % 2 == 0) for index in range(10)))
    for count in range(1, 101):
        rule = limited(50 + count) if count % 2 else 'rateLimiting: {models: [{name: "qwen3:32b", rate: 90}]}\n'
        (draft := sidecar.folder / "draft").write_text(f"{rule}queue: {{slots: {1 + count % 3}}}")
        draft.rename(sidecar.config)
        sidecar.process.send_signal(signal.SIGHUP)
        await until(lambda count=count: len(sidecar.lines("reloaded")) >= count)
    done = True
    await clients
    assert set(statuses) == {200}
    assert len(statuses) == len(ollama.seen)
    assert len(statuses) > 50


async def test_a_revoked_keys_request_is_not_tried_again(start, ollama):
    sidecar, go = await start(with_keys("alice", "bob")), asyncio.Event()

    async def fails_late(request):
        await go.wait()
        return await answers(503)(request)

    ollama.script.append(fails_late)
    running = sidecar.send(headers=bearer("alice-secret"))
    await sidecar.reaches(1, 0)
    await sidecar.reconfigure(with_keys("bob"))
    go.set()
    assert (await running).status == 401
    assert len(ollama.seen) == 1


async def test_revoking_a_key_lets_its_answer_from_the_cloud_finish(start, ollama):
    sidecar, go = await start(with_keys("alice", "bob")), asyncio.Event()
    ollama.script.append(pauses(go))
    body = chat(model="gpt-oss:120b-cloud", stream=True)
    async with sidecar.http.post("/api/chat", json=body, headers=bearer("alice-secret")) as stream:
        await stream.content.readline()
        await sidecar.reconfigure(with_keys("bob"))
        go.set()
        assert await stream.read() == b'{"done":true}\n'


async def test_the_log_tells_when_rules_have_only_changed_places(start):
    rules = ["{match: 'a*', weight: 2}", "{match: '*', priority: background}"]
    sidecar = await start(f"callers: [{', '.join(rules)}]")
    assert (await sidecar.reconfigure(f"callers: [{', '.join(reversed(rules))}]"))["changes"] == "callers reordered"
