"""Random workloads through the real attempt loop in virtual time, with the invariants checked after every step."""

import asyncio
import random
from collections import Counter, deque
from enum import Enum
from itertools import groupby, pairwise

import pytest

from sidecar.core.policy import Policy
from sidecar.core.queue.lanes import AGEING
from sidecar.core.request import Request, Runner, Target, Usage
from sidecar.core.scheduler import Scheduler
from sidecar.simulation import answers
from sidecar.simulation.engine import Profile
from tests.support.troubles import APIS, invariants, troubled_world
from tests.support.virtual import now, run, virtual
from tests.support.world import BACKGROUND, World


@pytest.mark.parametrize("seed", [*range(60), 91])
@virtual
async def test_every_request_ends_is_charged_for_what_ran_and_leaves_nothing_behind(seed):
    world = await troubled_world(seed)
    scheduler = world.driver._scheduler
    dispatcher, views = scheduler._dispatcher, scheduler.views
    queued = [result for result in world.results if result.record and result.record.queue]

    assert [result for result in world.results if result.ended and not result.record] == []
    assert len(world.proxy.exchanges) == 0
    assert world.snapshot.breaker == "closed"
    for leftovers in (scheduler._tickets, dispatcher.gpu.models, dispatcher.orders._in_use, dispatcher.holds._totals):
        assert not leftovers
    assert not scheduler._lifecycle.elsewhere._holders
    assert not scheduler._lifecycle.elsewhere._wanted
    assert sum(views.bucket(account, now()).held for account in views.bucket_accounts()) == 0
    assert sum(views.quota_count(account).pending for account in views.quota_accounts()) == 0

    ran = [result for result in queued if result.record.queue.usage]
    assert sum(views.quota_use().values()) == len(ran)
    for result in queued:
        if result.status == 200:
            # The simulator's last run of it is no part of its wait, if anything shows when that run began.
            usage = result.record.queue.usage
            if world.engine.profile.parallel == 1 or usage.streamed or usage.output_seconds:
                assert result.ticket.wait.total <= result.wait + result.job.copy_seconds + 0.001
            assert usage.output_tokens == result.tokens
            assert result.text == answers.text(result.tokens)
        assert min(result.ticket.wait) >= 0
        assert result.ticket.wait.total + result.ticket.wasted_seconds <= result.record.seconds + 0.001


def test_the_random_workloads_do_meet_every_kind_of_trouble():
    met = Counter()
    for seed in range(12):
        for result in run(troubled_world(seed)).results:
            if result.record and result.record.queue:
                queue = result.record.queue
                met[result.record.outcome] += 1
                met.update(retry=queue.retries, fallback=bool(queue.fallback_from), recall=queue.ticket.interruptions)
                met.update(continued=queue.ticket.was_continued)
    expected = {
        "continued",
        "ok",
        "retry",
        "fallback",
        "recall",
        "upstream_away",
        "upstream_failed",
        "client_left",
        "queue_full",
    }
    assert expected <= set(+met)


@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_no_query_changes_anything(seed):
    steps = iter(range(10**9))

    def ask_everything(scheduler):
        if next(steps) % 20:
            return
        views, before = scheduler.views, _Picture().of(scheduler)
        (
            views.snapshot(now() + 1),
            list((order := views.order(now() + 1)).copy_in_steps()),
            order.for_each_model(),
            views.running(),
            views.bucket_levels(now() + 1),
        )
        views.forecast_for(Request("team/caller1"), Target(Runner("other weights")), now() + 1)
        for id, ticket in scheduler._tickets.items():
            views.ticket(id, now() + 1), views.attempt(id, now() + 1), views.obstacle(id), views.forecast(id, now() + 1)
            views.forecast_for(ticket.request, ticket.target, now() + 1)
        scheduler._dispatcher.chooser.choose(now() + 1)
        assert _Picture().of(scheduler) == before

    await troubled_world(seed, ask_everything)


class _Picture:
    """Everything that can be reached from an object, as nested lists. A heap's outdated entries are no part of it."""

    def __init__(self):
        self._seen = {}

    def of(self, thing):
        if isinstance(thing, dict):
            return [(self.of(key), self.of(value)) for key, value in thing.items()]
        if isinstance(thing, list | tuple | set | frozenset | deque):
            return [self.of(item) for item in thing]
        if isinstance(thing, Enum) or not type(thing).__module__.startswith("sidecar"):
            return repr(thing)
        if id(thing) in self._seen:
            return self._seen[id(thing)]
        self._seen[id(thing)] = len(self._seen)
        names = [*getattr(thing, "__dict__", ()), *getattr(thing, "__slots__", ())]
        return [self.of(getattr(thing, name)) for name in names if name != "_heap"]


@pytest.mark.parametrize("parallel", [1, 2, 4])
@pytest.mark.parametrize("api", ["native", "stream"])
@virtual
async def test_once_the_slots_are_known_one_spare_for_each_waits_inside(api, parallel):
    world, dice = World(Profile(parallel=parallel), api=api, check=invariants), random.Random(parallel)
    for _ in ("learning", "knowing"):
        world.gpu.most_inside = 0
        await asyncio.gather(*(world.ask(f"caller{index % 3}", dice.randint(400, 800)) for index in range(60)))
    assert world.gpu.most_inside == 2 * parallel


def test_nothing_grows_with_the_number_of_options_that_a_caller_sends():
    scheduler = Scheduler(Policy(slots=1))
    scheduler.submit(Request("busy"), Target(Runner("embedder")), 0)  # so the caller is never away

    def size_after(contexts):
        for context in contexts:
            ticket = scheduler.submit(Request("busy"), Target(Runner("a", (("num_ctx", context),))), context)
            scheduler.step(context)
            scheduler.release(ticket, Usage(whole=True), context + 0.5)
        picture = _Picture()
        picture.of(scheduler)
        return len(picture._seen)

    assert size_after(range(3000)) == size_after(range(3000, 6000))


def test_a_step_looks_at_one_request_for_each_model_however_many_options_wait():
    scheduler = Scheduler(Policy(slots=1))
    for context in range(1000):
        scheduler.submit(Request(f"caller{context % 2}"), Target(Runner("a", (("num_ctx", context),))), 0)
    assert len(scheduler._dispatcher.orders.heads()) == 1
    assert len(scheduler._dispatcher.orders["a"].backlogged) == 2


@pytest.mark.parametrize("seed", range(40))
@virtual
async def test_turns_pauses_and_unfairness_stay_within_their_bounds(seed):
    """The bounds are the ones in docs/scheduling.md, and the times are the simulator's."""
    dice, horizon = random.Random(seed), 1500
    max_turn = dice.choice([10, 60])
    weights = {f"flood{index}": dice.choice([1, 1, 3]) for index in range(2)}

    async def flood(name):
        style = {"num_ctx": dice.choice([None, 8192]), "weight": weights[name]}
        prompt, most = dice.choice(["hi", name * 2000]), dice.choice([70, 300])

        async def worker():
            while now() < horizon:
                await world.ask(name, dice.randint(20, most), prompt, **style)

        await asyncio.gather(*(worker() for _ in range(4)))

    def agent(name):
        context, gap = dice.choice([1000, 4000]), dice.choice([0.05, 0.5])
        return world.agent(name, 150, context, gap, growth=0, model=dice.choice("aab"))

    profile = Profile(load_seconds=dice.choice([0, 2, 6]))
    world = World(profile, api=dice.choice(APIS), check=invariants, queue={"maxTurn": max_turn, "slots": 1})
    agents = [agent(f"agent{index}") for index in range(dice.randint(1, 3))]
    await asyncio.gather(world.flood("background", 40, priority=BACKGROUND), *agents, *map(flood, weights))
    ran = sorted((result for result in world.results if result.ended < horizon), key=lambda result: result.ended)
    longest = max(result.ended - result.sent for result in ran)

    # A pause is shorter than the cold start that it saves, and than maxTurn.
    pauses = [after.sent - before.ended for before, after in pairwise(ran)]
    assert max(pauses) <= min(max_turn, longest)

    # An agent's turn: the floods are always waiting.
    for caller, same in groupby(ran, key=lambda result: result.caller):
        turn = list(same)
        if caller.startswith("agent"):
            assert turn[-1].sent - turn[0].ended <= max_turn

    # Two callers that always have work waiting, over any stretch of time.
    lead, leads = 0.0, [0.0]
    for result in ran:
        if result.caller in weights:
            sign = 1 if result.caller == "flood0" else -1
            lead += sign * (result.job.load_seconds + result.own_seconds) / weights[result.caller]
            leads.append(lead)
    assert max(leads) - min(leads) <= 2 * (max_turn + longest)

    # Background work goes on.
    assert 1 + sum(result.caller == "background" for result in ran) > horizon / (2 * (AGEING + 2 * longest))
