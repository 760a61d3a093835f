"""Rewrites a request so that it keeps to an operator's guard. Every other value goes on as it was written."""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from sidecar.protocol.fields import NULL, Body, Fields, inner_fields, json_fields, setting
from sidecar.protocol.peek import whole_number
from sidecar.protocol.routes import Kind, Route

# Ollama ignores these, but other servers let them overrule the route's own cap.
_OTHER_CAPS = ("max_completion_tokens", "n_predict")


class Pins(NamedTuple):
    """What the guards ask of one model."""

    num_ctx: int | None = None
    keep_alive: int | None = None  # seconds, or -1 for ever
    max_tokens: int | None = None


class Rewritten(NamedTuple):
    body: Body  # on which every parser agrees, unless none can read it
    changes: tuple[str, ...]  # for the log


def rewrite(route: Route, body: Body, pins: Pins, model_cap: int | None) -> Rewritten:
    """`model_cap` is the Modelfile's, which holds for a request that names none."""
    fields, is_plain = json_fields(body)
    # Which fields an unknown route reads is not known either, so it gets them all.
    options = inner_fields(fields, "options") if route.native or not route.is_known else None
    changes: list[str] = []
    if fields and options is not None:
        changes += _pin(options, "num_ctx", pins.num_ctx)
        if route.kind is Kind.GENERATES:
            changes += _cap(options, "num_predict", pins.max_tokens, model_cap)
        if changes:
            fields["options"] = _raw(options)
        changes += _pin(fields, "keep_alive", pins.keep_alive)
    if fields and route.cap:
        changes += _cap_all(fields, route.cap, pins.max_tokens, model_cap)
    if fields and not route.is_known:
        changes += _cap_all(fields, "max_output_tokens", pins.max_tokens, model_cap)
    may_hide_cap = route.cap and fields.get(route.cap) == NULL  # Go can keep a number that came before the null
    is_unchanged = not fields or (is_plain and not changes and not may_hide_cap)
    return Rewritten(body if is_unchanged else msgspec.json.encode(fields), tuple(changes))


def _cap_all(fields: Fields, name: str, most: int | None, model_cap: int | None) -> Iterator[str]:
    others = [other for other in _OTHER_CAPS if other != name and setting(fields, other) is not None]
    for other in others:
        yield from _cap(fields, other, most, None)
    if most and others and setting(fields, name) is None:  # so that what is added does not overrule a lower one
        most = min(int(setting(fields, other)) for other in others)
    yield from _cap(fields, name, most, model_cap)


def _cap(fields: Fields, name: str, most: int | None, default: int | None) -> Iterator[str]:
    """To Ollama, a cap of 0 or less is none."""
    asked = setting(fields, name)
    tokens = default if asked is None else whole_number(asked)
    if most and not (tokens and 0 < tokens <= most):
        yield from _pin(fields, name, most)


def _pin(fields: Fields, name: str, value: int | None) -> Iterator[str]:
    asked = setting(fields, name)
    if value is not None and (asked != value or isinstance(asked, bool)):
        fields[name] = _raw(value)
        yield f"{name} {_shown(asked)} -> {value}"


def _shown(asked: object) -> str:
    """Only a number is repeated, since it goes into the log."""
    if asked is None:
        return "unset"
    return f"{asked:.10g}" if isinstance(asked, int | float) and abs(asked) < 1e15 else "other"


def _raw(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
