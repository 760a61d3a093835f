"""What a request asks for. Its bytes are only looked at here."""

import re
from bisect import bisect_right
from math import isfinite
from typing import Any
from zlib import crc32

import msgspec
from msgspec import Struct

from sidecar.core.request import PREFIX_LENGTHS, Work
from sidecar.protocol.fields import Body, decompress, json_fields, setting, without_pictures
from sidecar.protocol.forms import form_model, possible_form_models
from sidecar.protocol.models import parse_model
from sidecar.protocol.routes import Kind, Route

# A change in any of these makes Ollama load the model again.
RUNNER_OPTIONS = ("draft_num_predict", "main_gpu", "num_batch", "num_ctx", "num_gpu", "num_thread", "use_mmap")
SHIFT = "shift"  # a field beside the options, which from Ollama 0.30 counts as one of them
_EMPTY = (b'""', b"[]", b"null")
_ZERO_DURATION = re.compile(r"[+-]?(0|(0+(\.0*)?(ns|us|ms|s|m|h))+)")
_MOST_TOKENS = 1 << 20

Options = tuple[tuple[str, float], ...]


class RequestInfo(Struct, frozen=True):
    model: str = ""  # canonical; empty if the body could not be read
    named_models: tuple[str, ...] = ()  # in full, and all of them: a copy has two, and a form may have more
    streams: bool = False
    options: Options = ()
    work: Work = Work()
    kind: int = 0  # by the names of its fields and not their values, so one line of a program makes one kind
    only_renders: bool = False  # its prompt, on an Ollama that knows the flag
    is_plain: bool = False  # uncompressed JSON on which every parser agrees
    has_fields: bool = False
    is_cloud: bool = False
    only_loads: bool = False
    unloads: bool = False  # its model, as soon as that is idle

    @property
    def only_unloads(self) -> bool:
        return self.only_loads and self.unloads


def peek(
    route: Route, body: Body, content_type: str = "", encoding: str = "", query_model: str | None = None
) -> RequestInfo:
    if route.multipart:
        model = parse_model(form_model(body, content_type) if query_model is None else query_model)
        others = (parse_model(name).full for name in possible_form_models(body, content_type))
        return RequestInfo(model.name, (model.full, *others))
    if not route.runs_model:
        return _peek_at_names(route, body)
    compressed = is_compressed(route, encoding)
    fields, unambiguous = json_fields(without_pictures(decompress(body) if compressed else body))

    name = setting(fields, "model")
    model = parse_model(name if isinstance(name, str) else "")
    options = setting(fields, "options") if route.native else None
    options = options if isinstance(options, dict) else {}
    generates = route.kind is Kind.GENERATES
    stream = setting(fields, "stream")
    streams = generates and (stream is not False if route.native else stream is True)
    cap_field = route.cap and ("n_predict" if "n_predict" in fields else route.cap)  # llama-server's own overrules
    cap = whole_number(setting(fields, cap_field) if cap_field else options.get("num_predict"))

    # Templates put the tools first.
    prompt = [memoryview(fields[name]) for name in ("tools", *route.prompt) if name in fields]
    size = sum(map(len, prompt))
    only_loads = route.native and generates and bool(model.name) and _is_empty(fields.get(route.prompt[-1]))
    if generates and not only_loads:
        checksums = _prefix_checksums(prompt) if size >= PREFIX_LENGTHS[0] else ()
        work = Work(
            size, min(cap, _MOST_TOKENS) if cap and cap > 0 else None, checksums, not _is_empty(fields.get("tools"))
        )
    else:
        work = Work(size, 0)
    return RequestInfo(
        model=model.name,
        named_models=(model.full,),
        streams=streams,
        options=_runner_options(options, keeps_context=route.native and setting(fields, "shift") is False),
        kind=hash((route.name, streams, *sorted(fields), *sorted(options))),
        work=work,
        is_plain=unambiguous and not compressed,
        has_fields=bool(fields),
        is_cloud=model.cloud and unambiguous,
        only_loads=only_loads,
        only_renders=route.native and generates and unambiguous and setting(fields, "_debug_render_only") is True,
        unloads=route.native and _is_zero(setting(fields, "keep_alive")),
    )


def _peek_at_names(route: Route, body: Body) -> RequestInfo:
    fields, unambiguous = json_fields(without_pictures(body))
    names = (setting(fields, field) for field in route.model_fields)
    models = [parse_model(name) for name in names if name and isinstance(name, str)] or [parse_model("")]
    return RequestInfo(
        model=models[0].name,
        named_models=tuple(model.full for model in models),
        is_plain=unambiguous,
        has_fields=bool(fields),
        only_loads=route.loads_model,
    )


def is_compressed(route: Route, encoding: str) -> bool:
    return encoding == "zstd" and not route.native


def whole_number(value: Any) -> int | None:
    return int(value) if isinstance(value, int) or (isinstance(value, float) and isfinite(value)) else None


def _is_empty(raw: msgspec.Raw | None) -> bool:
    return raw is None or (len(raw) <= 4 and bytes(raw) in _EMPTY)


def _is_zero(keep_alive: Any) -> bool:
    if isinstance(keep_alive, str):
        return len(keep_alive) < 32 and bool(_ZERO_DURATION.fullmatch(keep_alive))
    return keep_alive is not False and keep_alive == 0


def _runner_options(options: dict[str, Any], keeps_context: bool) -> Options:
    """Those that are set. A negative `num_gpu` means automatic, as its absence does."""
    shift = ((SHIFT, 0),) if keeps_context else ()
    if options.keys().isdisjoint(RUNNER_OPTIONS):
        return shift
    numbers = ((name, whole_number(options.get(name))) for name in RUNNER_OPTIONS if name in options)
    kept = ((name, number) for name, number in numbers if number is not None and 0 <= number < 1 << 32)
    return tuple(sorted((*kept, *shift)))


def _prefix_checksums(prompt: list[memoryview]) -> tuple[int, ...]:
    """Only the last bytes of each prefix are summed: prompts that differ, differ from there on."""
    checksums: list[int] = []
    checksum = 0
    offset = 0
    for part in prompt:
        lengths = PREFIX_LENGTHS[len(checksums) : bisect_right(PREFIX_LENGTHS, offset + len(part))]
        for length in lengths:
            end = length - offset
            checksum = crc32(part[max(0, end - PREFIX_LENGTHS[0]) : end], checksum)
            checksums.append(checksum)
        offset += len(part)
    return tuple(checksums)
