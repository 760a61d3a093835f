"""Advice for the operator, drawn from the last requests. Each piece names the value to try."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sidecar.config.rules import DEFAULT_BURST
from sidecar.core.limits import Limit
from sidecar.proxy.catalog import Model
from sidecar.proxy.exchange import Record

# With fewer requests than these, a pattern could be chance.
FEW, MANY = 5, 100
NOTICEABLE_WAIT = 0.05

Ended = Sequence[tuple[float, Record]]  # each with the time at which it ended, oldest first


def advise(recent: Ended, limits: Iterable[Limit], loaded: Sequence[Model]) -> list[str]:
    records = [record for _, record in recent]
    advice = [*_on_the_cpu(loaded), *_reloads(records), *_one_caller(records)]
    by_limit: dict[Limit, list[tuple[float, Record]]] = defaultdict(list)
    for ended, record in recent:
        if record.bucket and record.bucket.full_at:  # otherwise it was refused before it met this bucket
            by_limit[record.bucket.limit].append((ended, record))
    for limit in limits:  # only those in force, so advice that was taken is not repeated
        if under_it := by_limit.get(limit):
            advice += [*_rate_too_low(limit, under_it, recent), *_burst_unused(limit, [r for _, r in under_it])]
    return advice


def _rate_too_low(limit: Limit, under_it: Ended, recent: Ended) -> Iterator[str]:
    held = [(ended, record) for ended, record in under_it if _found_it_empty(record)]
    if not limit.rate or len(held) < max(FEW, len(under_it) / 2):
        return
    if (busy := _busy_share(recent, _spans_held(held, limit.rate))) < 0.5:
        rate = float(f"{limit.rate * min(10.0, 0.8 / max(busy, 0.01)):.2g}")
        yield (
            f"{limit.rule} held or refused {len(held)} of its last {len(under_it)} requests while the GPU was idle "
            f"{1 - busy:.0%} of the time. Try rate: {rate:g} (now {limit.rate:g})."
        )


def _found_it_empty(record: Record) -> bool:
    """A token budget holds requests too, and then their request bucket is not to blame."""
    was_stopped = record.own_limit_wait > NOTICEABLE_WAIT or record.outcome == "rate_limited"
    return was_stopped and record.bucket is not None and record.bucket.remaining < 1


def _spans_held(held: Ended, rate: float) -> list[tuple[float, float]]:
    """The spans of time in which some request was being limited. Each refusal stands for one token's time."""
    spans: list[tuple[float, float]] = []
    for began, ended in sorted((ended - max(record.seconds, 1 / rate), ended) for ended, record in held):
        if spans and began <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(spans[-1][1], ended)
        else:
            spans.append((began, ended))
    return spans


def _busy_share(recent: Ended, spans: list[tuple[float, float]]) -> float:
    """How much of the spans the GPU worked, for anybody."""
    ends, worked = [ended for _, ended in spans], 0.0
    for ended, record in recent:
        began = ended - record.gpu_seconds
        for index in range(bisect(ends, began), len(spans)):
            if spans[index][0] >= ended:
                break
            worked += min(ended, spans[index][1]) - max(began, spans[index][0])
    return worked / sum(ended - began for began, ended in spans)


def _burst_unused(limit: Limit, records: list[Record]) -> Iterator[str]:
    used = limit.capacity - int(min(record.bucket.remaining for record in records if record.bucket))
    if len(records) >= MANY and limit.capacity != DEFAULT_BURST and used <= limit.capacity / 4:
        yield (
            f"{limit.rule} has a burst of {limit.capacity:g}, and its last {len(records)} requests never needed "
            f"more than {used:g}. Try burst: {2 * used:g}."
        )


def _on_the_cpu(loaded: Sequence[Model]) -> Iterator[str]:
    for model in loaded:
        if 0 < model.size_vram < model.size:
            context = model.context_length // 2 or 8192
            shorter = f"OLLAMA_CONTEXT_LENGTH={context} and no larger num_ctx in any client, or " * (context >= 2048)
            yield (
                f"{model.name} is {1 - model.size_vram / model.size:.0%} on the CPU, which makes it several times "
                f"slower. Try {shorter}a smaller quantization."
            )


def _reloads(records: Sequence[Record]) -> Iterator[str]:
    reloading = [record for record in records if record.reloaded]
    if len(reloading) < 3:
        return
    rivals = {record.model for record in reloading}
    asked = Counter((record.model, record.options) for record in records if record.model in rivals)
    by_use = [runner for runner, _ in asked.most_common()]
    for (caller, model, options), count in Counter((r.caller, r.model, r.options) for r in reloading).most_common(3):
        usual = next(theirs for name, theirs in by_use if name == model)
        if count > 1 and options != usual:
            yield (
                f"{caller} forced {count} reloads of {model} by asking for {_shown(options)}, unlike other requests. "
                f"Try {_shown(usual)} in that client too."
            )
        elif count > 1 and model != (other := by_use[0][0]):
            yield (
                f"{caller} forced {count} reloads by asking for {model}, which pushes out {other}. Try {other} in "
                "that client too or, if both fit in VRAM, OLLAMA_MAX_LOADED_MODELS=2."
            )


def _shown(options: tuple[tuple[str, float], ...]) -> str:
    return " ".join(f"{name}={value}" for name, value in options) or "the default options"


def _one_caller(records: Sequence[Record]) -> Iterator[str]:
    callers = Counter(record.caller for record in records if not record.names_user)
    if not callers or len(records) < 4 * FEW:
        return
    caller, count = callers.most_common(1)[0]
    # People read streams. A script that does not is one caller, and rightly so.
    streams = [record for record in records if record.caller == caller and record.report.streamed]
    readers = sum(record.wait - record.own_limit_wait > NOTICEABLE_WAIT for record in streams)
    if count >= 0.9 * len(records) and readers >= FEW:
        yield (
            f"{count} of the last {len(records)} requests came from {caller}. If that is several people, they "
            "wait for each other as one caller. For Open WebUI, set ENABLE_FORWARD_USER_INFO_HEADERS=true (and "
            "forwardsUsers: true on its key); behind another proxy, set server.trustedProxies; or give out keys."
        )
