"""Settings that are each valid alone, but not together."""

from collections.abc import Iterator, Sequence
from typing import Any

from sidecar.config import values
from sidecar.config.settings import Guard, Settings
from sidecar.protocol.models import parse_model

Problems = Iterator[tuple[str, str]]


def contradictions(settings: Settings) -> Problems:
    """Each setting at fault, and how to mend it."""
    limits, keys = settings.rate_limiting, settings.auth.keys
    for name, rules, attribute in (
        ("models", limits.models, "name"),
        ("routes", limits.routes, "path"),
        ("groups", limits.groups, "name"),
    ):
        yield from _repeats(f"rateLimiting.{name}", rules, attribute)
        for index, rule in enumerate(rules):
            if rule.burst and not rule.rate:
                yield f"rateLimiting.{name}[{index}].burst", "a burst needs a rate beside it; add one"
    for index, key in enumerate(keys):
        if key != settings.auth.by_digest[key.sha256]:
            yield f"auth.keys[{index}].sha256", "the same as in a later key with other settings; remove one"
    yield from _repeats("fallbacks", settings.fallbacks, "model")

    groups = {group.name for group in limits.groups}
    for name, grants in (("auth.keys", keys), ("callers", settings.callers)):
        for index, grant in enumerate(grants):
            if grant.group and grant.group not in groups:
                yield f"{name}[{index}].group", f"no group is named {grant.group}; add it to rateLimiting.groups"
    for index, guard in enumerate(settings.guards):
        if guard == Guard(guard.model):
            yield f"guards[{index}]", "it guards nothing; add numCtx, keepAlive or maxTokens"
    for index, fallback in enumerate(settings.fallbacks):
        if not fallback.url and parse_model(fallback.to).name in ("", fallback.model):
            yield (f"fallbacks[{index}].to", "name another model of this Ollama, or add the url of another server")
        if fallback.api_key_env and not fallback.url:
            yield f"fallbacks[{index}].apiKeyEnv", "a key needs the url that it is for; add one"
        if fallback.slots and not fallback.url:
            yield f"fallbacks[{index}].slots", "these are another server's; add its url, or use queue.slots"


def points_at_itself(settings: Settings) -> bool:
    """Not among the contradictions, because a flag may yet change either address."""
    listen, upstream = settings.server.listen.reachable, values.address(settings.upstream.url)
    hosts = {host.replace("localhost", "127.0.0.1") for host in (listen.host, upstream.host)}
    return listen.port == upstream.port and len(hosts) == 1


def _repeats(setting: str, items: Sequence[Any], attribute: str) -> Problems:
    seen: dict[Any, int] = {}
    for index, item in enumerate(items):
        if (first := seen.setdefault(getattr(item, attribute), index)) != index:
            yield f"{setting}[{index}].{attribute}", f"the same as in {setting}[{first}]; remove one"
