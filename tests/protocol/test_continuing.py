import json
import random
from itertools import pairwise

import pytest

from sidecar.protocol.continuing.dialects import Counts
from sidecar.protocol.continuing.prefill import Prefill, Splitter, ThinkingTags, Words
from sidecar.protocol.continuing.question import Question, most_tokens
from sidecar.protocol.continuing.transcript import MOST_BYTES, Garbled, ThinkingWasCut, Transcript
from sidecar.protocol.routes import MODEL_ROUTES

CHAT = MODEL_ROUTES["/api/chat"]
USER = {"role": "user", "content": "Hello"}
SYSTEM = {"role": "system", "content": "Be brief"}


def question(path="/api/chat", **fields):
    return Question(MODEL_ROUTES[path], json.dumps({"model": "m", "messages": [USER]} | fields).encode())


def record(done=False, **message):
    whole = {"model": "m", "created_at": "now", "message": {"role": "assistant", "content": ""} | message, "done": done}
    return json.dumps(whole, separators=(",", ":")).encode() + b"\n"


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "json"},
        {"format": {"type": "object"}},
        {"options": {"seed": 0}},
        {"logprobs": True},
        {"messages": [USER, {"role": "assistant", "content": "Well"}]},
        {"messages": [USER | {"images": ["aGk="]}]},
        {"messages": []},
        {"messages": [SYSTEM]},
        {"messages": [USER, {"role": "assistant", "content": "Well"}, SYSTEM]},
        {"path": "/api/generate", "prompt": "Hello"},
        {"path": "/v1/chat/completions", "response_format": {"type": "json_object"}},
        {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
        {"path": "/v1/responses", "input": "Hello", "text": {"format": {"type": "json_schema", "schema": {}}}},
        {"path": "/v1/responses", "input": [USER, {"type": "reasoning"}]},
        {"path": "/v1/messages", "tools": [{"type": "web_search_20250305", "name": "web_search"}]},
    ],
    ids=str,
)
def test_what_is_never_continued(fields):
    assert not question(**fields).can_be_continued


@pytest.mark.parametrize(
    "fields",
    [
        {"format": "", "logprobs": False, "options": {"seed": None}},
        {"messages": [USER | {"images": [], "content": '{"type": "image"}'}]},
        {"path": "/api/generate", "prompt": "Hello", "raw": True},
        {
            "path": "/v1/responses",
            "input": [USER, {"type": "function_call_output"}],
            "text": {"format": {"type": "text"}},
        },
    ],
    ids=str,
)
def test_what_only_looks_like_that(fields):
    assert question(**fields).can_be_continued


def test_a_system_message_may_follow_the_question():
    asked = question(messages=[USER, SYSTEM, SYSTEM])
    assert asked.can_be_continued
    assert asked.ends_with_system
    assert not question(messages=[SYSTEM, USER]).ends_with_system


def test_a_cap_comes_from_the_request_and_else_from_the_modelfile():
    assert question().cap(6) == 6
    assert question(options={"num_predict": 9}).cap(6) == 9
    assert question(options={"num_predict": -1}).cap(6) is None


def test_a_continuation_keeps_every_other_field():
    body = question(options={"top_k": 3, "num_predict": 9}, think=False).body("So", 4, streams=True)
    assert json.loads(body) == {
        "model": "m",
        "messages": [USER, {"role": "assistant", "content": "So"}],
        "options": {"top_k": 3, "num_predict": 4},
        "think": False,
        "stream": True,
    }


def test_a_model_that_usually_thinks_and_showed_none_is_in_doubt():
    thinks = Prefill(tags=ThinkingTags("<think>\n", "</think>", "\n\n"))
    assert thinks.of(Words("Hm.\n", "Yes"), is_still_thinking=False) == "<think>\nHm.\n</think>\n\nYes"
    assert not thinks.fits(Words(text="Yes"))
    assert not Prefill().fits(Words(thinking="Hm"))


@pytest.mark.parametrize("seed", range(50))
def test_thinking_is_told_from_text_however_it_is_cut(seed):
    whole, splitter = "a < b </thin k\n</think>\n\n Yes </think> ", Splitter("</think>")
    ends = [0, *sorted(random.Random(seed).sample(range(len(whole)), 12)), len(whole)]
    pieces = [splitter.split(whole[start:end]) for start, end in pairwise(ends)]
    assert tuple(map("".join, zip(*pieces, strict=True))) == ("a < b </thin k\n", "Yes </think> ")


def test_a_call_inside_continued_thinking_never_reaches_the_client():
    transcript = Transcript(CHAT, has_tools=True)
    transcript.pass_on(record(thinking="I could"))
    transcript.said()
    transcript.join(Counts(10, 3, None), "</think>")
    with pytest.raises(ThinkingWasCut):
        transcript.pass_on(record(tool_calls=[{"function": {"name": "delete"}}]))
    assert transcript.was_thinking_cut
    assert transcript.said().words == Words("I could")


def test_the_text_that_is_kept_is_bounded():
    transcript, piece = Transcript(CHAT, has_tools=False), record(content="x" * 1000)
    assert all(transcript.pass_on(piece) == [piece] for _ in range(2 * MOST_BYTES // 1000))
    assert transcript.is_closed


@pytest.mark.parametrize("odd", [b"not JSON\n", b'{"done": false}\n'])
def test_a_stream_that_is_not_like_ollamas_is_soon_let_through(odd):
    transcript = Transcript(CHAT, has_tools=False)
    assert [chunk for _ in range(10) for chunk in transcript.pass_on(odd)] == [odd] * 10
    assert transcript.said() is None


def test_a_call_ends_it_even_if_the_request_named_no_tools():
    transcript = Transcript(CHAT, has_tools=False)
    transcript.pass_on(record(content="So") + record(tool_calls=[{"function": {"name": "delete"}}]))
    assert transcript.said() is None


@pytest.mark.parametrize(("text", "tokens"), [(b" 1 2 3 4" * 100, 800), (b" A B C D" * 100, 400), (b" the" * 100, 100)])
def test_the_guess_of_tokens_is_never_too_low_for_short_words(text, tokens):
    assert tokens <= most_tokens(text) <= 1.5 * tokens


def test_a_continuation_that_never_ends_its_record_is_not_kept_for_ever():
    transcript = Transcript(CHAT, has_tools=False)
    transcript.pass_on(record(content="so far"))
    assert transcript.said()
    transcript.join(Counts(10, 3, None), None)
    for _ in range(16):
        assert transcript.pass_on(bytes(1 << 20)) == []
    with pytest.raises(Garbled):
        transcript.pass_on(b"x")
