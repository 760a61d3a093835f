"""Advice on whoever makes Ollama load a model again, with the line of configuration that ends it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from sidecar.config.rules import pins_for
from sidecar.config.settings import Guard
from sidecar.protocol.models import parse_model
from sidecar.protocol.peek import Options
from sidecar.proxy.upstream.catalog import Model
from sidecar.service.admin.recent_records import Ended

MOST_NAMED = 3
_USUAL_CONTEXT = 8192  # where nothing shows which one the team needs


def on_reloads(recent: Sequence[Ended], guards: Sequence[Guard], loaded: Iterable[Model]) -> list[str]:
    return [*_by_options_or_model(recent, guards, loaded), *_by_unloading(recent, guards)]


def _by_options_or_model(recent: Sequence[Ended], guards: Sequence[Guard], loaded: Iterable[Model]) -> Iterator[str]:
    forced: dict[tuple[str, str], list[Ended]] = defaultdict(list)  # by caller and model
    for ended in recent:
        if ended.queue.ticket.evicted:
            forced[ended.record.caller, ended.queue.model].append(ended)
    if sum(map(len, forced.values())) < 3:
        return
    rivals = {model for _, model in forced}
    asked = Counter((queue.model, queue.options) for _, _, queue in recent if queue.model in rivals)
    usual_model = Counter(model for model, _ in asked.elements()).most_common(1)[0][0]
    for (caller, model), reloads in sorted(forced.items(), key=lambda item: -len(item[1]))[:MOST_NAMED]:
        usual = next(options for (name, options), _ in asked.most_common() if name == model)
        unusual = [ended for ended in reloads if ended.queue.options != usual]
        if len(unusual) > 1:
            cure = _cure(model, usual, unusual, pins_for(guards, (model,)).num_ctx, loaded)
            if cure:
                yield f"{caller} forced {len(unusual)} reloads of {model} by asking for {_asked(unusual)}. {cure}"
        elif len(reloads) > 1 and model != usual_model:
            yield (
                f"{caller} forced {len(reloads)} reloads by asking for {model}, which pushes out {usual_model}. "
                f"Try {usual_model} in that client too or, if both fit in VRAM, OLLAMA_MAX_LOADED_MODELS=2."
            )


def _cure(model: str, usual: Options, unusual: list[Ended], pinned: int | None, loaded: Iterable[Model]) -> str | None:
    differing = {name for ended in unusual for name, _ in set(ended.queue.options) ^ set(usual)}
    if "num_ctx" not in differing:
        return f"Try {_shown(usual)} in that client too."
    if pinned:
        is_from_before = all(dict(ended.queue.options).get("num_ctx", pinned) != pinned for ended in unusual)
        mend = f"Only Ollama's own API can carry the guard's numCtx, so set OLLAMA_CONTEXT_LENGTH={pinned} as well."
        return None if is_from_before else mend
    in_memory = (one.context_length for one in loaded if parse_model(one.name).name == model)
    asked = {dict(ended.queue.options).get("num_ctx") for ended in unusual}
    default = next((context for context in in_memory if context and context not in asked), _USUAL_CONTEXT)
    return _add_guard(model, f"numCtx: {dict(usual).get('num_ctx', default):.0f}")


def _by_unloading(recent: Sequence[Ended], guards: Sequence[Guard]) -> Iterator[str]:
    loads: Counter[tuple[str, str]] = Counter()  # by whoever had unloaded the model
    for _, record, queue in recent:
        culprit = queue.load_payer or (record.caller if record.unloads and queue.ticket.load_seconds else None)
        if culprit:
            loads[culprit, queue.model] += 1
    for (caller, model), count in loads.most_common(MOST_NAMED):
        if count > 1 and pins_for(guards, (model,)).keep_alive is None:
            cure = _add_guard(model, "keepAlive: 1h")
            yield f"{caller} forced {count} reloads of {model} by unloading it with keep_alive: 0. {cure}"


def _add_guard(model: str, pin: str) -> str:
    return f'To end it, add this line to the configuration: guards: [{{model: "{model}", {pin}}}]'


def _asked(reloads: list[Ended]) -> str:
    mixes = list(dict.fromkeys(_shown(ended.queue.options) for ended in reloads))
    more = f" and {len(mixes) - MOST_NAMED} more" if len(mixes) > MOST_NAMED else ""
    return f"{', '.join(mixes[:MOST_NAMED])}{more}, unlike other requests"


def _shown(options: Options) -> str:
    return " ".join(f"{name}={value}" for name, value in options) or "the default options"
