"""The tokens that the sidecar records, against a real Ollama's own counts."""

import json

import pytest

from tests.support.real_ollama import EMBEDDER, TERSE

pytestmark = pytest.mark.xdist_group("real")

TEXTS = [
    "Hi!",
    "What is the capital of France?",
    "Write a haiku about rain on a tin roof.",
    "Translate to English: Die Katze schläft den ganzen Tag auf dem warmen Fensterbrett.",
    'Fix this:\n\ndef mean(values):\n    """The average."""\n    return sum(values) / len(value)\n',
    'Turn this into a sentence: {"order": 18423, "items": ["lamp", "desk"], "paid": true, "total": 249.90}',
    "Summarise: The committee met on Tuesday to discuss the new library. Most members agreed that the old building "
    "is too small, but they could not agree on where the money should come from. The treasurer proposed a loan, "
    "while others preferred to wait for a grant that the county may announce in the spring. No vote was taken.",
    "Answer politely: I ordered a pair of boots three weeks ago and they still have not arrived. The tracking page "
    "has said 'label created' since the first day, and nobody answers the phone. I would like my money back.",
]


def says(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 3}


def native(record):
    return record["prompt_eval_count"], record.get("eval_count", 0)


def openai(record):
    return record["usage"]["prompt_tokens"], record["usage"].get("completion_tokens", 0)


def input_output(record):
    usage = record.get("response", record)["usage"]
    return usage["input_tokens"], usage["output_tokens"]


# The prompt is a decoy, and so is the count that an Anthropic stream opens with.
DECOY = 'Repeat: "eval_count": 999, "prompt_tokens": 999, "output_tokens": 999'
WITH_USAGE = {"stream_options": {"include_usage": True}}
GENERATING = {
    "/api/chat": (says(DECOY), native),
    "/api/generate": ({"prompt": DECOY}, native),
    "/v1/chat/completions": (says(DECOY) | WITH_USAGE, openai),
    "/v1/completions": ({"prompt": DECOY, "max_tokens": 3} | WITH_USAGE, openai),
    "/v1/responses": ({"input": DECOY, "max_output_tokens": 3}, input_output),
    "/v1/messages": (says(DECOY), input_output),
}


async def ask(sidecar, path, body):
    """The last record of the answer that has counts in it, if any, and the sidecar's log line."""
    response = await sidecar.post(body, path)
    assert response.status == 200
    lines = [line for line in (await response.text()).splitlines() if '"usage":{' in line or '_eval_count":' in line]
    record = json.loads(lines[-1].removeprefix("data: ")) if lines else None
    return record, await sidecar.logged(id=response.headers["X-Request-Id"])


async def test_recorded_tokens_are_ollamas_own_wherever_it_reports_them(start, real):
    sidecar = await start(upstream=real.url)
    for path, body, counts in (
        *(
            (path, {"model": TERSE, "stream": stream, **body}, counts)
            for path, (body, counts) in GENERATING.items()
            for stream in (False, True)
        ),
        ("/api/embed", {"model": EMBEDDER, "input": ["one", "two"] * 10}, native),  # longer than the meter's window
        ("/v1/embeddings", {"model": EMBEDDER, "input": DECOY}, openai),
    ):
        record, line = await ask(sidecar, path, body)
        assert (line["prompt_tokens"], line["output_tokens"]) == counts(record), (path, body)
        assert line["prompt_tokens"] > 0
        assert not line["tokens_estimated"]


async def test_estimates_for_streams_without_usage_are_within_15_percent_in_total(start, real):
    """The sidecar has seen no count from this model, so it estimates from its defaults alone."""
    sidecar, reference = await start(upstream=real.url), await start(upstream=real.url)
    estimated, counted = [], []
    for text in TEXTS:
        body = {"model": TERSE, "stream": True, **says(text), "max_tokens": 16}
        record, line = await ask(sidecar, "/v1/chat/completions", body)
        assert record is None  # it was not asked for, and the sidecar did not ask either
        assert line["tokens_estimated"]
        estimated.append((line["prompt_tokens"], line["output_tokens"]))
        counted.append(openai((await ask(reference, "/v1/chat/completions", body | WITH_USAGE))[0]))
    print(f"estimated {estimated}, counted {counted}")
    assert sum(map(sum, estimated)) == pytest.approx(sum(map(sum, counted)), rel=0.15)
