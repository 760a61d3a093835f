"""Which limits a request meets. Each comes from the most specific rule that sets it."""

from dataclasses import replace
from functools import lru_cache
from math import ceil
from typing import NamedTuple

from sidecar.config.settings import RateLimiting, Rule
from sidecar.core.limits import Limit

# Only a guard against runaway loops.
DEFAULT_RATE, DEFAULT_BURST = 100.0, 1000


class KeyedLimit(NamedTuple):
    limit: Limit
    key: str  # what it is counted by

    def __str__(self) -> str:
        limit = self.limit
        if limit.rate is None:
            return f"{limit.capacity:,.0f} {limit.unit} a day by {self.key}"
        size = (
            f"{limit.capacity:,.0f} tokens a minute"
            if limit.unit == "tokens"
            else f"{limit.rate:g} requests a second, burst {limit.capacity:g},"
        )
        return f"{size} by {self.key}, {'rejects' if limit.rejects else 'holds'} when empty"


class Rulebook:
    def __init__(self, settings: RateLimiting) -> None:
        general = settings.global_
        if general.rate is None:
            general = replace(general, rate=DEFAULT_RATE, burst=general.burst or DEFAULT_BURST)
        rules: dict[str, Rule] = {
            "global": general,
            **{f"route:{rule.path}": rule for rule in settings.routes},
            **{f"model:{rule.name}": rule for rule in settings.models},
            **{f"group:{rule.name}": rule for rule in settings.groups},
        }
        self.rules = {name: _limits(name, rule) for name, rule in rules.items()} if settings.enabled else {}
        self.limits_for = lru_cache(maxsize=1024)(self._resolve)

    @property
    def limits(self) -> list[Limit]:
        return [keyed.limit for rule in self.rules.values() for keyed in rule]

    def describe(self) -> list[str]:
        return [f"{name}: {keyed}" for name, rule in self.rules.items() for keyed in rule] or ["none"]

    def _resolve(self, group: str | None, model: str, path: str) -> tuple[KeyedLimit, ...]:
        names = ["global", f"route:{path}", f"model:{model}", *([f"group:{group}"] if group else [])]
        by_kind = {
            (keyed.limit.unit, keyed.limit.rate is None): keyed for name in names for keyed in self.rules.get(name, ())
        }
        return tuple(by_kind.values())


def _limits(name: str, rule: Rule) -> list[KeyedLimit]:
    rejects = rule.when_empty == "reject"
    limits = []
    if rule.rate:
        limits.append(Limit(name, "requests", rule.burst or ceil(rule.rate), rule.rate, rejects))
    if rule.tokens_per_minute:
        limits.append(Limit(name, "tokens", rule.tokens_per_minute, rule.tokens_per_minute / 60, rejects))
    if rule.requests_per_day:
        limits.append(Limit(name, "requests", rule.requests_per_day))
    if rule.tokens_per_day:
        limits.append(Limit(name, "tokens", rule.tokens_per_day))
    return [KeyedLimit(limit, rule.key) for limit in limits]
