"""The queue as the page lists it."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

from sidecar.service.admin import queue_view, urls
from sidecar.service.admin.queue_view import Place
from sidecar.service.page.board import draw_board
from sidecar.simulation.engine import Profile
from tests.support.process import user
from tests.support.virtual import virtual
from tests.support.world import World


async def board_of(positions, running):
    """Each ticket is another caller's."""
    requests = {ticket: Mock() for ticket in (*positions, *running)}

    async def places(_):
        for ticket, position in positions.items():
            yield Place(ticket, position, 1.0, None)

    rows = SimpleNamespace(
        open=AsyncMock(return_value=requests), places=places, running=lambda _: {ticket: {} for ticket in running}
    )
    board = await draw_board(SimpleNamespace(rows=rows, callers=AsyncMock()), frozenset())
    return {place.ticket: place.position for backlog in board.backlogs for _, place in backlog.firsts}


async def test_it_counts_from_one_when_the_first_has_started_since_the_order_was_worked_out():
    assert await board_of({11: 2, 12: 4}, running=[10]) == {11: 1, 12: 2}


async def test_a_request_that_starts_while_the_queue_is_read_is_not_listed_twice():
    assert await board_of({10: 1, 11: 2}, running=[10]) == {11: 1}


async def test_a_visitors_rows_and_the_rest_add_up_to_the_depth(start, ollama):
    sidecar = await start("queue: {slots: 1}\nserver: {trustedProxies: [127.0.0.1]}")
    ollama.block()
    sent = [sidecar.send(headers=user("first") | {"X-Forwarded-For": "10.0.0.9"})]
    await sidecar.reaches(1, 0)
    sent += [sidecar.send(headers=user("me")) for _ in range(5)]
    await sidecar.reaches(1, 5)
    view = await (await sidecar.http.get(urls.VIEW)).json()
    assert [(row["position"], row["behind"]) for row in view["waiting"]] == [(1, 0), (2, 0), (3, 2)]
    assert view["depth"] == 5
    for task in sent:
        task.cancel()


@virtual
async def test_places_count_from_one_while_an_older_order_is_used_again(monkeypatch):
    monkeypatch.setattr(queue_view, "REUSE_SECONDS", 100)
    monkeypatch.setattr(asyncio, "to_thread", AsyncMock(side_effect=lambda work, *arguments: work(*arguments)))
    world = World(Profile(load_seconds=0), queue={"slots": 1})
    batch, view = world.flood("batch", 6), queue_view.QueueView(world.driver)
    for expected in ([1, 2, 3, 4, 5], [1, 2, 3, 4]):
        await asyncio.sleep(0.7)
        assert [place.position async for place in view.places(range(1, 7))] == expected
    await batch
