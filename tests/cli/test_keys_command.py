import asyncio
import re

import pytest

from sidecar.config.key_editor import with_keys
from sidecar.config.load import ConfigError, load, parse
from sidecar.config.settings import Key
from tests.support.needs import ROOT
from tests.support.process import bearer, chat, command, key_entry

ALICE, BOB = key_entry("alice"), key_entry("bob")
FILES = {
    "default": (ROOT / "conf/default.yaml").read_text(),
    "braces": "# one\n{}  # two\n",
    "added to braces": "{} # one\nqueue: {slots: 1}\n",
    "no end of line": "queue: {slots: 1} # one",
    "flow": "{queue: {slots: 1}} # one\n",
    "json": '{\n  "auth": {"keys": [], "required": false}\n}\n',
    "empty section": "auth: # one\nqueue:\n  slots: 1\n",
    "section": "auth:\n    required: false # one\n# two\nqueue: {slots: 1}\n",
    "empty list": "auth:\n  keys:\n  # one\n  required: true\n",
    "flow list": f"auth: {{keys: [{ALICE}, {BOB},]}} # one\n",
    "flow list in lines": f"auth:\n  keys: [\n    {ALICE}, # one\n    {BOB} # two\n  ]\n",
    "unindented": f"auth:\n  keys:\n  - {ALICE} # one\n  # two\n  - {BOB}\n# three\n",
    "block": f"auth:\n  keys:\n  - name: al-ice # one\n    sha256: {'a' * 64}\n    models:\n     - a\n  # two\n",
    "twice": f"auth:\n  keys:\n    - {ALICE}\n# 张伟\nauth:\n  keys:\n    - {BOB}\n    - {ALICE}\n",
    "windows": f"\ufeffauth:\r\n  keys:\r\n    - {ALICE} # one\r\n",
}


@pytest.mark.parametrize("text", FILES.values(), ids=FILES)
def test_keys_come_and_go_and_every_comment_stays(text):
    comments = re.findall(r"#.*", text)
    new = [Key(name=name, sha256=digit * 64, models=("a*",)) for name, digit in (("no", "1"), ("张 伟", "2"))]
    keys = (*parse(text.encode()).auth.keys, *new)
    while True:
        text = with_keys(text, "file", keys)
        assert parse(text.encode()).auth.keys == keys
        assert re.findall(r"#.*", text) == comments
        if not keys:
            break
        keys = tuple(key for key in keys if key != keys[0])
    assert parse(with_keys(text, "file", (new[0],)).encode()).auth.keys == (new[0],)


@pytest.mark.parametrize("text", [f"<<: {{auth: {{keys: [{ALICE}]}}}}\n", f"auth: {{keys: {ALICE}}}\n"])
def test_what_cannot_be_edited_safely_is_refused(text):
    with pytest.raises(ConfigError, match="cannot be edited safely"):
        with_keys(text, "file", (Key(name="new", sha256="1" * 64),))


async def add(sidecar, *arguments):
    code, said, error = await command("keys", "add", *arguments, env=sidecar.env)
    assert code == 0, error
    return bearer(re.search(r"osk_\w+", said)[0])


async def test_keys_apply_at_once_and_revoking_the_last_leaves_the_server_closed(start):
    sidecar = await start("# ours\nqueue: {slots: 1}\n")
    sidecar.config.chmod(0o640)
    old = await add(sidecar, "alice", "--models", "qwen3:32b", "--priority", "background")
    assert [(await sidecar.post(headers=headers)).status for headers in (old, {})] == [200, 401]
    new = await add(sidecar, "alice")
    assert (await sidecar.post(chat(model="qwen3:8b"), headers=new)).status == 403
    assert (await command("keys", "list", env=sidecar.env))[1].count("background; only qwen3:32b") == 2
    assert "alice: background" in (await command("check", "--config", sidecar.config))[1]

    await command("keys", "revoke", "alice", "--keep-newest", env=sidecar.env)
    assert [(await sidecar.post(headers=headers)).status for headers in (old, new)] == [401, 200]
    await command("keys", "revoke", "alice", env=sidecar.env)
    assert [(await sidecar.post(headers=headers)).status for headers in (new, {})] == [401, 401]
    assert load(sidecar.config).auth.needs_key
    assert sidecar.config.stat().st_mode & 0o777 == 0o640
    assert (await command("keys", "revoke", "alice", env=sidecar.env))[0] == 1


async def test_keys_that_are_added_together_are_all_kept(tmp_path):
    (path := tmp_path / "config.yaml").write_text("{}")
    (link := tmp_path / "link.yaml").symlink_to(path)
    env = {"STATE_DIRECTORY": str(tmp_path)}
    await asyncio.gather(*(command("keys", "add", f"user{n}", "--config", link, env=env) for n in range(4)))
    assert len(load(path).auth.keys) == 4
    before = path.read_text()
    for bad in (("a\nb",), ("x", "--group", "absent"), ("x", "--weight", "0"), ("x", "--models", "a b")):
        assert (await command("keys", "add", *bad, "--config", link, env=env))[0] == 2
    assert path.read_text() == before


async def test_printed_advice_can_be_pasted_twice():
    alice, bob = ["\n".join((await command("keygen", name))[1].splitlines()[-3:]) for name in ("alice", "bob")]
    pins = ['guards: [{model: "a", numCtx: 4096}]', 'guards: [{model: "a", keepAlive: 1h}]']
    settings = parse("\n".join([alice, bob, "auth: {required: false}", *pins] * 2).encode())
    assert [key.name for key in settings.auth.by_digest.values()] == ["alice", "bob"]
    assert not settings.auth.required
    assert len(settings.guards) == 4


def test_advice_can_be_pasted_into_a_file_of_empty_braces():
    assert parse(b'# ours\n{}\nguards: [{model: "a", numCtx: 4096}]\n').guards[0].num_ctx == 4096


@pytest.mark.parametrize(("file", "takes_line"), [("braces", True), ("default", False), ("flow", False)])
async def test_the_first_key_offers_a_line_only_to_a_file_that_can_take_it(tmp_path, file, takes_line):
    (path := tmp_path / "config.yaml").write_text(FILES[file])
    said = (await command("keys", "add", "alice", "--config", path, env={"STATE_DIRECTORY": str(tmp_path)}))[1]
    assert ("\nauth: {required: false}\n" if takes_line else "set auth.required to false") in said


async def test_revoking_the_last_optional_key_gives_nobody_more_rights(start):
    sidecar = await start("auth: {required: false}\n")
    await add(sidecar, "alice")
    await command("keys", "revoke", "alice", env=sidecar.env)
    assert (await sidecar.post()).status == 200
    assert (await sidecar.http.delete("/api/delete", json={"model": "qwen3:32b"})).status == 403
    assert "older key" not in (await command("keys", "add", "nobody", env=sidecar.env))[1]
