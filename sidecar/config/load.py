"""Reads the file into Settings. Every error names its line, the setting and the mend.

Values are parsed from the text as typed, never from YAML's guess at their type: `no` stays a name,
`"0.3"` is a number, and `1:30` is not ninety.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

import yaml
from yaml import MappingNode, Node, ScalarNode, SequenceNode

from sidecar.config.consistency import contradictions
from sidecar.config.settings import Settings, spelled

LARGEST_FILE = 8 << 20
DEEPEST_NESTING = 32
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
# What is typed here by mistake is likely to be a secret, so it is never repeated.
_UNQUOTED = ("sha256", "Env", "url", "keys", "]")
# Commands print these for pasting at the end of the file. Written twice, they add up.
_REPEATABLE = ("auth", "keys", "callers", "guards")


class ConfigError(Exception):
    pass


def read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    if len(content) > LARGEST_FILE:
        raise ConfigError(f"{path}: is larger than {LARGEST_FILE >> 20} MB; check that it is the right file")
    return content


def load(path: Path | None) -> Settings:
    return parse(read(path), str(path)) if path else Settings()


def parse(content: bytes, source: str = "configuration") -> Settings:
    content = without_empty_braces(content)
    try:
        _check_depth(content, source)
        root = yaml.compose(content, yaml.CSafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        line = mark.line + 1 if mark else 1
        has_tab = b"\t" in b"".join(content.splitlines()[line - 1 : line])
        mend = "indent with spaces, not tabs" if has_tab else "check the indentation, colons and quotes"
        raise ConfigError(f"{source}, line {line}: not valid YAML ({error.problem}); {mend}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{source}: not readable as text; save it as UTF-8") from None
    if root is None or root.tag == _NULL:
        raise ConfigError(f"{source}: the file is empty; write {{}} in it to use the defaults")
    reader = _Reader(source)
    settings: Settings = reader.read(Settings, root, "")
    for setting, problem in contradictions(settings):
        raise reader.error(reader.nodes.get(setting, root), setting, problem)
    return settings


def without_empty_braces(content: bytes) -> bytes:
    """A file may have begun as `{}`, after which YAML allows no settings. Everything else keeps its position."""
    before, _, after = (b"\n" + content).partition(b"\n{}")
    return (before + b"\n  " + after)[1:] if re.search(rb"\n\w", after) else content


def _check_depth(content: bytes, source: str) -> None:
    """libyaml builds its tree by recursion in C, where a stack that overflows ends the process."""
    depth = 0
    for event in yaml.parse(content, yaml.CSafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        if depth > DEEPEST_NESTING:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise ConfigError(f"{source}, line {line}: nested too deeply; check the brackets and the indentation")


def secret(setting: str, variable: str) -> str:
    """The value of the environment variable that a setting names."""
    value = os.environ.get(variable, "").strip()
    if not value:
        shown = variable if variable.isupper() else "that it names"  # anything else may be the secret itself
        raise ConfigError(f"{setting}: the environment variable {shown} is not set")
    return value


def require_secrets(settings: Settings) -> None:
    """Only the process that serves needs them, so `check` does not ask."""
    named = {
        "upstream.apiKeyEnv": settings.upstream.api_key_env,
        "admin.tokenEnv": settings.admin.token_env,
        "cluster.passwordEnv": settings.cluster.password_env,
    } | {f"fallbacks[{index}].apiKeyEnv": item.api_key_env for index, item in enumerate(settings.fallbacks)}
    for setting, variable in named.items():
        try:
            if variable:
                secret(setting, variable)
        except ConfigError as error:
            raise ConfigError(f"{error}; set it for the service") from None


@cache
def schema(section: Any) -> dict[str, tuple[str, Any, bool]]:
    """For each name in the file: the attribute, its type, and whether it is required."""
    hints = get_type_hints(section, include_extras=True)
    return {
        spelled(f.name): (f.name, hints[f.name], f.default is MISSING and f.default_factory is MISSING)
        for f in fields(section)
    }


def all_settings(section: Any = Settings, prefix: str = "") -> list[str]:
    """The dotted name of every setting."""
    names = []
    for name, (_, kind, _) in schema(section).items():
        inner = next((part for part in (kind, *get_args(kind)) if is_dataclass(part)), None)
        names += all_settings(inner, f"{prefix}{name}.") if inner else [prefix + name]
    return names


_Entries = dict[str, tuple[Node, Node]]  # by name: the key and the value


class _Reader:
    def __init__(self, source: str) -> None:
        self._source = source
        self.nodes: dict[str, Node] = {}
        self._merged: dict[Node, _Entries] = {}  # so that merges of merges take no more time than they take room

    def error(self, node: Node, setting: str, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}, line {node.start_mark.line + 1}: {setting or 'the file'}: {problem}")

    def read(self, kind: Any, node: Node, setting: str) -> Any:
        self.nodes[setting] = node
        origin = get_origin(kind)
        arguments = get_args(kind)
        if origin is UnionType:  # a list that may be left unset
            return None if node.tag == _NULL else self.read(arguments[0], node, setting)
        if origin is tuple:
            return tuple(self.read(arguments[0], item, f"{setting}[{i}]") for i, item in enumerate(_items(node)))
        if origin is Mapping:
            return self._table(arguments, node, setting)
        if origin is None:
            return self._section(kind, node, setting)
        return self._value(arguments, node, setting)

    def _value(self, arguments: tuple[Any, ...], node: Node, setting: str) -> Any:
        kind, parser = arguments
        if not isinstance(node, ScalarNode):
            raise self.error(node, setting, "expected a single value; put it in quotes if it has brackets")
        if node.tag == _NULL and NoneType in get_args(kind):
            return None
        text = node.value.strip()
        try:
            return parser(text)
        except ValueError as expected:
            found = "" if setting.endswith(_UNQUOTED) else f", not {text[:60]!r}" if text else ", not nothing"
            raise self.error(node, setting, f"expected {expected}{found}") from None

    def _section(self, section: Any, node: Node, setting: str) -> Any:
        known = schema(section)
        values = {}
        for name, (key, value) in self._entries(node, setting).items():
            child = f"{setting}.{name}".lstrip(".")
            if name not in known:
                raise self.error(key, setting, _unknown(name, list(known)))
            attribute, kind, _ = known[name]
            values[attribute] = self.read(kind, value, child)
        for name, (attribute, _, required) in known.items():
            if required and attribute not in values:
                raise self.error(node, setting, f"has no {name}; add one")
        return section(**values)

    def _table(self, arguments: tuple[Any, ...], node: Node, setting: str) -> dict[Any, Any]:
        table = {}
        for name, (key, value) in self._entries(node, setting).items():
            if (parsed := self.read(arguments[0], key, setting)) in table:
                raise self.error(key, setting, f"{parsed} is listed twice; remove one")
            table[parsed] = self.read(arguments[1], value, f"{setting}.{name}")
        return table

    def _entries(self, node: Node, setting: str, depth: int = 0) -> _Entries:
        if node.tag == _NULL:
            return {}
        if not isinstance(node, MappingNode) or not all(isinstance(key, ScalarNode) for key, _ in node.value):
            raise self.error(node, setting, "expected settings written as `name: value`, with a space after the colon")
        if depth > DEEPEST_NESTING:
            raise self.error(node, setting, "it is merged into itself, or too often over; remove a `<<`")
        merged: _Entries = {}
        entries: _Entries = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                if value not in self._merged:
                    self._merged[value] = self._entries(value, setting, depth + 1)
                merged |= self._merged[value]
            elif key.value in entries and key.value in _REPEATABLE:
                first_key, first_value = entries[key.value]
                entries[key.value] = first_key, self._joined(first_value, value, key.value)
            elif key.value in entries and not _is_same_value(entries[key.value][1], value):
                first = entries[key.value][0].start_mark.line + 1
                raise self.error(key, setting, f"{key.value} is already set on line {first}; remove one")
            else:
                entries[key.value] = key, value
        return merged | entries

    def _joined(self, first: Node, second: Node, name: str) -> Node:
        if _NULL in (first.tag, second.tag):
            return second if first.tag == _NULL else first
        if name != "auth":
            items = [*_items(first), *_items(second)]
            return SequenceNode("", items, first.start_mark, second.end_mark)
        if not isinstance(first, MappingNode) or not isinstance(second, MappingNode):
            raise self.error(second, name, "it is set twice; remove one")
        return MappingNode("", first.value + second.value, first.start_mark, second.end_mark)


def _is_same_value(first: Node, second: Node) -> bool:
    return isinstance(first, ScalarNode) and first.value == second.value


def _items(node: Node) -> list[Node]:
    """One item will do for a list."""
    return node.value if isinstance(node, SequenceNode) else [] if node.tag == _NULL else [node]


def _unknown(name: str, known: list[str]) -> str:
    if name[:1].isdigit():
        return "a stray number; write numbers with a decimal point and no commas"
    unknown = f"unknown setting {name[:24]!r}"
    if ":" in name:
        return f"{unknown}; put a space after the colon"
    by_spelling = {option.lower(): option for option in known}
    homes = [setting for setting in all_settings() if setting.endswith(f".{name}")]
    if close := get_close_matches(name.lower(), by_spelling, n=1, cutoff=0.8 if homes else 0.6):
        return f"{unknown}; did you mean {by_spelling[close[0]]}?"
    if homes:
        return f"{unknown}; check the indentation: it belongs at {homes[0]}"
    return f"{unknown}; the settings here are {', '.join(known)}"
