"""Advice for the operator, drawn from the last requests. Each piece names the value to try."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from sidecar.config.rules import DEFAULT_BURST
from sidecar.core.limits import Limit
from sidecar.proxy.catalog import Model
from sidecar.proxy.exchange import Record

# With fewer requests than these, a pattern could be chance.
FEW, MANY = 5, 100


def advise(records: Sequence[Record], busy_share: float, loaded: Sequence[Model]) -> list[str]:
    by_limit: dict[Limit, list[Record]] = defaultdict(list)
    for record in records:
        if record.bucket:
            by_limit[record.bucket.limit].append(record)
    advice = [*_on_the_cpu(loaded), *_reloads(records), *_one_caller(records)]
    for limit, under_it in by_limit.items():
        advice += [*_rate_too_low(limit, under_it, busy_share), *_burst_unused(limit, under_it)]
    return advice


def _rate_too_low(limit: Limit, records: list[Record], busy_share: float) -> Iterator[str]:
    held = sum(record.own_limit_wait > 0.05 or record.outcome == "rate_limited" for record in records)
    if limit.rate and held >= FEW and held >= len(records) / 2 and busy_share < 0.5:
        factor = min(10.0, 0.8 / max(busy_share, 0.01))
        yield (
            f"{limit.rule} held or refused {held} of its last {len(records)} requests while the GPU was idle "
            f"{1 - busy_share:.0%} of the time. Try rate: {float(f'{limit.rate * factor:.2g}'):g} (now {limit.rate:g})."
        )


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
            context = max(2048, model.context_length // 2) if model.context_length else 8192
            yield (
                f"{model.name} is {1 - model.size_vram / model.size:.0%} on the CPU, which makes it several times "
                f"slower. Try OLLAMA_CONTEXT_LENGTH={context}, and no larger num_ctx in any client."
            )


def _reloads(records: Sequence[Record]) -> Iterator[str]:
    reloads = Counter((record.caller, record.runner) for record in records if record.reloaded)
    if reloads.total() < FEW - 2:
        return
    usual = Counter(record.runner for record in records if record.ran).most_common(1)[0][0]
    for (caller, runner), count in reloads.most_common(3):
        if runner != usual and count > 1:
            yield (
                f"{caller} forced {count} reloads by asking for {runner}, while most requests ask for {usual}. "
                f"Try {usual} in that client too."
            )


def _one_caller(records: Sequence[Record]) -> Iterator[str]:
    callers = Counter(record.caller for record in records if not record.names_user)
    if not callers or len(records) < 4 * FEW:
        return
    caller, count = callers.most_common(1)[0]
    if count >= 0.9 * len(records) and sum(record.depth > 0 for record in records) >= FEW:
        yield (
            f"{count} of the last {len(records)} requests came from {caller}. If that is several people, they "
            "wait for each other as one caller. For Open WebUI, set ENABLE_FORWARD_USER_INFO_HEADERS=true (and "
            "forwardsUsers: true on its key); behind another proxy, set server.trustedProxies; or give out keys."
        )
