import pytest

from sidecar.config import access_lines
from sidecar.config.access_lines import has_same_access
from sidecar.config.load import schema
from sidecar.config.settings import Settings
from tests.support.needs import ROOT

OPEN = "rateLimiting:\n  models:\n    - {name: a, rate: 1}  # for each of the callers\nqueue:\n  capacity: 7\n"
ALICE = f"    - name: alice\n      sha256: {'a' * 64}\n"
BOB = f"    - name: bob\n      sha256: {'b' * 64}\n"
KEYED = f"server:\n  allowedHosts: [a, b]\nauth:\n  keys:\n{ALICE}{BOB}{OPEN}"


@pytest.mark.parametrize("original", [OPEN, KEYED, (ROOT / "conf/default.yaml").read_text()], ids=lambda text: text[:6])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("capacity:", "capacty:"),
        lambda text: text.replace("  capacity:", "\tcapacity"),
        lambda text: text.replace("queue:", "# A note on auth.\n\nqeue:"),
        lambda text: text.replace("models:", "models: [", 1),
        lambda text: text + "this is: [not YAML",
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + "nonsense",
    ],
)
def test_a_fault_elsewhere_leaves_access_the_same(original, edit):
    assert edit(original) != original
    assert has_same_access(edit(original).encode(), original.encode())


@pytest.mark.parametrize(
    ("original", "edited"),
    [
        (KEYED, KEYED.replace(BOB, "")),
        (KEYED, KEYED.replace(BOB, BOB.replace("    ", "  # "))),
        (KEYED, KEYED.replace(BOB, BOB + "      modles: [a]\n")),
        (KEYED, KEYED.replace(BOB, BOB + "models: [a]\n")),
        (KEYED, KEYED.replace("[a, b]", "[a")),
        (KEYED, KEYED[:30]),
        (KEYED, OPEN),
        (OPEN, f"{OPEN}auth:\n\tkeys:\n{ALICE}"),
        (OPEN, f"{OPEN}auht:\n  kyes:\n{ALICE}"),
        (OPEN, f"{OPEN}  auth:\n"),
        (OPEN, f"{OPEN}{ALICE}"),
        (OPEN, f'{OPEN}"Auth"\n'),
        (OPEN, f"{OPEN}calers: [{{match: bob}}]"),
        (OPEN, f"{OPEN}sever: {{listen: 1}}"),
        (OPEN, ""),
        ("{queue: {}, auth: {required: false}}", "{queue: {}, auth: {required: true}"),
        ("admin: {publicMetrics: true}", "admin: {publicMetrics: flase}"),
        ("fallbacks: [{model: a, to: b}]\n" + OPEN, OPEN),
        ("guards: [{model: &m a}]\ncallers: [{models: *m}]", "guards: [{model: &m b]\ncallers: [{models: *m}]"),
    ],
    ids=lambda text: str(len(text)),
)
def test_an_edit_that_may_narrow_access_is_seen(original, edited):
    assert not has_same_access(edited.encode(), original.encode())


def test_every_section_is_known_to_concern_access_or_not():
    sections = {name.lower() for name in schema(Settings)}
    assert sections == {*access_lines._ACCESS_SECTIONS, *access_lines._OTHER_SECTIONS}


def test_a_file_in_another_encoding_is_not_trusted():
    assert not has_same_access(f"auth:\n  keys:\n{ALICE}".encode("utf-16"), OPEN.encode())


def test_a_quote_that_swallows_a_section_is_seen():
    original = 'upstream:\n  url: a/b\nauth: {required: false}\n#"\n'
    assert not has_same_access(original.replace("a/b", '"a/b').encode(), original.encode())
