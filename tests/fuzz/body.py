"""The peek at a request, and its rewriting. The first byte chooses the route, and the second the circumstances."""

import base64
import json
import re
import sys
from contextlib import suppress
from posixpath import normpath
from random import Random
from traceback import walk_stack
from urllib.parse import unquote

import zstandard

from sidecar.protocol.fields import Unacceptable, with_model
from sidecar.protocol.guards import rewrite
from sidecar.protocol.models import parse_model
from sidecar.protocol.paths import loggable
from sidecar.protocol.peek import peek
from sidecar.protocol.prefixes import split_prefix
from sidecar.protocol.routes import _KNOWN, UNKNOWN_RUN, Kind, locate
from tests.fuzz.streams import names_in
from tests.protocol.test_guards import PINS

# These stand for what the fuzzer would take too long to grow.
PICTURE = b"\2"
DEEP = b"\3"  # lists in lists, about as deep as Python can go: the byte after it says how deep
BASE64 = base64.b64encode(Random(0).randbytes(15_000))
ROUTES = [*{route.name: route for route in _KNOWN.values() if route.names_model}.values(), UNKNOWN_RUN]
PATH = len(ROUTES)  # in the place of a route
CAPS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "n_predict")


def check(data):
    if len(data) < 2:
        return
    number, choice, body = data[0] % (PATH + 1), data[1], data[2:]
    if number == PATH:
        check_path(("POST", "GET", "DELETE", "OPTIONS")[choice % 4], "/" + body.decode(errors="surrogateescape"))
    elif ROUTES[number].multipart:
        check_form(ROUTES[number], body)
    else:
        body = re.sub(
            DEEP + b"(.)", lambda depth: nested(depth_left() - depth[1][0] % 32), body, count=1, flags=re.DOTALL
        )
        for each in {body, respelled(body, Random(data))}:
            with suppress(Unacceptable):
                check_json(ROUTES[number], each.replace(PICTURE, BASE64, 2), model_cap=(None, 20, 500)[choice % 3])


def respelled(body, dice):
    """With some of its names written in another way."""
    return re.sub(
        rb'"\w+"(?=:)', lambda name: dice.choice(spellings(name[0])) if dice.random() < 0.3 else name[0], body
    )


def spellings(name):
    return name, name.upper(), name.replace(b"s", "\u017f".encode()), b'"\\u%04x%b' % (name[1], name[2:])


def depth_left():
    return sys.getrecursionlimit() - sum(1 for _ in walk_stack(None))


def nested(depth):
    return b"[" * depth + b"]" * depth


def check_json(route, body, model_cap):
    info = peek(route, body)
    assert info == peek(route, bytearray(body))
    peek(route, body, encoding="zstd")
    if route.runs_model and not route.native:
        assert peek(route, zstandard.compress(body), encoding="zstd").model == info.model
    rewritten = rewrite(route, body, PINS, model_cap).body
    assert rewrite(route, rewritten, PINS, model_cap) == (rewritten, ())
    before, after = as_go_reads(body), as_go_reads(rewritten)
    if before and nested(700) not in body:  # Python cannot compare what is so deep
        check_peek(route, info, before)
        if info.is_plain:
            assert as_go_reads(with_model(body, "b")) == before | {"model": "b"}
        if route.runs_model:
            check_guard(route, before, after, model_cap)


def check_peek(route, info, fields):
    """It finds what Ollama will."""
    for name in (fields.get(field) for field in route.model_fields or ["model"]):
        assert not (name and isinstance(name, str)) or parse_model(name).full in info.named_models
    if route.kind is Kind.GENERATES and isinstance(fields.get("stream"), bool):
        assert info.streams == fields["stream"]
    if route.native and isinstance(options := fields.get("options"), dict):
        context = options.get("num_ctx")
        assert not (type(context) is float and 1 <= context < 1e9) or ("num_ctx", int(context)) in info.options
    assert not info.only_loads or route.loads_model or not fields.get(route.prompt[-1])
    assert 0 <= (info.work.max_tokens or 0) <= 1 << 20


def check_guard(route, before, after, model_cap):
    """It keeps to the guard, and the rest keeps its meaning."""
    if (route.native or not route.is_known) and isinstance(before.get("options"), dict | None):
        asked, options = before.pop("options", None) or {}, after.pop("options")
        assert (options.pop("num_ctx"), after.pop("keep_alive")) == (PINS.num_ctx, PINS.keep_alive)
        if route.kind is Kind.GENERATES:
            check_cap(asked.pop("num_predict", None), options.pop("num_predict", None), model_cap)
        assert options == {name: value for name, value in asked.items() if name != "num_ctx"}
        before.pop("keep_alive", None)
    if route.cap:
        for name in {route.cap, *CAPS[2 if route.is_known else 1 :]}:
            asked, cap = before.pop(name, None), after.pop(name, None)
            if cap is not None or asked is not None or name == route.cap:
                check_cap(asked, cap, model_cap)
    assert after == before


def check_cap(asked, cap, model_cap):
    assert 1 <= (model_cap if cap is None else cap) < PINS.max_tokens + 1
    assert not (type(asked) is float and asked >= 1) or cap <= asked


def as_go_reads(body):
    """Written apart from the sidecar's reader. None unless it begins with an object."""
    decoder = json.JSONDecoder(object_pairs_hook=tuple, parse_int=float, parse_constant=int)  # int refuses NaN
    try:
        pairs, _ = decoder.raw_decode(body.decode(errors="replace").lstrip(" \t\r\n"))
    except (ValueError, RecursionError):
        return None
    if not isinstance(pairs, tuple):
        return None
    fields = {}
    for key, value in pairs:
        name = whole(key).lower().replace("\u017f", "s")
        if name == "options" and isinstance(value, tuple):
            earlier = fields.get(name)
            fields[name] = (earlier if isinstance(earlier, dict) else {}) | {whole(k): v for k, v in value}
        elif value is not None or name not in ("model", "prompt", "name", "source", "destination"):
            fields[name] = value
    return fields


def whole(name):
    """No field has half a character in its name, so it does not matter what stands for one."""
    return name.encode(errors="replace").decode()


def check_form(route, data):
    """The first line is the content type. Whatever a file holds, the model after it is found."""
    content_type, _, body = data.partition(b"\n")
    info = peek(route, body, content_type.decode(errors="surrogateescape"))
    assert parse_model(info.model).name == info.model
    if b"--Z" not in body:
        info = peek(route, form(b"Z", body), "multipart/form-data; boundary=Z")
        assert info.model == "a:latest"
        assert {"a:latest", ""} & set(info.named_models[1:])


def form(boundary, file):
    part = b"--" + boundary + b'\r\nContent-Disposition: form-data; name="%b"%b\r\n\r\n%b\r\n'
    return part % (b"file", b'; filename="f"', file) + part % (b"model", b"", b"a") + b"--" + boundary + b"--\r\n"


def check_path(method, raw_path):
    """No server finds more in the path that is passed on than the sidecar did."""
    prefix, rest = split_prefix(raw_path)
    assert raw_path in (prefix.text + rest, prefix.text)
    route, path = locate(method, rest)
    assert locate(method, path) == (route, path)
    assert not {".", "..", ""} & set(path.split("/")[1:-1])
    for reading in (unquote(path), normpath(unquote(path))):
        if method == "POST" and (known := _KNOWN.get(reading)):
            assert route.name == known.name or (route.kind is Kind.MANAGES and not route.is_known)
    assert re.fullmatch(r"[\w/.*-]{1,210}", loggable(raw_path, ()), re.ASCII)


BODIES = [
    b'{"model":"a","messages":[{"content":"Hi","images":["\2"]}],"stream":true,"max_tokens":900,"n_predict":7}',
    b'{"model":"b:cloud","prompt":"","keep_alive":"0s","options":{"num_ctx":9,"num_predict":-1,"x":1},"x":{"a":1}}',
    b'{"options":{"num_predict":900},"model":"a","options":{"num_ctx":4096},"keep_alive":3600,"input":"Hi"}',
    b' {"Model":"a","model":null,"name":"hf.co/a/b:Q4","source":"a","max_output_tokens":5.5,"options":null} x',
    b'{"model":"a","options":{"x":\3\x10},"stream":false,"tools":[1],"max_completion_tokens":7}',
]


def seeds():
    for number, route in enumerate(ROUTES):
        forms = [b'multipart/form-data; boundary="B"\n' + form(b"B", b"RIFF")]
        yield from (bytes([number, 1]) + body for body in (forms if route.multipart else BODIES))
    for path in ("k/a%2Bb/background/as/me/v1/messages", "v1/../api%2Fchat/", "v1/models/a", "v2/score", "props"):
        yield bytes([PATH, 0]) + path.encode()


SIGNS = b"\2 \3 \xff \\ NaN /.. /. // %2e %2F %u00 %25 /k/ /as/ *= *0*= utf-8'' ; \r\n :local :// \x28\xb5\x2f\xfd"
WORDS = [
    *SIGNS.split(b" "),
    *names_in(BODIES),
    *(member + b"," for body in BODIES for member in re.findall(rb'"\w+":(?:{[^{}]*}|[^][{},]+)', body)),
    *(word.encode() for word in sorted({word for path in _KNOWN for word in path.split("/") if word})),
]
