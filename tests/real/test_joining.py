"""Streams of a real Ollama are cut at every byte, and each joined stream has the events of the original.

Two streams are recorded: the original, and its continuation from the first token. The continuation from a later token
is that one without its first records.
"""

import json
import random
import re

import pytest

from sidecar.protocol.continuing.dialects import Counts
from sidecar.protocol.continuing.prefill import Prefill, ThinkingTags
from sidecar.protocol.continuing.question import Question
from sidecar.protocol.continuing.transcript import DIALECTS, Transcript
from sidecar.protocol.meter import Meter
from sidecar.protocol.routes import MODEL_ROUTES
from tests.support import continuing_models as models
from tests.support.wire import exchange

pytestmark = pytest.mark.xdist_group("continuing")

TAGS = ThinkingTags("<think>\n", "</think>", "\n\n")
ANSWERS = {
    "text": (models.QUANTIZED, "Count from one to twenty.", 16, Prefill()),
    "thinking": (models.THINKER, "Why is the sea salty?", 70, Prefill(tags=TAGS)),
    "call": (models.CALLER, "Weather in Paris?", 70, Prefill()),
}
CASES = [(path, kind) for path in DIALECTS for kind in ANSWERS if path != "/api/generate" or kind == "text"]
VOLATILE = re.compile(r"created|completed_at|.*_duration")


def body_for(path, kind):
    model, prompt, cap, _ = ANSWERS[kind]
    messages = [{"role": "user", "content": prompt}]
    tool = {"type": "function", "function": models.WEATHER}
    body, tool = {
        "/api/chat": ({"messages": messages, "options": {"num_predict": cap}}, tool),
        "/api/generate": ({"prompt": "1, 2, 3,", "raw": True, "options": {"num_predict": cap}}, tool),
        "/v1/chat/completions": (
            {"messages": messages, "max_tokens": cap, "stream_options": {"include_usage": True}},
            tool,
        ),
        "/v1/responses": ({"input": prompt, "max_output_tokens": cap}, {"type": "function", **models.WEATHER}),
        "/v1/messages": (
            {"messages": messages, "max_tokens": cap},
            {"name": "weather", "input_schema": models.WEATHER["parameters"]},
        ),
    }[path]
    return json.dumps(
        body | {"model": model, "stream": True, "temperature": 0, "tools": [tool] * (kind == "call")}
    ).encode()


def parsed(record):
    data = record.rpartition(b"\n")[2].removeprefix(b"data: ")
    return {"type": "[DONE]"} if data == b"[DONE]" else json.loads(data)


def events(stream, separator):
    """Without times, and with ids numbered as they appear, so that one which changes shows."""
    ids = {}

    def stable(value, name=""):
        if isinstance(value, dict):
            keys = (key for key in sorted(value) if not VOLATILE.match(key) and (name, key) != ("delta", "role"))
            return {key: stable(value[key], key) for key in keys}
        if isinstance(value, list):
            has_call = name == "output" and any(item["type"] == "function_call" for item in value)
            return [stable(item) for item in value if not has_call or item["type"] != "message"]  # as in 0.24
        return ids.setdefault(value, len(ids)) if name.endswith("id") and value else value

    return [(record.rpartition(b"\n")[0], stable(parsed(record))) for record in stream.split(separator)[:-1]]


def usage_of(stream, route):
    meter = Meter(route.api, streamed=True)
    meter.feed(stream)
    return meter.usage(True, 0, True)


def later(continuation, route, characters):
    """The same continuation from so many characters on, and the tokens that those were."""
    kept, tokens = [], 0
    for record in continuation.split(route.api.separator)[:-1]:
        text = DIALECTS[route.name].words_in(parsed(record)).text
        if text and characters:
            characters -= len(text)
            tokens += 1
        else:
            kept.append(record + route.api.separator)
    assert characters == 0
    count = re.compile(rb'(?<="%b":)\d+' % route.api.counts[0].output)
    return count.sub(lambda number: b"%d" % (int(number[0]) - tokens), b"".join(kept)), tokens


@pytest.mark.parametrize(("path", "kind"), CASES)
async def test_a_stream_that_is_cut_anywhere_is_joined_to_the_original(real, path, kind):
    route, body, dice = MODEL_ROUTES[path], body_for(path, kind), random.Random(0)
    _, _, cap, prefill = ANSWERS[kind]
    original = (await exchange(real.url, "POST", path, body)).body
    prompt_tokens = usage_of(original, route).prompt_tokens

    def cut_at(end):
        transcript, middle = Transcript(route, has_tools=kind == "call"), dice.randint(0, end)
        return b"".join(transcript.pass_on(original[:middle]) + transcript.pass_on(original[middle:end])), transcript

    assert cut_at(len(original))[0] == original
    cuts = {}  # by what the client has
    for end in range(len(original)):
        sent, transcript = cut_at(end)
        assert original.startswith(sent)
        if transcript.is_closed:
            assert (DIALECTS[path].call_mark or route.api.call) in sent
        elif sent:
            cuts[sent] = transcript
    assert len(cuts) >= 10

    def so_far(transcript):
        return prefill.of(transcript.said().words, is_still_thinking=not transcript.said().words.text)

    first = so_far(next(iter(cuts.values())))
    asked_again = Question(route, body).body(first, cap - 1, streams=True)
    continuation = (await exchange(real.url, "POST", path, asked_again)).body
    first_tokens = usage_of(continuation, route).prompt_tokens - prompt_tokens
    for sent, transcript in cuts.items():
        rest, tokens = later(continuation, route, len(so_far(transcript)) - len(first))
        is_thinking = prefill.tags and not transcript.said().words.text
        transcript.begin_again()
        transcript.join(Counts(prompt_tokens, first_tokens + tokens, cap), TAGS.closing if is_thinking else None)
        middle = dice.randint(0, len(rest))
        joined = sent + b"".join(transcript.pass_on(rest[:middle]) + transcript.pass_on(rest[middle:]))
        assert events(joined, route.api.separator) == events(original, route.api.separator)
