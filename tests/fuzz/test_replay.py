"""Runs the fuzzers' checks without a fuzzer: on their seeds, and on an input for each fault that has been mended."""

import pytest

from sidecar.config.key_editor import with_keys
from sidecar.config.load import parse
from sidecar.protocol.apis import OLLAMA_CHAT, OPENAI
from sidecar.protocol.fields import Unacceptable, with_model
from sidecar.protocol.routes import MODEL_ROUTES
from tests.fuzz import body, config, joining, meter
from tests.fuzz.streams import shape

CHAT = MODEL_ROUTES["/api/chat"]


@pytest.mark.parametrize("harness", [body, config, joining, meter], ids=lambda harness: harness.__name__)
def test_the_seeds_pass(harness):
    seeds = list(harness.seeds())
    assert len(seeds) > 20
    for seed in seeds:
        harness.check(seed)


@pytest.mark.parametrize("api", [OLLAMA_CHAT, OPENAI])
def test_an_error_is_seen_though_the_meters_window_moves_within_it(api):
    error = api.error_record(500, {"message": "out of memory " * 20}, "id")
    meter.check_any_answer(api, True, [b"x" * (meter._WINDOW - 200) + api.separator, error])


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        ("/v1/messages", b'"index"', b'"x"'),
        ("/v1/responses", b'"item_id"', b'"x"'),
        ("/v1/responses", b'"sequence_number":0', b'"sequence_number":"0"'),
    ],
)
def test_a_stream_without_a_field_that_joining_needs_is_not_continued(path, old, new):
    assert joining.relayed(MODEL_ROUTES[path], 0, [[shape(path).piece("Hi")]])
    assert not joining.relayed(MODEL_ROUTES[path], 0, [[shape(path).piece("Hi").replace(old, new)]])


def test_a_count_that_overflows_is_a_garbled_record():
    closing = b'{"done":true,"eval_duration":0.5,"eval_count":%b}\n' % (b"9" * 400)
    assert len(joining.relayed(CHAT, 0, [[shape(CHAT.name).piece("Hi")], [closing]])) == 1


@pytest.mark.parametrize("odd", [b'"reasoning":1e999', b'"thinking":"\xff"', b'"options":true'])
def test_a_question_does_not_fail_once_it_is_found_fit(odd):
    joining.check_a_question(CHAT, 0, b'{"model":"a","messages":[{"role":"user"}],%b}' % odd)


@pytest.mark.parametrize(
    "file",
    [
        b"auth:\r  required: false\n  ",
        b"callers: {match: a?b}",
        b"auth:\n  keys:\n    - sha256: \2\n      name: >-\n        a\n...\n",
        b"callers: {match: a, models: [\n\1b\1c\1]}",
        b'callers:\n  match: "a\n    #\1b\1c\1\n    d"',
        b'{upstream: {url: "a/ #"}, auth: {required: \1true\1false\1}}',
        b'"\\x61uth": {"r\\x65quired": \1true\1false\1}',
    ],
)
def test_an_odd_layout_misleads_neither_the_key_editor_nor_the_reading_of_access(file):
    assert config.loaded(file.replace(b"\2", b"a" * 64).replace(b"\1false\1", b"").replace(b"\1", b""))
    config.check(file)


def test_a_key_is_added_to_a_file_with_a_tab():
    text = with_keys("queue: {slots:\t2}\t\n", "file", (config.NEW_KEY,))
    assert text.startswith("queue: {slots:\t2}\t\n")
    assert parse(text.encode()).auth.keys == (config.NEW_KEY,)


@pytest.mark.parametrize("first", [b'"options"', b'"\\u006fptions"'])
@pytest.mark.parametrize("second", [b'"options"', b'"option\\u0073"'])
def test_options_are_merged_however_their_name_is_escaped(first, second):
    request = b'{%b:{"num_predict":-1},%b:{"num_ctx":4096},"model":"a","keep_alive":3600}' % (first, second)
    body.check_json(CHAT, request, model_cap=20)


@pytest.mark.parametrize("path", ["/api/chat", "/v1/messages", "/api/show"])
@pytest.mark.parametrize("field", [b'"options":{"x":%b}', b'"max_tokens":%b', b'"name":%b'])
def test_a_body_is_read_or_refused_at_every_depth(path, field):
    (number,) = (number for number, route in enumerate(body.ROUTES) if route.name == path)
    for depth in range(32):
        body.check(bytes([number, 0]) + b'{"model":"a",%b}' % (field % (body.DEEP + bytes([depth]))))


def test_a_fallback_refuses_a_body_that_is_too_deep_for_it():
    with pytest.raises(Unacceptable, match="nested"):
        with_model(b'{"x":%b}' % body.nested(100_000), "b")


@pytest.mark.parametrize(
    "form",
    [
        b"$\xd2\x90\xd2\n",
        b"a; boundary*=1; boundary*0=2\n",
        b"a; boundary=B\n--B\r\nContent-Disposition: a; name=model; filename*=idna''%ff\r\n\r\na\r\n--B--",
    ],
)
def test_an_odd_header_of_a_form_is_no_crash(form):
    body.check_form(MODEL_ROUTES["/v1/audio/transcriptions"], form)
