"""The meter. The first byte chooses the API and whether it streams, and the rest is the answer."""

import json
from random import Random

from sidecar.protocol import apis
from sidecar.protocol.meter import _WINDOW, Meter
from sidecar.protocol.routes import MODEL_ROUTES
from tests.fuzz.streams import CUT, LONG, STREAM_WORDS, chunks_of, names_in, shape
from tests.protocol.test_meter import CALLS, DECOY, LLAMA_PIECE, LLAMA_RESULT, PATHS, events

APIS = [api for api in vars(apis).values() if isinstance(api, apis.Api)]
KINDS = [(api, streamed) for api in APIS for streamed in (True, False)]


def check(data):
    if data:
        chunks = chunks_of(data[1:], _WINDOW)
        api, streamed = KINDS[data[0] % len(KINDS)]
        check_any_answer(api, streamed, chunks)
        answer = b"".join(chunks_of(data[1:], 300))
        moves_at = Random(data).randint(0, len(answer))  # the window, which the cuts alone seldom make it do in a name
        check_any_answer(api, streamed, [b"x" * _WINDOW + api.separator + answer[:moves_at], answer[moves_at:]])
        check_a_models_words(PATHS[data[0] % len(PATHS)], [chunk.decode(errors="replace") for chunk in chunks[:4]])


def check_any_answer(api, streamed, chunks):
    """It reads the same however it is cut, and whenever it is asked, as if its window held everything."""
    cut, asked, unbounded = Meter(api, streamed), Meter(api, streamed), Meter(api, streamed)
    for chunk in chunks:
        cut.feed(chunk)
        asked.feed(chunk)
        asked.usage(False, 77, True)
        assert len(cut._window) <= _WINDOW
    unbounded._window += b"".join(chunks)
    assert reading(cut, streamed) == reading(asked, streamed) == reading(unbounded, streamed)
    usage = cut.usage(True, 77, True)
    assert min(usage.prompt_tokens, usage.output_tokens) >= 0
    details = apis.error_details(b"".join(chunks))
    assert details is None or apis.error_details(api.error_body(502, details, "id"))["message"] == details["message"]


def reading(meter, streamed):
    of_stream = streamed and (meter.has_ended, meter.ends_with_error, meter.is_between_records)
    return of_stream, meter.awaits_record, meter.is_cut_short, meter.usage(True, 77, True), meter._guess_output()


def check_a_models_words(path, pieces):
    """They are never taken for a count, an error or the end."""
    answer, meter = shape(path, tokens=45), Meter(MODEL_ROUTES[path].api, streamed=True)
    meter.feed(answer.opening())
    for piece in pieces:
        meter.feed(answer.piece(piece))
        assert meter.awaits_record
        assert meter.is_cut_short
    meter.feed(answer.closing())
    usage = meter.usage(True, 77, True)
    assert (usage.prompt_tokens, usage.output_tokens, usage.estimated, meter.is_cut_short) == (123, 45, False, False)


def seeds():
    for number, (api, streamed) in enumerate(KINDS):
        kind = bytes([number])
        yield kind + DECOY.encode() + CUT + api.separator
        yield kind + api.error_record(500, {"message": "out of memory"}, "id").replace(b"out", LONG)
        if api.result_mark:
            yield kind + events(LLAMA_PIECE) + LONG + CUT + events(LLAMA_RESULT, LLAMA_RESULT)
        for path in (path for path in PATHS if MODEL_ROUTES[path].api == api or not api.is_known):
            answer = shape(path)
            call = CALLS.get(path, "").replace("x" * 8400, LONG.decode()).encode()
            stream = CUT.join([answer.opening(), answer.piece("Hi"), call, answer.closing()])
            yield kind + (stream if streamed else json.dumps(answer.whole()).encode())


WORDS = [*STREAM_WORDS, *names_in(seeds()), *{mark for api in APIS for mark in (api.call, *api.endings)}]
