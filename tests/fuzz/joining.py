"""The joining of streams. The first byte chooses the API, the second the circumstances, and the third the check."""

import json
from itertools import product

from sidecar.protocol.continuing.dialects import Counts
from sidecar.protocol.continuing.question import Question
from sidecar.protocol.continuing.transcript import _UNREAD_BYTES, DIALECTS, Garbled, ThinkingWasCut, Transcript
from sidecar.protocol.fields import Unacceptable, json_fields
from sidecar.protocol.meter import Meter
from sidecar.protocol.routes import MODEL_ROUTES
from sidecar.simulation.answers import _event
from tests.fuzz.streams import CUT, LONG, STREAM_WORDS, chunks_of, names_in, shape

PAUSE = b"\3"  # between two attempts
TAG = "</think>"
ROUTES = [MODEL_ROUTES[path] for path in DIALECTS]


def check(data):
    if len(data) > 3:
        CHECKS[data[2] % len(CHECKS)](ROUTES[data[0] % len(ROUTES)], data[1], data[3:])


def check_any_stream(route, choice, data):
    """However it is cut, the client is sent the same. Only whether it can be continued may depend on the cuts."""
    attempts = [chunks_of(attempt, _UNREAD_BYTES) for attempt in data.split(PAUSE, 2)]
    cut = relayed(route, choice, attempts)
    uncut = relayed(route, choice, [[b"".join(chunks)] for chunks in attempts])
    assert all(one == other for one, other in zip(cut, uncut, strict=False))


def relayed(route, choice, attempts):
    """What the client has at each pause that the stream can go on from."""
    transcript = Transcript(route, has_tools=bool(choice & 1))
    sent, pauses = b"", []
    for chunks in attempts:
        try:
            sent += b"".join(ready for chunk in chunks for ready in transcript.pass_on(chunk))
        except (Garbled, ThinkingWasCut):
            assert pauses
            break
        assert pauses or sent + b"".join(transcript._held) == b"".join(chunks)
        said = transcript.said()
        if not said or not said.pieces:
            break
        assert sent.endswith(route.api.separator)
        pauses.append((sent, said))
        transcript.begin_again()
        transcript.join(Counts(123, 5, (None, 5, 6, 99)[choice >> 1 & 3]), None if said.words.text else TAG)
    return pauses


def check_a_models_words(route, choice, data):
    """An answer that is cut off at any byte, twice, reaches the client as one answer with every word once."""
    thoughts, _, text = data.rpartition(PAUSE)
    thinking = [piece.replace("<", "(") for piece in pieces_of(thoughts)]
    texts = ["So", *pieces_of(text)]
    whole = ("".join(thinking), "".join(texts))
    answer, transcript = shape(route.name, tokens=2), Transcript(route, has_tools=False)
    sent, output_tokens = b"", 2
    records = [*(thought(route.name, piece) for piece in thinking), *map(answer.piece, texts)]
    for share in (choice >> 4, choice & 15):
        stream = answer.opening() + b"".join(records)
        sent += b"".join(transcript.pass_on(stream[: len(stream) * share // 15]))
        said = transcript.said()
        assert said.words == words_in(sent)
        transcript.begin_again()
        if said.pieces:
            # Ollama labels all of a continuation as text.
            rest = whole[1][len(said.words.text) :]
            rest = rest if said.words.text else f"{whole[0][len(said.words.thinking) :]}{TAG}\n\n{rest}"
            size = max(3, len(rest) // 8)
            records = [answer.piece(rest[at : at + size]) for at in range(0, len(rest), size)]
            transcript.join(Counts(100, 5, None), None if said.words.text else TAG)
            output_tokens = 7
    sent += b"".join(transcript.pass_on(answer.opening() + b"".join(records) + answer.closing()) + transcript.close())
    assert words_in(sent) == whole
    meter = Meter(route.api, streamed=True)
    meter.feed(sent)
    assert not meter.is_cut_short
    assert meter.usage(True, 77, True).output_tokens == output_tokens


def pieces_of(data):
    return [piece.decode(errors="replace") for piece in data.split(CUT, 5) if piece]


def thought(path, words):
    """The simulated model does not think."""
    if path == "/v1/responses":
        return _event("response.reasoning_summary_text.delta", item_id="rs_1", delta=words, sequence_number=0)
    if path == "/v1/messages":
        return _event("content_block_delta", index=0, delta={"type": "thinking_delta", "thinking": words})
    name = b'"reasoning":' if path == "/v1/chat/completions" else b'"thinking":'
    return shape(path).piece(words).replace(b'"response":' if path == "/api/generate" else b'"content":', name, 1)


def words_in(stream):
    """As a client of any of the APIs reads them, written apart from the dialects."""
    thinking = text = ""
    for line in stream.split(b"\n"):
        if line.startswith((b"{", b"data: {")):
            match json.loads(line.removeprefix(b"data: ")):
                case {"type": "response.reasoning_summary_text.delta", "delta": words}:
                    thinking += words
                case {"type": "response.output_text.delta", "delta": words}:
                    text += words
                case (
                    {"choices": [{"delta": part}]}
                    | {"delta": part}
                    | {"done": _, "message": part}
                    | ({"done": _} as part)
                ):
                    thinking += part.get("thinking", "") + part.get("reasoning", "")
                    text += part.get("content", "") + part.get("response", "") + part.get("text", "")
    return thinking, text


def check_a_question(route, choice, body):
    """Once it is found fit to be continued nothing fails, and only its history, cap and streaming change."""
    try:
        question = Question(route, body)
        if not (question.can_be_continued and json_fields(body)[1]):
            return
    except (ValueError, RecursionError, Unacceptable):
        return
    assert question.may_think in (True, False)
    assert question.most_tokens > 0
    cap = question.cap(choice or None)
    assert cap is None or cap > 0
    before, after = (json.loads(each.decode(errors="replace")) for each in (body, question.body("So", 4, True)))
    history, continued = before.pop(route.prompt[-1]), after.pop(route.prompt[-1])
    if question.is_raw:
        assert continued == history + "So"
    else:
        earlier = [{"role": "user", "content": history}] if isinstance(history, str) else history
        assert continued == [*earlier, {"role": "assistant", "content": "So"}]
    capped = {route.cap: 4} if route.cap else {"options": (before.get("options") or {}) | {"num_predict": 4}}
    assert after == before | capped | {"stream": True}


CHECKS = [check_any_stream, check_a_models_words, check_a_question, check_any_stream]
CALL = {"type": "function_call", "name": "f"}
CALLS = {
    "/api/chat": b'{"message":{"content":"","tool_calls":[{"function":{"name":"f"}}]},"done":false}\n',
    "/v1/chat/completions": b'data: {"choices":[{"delta":{"content":"a","tool_calls":[{}]},"finish_reason":null}]}\n\n',
    "/v1/messages": _event("content_block_start", index=1, content_block={"type": "tool_use"})
    + _event("content_block_delta", index=1, delta={"type": "input_json_delta", "partial_json": "{}"})
    + _event("content_block_stop", index=1),
    "/v1/responses": _event("response.output_item.added", output_index=0, item=CALL)
    + _event("response.function_call_arguments.delta", output_index=0, delta="{}"),
}


def seeds():
    for number, route in enumerate(ROUTES):
        answer = shape(route.name)
        error = route.api.error_record(500, {"message": "out of memory"}, "id")
        endings = (answer.closing(), CALLS.get(route.name, b"") + answer.closing(), error)
        for first, ending in product((answer.piece("Hi"), thought(route.name, "Hm")), endings):
            yield bytes([number, 1, 0]) + answer.opening() + CUT + first + PAUSE + answer.piece(f"a{TAG} b") + ending
        yield bytes([number, 0, 0]) + answer.piece("Hi").replace(b"Hi", LONG) + CUT + answer.piece("Hi")
        yield bytes([number, 0x97, 1]) + CUT.join([b"Let", b" me", b" see" + PAUSE, "é\n".encode(), b'"done":true'])
        history = "Hello" if route.name == "/api/generate" else [{"role": "user", "content": "Hello"}]
        settings = {"raw": True, "think": False, "reasoning": {"effort": "low"}, "options": {"num_predict": 9}}
        body = {"model": "m", route.prompt[-1]: history, route.cap or "tools": 9} | settings
        yield bytes([number, 0, 2]) + json.dumps(body).encode()


WORDS = [*STREAM_WORDS, PAUSE, TAG.encode(), *names_in(seeds()), b'"seed"', b'"format"', b'"cached_tokens"']
