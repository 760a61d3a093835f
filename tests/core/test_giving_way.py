"""Who gives way to a person, and what that costs, in virtual time."""

import asyncio

import pytest

from sidecar.core.gpu.preemption import MOST_ALLOWANCE, MOST_SETBACKS, WASTE_SHARE
from sidecar.simulation import answers
from sidecar.simulation.engine import DEFAULT_RAM_TOKENS, Profile
from tests.support import team_day
from tests.support.virtual import now, run, virtual
from tests.support.world import BACKGROUND, INTERACTIVE, World

LONG = 35 * 30


async def world_with_agent(profile=None, **sections):
    """The agent has shown that it is one, the model is proved, and one slot is known."""
    world = World(Profile(load_seconds=0, continues=True, **(profile or {})), **sections)
    world.gpu.tokens_in_a_chunk = 1
    await world.ask("earlier", model="b")  # which does not fit beside it
    await world.flood("earlier", 3)
    await asyncio.sleep(10)
    return world


async def chat_behind(world, job=None, after=5.0, chat=None, caller="agent", times_before=4):
    job = {"tokens": LONG} | (job or {})
    for _ in range(times_before):
        await world.ask(caller, **job)
    running = world.send(caller, **job)
    await asyncio.sleep(after)
    asked = await world.ask("chat", 5, **(chat or {}))
    return asked.first_token - asked.arrived, await running


@pytest.mark.parametrize("api", ["native", "openai", "anthropic"])
@pytest.mark.parametrize("chat", [{}, {"model": "b"}, {"priority": INTERACTIVE}, {"stream": False}])
@pytest.mark.parametrize("queue", [{}, {"slots": 1}, {"slots": 1, "maxWait": 0.5, "capacity": 1}])
@virtual
async def test_an_agents_stream_is_paused_for_a_chat_and_goes_on(api, chat, queue):
    world = await world_with_agent(queue=queue)
    wait, job = await chat_behind(world, {"api": api}, chat=chat)
    assert wait < 0.3
    assert (job.ticket.interruptions, job.ticket.was_continued) == (1, True)
    assert job.text == answers.text(LONG)
    assert job.record.queue.usage.output_tokens == LONG
    assert job.ticket.gpu_seconds == pytest.approx(30, abs=0.2)
    assert job.ticket.wasted_seconds < 0.5


@virtual
async def test_an_agent_that_alternates_two_kinds_of_request_gives_way_too():
    world = await world_with_agent()
    for _ in range(2):
        await world.ask("agent", LONG)
        await world.ask("agent", LONG, think=False)
    wait, job = await chat_behind(world, times_before=0)
    assert wait < 0.3
    assert job.ticket.interruptions == 1


@virtual
async def test_a_person_whose_program_asks_a_question_of_its_own_first_is_still_a_person():
    world = await world_with_agent()
    for _ in range(6):
        await world.ask("alice", 10, stream=False)
        await world.ask("alice", LONG)
        await world.ask("alice", 10, stream=False)
        await asyncio.sleep(30)
    await world.ask("alice", 10, stream=False)
    _, job = await chat_behind(world, caller="alice", times_before=0)
    assert job.ticket.interruptions == 0


@virtual
async def test_the_next_machine_is_not_sent_in_the_same_moment_as_the_person():
    world = await world_with_agent()
    batch = world.flood("batch", 4, LONG, stream=False)
    await asyncio.sleep(65)
    chat = await world.ask("chat", 35)
    assert chat.first_token - chat.arrived < 0.1
    assert min(result.sent for result in world.of("batch") if result.sent and result.sent >= chat.sent) > chat.sent
    await batch


@virtual
async def test_a_request_that_has_sent_nothing_runs_again():
    wait, job = await chat_behind(await world_with_agent(), {"stream": False})
    assert wait < 0.1
    assert (job.ticket.interruptions, job.ticket.was_continued) == (1, False)
    assert job.text == answers.text(LONG)
    assert job.ticket.wasted_seconds == pytest.approx(5, abs=0.1)
    assert job.ticket.gpu_seconds == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize(
    ("job", "after", "chat"),
    [
        pytest.param({"priority": INTERACTIVE}, 5, {"priority": INTERACTIVE}, id="interactive"),
        pytest.param({}, 28.5, {}, id="nearly done"),
        pytest.param({}, 5, {"priority": BACKGROUND}, id="not for a person"),
        pytest.param({"format": "json"}, 5, {}, id="format"),
        pytest.param({"api": "openai", "seed": 0}, 5, {}, id="seed"),
        pytest.param({"logprobs": True}, 5, {}, id="log-probabilities"),
        pytest.param({"prompt": "1234" * 1100}, 5, {}, id="might not fit"),
        pytest.param({"keep_alive": 0}, 5, {}, id="unloads"),
    ],
)
@virtual
async def test_what_runs_to_its_end(job, after, chat):
    wait, job = await chat_behind(await world_with_agent(), job, after, chat)
    assert job.attempts == 1
    assert wait > 1


@pytest.mark.parametrize("job", [{}, {"stream": False, "priority": BACKGROUND}])
@virtual
async def test_preempt_false_turns_all_of_it_off(job):
    world = await world_with_agent(queue={"preempt": False})
    wait, job = await chat_behind(world, job)
    assert wait == pytest.approx(25, abs=0.2)
    assert world.proxy.proofs.of("a:latest") is None


@virtual
async def test_a_persons_forecast_knows_what_will_give_way():
    world = await world_with_agent()
    await chat_behind(world, {"stream": False})
    assert world.of("chat")[0].ticket.forecast == 0


@virtual
async def test_people_do_not_interrupt_each_other():
    world = await world_with_agent()
    first = world.send("first", LONG)
    await asyncio.sleep(5)
    assert (await world.ask("second", 5, priority=INTERACTIVE)).wait == pytest.approx(25, abs=0.1)
    assert (await first).attempts == 1


@pytest.mark.parametrize(("ram_tokens", "longest"), [(None, 18.5), (DEFAULT_RAM_TOKENS, 2)])
@virtual
async def test_a_prompt_is_cut_short_where_ollama_can_do_that(ram_tokens, longest):
    world = await world_with_agent({"ram_tokens": ram_tokens})
    await world.ask("earlier", 1, "e" * 8000)
    job = world.send("batch", 5, "p" * 80_000, priority=BACKGROUND)
    await asyncio.sleep(1)
    assert longest - 2 < (await world.ask("chat", 5)).wait < longest
    assert (await job).ticket.interruptions == bool(ram_tokens)


@virtual
async def test_the_one_that_loses_least_gives_way():
    world = await world_with_agent({"parallel": 2})
    old = world.send("old", LONG, stream=False, priority=BACKGROUND)
    await asyncio.sleep(10)
    young = world.send("young", LONG, stream=False, priority=BACKGROUND)
    await asyncio.sleep(2)
    assert (await world.ask("chat", 5)).wait < 1
    assert ((await old).attempts, (await young).attempts) == (1, 2)


@virtual
async def test_a_paused_answer_goes_on_as_soon_as_the_person_is_served():
    world = await world_with_agent()
    job = world.send("agent", LONG, priority=BACKGROUND)
    await asyncio.sleep(1)
    rivals = world.flood("batch", 20, priority=BACKGROUND)
    await asyncio.sleep(5)
    await world.ask("chat", 35)
    assert (await job).ended < min(result.ended for result in (await rivals)[1:])  # the first is light


@pytest.mark.parametrize("stream", [False, True])
@virtual
async def test_every_request_finishes_however_many_people_come(stream):
    world = await world_with_agent({"default_context": 16_384})
    job = world.send("batch", LONG, "word " * 3000, stream=stream, priority=BACKGROUND)
    while not job.done():
        await asyncio.sleep(1)
        await world.ask(f"chat{now()}", 5)
    assert job.result().text == answers.text(LONG)
    assert job.result().ticket.interruptions == MOST_SETBACKS


@virtual
async def test_what_is_thrown_away_is_bounded():
    world = await world_with_agent()
    batch = world.flood("batch", 200, LONG, stream=False)
    while not batch.done():
        await asyncio.sleep(20)
        await world.ask("chat", 5)
    wasted = sum(result.ticket.wasted_seconds for result in batch.result())
    assert MOST_ALLOWANCE < wasted < MOST_ALLOWANCE + WASTE_SHARE * 200 * 30


@virtual
async def test_a_client_that_leaves_during_a_pause_is_charged_for_what_it_had():
    world = await world_with_agent()
    job = world.send("agent", LONG, priority=BACKGROUND)
    await asyncio.sleep(10)
    chat = world.send("chat", 350)
    await asyncio.sleep(5)
    job.cancel()
    await chat
    (left,) = world.of("agent")
    assert left.record.queue.usage.output_tokens == pytest.approx(350, abs=3)
    assert left.ticket.gpu_seconds == pytest.approx(10, abs=0.2)
    assert world.snapshot.running == world.snapshot.waiting == 0


@pytest.mark.parametrize("api", ["native", "openai", "anthropic"])
@virtual
async def test_a_stream_outlives_a_restart_of_ollama_and_does_not_fall_back(api):
    world = await world_with_agent(fallbacks=[{"model": "a", "to": "b", "afterWait": 15}])
    job = world.send("person", LONG, api=api)
    await asyncio.sleep(10)
    world.gpu.down()
    await asyncio.sleep(20)
    world.gpu.up()
    assert (await job).text == answers.text(LONG)
    assert job.result().record.queue.model == "a:latest"


@virtual
async def test_a_person_is_still_one_after_a_crash():
    world = await world_with_agent(fallbacks=[{"model": "a", "to": "b", "afterWait": 100}])
    first = world.send("first", LONG)
    await asyncio.sleep(5)
    world.gpu.down()
    world.gpu.up()
    await asyncio.sleep(5)
    await world.ask("second", 5)
    assert ((await first).ticket.was_continued, first.result().ticket.interruptions) == (True, 0)


@virtual
async def test_a_paused_request_keeps_its_room_and_the_limit_holds_for_the_others():
    world = await world_with_agent(queue={"maxBytes": 100_000, "slots": 1})
    job = world.send("job", LONG, priority=BACKGROUND, padding="x" * 60_000)
    await asyncio.sleep(5)
    chat = world.send("chat", 350)
    await asyncio.sleep(1)
    late = await asyncio.gather(*(world.ask(f"late{number}", padding="x" * 50_000) for number in range(5)))
    assert [result.status for result in (await job, await chat, *late)] == [200, 200, *[503] * 5]


@virtual
async def test_a_continuation_names_the_model_as_the_client_did():
    world, named = await world_with_agent(), set()
    job_for = world.gpu.job_for
    world.gpu.job_for = lambda route, body: named.add(body["model"]) or job_for(route, body)
    assert (await chat_behind(world))[1].ticket.was_continued
    assert named == {"a"}


@virtual
async def test_a_stream_ends_with_an_error_if_ollama_stays_away():
    world = await world_with_agent()
    job = world.send("person", LONG)
    await asyncio.sleep(10)
    world.gpu.down()
    assert ((await job).status, job.result().record.outcome) == (None, "upstream_away")


@virtual
async def test_a_proof_gets_its_turn_on_a_busy_gpu_and_never_delays_a_person():
    world = World(Profile(load_seconds=0, continues=True))
    batch = world.flood("batch", 60)
    await asyncio.sleep(0.5)
    for number in range(12):
        await asyncio.sleep(0.7 + number / 7)
        chat = await world.ask(f"chat{number}", 1)
        assert chat.wait <= 1.01  # for the batch's request
    assert world.proxy.proofs.of("a:latest").without_thinking
    assert not batch.done()
    assert sum(result.ticket.gpu_seconds for result in await batch) == pytest.approx(60, abs=0.5)


@virtual
async def test_a_proof_never_loads_a_model():
    world = World(Profile(continues=True))
    await world.ask("first", model="b")
    await world.ask("second", model="a")
    await world.ask("third", model="b")
    await asyncio.sleep(100)
    assert world.engine.loads == 3
    assert world.proxy.proofs.of("a:latest") is None


@pytest.mark.parametrize("ram_tokens", [None, DEFAULT_RAM_TOKENS])
def test_in_a_teams_day_people_hardly_wait_for_machines(ram_tokens):
    ours, without = (run(team_day.play(0, 3, ram_tokens, hours=1.5, preempt=preempt)) for preempt in (True, False))
    assert ours.median < 2.5 < 5 < without.median
    assert ours.machine_tokens > 0.85 * without.machine_tokens
