"""Adds and removes keys in the configuration's text, and leaves every other character as it was."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from textwrap import indent

import yaml
from yaml import CollectionNode, MappingNode, Node, ScalarNode, SequenceNode

from sidecar.config.load import ConfigError, parse, without_empty_braces
from sidecar.config.settings import Key, spelled
from sidecar.core.request import Priority

_Member = tuple[Node, Node]  # a setting's name and value


def entry_for(key: Key) -> str:
    """On one line."""
    bare = Key(name=key.name, sha256=key.sha256)
    own = {name: value for name, value in vars(key).items() if value != getattr(bare, name)}
    values = {"name": key.name, "sha256": key.sha256} | own
    return "{" + ", ".join(f"{spelled(name)}: {_written(value)}" for name, value in values.items()) + "}"


def with_keys(text: str, source: str, keys: tuple[Key, ...]) -> str:
    """`keys` are some of the text's own, followed by new ones. The result is read back before it is trusted."""
    before = parse(text.encode(), source)
    with suppress(ConfigError, yaml.YAMLError, ValueError):  # an odd layout may spoil any step
        text = _edited(text, before.auth.keys, keys)
        if parse(text.encode()) == replace(before, auth=replace(before.auth, keys=keys)):
            return text
    raise ConfigError(f"{source}: auth.keys is written in a way that cannot be edited safely; make it a plain list")


def _edited(text: str, own_keys: tuple[Key, ...], keys: tuple[Key, ...]) -> str:
    line_end = "\r\n" if "\r\n" in text else "\n"
    for key in keys:
        if key not in own_keys:
            text = _added(text, entry_for(key), line_end)
    listed = len(list(_items(_tree(text))))  # fewer, if some come by way of a `<<`
    for index, key in reversed(list(enumerate(own_keys[:listed]))):
        if key not in keys:
            text = _removed(text, index)
    return text


def _written(value: object) -> str:
    return value.name.lower() if isinstance(value, Priority) else json.dumps(value, ensure_ascii=False)


def _added(text: str, entry: str, line_end: str) -> str:
    root = _tree(text)
    auths = _members(root, "auth")
    lists = [member for _, auth in auths for member in _members(auth, "keys")]
    if lists:
        start, end, new = _into(text, lists[-1], f"- {entry}", entry, "[]")
    elif auths:
        start, end, new = _into(text, auths[-1], f"keys:\n  - {entry}", f"keys: [{entry}]", "{}")
    else:
        start, end, new = _into(
            text, (root, root), f"auth:\n  keys:\n    - {entry}", f"auth: {{keys: [{entry}]}}", "{}"
        )
    if start == len(text) and not text.endswith("\n"):
        new = f"\n{new}"
    return text[:start] + new.replace("\n", line_end) + text[end:]


def _into(text: str, member: _Member, as_block: str, as_flow: str, brackets: str) -> tuple[int, int, str]:
    """The span to replace, and its new text, so that a list or a section has one more item at its end."""
    name, value = member
    if isinstance(value, CollectionNode) and value.value:
        last = _end_of(value.value[-1] if isinstance(value, SequenceNode) else value.value[-1][1])
        if value.flow_style:
            return last, last, f", {as_flow}"
        at = _next_line(text, last)
        return at, at, indent(as_block, " " * _column_of_items(text, value)) + "\n"

    start = value.start_mark.index
    at = _next_line(text, value.end_mark.index)
    rest = text[value.end_mark.index : at].rstrip("\r\n")
    is_in_brackets = rest.lstrip().startswith((",", "}"))
    if is_in_brackets:
        return start, value.end_mark.index, f" {brackets[0]}{as_flow}{brackets[1]}"
    if name is value:  # the whole file is `{}`
        return start, at, (rest.strip() and f"{rest.strip()}\n") + f"{as_block}\n"
    return len(text[:start].rstrip(" ")), at, f"{rest}\n{indent(as_block, ' ' * (name.start_mark.column + 2))}\n"


def _removed(text: str, index: int) -> str:
    holder, item = list(_items(_tree(text)))[index]
    start = item.start_mark.index
    end = _end_of(item)
    if not isinstance(holder, SequenceNode):  # one key will do for a list
        return f"{text[:start]}[]{text[end:]}"
    if holder.flow_style:
        if text[end:].lstrip().startswith(","):
            return text[:start] + text[end:].replace(",", "", 1).lstrip(" ")
        return text[:start].rstrip(" ").removesuffix(",") + text[end:]
    start = text.rfind("\n", 0, text.rindex("-", 0, start)) + 1
    end = _next_line(text, end)
    return text[:start] + "".join(_comments(text[start:end])) + text[end:]


def _comments(lines: str) -> Iterator[str]:
    """They may say why it was there, so they stay. No name, digest or model has a `#` in it."""
    for line in lines.splitlines(keepends=True):
        before, mark, comment = line.partition("#")
        if mark:
            yield before[: len(before) - len(before.lstrip())] + mark + comment


def _tree(text: str) -> Node:
    text = without_empty_braces(text.encode()).decode().replace("\t", " ")  # libyaml takes tabs where this does not
    root: Node | None = yaml.compose(text, yaml.SafeLoader)
    assert root
    return root


def _members(section: Node, name: str) -> list[_Member]:
    return [member for member in section.value if member[0].value == name] if isinstance(section, MappingNode) else []


def _items(root: Node) -> Iterator[tuple[Node, Node]]:
    """Each key, with the list that it is in."""
    for _, auth in _members(root, "auth"):
        for _, keys in _members(auth, "keys"):
            if not isinstance(keys, ScalarNode):
                yield from ((keys, item) for item in (keys.value if isinstance(keys, SequenceNode) else [keys]))


def _end_of(node: Node) -> int:
    """A block's own end lies past the comments that follow it."""
    while isinstance(node, CollectionNode) and not node.flow_style:
        node = node.value[-1] if isinstance(node, SequenceNode) else node.value[-1][1]
    return int(node.end_mark.index)


def _column_of_items(text: str, block: CollectionNode) -> int:
    first = block.value[0] if isinstance(block, SequenceNode) else block.value[0][0]
    at = text.rindex("-", 0, first.start_mark.index) if isinstance(block, SequenceNode) else first.start_mark.index
    return len(text[text.rfind("\n", 0, at) + 1 : at].lstrip("\ufeff"))


def _next_line(text: str, at: int) -> int:
    return text.find("\n", at) + 1 or len(text)
