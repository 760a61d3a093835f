"""The status as lines of text, for `status` and `top`."""

from math import ceil

from rich.console import Console
from rich.text import Text

from sidecar.cli.text import duration, plain, table
from sidecar.protocol.text import Json

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR = 20
_MOST_CALLERS = 10


def render(address: str, status: Json, console: Console, height: int | None = None) -> list[Text]:
    """With a `height`, the lists are shortened to fit into it."""
    head = _head(address, status, console.width) + _notes(_warnings(status), "Problem", "bold red", console)
    head += _notes(
        [_why_not_resumable(model) for model in status["models"] if _is_limited(model)], "Note", "dim", console
    )
    advice = _notes(status["advice"], "Advice", "yellow", console)
    requests, callers = len(status["running"]) + len(status["waiting"]), min(len(status["callers"]), _MOST_CALLERS)
    if height:
        if len(advice) > (most := max(2, height // 4)):
            advice[most - 1 :] = [plain("The rest of the advice is in `ollama-sidecar status`.", "dim")]
        rows = height - len(head) - len(advice) - bool(advice) - 6  # each table: a gap, its heads, "and more"
        callers = max(1, min(callers, max(rows // 3, rows - requests)))
        requests = max(1, rows - callers)
    lines = head
    for section in (_requests(status, requests, console), _callers(status, callers, console), advice):
        lines += [Text(), *section] if section else []
    return lines[:height]


def _head(address: str, status: Json, width: int) -> list[Text]:
    title = plain(f"ollama-sidecar {status['version']}", "bold")
    title += plain(f" at {address} for {status['upstream']['url']}, up {duration(status['uptimeSeconds'])}", "not bold")
    counts = plain(f"{len(status['running']):,} running, {status['depth']:,} waiting", "bold")
    history = status["depthHistory"][-max(1, width - 52) :]
    if peak := max(history, default=0):
        graph = plain("".join(_LEVELS[ceil(depth / peak * (len(_LEVELS) - 1))] for depth in history), "cyan")
        counts = Text("  ").join((counts, graph, plain(f"peak {peak:,} in {len(history)}s", "dim")))
    loaded = "; ".join(map(_model, status["models"])) or "nothing"
    lines = [title, counts, plain(f"Loaded: {loaded}")]
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return lines


def _model(model: Json) -> str:
    slots = f"{model['slots']} slot{'s' * (model['slots'] != 1)}"
    pauses = ", can be paused" if model["resumable"] else ""
    return f"{model['name']} ({slots}, {model['sizeVram'] / (model['size'] or 1):.0%} on the GPU{pauses})"


def _is_limited(model: Json) -> bool:
    return model["resumable"] is not None and bool(model["resumableReason"])


def _why_not_resumable(model: Json) -> str:
    return f"{model['name']} cannot {'always ' * model['resumable']}be paused: {model['resumableReason']}"


def _warnings(status: Json) -> list[str]:
    upstream, warnings = status["upstream"], list(status["problems"])
    if upstream["breaker"] != "closed":
        warnings.insert(0, f"requests are being held: {upstream['cause']}")
    elif not upstream["answers"]:
        warnings.insert(0, f"the upstream at {upstream['url']} does not answer")
    return warnings


def _notes(notes: list[str], label: str, style: str, console: Console) -> list[Text]:
    texts = (Text.assemble((f"{label}: ", style), plain(note)) for note in notes)
    return [line for text in texts for line in text.wrap(console, console.width)]


def _requests(status: Json, most: int, console: Console) -> list[Text]:
    # Many slots must not hide everybody who waits.
    running = status["running"][: max(most - len(status["waiting"]), ceil(most / 2))]
    waiting = status["waiting"][: most - len(running)]
    rows = [_request(r, "run", "", f"{r['state']} {duration(r['runningMs'] / 1000)}", "green") for r in running]
    for r in waiting:
        style = "" if r["reason"] in ("other callers", "own requests") else "yellow"
        starts = "unknown" if r["estimatedWaitMs"] is None else f"~{duration(r['estimatedWaitMs'] / 1000)}"
        rows.append(_request(r, str(r["position"]), starts, r["reason"], style))
    if not rows:
        return []
    lines = table(("#", "ID", "CALLER", "MODEL", "WAITED", "STARTS", "WHY"), rows, console, (0, 4, 5))
    return lines + _more(len(status["running"]) + status["depth"] - len(rows))


def _request(request: Json, place: str, starts: str, why: str, style: str) -> list[Text]:
    priority = "" if request["priority"] == "normal" else f" ({request['priority']})"
    if request["interruptions"]:
        why += f" (gave way {request['interruptions']}x, lost {duration(request['wastedMs'] / 1000)})"
    return [
        plain(place, style),
        plain(request["id"], "dim"),
        plain(request["caller"] + priority),
        plain(request["model"]),
        plain(duration(request["waitedMs"] / 1000)),
        plain(starts),
        plain(why, style),
    ]


def _callers(status: Json, most: int, console: Console) -> list[Text]:
    most += status["callerCount"] == most + 1  # it takes no more room than "and 1 more"
    rows = [
        [
            plain(caller["caller"]),
            plain(f"{caller['waiting']:,}"),
            plain(duration(caller["gpuSeconds"])),
            plain(f"{caller['share']:4.0%} ") + plain("█" * round(caller["share"] * _BAR), "cyan"),
        ]
        for caller in status["callers"][:most]
    ]
    if not rows:
        return []
    lines = table(("CALLER", "WAITING", "GPU TIME", "SHARE, LAST 5 MINUTES"), rows, console, (1, 2))
    return lines + _more(status["callerCount"] - len(rows))


def _more(count: int) -> list[Text]:
    return [plain(f"and {count:,} more", "dim")] if count > 0 else []
