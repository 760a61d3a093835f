"""`check`: validate the configuration, and print the limits in force."""

from argparse import Namespace

from sidecar.cli import Failure
from sidecar.config.consistency import points_at_itself
from sidecar.config.load import ConfigError, load
from sidecar.config.rules import Rulebook


def run(arguments: Namespace) -> None:
    try:
        settings = load(arguments.config)
    except ConfigError as error:
        raise Failure(str(error), 2) from None
    if points_at_itself(settings):
        raise Failure(f"{arguments.config}: upstream.url points the sidecar at itself; give Ollama's address", 2)
    queue, keys = settings.queue, len(settings.auth.keys)
    print(f"{arguments.config} is valid." if arguments.config else "No --config was given, so these are the defaults.")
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
    print(f"Keys: {keys:,}, and one is required." if keys else "Keys: none, so anyone who can connect is served.")
    for fallback in settings.fallbacks:
        print(f"Fallback: {fallback.model} to {fallback.to} at {fallback.url or settings.upstream.url}.")
