"""How long a stream's client hears nothing, in virtual time."""

from itertools import pairwise

import pytest

from sidecar.simulation.engine import Profile
from tests.support.virtual import now, virtual
from tests.support.world import World

KEEP_ALIVE_AFTER = 25


async def heard(seconds_between_tokens):
    """When the request was sent and each line came, and the lines."""
    profile = Profile(output_rate=1 / seconds_between_tokens, load_seconds=0)
    world = World(profile, queue={"keepAliveAfter": KEEP_ALIVE_AFTER})
    world.gpu.tokens_in_a_chunk = 1
    times, lines = [now()], []
    async for line in (await world.post("/api/generate", {"model": "a", "prompt": "hi"}, "chat")).content:
        times.append(now())
        lines.append(line)
    return times, lines


@pytest.mark.parametrize("seconds_between_tokens", [13, 26, 37, 300])
@virtual
async def test_no_silence_in_mid_stream_is_longer_than_keep_alive_after(seconds_between_tokens):
    times, _ = await heard(seconds_between_tokens)
    assert max(later - earlier for earlier, later in pairwise(times)) <= KEEP_ALIVE_AFTER + 1e-6


@virtual
async def test_a_long_stream_that_keeps_talking_gets_no_filler():
    times, lines = await heard(12)
    assert times[-1] - times[0] > 3 * KEEP_ALIVE_AFTER
    assert [line for line in lines[:-1] if b'"response":""' in line] == []
