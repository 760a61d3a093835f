"""The status as lines of text, for `status` and `top`."""

from math import ceil
from operator import itemgetter
from urllib.parse import urlsplit

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from sidecar.cli import visitor_notes
from sidecar.cli.invocation import PROGRAM_AS_RUN
from sidecar.cli.text import counted, duration, plain, shortened, table, whom
from sidecar.protocol.text import Json

_LEVELS = "▁▂▃▄▅▆▇█"
_BAR = 20
_MOST_CALLERS = 10
_MOST_KEYLESS = 8
_NARROWEST_NAME = 16


def render(
    address: str, status: Json, console: Console, height: int | None = None, selected: str | None = None
) -> list[Text]:
    """With a `height`, the lists are shortened to fit into it. `selected` is a caller."""
    notes = _visitors_notes if is_for_visitor(status) else _operators_notes
    head = _head(address, status, console.width) + notes(status, console)
    advice = _notes(status.get("advice", []), "Advice", "yellow", console)
    requests, callers = (
        len(status["running"]) + len(status["waiting"]),
        min(len(status["callers"]), height or _MOST_CALLERS),
    )
    if height:
        if len(advice) > (most := max(2, height // 4)):
            advice[most - 1 :] = [plain(f"The rest of the advice is in `{PROGRAM_AS_RUN} status`.", "dim")]
        rows = height - len(head) - len(advice) - bool(advice) - 6  # each table: a gap, its heads, "and more"
        callers = max(1, min(callers, max(rows // 3, rows - requests)))
        requests = max(1, rows - callers)
    lines = head
    for section in (_requests(status, requests, console), _callers(status, callers, console, selected), advice):
        lines += [Text(), *section] if section else []
    return lines[:height]


def is_for_visitor(status: Json) -> bool:
    return "you" in status


def _operators_notes(status: Json, console: Console) -> list[Text]:
    limited = [_why_not_resumable(model) for model in status["models"] if _is_limited(model)]
    return [
        *_notes(_warnings(status), "Problem", "bold red", console),
        *_notes(list(map(_pause, status["pauses"])), "Paused", "bold yellow", console),
        *_notes(_without_key(status["withoutKey"]), "Without a key", "yellow", console),
        *_notes(limited, "Note", "dim", console),
    ]


def _visitors_notes(status: Json, console: Console) -> list[Text]:
    return [
        *_notes(visitor_notes.problems(status), "Problem", "bold red", console),
        *_notes(visitor_notes.pauses(status), "Paused", "bold yellow", console),
        *_notes(visitor_notes.own(status), "You", "bold", console),
        *_notes(visitor_notes.quotas(status), "Quota", "bold", console),
    ]


def _head(address: str, status: Json, width: int) -> list[Text]:
    title = plain(f"ollama-sidecar {status['version']}", "bold")
    viewed = "without the admin token" if is_for_visitor(status) else f"for {status['upstream']['url']}"
    title += plain(f" at {address} {viewed}, up {duration(status['uptimeSeconds'])}", "not bold")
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
    slots = counted(model["slots"], "slot")
    pauses = ", can be paused" if model["resumable"] else ""
    share = f", {model['sizeVram'] / model['size']:.0%} on the GPU" if model["size"] else ""
    return f"{model['name']} ({slots}{share}{pauses})"


def _is_limited(model: Json) -> bool:
    return model["resumable"] is not None and bool(model["resumableReason"])


def _why_not_resumable(model: Json) -> str:
    return f"{model['name']} cannot {'always ' * model['resumable']}be paused: {model['resumableReason']}"


def _pause(pause: Json) -> str:
    until = "until resumed" if pause["secondsLeft"] is None else f"for {duration(pause['secondsLeft'])} more"
    callers = whom(pause["caller"], pause["isPattern"])
    return f"{callers}, {until}; {pause['waiting']:,} held, {pause['running']:,} still running"


def _without_key(rows: list[Json]) -> list[str]:
    sources = [f"{row['source']} ({duration(row['secondsAgo'])} ago)" for row in rows[:_MOST_KEYLESS]]
    return [", ".join(sources) + (", and more" if len(rows) > _MOST_KEYLESS else "")] if rows else []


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
    own_first = sorted(status["waiting"], key=lambda request: not request.get("isOwn"))
    waiting = sorted(own_first[: most - len(running)], key=itemgetter("position"))
    rows = [_request(r, "run", "", _doing(r), "green") for r in running]
    for r in waiting:
        style = "" if r["reason"] in ("other callers", "own requests") else "yellow"
        starts = "unknown" if r["estimatedWaitMs"] is None else f"~{duration(r['estimatedWaitMs'] / 1000)}"
        rows.append(_request(r, str(r["position"]), starts, r["reason"], style))
    if not rows:
        return []
    heads = ("#", "ID", "CALLER", "MODEL", "WAITED", "STARTS", "WHY")
    _put_names(rows, heads, [request["caller"] or "(someone else)" for request in running + waiting], console)
    folded = sum(request.get("behind", 0) for request in waiting)
    return table(heads, rows, console, (0, 4, 5)) + _more(len(status["running"]) + status["depth"] - len(rows) - folded)


def _put_names(rows: list[list[Text]], heads: tuple[str, ...], names: list[str], console: Console) -> None:
    """Before whatever is in the callers' column, in the room that the other cells leave."""
    column = heads.index("CALLER")
    widths = [max(len(head), *(cell_len(row[index].plain) for row in rows)) for index, head in enumerate(heads)]
    notes = max(cell_len(row[column].plain) for row in rows)
    room = console.width - sum(widths) + widths[column] - notes - 2 * (len(heads) - 1)
    short = shortened(names, max(room, _NARROWEST_NAME))
    for row, name in zip(rows, names, strict=True):
        row[column] = plain(short[name], str(row[column].style)) + row[column]


def _doing(request: Json) -> str:
    where = f"on {urlsplit(request['server']).netloc}" if request.get("server") else request["state"]
    return f"{where} {duration(request['runningMs'] / 1000)}"


def _request(request: Json, place: str, starts: str, why: str, style: str) -> list[Text]:
    more = f" +{request['behind']:,}" if request.get("behind") else ""
    priority = "" if request["priority"] == "normal" else f" ({request['priority']})"
    if request["interruptions"]:
        why += f" (gave way {request['interruptions']}x, lost {duration(request['wastedMs'] / 1000)})"
    return [
        plain(place, style),
        plain(request["id"] or "", "dim"),
        plain(more + priority, "bold" if request.get("isOwn") else ""),
        plain(request["model"] or ""),
        plain(duration(request["waitedMs"] / 1000)),
        plain(starts),
        plain(why, style),
    ]


def _callers(status: Json, most: int, console: Console, selected: str | None) -> list[Text]:
    most += status["callerCount"] == most + 1  # it takes no more room than "and 1 more"
    names = [caller["caller"] for caller in status["callers"]]
    first = max(0, names.index(selected) + 1 - most) if selected in names else 0
    rows = [
        [
            plain(" <", "reverse") if caller["caller"] == selected else plain(""),
            plain(f"{caller['waiting']:,}"),
            plain(duration(caller["gpuSeconds"])),
            plain(f"{caller['share']:4.0%} ") + plain("█" * round(caller["share"] * _BAR), "cyan"),
        ]
        for caller in status["callers"][first : first + most]
    ]
    if not rows:
        return []
    heads = ("CALLER", "WAITING", "GPU TIME", "SHARE, LAST 5 MINUTES")
    _put_names(rows, heads, names[first : first + most], console)
    return table(heads, rows, console, (1, 2)) + _more(status["callerCount"] - len(rows))


def _more(count: int) -> list[Text]:
    return [plain(f"and {count:,} more", "dim")] if count > 0 else []
