import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.protocol.guards import Pins, rewrite
from sidecar.protocol.peek import peek
from sidecar.protocol.prefixes import split_prefix
from sidecar.protocol.routes import MODEL_ROUTES, UNKNOWN_RUN, Kind

CHAT, OPENAI = MODEL_ROUTES["/api/chat"], MODEL_ROUTES["/v1/chat/completions"]
PINS = Pins(num_ctx=4096, keep_alive=3600, max_tokens=100)
seeded = settings(derandomize=True, deadline=None, max_examples=500, database=None)


def as_go_reads(body):
    """Written apart from the sidecar's own reader: names fold, the last one wins, and options merge."""
    pairs, _ = json.JSONDecoder(object_pairs_hook=tuple).raw_decode(body.decode().lstrip())
    fields = {}
    for key, value in pairs:
        name = key.lower().replace("\u017f", "s")
        if name == "options" and isinstance(value, tuple):
            earlier = fields.get(name)
            fields[name] = (earlier if isinstance(earlier, dict) else {}) | dict(value)
        elif value is not None or name != "model":
            fields[name] = value
    return fields


def spelled(*names):
    ways = (str, str, str.upper, str.title, lambda name: name.replace("s", "\u017f").replace("k", "\u212a"))
    return st.builds(lambda name, way: way(name), st.sampled_from(names), st.sampled_from(ways))


numbers = st.none() | st.integers(-2, 200) | st.sampled_from([0.5, 99.9, 1e30, 10**30, 4096, "50", "0s", True])
options = st.dictionaries(spelled("num_ctx", "num_predict", "temperature"), numbers, max_size=3)
caps = ("max_tokens", "max_output_tokens", "max_completion_tokens", "n_predict")
members = st.lists(
    st.tuples(spelled("options"), options | st.none())
    | st.tuples(spelled("keep_alive", *caps), numbers)
    | st.tuples(spelled("model"), st.sampled_from(["a", "b", None]))
    | st.tuples(spelled("messages", "seed", "x"), st.sampled_from([[{"content": "é\ud800"}], 7, 1.50, 10**25])),
    max_size=7,
)


@seeded
@given(st.sampled_from([r for r in MODEL_ROUTES.values() if not r.multipart]), members, st.sampled_from(["", " x"]))
def test_no_spelling_gets_round_a_guard_and_the_rest_keeps_its_meaning(route, members, junk):
    pairs = (f"{json.dumps(name)} : {json.dumps(value)}" for name, value in [("model", "a"), *members])
    body = f" {{{', '.join(pairs)}}}{junk}".encode()
    rewritten = rewrite(route, body, PINS, None).body
    before, after = as_go_reads(body), as_go_reads(rewritten)

    assert peek(route, rewritten.replace(rb"\ud800", b"")).is_plain  # half a character is kept, as all text is
    assert json.loads(rewritten)["model"] == before["model"]
    assert rewrite(route, rewritten, PINS, None) == (rewritten, ())
    if route.native:
        assert after.pop("keep_alive") == 3600
        assert after["options"].pop("num_ctx") == 4096
        assert route.kind is Kind.EMBEDS or 1 <= after["options"].pop("num_predict") < 101
        assert after["options"].items() <= (before.get("options") or {}).items()
        assert (before.get("options") or {}).keys() - after.pop("options").keys() <= {"num_ctx", "num_predict"}
    elif route.cap:
        assert 1 <= after.pop(route.cap) < 101
        for other in ("max_completion_tokens", "n_predict"):
            cap = after.pop(other, None)
            assert cap is None or 1 <= cap < 101
    assert all(before[name] == after[name] for name in after)
    assert before.keys() - after.keys() <= {"options", "keep_alive", *caps}


def test_values_go_on_as_they_were_written():
    body = b'{"Model":"a","x":[1.50, "\\u00e9", 12345678901234567890123],"options":{"seed":1.0,"num_ctx":9}}'
    assert rewrite(CHAT, body, Pins(num_ctx=4096), None) == (
        b'{"model":"a","x":[1.50, "\\u00e9", 12345678901234567890123],"options":{"seed":1.0,"num_ctx":4096}}',
        ("num_ctx 9 -> 4096",),
    )


def test_a_cap_never_makes_an_answer_longer():
    body = b'{"model": "a"}'
    assert rewrite(CHAT, body, Pins(max_tokens=100), model_cap=20).body == body
    lower = rewrite(OPENAI, b'{"model":"a","max_completion_tokens":7}', Pins(max_tokens=100), None)
    assert json.loads(lower.body)["max_tokens"] == 7


def test_a_null_hides_no_cap_where_the_modelfiles_would_do():
    """On its Anthropic API, Ollama keeps the number."""
    body = b'{"model":"a","max_tokens":900,"max_tokens":null}'
    rewritten = rewrite(MODEL_ROUTES["/v1/messages"], body, Pins(max_tokens=100), model_cap=20)
    assert rewritten == (b'{"model":"a","max_tokens":null}', ())


def test_an_unknown_route_gets_a_guard_in_the_words_of_every_api():
    body = b'{"model":"a","prompt":"hi","N_PREDICT":900,"options":{"num_ctx":9}}'
    assert json.loads(rewrite(UNKNOWN_RUN, body, PINS, None).body) == {
        "model": "a",
        "prompt": "hi",
        "options": {"num_ctx": 4096, "num_predict": 100},
        "keep_alive": 3600,
        **dict.fromkeys(("n_predict", "max_tokens", "max_output_tokens"), 100),
    }


def test_no_text_of_the_clients_is_among_the_changes():
    changes = rewrite(CHAT, b'{"model":"a","keep_alive":"my secret"}', Pins(keep_alive=-1), None).changes
    assert changes == ("keep_alive other -> -1",)


@pytest.mark.parametrize(
    ("path", "said", "rest"),
    [
        ("/api/chat", (None, None, False), "/api/chat"),
        ("/k/a%2Bb/background/as/%E5%BC%A0/v1/messages", ("a+b", "张", True), "/v1/messages"),
        ("/as/background/api/chat", (None, "background", False), "/api/chat"),
        ("/as/k/background", (None, "k", True), "/"),
        ("/backgrounds/api/chat", (None, None, False), "/backgrounds/api/chat"),
        ("//k/key//background/api/chat", ("key", None, True), "/api/chat"),
    ],
)
def test_prefixes(path, said, rest):
    prefix, remainder = split_prefix(path)
    assert prefix[1:] == said
    assert remainder == rest
