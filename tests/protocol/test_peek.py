import base64
import json
import random

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.protocol import hosts
from sidecar.protocol.fields import Unacceptable, json_fields, with_model
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import peek
from sidecar.protocol.routes import MODEL_ROUTES

CHAT, GENERATE, OPENAI = (MODEL_ROUTES[path] for path in ("/api/chat", "/api/generate", "/v1/chat/completions"))
seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


def ask(route=CHAT, **body):
    return peek(route, json.dumps({"model": "a", **body}).encode())


@pytest.mark.parametrize(
    ("text", "name", "cloud"),
    [
        *((text, "qwen3:32b", False) for text in (" QWEN3:32B\n", "library/qwen3:32b", "qwen3:32b:LOCAL")),
        ("https://Registry.Ollama.AI/library/qwen3:32b", "qwen3:32b", False),
        ("qwen3", "qwen3:latest", False),
        ("qwen3:local", "qwen3:latest", False),
        ("hf.co/Org/Model:Q4", "hf.co/org/model:q4", False),
        ("host:5000/me/model", "host:5000/me/model:latest", False),
        ("foo-cloud", "foo-cloud:latest", False),
        ("gpt-oss:120b-cloud", "gpt-oss:120b-cloud", True),
        ("glm:cloud", "glm:latest", True),
        ("host:1/me/model-cloud", "host:1/me/model-cloud:latest", False),
        ("a whole prompt\nby mistake", "", False),
    ],
)
def test_model_names(text, name, cloud):
    assert parse_model(text) == (name, cloud)


@pytest.mark.parametrize(
    "body",
    [
        b'{"MODEL":"a"}',
        b'{"mod\\u0065l":"a"}',
        b'{"model":"b","Model":"c","model":"a"}',
        b'{"model":"b","model":"a"}',
        b'{"model":"a","model":null}',
        b'{"x":{"model":"b"},"model":"a","y":{"model":"c"}}',
        b' \r\n{"model":"a"} {"model":"b"} junk',
        b'{"model":"a","prompt":"\xff\xfe"}',
        b'{"\xff":1,"model":"a"}',
        b'{"model":"a","prompt":"\\ud800"}',
        b'{"model":"a","x":1e999,"y":%b}!' % (b"1" * 5000),
        b'{"model":"a","x":%b%b}' % (b"[" * 500, b"]" * 500),
    ],
)
def test_whatever_ollama_would_run_is_recognised(body):
    assert peek(CHAT, body).model == "a:latest"


def test_options_are_read_from_an_odd_body_too():
    odd = peek(CHAT, '{"model":"a","ſtream":false,"OPTIONS":{"num_ctx":4096.7,"Num_Batch":1,"num_gpu":-1}}'.encode())  # noqa: RUF001
    assert not odd.streams
    assert odd.options == (("num_ctx", 4096),)


@pytest.mark.parametrize(
    ("route", "body", "streams", "cap"),
    [
        (CHAT, {}, True, None),
        (CHAT, {"stream": None, "options": {"num_predict": 0}}, True, None),
        (CHAT, {"stream": False, "options": {"num_predict": 7}}, False, 7),
        (OPENAI, {"max_tokens": 9}, False, 9),
        (OPENAI, {"stream": True, "max_completion_tokens": 9}, True, None),
        (MODEL_ROUTES["/api/embed"], {"stream": True}, False, 0),
    ],
)
def test_streams_and_caps(route, body, streams, cap):
    found = ask(route, messages=[{}], **body)
    assert found.streams == streams
    assert found.work.max_tokens == cap


@pytest.mark.parametrize(
    ("body", "unloads"),
    [
        (b'{"model":"a","keep_alive":0}', True),
        (b'{"model":"a","prompt":"","keep_alive":"0s"}', True),
        (b'{"model":"a"}', False),
        (b'{"model":"a","prompt":"hi","keep_alive":0}', False),
        (b'{"model":"a","prompt":"hi","prompt":null,"keep_alive":0}', False),
        (b'{"model":"a","prompt":"","PROMPT":"hi","keep_alive":0}', False),
    ],
)
def test_only_a_real_unload_is_one(body, unloads):
    assert peek(GENERATE, body).only_unloads == unloads


def test_a_key_that_only_python_would_fold_is_another_key():
    assert not peek(CHAT, '{"model":"a","messages":[{}],"meßages":[]}'.encode()).only_loads


def test_only_an_unambiguous_body_is_taken_for_cloud():
    assert peek(OPENAI, b'{"model":"a:cloud"}').is_cloud
    assert not peek(OPENAI, b'{"MODEL":"b","model":"a:cloud"} junk').is_cloud


def test_compression_counts_only_where_ollama_honours_it():
    plain = b'{"model":"a"}'
    assert peek(OPENAI, zstandard.compress(plain), encoding="zstd").model == "a:latest"
    assert peek(OPENAI, plain, encoding="gzip").model == peek(CHAT, plain, encoding="zstd").model == "a:latest"
    with pytest.raises(Unacceptable, match="decompressed"):
        peek(OPENAI, zstandard.compress(b" " * (21 << 20)), encoding="zstd")


def test_nesting_past_the_limit_is_refused():
    with pytest.raises(Unacceptable, match="nested"):
        peek(CHAT, b'{"model":"a","x":%b}' % (b"[" * 200_000 + b"]" * 200_000))


def test_a_form_names_its_model_unless_the_query_does():
    part = b'--B\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    form = (
        part % (b"file", b'; filename="f"', b"\0" * 9000) + part % (b"model", b"", b"A") + part % (b"model", b"", b"b")
    )
    audio, kind = MODEL_ROUTES["/v1/audio/transcriptions"], 'multipart/form-data; boundary="B"'
    assert peek(audio, form + b"--B--\r\n", kind).model == "a:latest"
    assert peek(audio, form + b"--B--\r\n", kind, query_model="c").model == "c:latest"


def test_every_model_that_a_server_might_find_in_a_form_is_named():
    def named(*parts, kind="multipart/form-data; boundary=B", query_model=None):
        form = b"".join(b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % part for part in parts)
        found = peek(MODEL_ROUTES["/v1/audio/transcriptions"], form + b"--B--\r\n", kind, query_model=query_model)
        return {name.removesuffix(":latest") for name in found.named_models}

    first = (b"B", b'name="model"', b"a")
    assert named((b"B", b'name="file"; filename="model.wav"', b"the model\r\n\r\nb"), first) == {"a"}
    assert named(first, (b"B", b"name =  model", b"b")) == {"a", "b"}
    assert named(first, (b"other", b'name="model"', b"b")) == {"a", "b", ""}
    assert named(first, query_model="b") == {"a", "b"}
    assert named(first, kind="application/json; boundary=B") == {"a", ""}


def test_llama_servers_own_cap_is_the_one_that_is_expected():
    assert ask(MODEL_ROUTES["/completion"], prompt="hi", max_tokens=3, n_predict=6).work.max_tokens == 6


def test_pictures_are_not_priced_as_text():
    picture = base64.b64encode(random.Random(0).randbytes(3 << 20)).decode()
    assert ask(messages=[{"content": "what is this?", "images": [picture]}]).work.prompt_bytes < 9000
    for padding in range(4080, 4100):  # wherever the picture begins, it is not cut in the middle of an escape
        assert peek(CHAT, b'{"x":"%b\\u00e9%b","model":"a"}' % (b" " * padding, picture[:30_000].encode())).is_plain
    assert ask(messages=[{"content": "a long text " * 100_000}]).work.prompt_bytes > 1_200_000


def test_a_longer_conversation_shares_the_checksums_of_its_beginning():
    first = [{"content": "x" * 5000}]
    short, long, other = (
        ask(messages=m).work.prefix_checksums for m in (first, [*first, {"content": "y" * 5000}], ["z" * 5000])
    )
    assert long[: len(short)] == short
    assert not set(short) & set(other)


def test_a_fallback_changes_nothing_but_the_model():
    assert with_model(b'{"model":"a","x":[1.50, "\\u00e9"]}', "b") == b'{"model":"b","x":[1.50, "\\u00e9"]}'


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        *((host, True) for host in ("localhost:1", "A.LOCAL", "10.1.2.3:80", "[::1]:1", "0.0.0.0", "", "x.team.test")),
        *((host, False) for host in ("gpu.lan", "localhost.", "8.8.8.8", "100.64.0.1", "localhost.evil.test")),
    ],
)
def test_the_host_rule(host, allowed):
    assert hosts.is_allowed(host, ("*.team.test",)) == allowed


names = st.sampled_from(
    ["model", "prompt", "messages", "options", "stream", "keep_alive", "num_ctx", "num_predict", "max_tokens"]
)
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["a", "a:cloud", "0"])
documents = st.dictionaries(
    names, st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6)
)


@seeded
@given(
    st.sampled_from(list(MODEL_ROUTES.values())), documents, st.binary(max_size=3), st.integers(0, 99), st.booleans()
)
def test_no_body_crashes_the_peek(route, document, noise, place, as_zstd):
    body = json.dumps(document).encode()
    found = peek(route, body[:place] + noise + body[place:], "multipart/form-data; boundary=", "zstd" * as_zstd)
    assert found.model == parse_model(found.model).name
    assert found.work.max_tokens is None or 0 <= found.work.max_tokens <= 1 << 20


@seeded
@given(documents)
def test_the_quick_and_the_lenient_reading_agree(document):
    body = json.dumps(document).encode()
    assert not json_fields(body + b"junk")[1]
    quick, lenient = peek(CHAT, body), peek(CHAT, body + b"junk")
    assert quick.model == lenient.model
    assert quick.streams == lenient.streams
    assert quick.options == lenient.options
    assert quick.unloads == lenient.unloads
