import json
import random
from itertools import pairwise

import pytest
from msgspec.structs import astuple

from sidecar.protocol.apis import EVENT_STREAM, LLAMA_COMPLETION, NDJSON, OPENAI, UNKNOWN_API
from sidecar.protocol.meter import Meter
from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation.answers import shape_of
from sidecar.simulation.engine import Job

PATHS = ["/api/chat", "/api/generate", "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
# What a model might write to pass for the end of its own answer.
DECOY = '"done":true "message_stop"\n\ndata: [DONE] "eval_count":1, "output_tokens":1, "completion_tokens":1,'


def answer(path, streamed, tokens, words=DECOY, usage=True):
    shape = shape_of(path)(path, {"stream_options": {"include_usage": usage}}, Job("a", "x" * 492, tokens))
    if not streamed:
        return json.dumps(shape.whole() | {"logprobs": [0.5] * tokens * 30}).encode()
    return shape.opening() + shape.piece(words) * tokens + shape.closing()


def read(path, streamed, content, cuts=()):
    meter = Meter(MODEL_ROUTES[path].api, streamed)
    for start, end in pairwise([0, *sorted(cuts), len(content)]):
        meter.feed(content[start:end])
    return meter.has_ended, meter.usage(True, 77, True)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("tokens", [3, 1000])
def test_counts_are_read_wherever_the_chunks_split(path, streamed, tokens):
    content, dice = answer(path, streamed, tokens), random.Random(tokens)
    whole = read(path, streamed, content)
    assert astuple(whole[1])[1:4] == (123, tokens, False)
    assert read(path, streamed, content, range(len(content)))[1] == whole[1]
    for _ in range(20):
        assert read(path, streamed, content, dice.sample(range(len(content)), 30))[1] == whole[1]


@pytest.mark.parametrize("path", PATHS)
def test_a_cut_stream_is_estimated_and_has_not_ended(path):
    content = answer(path, True, 1000)
    ended, report = read(path, True, content[: len(content) // 2], range(0, len(content) // 2, 1000))
    assert not ended
    assert report.estimated
    assert report.prompt_tokens == 77
    assert 480 <= report.output_tokens <= 540


def test_an_openai_stream_that_did_not_ask_for_usage_is_estimated():
    ended, report = read("/v1/chat/completions", True, answer("/v1/chat/completions", True, 1000, "hi", usage=False))
    assert ended
    assert astuple(report)[1:4] == (77, 1000, True)


def test_a_missing_prompt_count_is_no_crash():
    assert read("/api/chat", True, b'{"done":true,"eval_count":5}\n')[1].output_tokens == 5


@pytest.mark.parametrize("seed", range(40))
def test_mangled_answers_read_the_same_wherever_the_chunks_split(seed):
    dice = random.Random(seed)
    path, streamed = dice.choice(PATHS), dice.random() < 0.7
    content = bytearray(answer(path, streamed, dice.choice([1, 600])))
    for _ in range(dice.randint(1, 20)):
        at = len(content) - int(dice.expovariate(1 / 300)) % len(content)
        content[at : at + dice.randint(0, 3)] = dice.choice([b"", b"9" * 30, b'"', b"\xff", b" ", b"\n"])
    assert read(path, streamed, content, dice.sample(range(len(content)), 40)) == read(path, streamed, content)


def test_anthropics_cached_tokens_are_part_of_the_prompt():
    content = b'{"usage":{"input_tokens":200,"cache_read_input_tokens":9800,"output_tokens":5}}'
    assert read("/v1/messages", False, content)[1].prompt_tokens == 10_000


def counted(api, content, content_type="application/json", piece=1 << 20, whole=True):
    stream_api = api.streamed_as(content_type)
    meter = Meter(stream_api or api, stream_api is not None)
    for start in range(0, len(content), piece):
        meter.feed(content[start : start + piece])
    assert meter.usage(whole, 77, True) == meter.usage(whole, 77, True)
    return astuple(meter.usage(whole, 77, True))[1:4]


def events(*records):
    return b"".join(b"data: %b\n\n" % json.dumps(record).encode() for record in records)


TIMINGS = {"timings": {"cache_n": 9800, "prompt_n": 200, "predicted_n": 5}}
LLAMA_PIECE = {"content": "hi", "stop": False, "tokens_predicted": 1, "tokens_evaluated": 10_000}
LLAMA_RESULT = LLAMA_PIECE | {"stop": True, "tokens_predicted": 5, "tokens_cached": 10_004} | TIMINGS


def test_cached_tokens_that_only_the_opening_event_reports_are_counted():
    opening = {"type": "message_start", "message": {"usage": {"cache_read_input_tokens": 9800, "input_tokens": 200}}}
    content = events(opening, {"usage": {"output_tokens": 5}}, {"type": "message_stop"})
    assert counted(MODEL_ROUTES["/v1/messages"].api, content, EVENT_STREAM) == (10_000, 5, False)


def test_llama_servers_timings_stand_in_for_usage_that_was_not_asked_for():
    assert counted(OPENAI, events(TIMINGS) + b"data: [DONE]\n\n", EVENT_STREAM) == (10_000, 5, False)


@pytest.mark.parametrize(
    "report",
    [
        LLAMA_RESULT,
        TIMINGS,
        {"prompt_eval_count": 10_000, "prompt_eval_cached_count": 9800, "eval_count": 5},
        {"usage": {"prompt_tokens": 10_000, "completion_tokens": 5, "details": {"cached_tokens": 9800}}} | TIMINGS,
        {"usage": {"input_tokens": 10_000, "output_tokens": 5, "details": {"cached_tokens": 9800}}},
        {"usage": {"input_tokens": 200, "cache_read_input_tokens": 9800, "output_tokens": 5}},
    ],
)
def test_an_unknown_route_is_counted_in_any_shape_and_a_cached_token_once(report):
    line = json.dumps(report).encode() + b"\n"
    for content, content_type in ((line, "application/json"), (line, NDJSON), (events(report), EVENT_STREAM)):
        assert counted(UNKNOWN_API, content, content_type) == (10_000, 5, False)


@pytest.mark.parametrize("piece", [1, 61, 4096, 1 << 20])
def test_the_results_of_several_prompts_are_added_up(piece):
    expected = (6_000_000, 3000, False)
    assert counted(UNKNOWN_API, json.dumps([LLAMA_RESULT] * 600).encode(), piece=piece) == expected
    assert counted(UNKNOWN_API, events(LLAMA_PIECE | TIMINGS, LLAMA_RESULT) * 600, EVENT_STREAM, piece) == expected


def test_a_completion_of_llama_server_ends_only_with_a_result():
    meter = Meter(LLAMA_COMPLETION, streamed=True)
    for record, is_cut_short in ((LLAMA_PIECE, True), (LLAMA_RESULT, False), (LLAMA_PIECE, True)):
        meter.feed(events(record))
        assert meter.is_cut_short == is_cut_short


def test_an_unknown_stream_that_is_stopped_is_estimated_by_its_records():
    assert counted(UNKNOWN_API, events(LLAMA_PIECE) * 9, EVENT_STREAM, whole=False) == (77, 9, True)
    assert counted(UNKNOWN_API, b'{"text":"hi"}\n' * 9, NDJSON, whole=False) == (77, 9, True)


@pytest.mark.parametrize(("content_type", "record"), [(NDJSON, b"%b\n"), (EVENT_STREAM, b"data: %b\n\n")])
def test_an_unknown_stream_is_cut_short_only_by_its_own_error(content_type, record):
    meter = Meter(UNKNOWN_API.streamed_as(content_type), streamed=True)
    meter.feed(record % b'{"done":false}')
    assert not meter.is_cut_short
    meter.feed(record % b'{"error":"out of memory"}')
    assert meter.is_cut_short


def test_the_vectors_of_an_unknown_route_are_not_taken_for_text():
    assert counted(UNKNOWN_API, json.dumps([{"embedding": [[0.25] * 999]}]).encode()) == (77, 0, True)


ARGUMENTS = json.dumps(json.dumps({"text": "x" * 8400}))
CALLS = {
    "/v1/chat/completions": f'data: {{"choices":[{{"delta":{{"tool_calls":[{{"arguments":{ARGUMENTS}}}]}}}}]}}\n\n',
    "/v1/messages": f'event: content_block_delta\ndata: {{"delta":{{"partial_json":{ARGUMENTS}}}}}\n\n',
    "/v1/responses": f'event: response.function_call_arguments.delta\ndata: {{"delta":{ARGUMENTS}}}\n\n',
}


@pytest.mark.parametrize("path", CALLS)
def test_a_tool_call_is_sized_by_its_length_and_says_nothing_of_when_generation_began(path):
    shape = shape_of(path)(path, {}, Job("a", "x", 2000))
    call = shape.opening() + CALLS[path].encode()
    assert read(path, True, call)[1].output_tokens == pytest.approx(2000, rel=0.05)
    assert not read(path, True, call + shape.closing())[1].streamed
    assert read(path, True, answer(path, True, 20))[1].streamed
