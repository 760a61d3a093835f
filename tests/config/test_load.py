import re
from pathlib import Path

import pytest

from sidecar.config import values
from sidecar.config.load import ConfigError, all_settings, load, parse
from sidecar.config.rules import Rulebook
from sidecar.config.settings import Settings
from tests.support.needs import ROOT

CLEAN = """\
server:
  listen: 127.0.0.1:8080
rateLimiting:
  models:
    - name: "qwen3:32b"
      rate: 0.3
      burst: 2
queue:
  maxWait: 90
"""


def settings(text):
    return parse(text.encode())


def in_force(config, model="m:latest", path="/api/chat", group=None):
    limits = Rulebook(config.rate_limiting).limits_for(group, model, path)
    return [(limit.rule, getattr(limit, "rate", None), limit.capacity, key) for limit, key in limits]


def test_the_default_file_shows_the_defaults():
    assert load(ROOT / "conf/default.yaml") == Settings()
    assert in_force(Settings()) == [("global", 100, 1000, "caller")]


def test_the_file_for_qwen3():
    config = load(ROOT / "conf/qwen3-32b.yaml")
    assert in_force(config) == [("global", 0.5, 3, "ip")]
    assert in_force(config, "qwen3:32b") == [("model:qwen3:32b", 0.3, 2, "user_id")]
    assert in_force(config, "nomic-embed-text:latest", "/api/embed") == [("route:/api/embed", 100, 1000, "caller")]


def test_each_limit_comes_from_the_most_specific_rule_that_sets_it():
    config = settings("""
      rateLimiting:
        global: {requestsPerDay: 9, tokensPerDay: 8}
        routes: [{path: /api/chat, rate: 2, tokensPerMinute: 60}]
        models: [{name: M, rate: 0.5, key: ip}]
        groups: [{name: g, tokensPerDay: 7}]
    """)
    assert in_force(config, group="g") == [
        ("model:m:latest", 0.5, 1, "ip"),
        ("global", None, 9, "caller"),
        ("group:g", None, 7, "caller"),
        ("route:/api/chat", 1, 60, "caller"),
    ]
    assert in_force(settings("rateLimiting: {enabled: no, global: {rate: 1}}")) == []


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("0.3", '"0.3"').replace(": 2", ": '2'").encode(),
        CLEAN.replace("0.3", "3e-1").replace(": 2", ": 2.0").encode(),
        CLEAN.replace("127.0.0.1:8080", "8080").encode(),
        CLEAN.replace("127.0.0.1:8080", "http://127.0.0.1:8080/").encode(),
        CLEAN.replace('"qwen3:32b"', "library/QWEN3:32B").encode(),
        CLEAN.replace("90", "1m 30s").encode(),
        CLEAN.replace("rate: 0.3", "<<: {rate: 0.3, burst: 9}").encode(),
        f"---\n{CLEAN}auth:\n  keys:\n# the end".encode(),
    ],
)
def test_a_file_as_people_save_it_is_the_same_as_a_clean_one(content):
    assert parse(content) == settings(CLEAN)


@pytest.mark.parametrize(
    ("text", "listen", "url"),
    [
        ("0.0.0.0", "0.0.0.0:11434", "http://127.0.0.1:11434"),
        (":1234", ":1234", "http://127.0.0.1:1234"),
        ("gpu.lan", "gpu.lan:11434", "http://gpu.lan:11434"),
        ("::1", "[::1]:11434", "http://[::1]:11434"),
        ("[::]:80", "[::]:80", "http://[::1]:80"),
        ("https://gpu.lan/v1/", "gpu.lan:443", "https://gpu.lan:443/v1"),
        (' "http://gpu.lan" ', "gpu.lan:80", "http://gpu.lan:80"),
    ],
)
def test_addresses_are_written_as_for_ollama_host(text, listen, url):
    assert str(values.address(text)) == listen
    assert values.url(text) == url


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("burst", "brust", 7, "unknown setting 'brust'; did you mean burst?"),
        ("maxWait", "max_wait", 9, "did you mean maxWait?"),
        ("  maxWait", "maxWait", 9, "it belongs at queue.maxWait"),
        ("burst: 2", "rate: 2", 7, "rate is already set on line 6"),
        (
            "0.3",
            "0,3",
            6,
            "rateLimiting.models[0].rate: expected a rate above zero, such as 10/min, or 0.5 for so many a second, "
            "written with a decimal",
        ),
        ("0.3", "-1", 6, "expected a rate above zero"),
        ("0.3", ".nan", 6, "expected a rate above zero"),
        ("burst: 2", "burst: 2.5", 7, "a whole number"),
        ("      rate: 0.3\n", "", 6, "a burst needs a rate"),
        ("90", "1:30", 9, "a duration such as 90s"),
        ("maxWait: 90", "maxWait:90", 9, "a space after the colon"),
        ("  maxWait", "\tmaxWait", 9, "spaces, not tabs"),
        ("8080", "99999", 2, "server.listen: expected an address"),
        ('"qwen3:32b"', "“qwen3:32b”", 5, "a model's name"),
        ('name: "qwen3:32b"\n      ', "", 5, "has no name"),
        ("queue:", "    - {name: QWEN3:32b}\nqueue:", 8, "the same as in rateLimiting.models[0]"),
        ("queue:", "  routes: [{path: /api/tags}]\nqueue:", 8, "a route that runs a model"),
        ("queue:", f"auth: {{keys: [{{name: a, sha256: {'0' * 64}, group: g}}]}}\nqueue:", 8, "no group is named g"),
        ("queue:", "fallbacks: [{model: a, to: A}]\nqueue:", 8, "name another model"),
        (CLEAN, "&a {queue: *a}", 1, "unknown setting"),
        (CLEAN, "queue: &q {<<: {<<: *q}}", 1, "merged into itself"),
        (CLEAN, "queue: &q {<<: *q}", 1, "merged into itself"),
        pytest.param(CLEAN, "queue: " + "[" * 500, 1, "nested too deeply", id="brackets"),
        pytest.param("90", "9" * 310, 9, "a duration such as 90s", id="endless duration"),
        pytest.param("maxWait: 90", "maxBytes: " + "9" * 310, 9, "a size such as 64MB", id="endless size"),
    ],
)
def test_a_fault_names_its_line_the_setting_and_the_mend(old, new, line, words):
    with pytest.raises(ConfigError, match=f"line {line}: .*{re.escape(words)}"):
        settings(CLEAN.replace(old, new))


@pytest.mark.parametrize(
    "content", [b"", b"# only a comment\n", b"\xff\x00\xfe", b"- a list\n- of words", b"a: 1\n---\nb: 2"]
)
def test_what_is_not_a_configuration_is_an_error(content):
    with pytest.raises(ConfigError):
        parse(content)


@pytest.mark.parametrize(
    "text",
    [
        "auth: {keys: [{name: a, sha256: osk_SECRET}]}",
        "auth: {keys: [osk_SECRET]}",
        "upstream: {apiKeyEnv: sk-SECRET}",
        "upstream: {url: 'http://me:SECRET@host'}",
        "cluster: {url: 'valkey://:SECRET@host'}",
    ],
)
def test_an_error_does_not_repeat_a_secret(text):
    with pytest.raises(ConfigError) as error:
        settings(text)
    assert "SECRET" not in str(error.value)


def test_every_setting_is_documented():
    sections = dict(
        re.findall(r"^## `(\w+)`\n(.*?)(?=^## |\Z)", (ROOT / "docs/configuration.md").read_text(), re.S | re.M)
    )
    paths = [setting.split(".") for setting in all_settings()]
    assert len(paths) > 60
    assert [".".join(path) for path in paths if f"`{path[-1]}`" not in sections[path[0]]] == []


def test_merges_of_merges_take_no_more_time_than_room():
    merged = "&m0 {slots: 3}"
    for level in range(1, 25):  # 4 ** 24 merges, if each were followed
        merged = f"&m{level} {{<<: {merged}" + f", <<: *m{level - 1}" * 3 + "}"
    assert settings(f"queue: {merged}").queue.slots == 3


def test_a_file_with_no_end_is_refused():
    with pytest.raises(ConfigError, match="larger than 8 MB"):
        load(Path("/dev/zero"))
