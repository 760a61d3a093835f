"""The configuration. An input is a file, in which `\\1old\\1new\\1` marks an edit."""

import re
from dataclasses import replace
from random import Random

from sidecar.config.access_lines import has_same_access
from sidecar.config.key_editor import with_keys
from sidecar.config.load import ConfigError, all_settings, parse
from sidecar.config.rules import Rulebook, policy_for
from sidecar.config.settings import Key
from tests.config.test_access_lines import KEYED
from tests.config.test_load import CLEAN
from tests.support.needs import ROOT

EDIT = b"\1"
DIGESTS = {b"\2": b"a" * 64, b"\3": b"b" * 64}  # one byte each, so that a mutation seldom spoils one
NEW_KEY = Key(name="new one", sha256="c" * 64, models=("qwen3:*",))
FAULT = b"\nnonsense\n"


def check(data):
    for mark, digest in DIGESTS.items():
        data = data.replace(mark, digest)
    head, old, new, tail = [*data.split(EDIT, 3), b"", b"", b""][:4]
    original, edited = head + old + tail, head + new + tail
    if not (settings := loaded(original)):
        return
    assert all(limit.rate > 0 and limit.capacity >= 1 for limit in policy_for(settings).rate_limits)
    assert all(Rulebook(settings.rate_limiting).describe())
    check_key_editor(original, settings)
    ends = [word.end() for word in re.finditer(rb"\w+(?![\w:])", original)]
    longer_values = (original[:end] + b"1" + original[end:] for end in Random(data).sample(ends, min(4, len(ends))))
    for edit in {edited, *longer_values} - {original}:
        if (other := loaded(edit)) and access(other) != access(settings):
            assert not has_same_access(edit, original)
            assert not has_same_access(edit + FAULT, original)  # as it is used: on a file that is refused


def loaded(content):
    try:
        return parse(content, "file")
    except ConfigError as error:
        place = re.match(r"file(?:, line (\d+))?: ", str(error))
    assert int(place[1] or 1) <= len(content) + 1
    return None


def access(settings):
    return settings.server, settings.auth, settings.callers, settings.admin, settings.fallbacks


def check_key_editor(content, settings):
    """It refuses, or it yields a file in which only the keys have changed."""
    keys = settings.auth.keys
    for wanted in {(*keys, NEW_KEY), tuple(key for key in keys if key != keys[len(content) % len(keys)])} - {keys}:
        try:
            text = with_keys(content.decode(), "file", wanted)
        except (ConfigError, UnicodeDecodeError):
            continue
        assert parse(text.encode()) == replace(settings, auth=replace(settings.auth, keys=wanted))


FILES = [
    "{}",
    "{}\nqueue: {slots: \x012\x013\x01}",
    CLEAN,
    KEYED,
    KEYED.replace("\n", "\r\n"),
    KEYED.replace("[a, b]", "[a,\n  \x01b\x01c\x01]"),
    KEYED.replace("bob", "'\x01bob\x01eve\x01'  # a note"),
    "auth: {keys: [{name: a, sha256: \2}, {name: b, sha256: \3, models: [a, 'b*'], priority: background}]}",
    '{"auth": {"required": \x01true\x01false\x01, "keys": {"name": "a", "sha256": "\2"}}}',
    "auth:\n  keys:\n  - &a {name: a, sha256: \2}  # why\n  - <<: *a\n    sha256: \3\nauth:\n  keys: []\n",
    "---\nauth:\n  keys:\n    - sha256: \2\n      name: >-\n        a\n...\n",
    "auth:\n  keys:\nqueue: {maxWait: 1h30m, maxBytes: 2GB, leakRate: 10/min}\nprices: {a: {input: 0.5}}",
    "guards: [{model: &m \x01a\x01b\x01, keepAlive: 1h}]\ncallers:\n- match: night*\n  models: [*m]\nqueue: {slots: 2}",
    "queue:\n  slots: 2\ncallers:\n  - match: |\n      a\n      \x01b\x01c\x01\nupstream: {url: 'http://[::1]:80/v1'}",
    'upstream: {url: "a/b"}\ncallers: [{match: "a\n  \x01b\x01c\x01"}]\ncluster: {url: "valkey://a:1/0"}',
    "upstream:\n  url: a/\x01b\x01c\x01\nserver: {listen: 1, trustedProxies: [10.0.0.0/8]}\nadmin: {tokenEnv: A}",
]


def seeds():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    examples = [text for page in pages for text in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    for text in (*FILES, *examples):
        yield text.replace("a" * 64, "\2").replace("b" * 64, "\3").encode()
    yield CLEAN.encode("utf-16")


MARKS = "\1|\2|\3|- |: |? | #|&a |*a|<<: |~|!!null |!!str |! |\\x61|1e-9|1e15|\u0663|\ufeff"
BREAKS = '\n|\n  |\r|\t|\x85|\u2028|---\n|...\n|>\n|\\\n|\na|"a\n  #a"|" #"'
NAMES = sorted({name for setting in all_settings() for name in setting.split(".")})
WORDS = [word.encode() for word in (*MARKS.split("|"), *BREAKS.split("|"), *NAMES, *(f"{name}: " for name in NAMES))]
