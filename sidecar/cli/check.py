"""`check`: validate the configuration, and print the limits in force."""

from argparse import Namespace

from sidecar.cli import Failure
from sidecar.cli.installer import paths
from sidecar.cli.keys import describe, real_keys
from sidecar.cli.overrides import variables_in_use, with_overrides
from sidecar.config.load import ConfigError, load
from sidecar.config.rules import Rulebook
from sidecar.config.settings import Settings, spelled
from sidecar.protocol.text import escaped


def run(arguments: Namespace) -> None:
    path = arguments.config or (paths.CONFIG if paths.CONFIG.exists() else None)
    try:
        settings = with_overrides(load(path))
    except ConfigError as error:
        raise Failure(str(error), 2) from None
    queue = settings.queue
    print(f"{path} is valid." if path else "There is no --config and no installed file, so these are the defaults.")
    if variables := variables_in_use():
        print(f"Set by the environment: {', '.join(variables)}.")
    print(f"Listens on {settings.server.listen}, in front of {settings.upstream.url}.")
    print("Rate limits:", *Rulebook(settings.rate_limiting).describe(), sep="\n  ")
    print(
        "Queue:",
        f"leak rate: {f'{queue.leak_rate:g} starts a second' if queue.leak_rate else 'as fast as the GPU finishes'}",
        f"slots: {queue.slots or 'found for each model'}",
        f"capacity: {queue.capacity:,} requests or {queue.max_bytes / (1 << 20):,.0f} MB",
        f"longest wait: {'as long as the client stays' if queue.max_wait is None else f'{queue.max_wait:g} s'}",
        f"longest turn: {'as long as it pays' if queue.max_turn is None else f'{queue.max_turn:g} s'}",
        sep="\n  ",
    )
    _print_callers(settings)
    for guard in settings.guards:
        pins = (f"{spelled(name)} {value}" for name, value in vars(guard).items() if isinstance(value, int))
        print(f"Guard: {guard.model} has {', '.join(pins)}.")
    for fallback in settings.fallbacks:
        print(f"Fallback: {fallback.model} to {fallback.to} at {fallback.url or settings.upstream.url}.")


def _print_callers(settings: Settings) -> None:
    keys = real_keys(settings)
    others = "and one is required" if settings.auth.needs_key else "and anyone who can connect is served without one"
    print(f"Keys: {len(keys) or 'none'}, {others}.")
    for key in keys:
        print(f"  {key.name}: {describe(key) or 'no settings of its own'}")
    for rule in settings.callers:
        print(f"Callers that match {escaped(rule.match)}: {describe(rule) or 'as anybody'}.")
