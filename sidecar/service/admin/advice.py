"""Advice for the operator, drawn from the last requests. Each piece names the value to try."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from sidecar.config.rules import DEFAULT_BURST
from sidecar.config.settings import Settings
from sidecar.core.policy import RateLimit
from sidecar.protocol.models import model_matches, parse_model
from sidecar.proxy.handler import Proxy
from sidecar.proxy.refusal import Outcome
from sidecar.proxy.upstream.catalog import Model
from sidecar.service.admin.recent_records import Ended
from sidecar.service.admin.reload_advice import on_reloads

# With fewer requests than these, a pattern could be chance.
FEW = 5
MANY = 100
NOTICEABLE_WAIT = 0.05
VRAM_MARGIN = 1 << 30  # that llama-server leaves free
QUANTIZED_CONTEXT = "OLLAMA_KV_CACHE_TYPE=q8_0 with OLLAMA_FLASH_ATTENTION=1"


class _Limited(NamedTuple):
    """A request under a limit on requests."""

    ended: Ended
    remaining: float


class _Span(NamedTuple):
    began: float
    ended: float


def advise(recent: Sequence[Ended], proxy: Proxy) -> list[str]:
    catalog = proxy.catalog
    advice = [*_on_the_cpu(proxy.health.loaded, catalog.has_llama_server), *_rereads(recent, catalog.has_llama_server)]
    advice += on_reloads(recent, proxy.settings.guards, proxy.health.loaded)
    advice += [*_one_caller(recent), *_missing_models(proxy.settings, catalog.names)]
    by_limit: dict[RateLimit, list[_Limited]] = defaultdict(list)
    for ended in recent:
        bucket = ended.queue.request_bucket
        if bucket:
            by_limit[bucket.limit].append(_Limited(ended, bucket.remaining))
    for limit in proxy.tickets.rules.rate_limits:  # only those in force, so advice that was taken is not repeated
        if by_limit[limit]:
            advice += _rate_too_low(limit, by_limit[limit], recent)
            advice += _burst_unused(limit, by_limit[limit])
    return advice


def _rate_too_low(limit: RateLimit, under_it: list[_Limited], recent: Sequence[Ended]) -> Iterator[str]:
    # A token budget holds requests too, and then their request bucket is not to blame.
    stopped = [ended for ended, remaining in under_it if remaining < 1 and _was_stopped(ended)]
    if len(stopped) < max(FEW, len(under_it) / 2):
        return
    busy = _busy_share(recent, _spans_limited(stopped, limit.rate))
    if busy < 0.5:
        rate = float(f"{limit.rate * min(10.0, 0.8 / max(busy, 0.01)):.2g}")
        yield (
            f"{limit.rule} held or refused {len(stopped)} of its last {len(under_it)} requests while the GPU was idle "
            f"{1 - busy:.0%} of the time. Try rate: {rate:g} (now {limit.rate:g})."
        )


def _was_stopped(ended: Ended) -> bool:
    return ended.queue.ticket.wait.own_limit > NOTICEABLE_WAIT or ended.record.outcome is Outcome.RATE_LIMITED


def _spans_limited(stopped: list[Ended], rate: float) -> list[_Span]:
    """The spans of time in which some request was being limited. Each refusal stands for one token's time."""
    spans: list[_Span] = []
    for span in sorted(_Span(one.at - max(one.record.seconds, 1 / rate), one.at) for one in stopped):
        if spans and span.began <= spans[-1].ended:
            spans[-1] = _Span(spans[-1].began, max(spans[-1].ended, span.ended))
        else:
            spans.append(span)
    return spans


def _busy_share(recent: Sequence[Ended], spans: list[_Span]) -> float:
    """How much of the spans the GPU worked, for anybody."""
    ends = [span.ended for span in spans]
    worked = 0.0
    for ended, _, queue in recent:
        began = ended - queue.ticket.gpu_seconds
        for index in range(bisect(ends, began), len(spans)):
            if spans[index].began >= ended:
                break
            worked += min(ended, spans[index].ended) - max(began, spans[index].began)
    return worked / sum(span.ended - span.began for span in spans)


def _burst_unused(limit: RateLimit, under_it: list[_Limited]) -> Iterator[str]:
    used = max(1, limit.capacity - int(min(remaining for _, remaining in under_it)))
    if len(under_it) >= MANY and limit.capacity != DEFAULT_BURST and used <= limit.capacity / 4:
        yield (
            f"{limit.rule} has a burst of {limit.capacity:g}, and its last {len(under_it)} requests never needed "
            f"more than {used:g}. Try burst: {2 * used:g}."
        )


def _on_the_cpu(loaded: Iterable[Model], has_llama_server: bool) -> Iterator[str]:
    for model in loaded:
        if 0 < model.size_vram < model.size:
            cures = []
            if has_llama_server and model.size - model.size_vram < VRAM_MARGIN:
                cures.append("LLAMA_ARG_FIT_TARGET=256, which leaves less VRAM unused")
            cures.append(QUANTIZED_CONTEXT)
            context = model.context_length // 2 or 8192
            if context >= 2048:
                cures.append(f"OLLAMA_CONTEXT_LENGTH={context} and no larger num_ctx in any client")
            yield (
                f"{model.name} is {1 - model.size_vram / model.size:.0%} on the CPU, which makes it several times "
                f"slower. Try {'; or '.join(cures)}; or a smaller quantization."
            )


def _rereads(recent: Sequence[Ended], has_llama_server: bool) -> Iterator[str]:
    lost = [queue.ticket.reread_seconds for _, _, queue in recent if queue.ticket.reread_seconds]
    worked = sum(queue.ticket.gpu_seconds for _, _, queue in recent)
    if len(lost) < FEW or sum(lost) < worked / 10:
        return
    cache = "Ollama 0.30 or later, which keeps prompts in RAM"
    if has_llama_server:
        cache = "LLAMA_ARG_CACHE_RAM=32768, if the machine has 32 GiB of RAM to spare"
    yield (
        f"{len(lost)} requests spent {sum(lost):.0f} s, of {worked:.0f} s of work in all, on prompts that had been "
        f"cached before. Try {cache}; or OLLAMA_NUM_PARALLEL=2, in the room that {QUANTIZED_CONTEXT} makes."
    )


def _missing_models(settings: Settings, installed: Collection[str]) -> Iterator[str]:
    grants = (*settings.callers, *settings.auth.keys)
    elsewhere = [parse_model(fallback.to).full for fallback in settings.fallbacks if fallback.url]
    named = [
        *(rule.name for rule in settings.rate_limiting.models),
        *(item.model for item in settings.guards),
        *(item.model for item in settings.fallbacks),
        *(parse_model(fallback.to).name for fallback in settings.fallbacks if not fallback.url),
        *(model for grant in grants for model in grant.models or ()),
    ]
    for pattern in dict.fromkeys(named) if installed else ():
        if not pattern.endswith("cloud") and not any(model_matches(pattern, name) for name in (*installed, *elsewhere)):
            close = get_close_matches(pattern, installed, n=1)
            mend = f"Did you mean {close[0]}?" if close else "Check its spelling, or pull it."
            yield f"The configuration names {pattern}, and the upstream has no such model. {mend}"


def _one_caller(recent: Sequence[Ended]) -> Iterator[str]:
    callers = Counter(record.caller for _, record, _ in recent if not record.names_user)
    if not callers or len(recent) < 4 * FEW:
        return
    caller, count = callers.most_common(1)[0]
    # People read streams. A script that does not is one caller, and rightly so.
    streams = [queue for _, record, queue in recent if record.caller == caller and queue.usage and queue.usage.streamed]
    readers = sum(queue.ticket.wait.own_requests > NOTICEABLE_WAIT for queue in streams)
    if count >= 0.9 * len(recent) and readers >= FEW:
        yield (
            f"{count} of the last {len(recent)} requests came from {caller}. If that is several people, they "
            "wait for each other as one caller. For Open WebUI, set ENABLE_FORWARD_USER_INFO_HEADERS=true (and "
            "forwardsUsers: true on its key); behind another proxy, set server.trustedProxies; or give out keys."
        )
