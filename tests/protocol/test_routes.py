import pytest

from sidecar.protocol.hosts import parse_address
from sidecar.protocol.paths import loggable
from sidecar.protocol.routes import UNKNOWN_RUN, Kind, locate
from sidecar.protocol.text import digest


@pytest.mark.parametrize(
    ("method", "path", "kind"),
    [
        ("POST", "/api/chat", Kind.GENERATES),
        ("POST", "/api%2Fchat", Kind.GENERATES),
        ("POST", "/api/%63hat", Kind.GENERATES),
        ("POST", "/%u0063ompletion", Kind.GENERATES),
        ("POST", "/v1/images/edits", Kind.GENERATES),
        ("POST", "/v1/embeddings", Kind.EMBEDS),
        ("POST", "/reranking", Kind.EMBEDS),
        ("POST", "/tokenize", Kind.READS),
        ("GET", "/api/chat", Kind.READS),
        ("GET", "/v1/models/qwen3:32b", Kind.READS),
        ("GET", "/props", Kind.READS),
        ("GET", "/v1/health", Kind.OPEN),
        ("OPTIONS", "/api/delete", Kind.OPEN),
        ("POST", "/api/blobs/sha256:00", Kind.MANAGES),
        ("DELETE", "/v1/models/x", Kind.MANAGES),
        ("POST", "/models", Kind.MANAGES),
        ("POST", "/props", Kind.MANAGES),
        ("POST", "/api/%2563hat", Kind.MANAGES),
        ("POST", "/api/tags/../pull", Kind.MANAGES),
        ("POST", "/%u006dodels/unload", Kind.MANAGES),
        ("PUT", "/api/something-new", Kind.MANAGES),
    ],
)
def test_routes(method, path, kind):
    assert locate(method, path)[0].kind is kind


def test_a_question_that_would_make_a_router_load_a_model_is_not_taken_for_reading():
    assert locate("GET", "/props", has_query=True)[0].kind is Kind.MANAGES


@pytest.mark.parametrize(
    ("sent", "name", "passed_on"),
    [
        ("//api//chat//", "/api/chat", "/api/chat"),
        ("/v1/../api/./chat", "/api/chat", "/api/chat"),
        ("/../api%2Fchat/", "/api/chat", "/api%2Fchat"),
        ("/v1/models/", "/v1/models", "/v1/models"),
        ("/v1/models/a/", "/v1/models/*", "/v1/models/a"),
        ("/chat/completions", "/v1/chat/completions", "/chat/completions"),
        ("//", "/", "/"),
        ("//folder/", "(unknown)", "/folder/"),
    ],
)
def test_a_path_is_passed_on_as_it_was_classed(sent, name, passed_on):
    route, path = locate("GET", sent)
    assert (route.name, path) == (name, passed_on)


@pytest.mark.parametrize("path", ["/v1/responses/compact", "/v1/systemone", "/api/something-new", "//v2/score/"])
def test_a_post_to_an_unknown_path_may_run_a_model(path):
    assert locate("POST", path)[0] is UNKNOWN_RUN


@pytest.mark.parametrize(
    "path",
    [
        *("/slots/0", "/lora-adapters", "/tools", "/cors-proxy", "/api/v1/models/download", "/v1/load_lora_adapter"),
        *("/sleep", "/reset_prefix_cache", "/API/PULL", "/%73lots/0", "/%u0073lots/0", "/%2573lots/0", "/x/%2e%2e/y"),
        *("/upstream/other/completion", "/v1beta/models/other:generateContent", "/api/chat;x", "/a%0Ab"),
    ],
)
def test_no_prompt_opens_a_path_that_may_manage_or_choose_a_model(path):
    route, _ = locate("POST", path)
    assert (route.is_known, route.kind) == (False, Kind.MANAGES)


@pytest.mark.parametrize(
    ("path", "shown"),
    [
        ("/v1/v1/chat/completions?key=secret", "/v1/v1/chat/completions"),
        ("/secret/api/chat/", "/*/api/chat/"),
        ("/v1/K/revoked/api/chat", "/v1/K/*/api/chat"),
        (f"/osk_{'0123456789abcdef' * 3}/api", "/*/api"),
        ("/key=secret/%73ecret", "/*/*"),
        ("/a\x1b[2J/b\n/\udcff", "/*/*/*"),
        ("/a" * 9000, "/a" * 8 + "/..."),
    ],
)
def test_the_log_shows_only_the_plain_words_of_a_path(path, shown):
    assert loggable(path, {digest("secret")}) == shown


@pytest.mark.parametrize(
    ("address", "spellings"),
    [
        ("10.0.0.7", ["10.0.0.7", "10.0.0.7:4711", "::ffff:10.0.0.7", "[::FFFF:a00:7]:80"]),
        ("2001:db8::7", ["2001:DB8:0::7", "[2001:db8::7]", "[2001:db8::7]:4711", "2001:db8::7%eth0"]),
        ("None", ["", "unknown", "_hidden", "[", "gpu.lan:80"]),
    ],
)
def test_addresses(address, spellings):
    assert {str(parse_address(text)) for text in spellings} == {address}
