"""The meter reads what a real llama-server did, on its own routes and the others, with the prompt cached or not."""

import json

import pytest

from sidecar.protocol.apis import ANTHROPIC, LLAMA_COMPLETION, OPENAI, OPENAI_RESPONSES, UNKNOWN_API
from sidecar.protocol.meter import Meter
from tests.support.llama_server import LlamaServer
from tests.support.real_ollama import OTHER_MODEL
from tests.support.wire import exchange

pytestmark = pytest.mark.xdist_group("real")

TOKENS = 3
PROMPT = "Count from one to twenty."
MESSAGES = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": TOKENS}
COMPLETION = {"prompt": PROMPT, "n_predict": TOKENS, "ignore_eos": True}
ROUTES = {
    "/completion": (LLAMA_COMPLETION, COMPLETION),
    "/completions": (UNKNOWN_API, COMPLETION),
    "/chat/completions": (UNKNOWN_API, MESSAGES),
    "/v1/chat/completions": (OPENAI, MESSAGES),
    "/v1/responses": (OPENAI_RESPONSES, {"input": PROMPT, "max_output_tokens": TOKENS}),
    "/v1/messages": (ANTHROPIC, MESSAGES),
}


@pytest.fixture(scope="module")
def server(real):
    with LlamaServer(real.weights_file(OTHER_MODEL)) as server:
        yield server


async def counted(server, path, api, body):
    answer = await exchange(server.url, "POST", path, json.dumps(body | {"temperature": 0}).encode())
    stream_api = api.streamed_as(answer.headers["content-type"])
    meter = Meter(stream_api or api, stream_api is not None)
    meter.feed(answer.body)
    usage = meter.usage(whole=not meter.is_cut_short, prompt_guess=0, generates=True)
    assert (usage.whole, usage.estimated) == (True, False)
    return usage.prompt_tokens, usage.output_tokens


async def tokens_read(server, path, body):
    """By the server's own metrics, with nothing cached."""
    before = server.tokens_read()
    await exchange(server.url, "POST", path, json.dumps(body | {"cache_prompt": False}).encode())
    return server.tokens_read() - before


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ROUTES)
async def test_a_cached_prompt_counts_in_full(server, path, stream):
    api, body = ROUTES[path]
    prompt = await tokens_read(server, *((path, body) if "prompt" in body else ("/v1/chat/completions", MESSAGES)))
    before = server.tokens_read()
    assert await counted(server, path, api, body | {"stream": stream}) == (prompt, TOKENS)
    assert server.tokens_read() - before < prompt


@pytest.mark.parametrize("stream", [False, True])
async def test_each_prompt_of_a_batch_counts(server, stream):
    api, body = ROUTES["/completion"]
    batch = body | {"prompt": [PROMPT, "a b", "The sea is"], "stream": stream}
    prompts = await tokens_read(server, "/completion", batch)
    assert await counted(server, "/completion", api, batch) == (prompts, 3 * TOKENS)
