"""What the real clients make of the sidecar's keys and refusals."""

import asyncio

import pytest

from sidecar.simulation.answers import text
from sidecar.simulation.ollama import DEFAULT_TOKENS
from tests.support import real_clients
from tests.support.process import bearer, key_entry, until
from tests.support.real_clients import COMMAND, Question, ask_each, not_failed_with
from tests.support.upstream import answers

CLIENTS = [
    COMMAND,
    "ollama-python chat",
    "ollama-python chat stream",
    "openai-python chat",
    "openai-python responses stream",
    "anthropic",
    "anthropic stream",
    "ollama-js chat stream",
    "openai-node chat",
]
KEYS = f"auth: {{keys: [{key_entry('alice')}]}}"


@pytest.fixture(autouse=True)
def _clients():
    real_clients.prepare()


async def test_each_client_works_with_a_key(start, ollama):
    sidecar = await start(KEYS)
    assert await ask_each(CLIENTS, Question(sidecar.url, key="alice-secret")) == dict.fromkeys(
        CLIENTS, text(DEFAULT_TOKENS)
    )
    await until(lambda: len(sidecar.lines(caller="alice", model="qwen3:32b", priority="normal")) == len(CLIENTS))
    assert "alice-secret" not in str([(seen.target, seen.headers) for seen in ollama.seen]) + str(sidecar.log)


@pytest.mark.parametrize(("key", "problem"), [(None, "needs an API key"), ("a-typo", "API key is not valid")])
async def test_each_client_says_what_is_wrong_and_how_to_send_a_key(start, ollama, key, problem):
    sidecar = await start(KEYS)
    results = await ask_each(CLIENTS, Question(sidecar.url, key=key))
    assert not_failed_with(f"{problem}; send it as", results) == {}
    assert [seen.target for seen in ollama.seen] == ["/"]  # the ollama command's heartbeat


async def test_no_client_retries_a_spent_quota(start):
    sidecar = await start(f"{KEYS}\nrateLimiting: {{global: {{requestsPerDay: 1}}}}")
    assert (await sidecar.post(headers=bearer("alice-secret"))).status == 200
    results = await ask_each(CLIENTS, Question(sidecar.url, key="alice-secret", retries=2))
    assert not_failed_with("it resets at", results) == {}
    await until(lambda: len(sidecar.lines(outcome="quota_spent")) >= len(CLIENTS))
    assert len(sidecar.lines(outcome="quota_spent")) == len(CLIENTS)


async def test_no_client_sleeps_in_silence_through_a_long_rate_limit(start):
    sidecar = await start(KEYS + "\nrateLimiting: {global: {rate: 0.001, burst: 1, whenEmpty: reject}}")
    assert (await sidecar.post(headers=bearer("alice-secret"))).status == 200
    async with asyncio.timeout(60):
        results = await ask_each(CLIENTS, Question(sidecar.url, key="alice-secret", retries=2))
    assert not_failed_with("rate limit reached", results) == {}


async def test_the_sdks_do_retry_a_429_that_is_not_final(start, ollama):
    """The control for the test above."""
    ollama.always = answers(429, retry_after_ms="1")
    sidecar = await start("upstream: {retryOn: []}")
    await ask_each(["openai-python chat", "anthropic", "openai-node chat"], Question(sidecar.url, retries=2))
    assert len(ollama.seen) == 3 * 3
