"""Which limits a request meets. Each comes from the most specific rule that sets it."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import lru_cache
from itertools import chain, product
from math import ceil
from typing import NamedTuple

from sidecar.config.settings import Guard, RateLimiting, Rule, Settings
from sidecar.core.policy import REQUESTS, TOKENS, Account, Policy, Quota, RateLimit
from sidecar.protocol.guards import Pins
from sidecar.protocol.models import model_matches

# Only a guard against runaway loops.
DEFAULT_RATE = 100.0
DEFAULT_BURST = 1000


class KeyedLimit(NamedTuple):
    limit: RateLimit | Quota
    key: str  # what it is counted by

    def __str__(self) -> str:
        if isinstance(self.limit, Quota):
            return f"{self.limit} by {self.key}"
        comma = "," if self.limit.unit == REQUESTS else ""
        return f"{self.limit}{comma} by {self.key}, {'rejects' if self.limit.rejects else 'holds'} when empty"


class Accounts(NamedTuple):
    buckets: tuple[Account, ...]
    quotas: tuple[Account, ...]


class Rulebook:
    def __init__(self, settings: RateLimiting) -> None:
        self._settings = settings
        general = settings.global_
        if general.rate is None:
            general = replace(general, rate=DEFAULT_RATE, burst=general.burst or DEFAULT_BURST)
        rules: dict[str, Rule] = {
            "global": general,
            **{f"route:{rule.path}": rule for rule in settings.routes},
            **{f"model:{rule.name}": rule for rule in settings.models},
            **{f"group:{rule.name}": rule for rule in settings.groups},
        }
        self._rules = {name: _limits(name, rule) for name, rule in rules.items()} if settings.enabled else {}
        limits = [keyed.limit for rule in self._rules.values() for keyed in rule]
        self.rate_limits = tuple(limit for limit in limits if isinstance(limit, RateLimit))
        self.quotas = tuple(limit for limit in limits if isinstance(limit, Quota))
        self.keys = tuple({keyed.key for rule in self._rules.values() for keyed in rule})  # that limits are counted by
        self.accounts_for = lru_cache(maxsize=1024)(self._accounts_for)

    def describe(self) -> list[str]:
        return [f"{name}: {keyed}" for name, rule in self._rules.items() for keyed in rule] or ["none"]

    def limits_for(self, group: str | None, model: str, path: str) -> tuple[KeyedLimit, ...]:
        general_to_specific = ["global", f"route:{path}", f"model:{model}"]
        if group:
            general_to_specific.append(f"group:{group}")
        by_kind = {}
        for name in general_to_specific:
            for keyed in self._rules.get(name, ()):
                by_kind[type(keyed.limit), keyed.limit.unit] = keyed
        return tuple(by_kind.values())

    def quotas_for(self, groups: tuple[str | None, ...], names: tuple[str, ...]) -> tuple[Account, ...]:
        """Those that a caller can meet, with any model and on any route."""
        models = ["", *(rule.name for rule in self._settings.models)]
        paths = ["", *(rule.path for rule in self._settings.routes)]
        met = (self._accounts_for(groups, model, path, names).quotas for model, path in product(models, paths))
        return tuple(dict.fromkeys(chain.from_iterable(met)))

    def _accounts_for(self, groups: tuple[str | None, ...], model: str, path: str, names: tuple[str, ...]) -> Accounts:
        """`names` are the caller's under each of `keys`."""
        buckets: list[Account] = []
        quotas: list[Account] = []
        for limit, key in dict.fromkeys(keyed for group in groups for keyed in self.limits_for(group, model, path)):
            accounts = quotas if isinstance(limit, Quota) else buckets
            accounts.append(Account(limit.rule, limit.unit, names[self.keys.index(key)]))
        return Accounts(tuple(buckets), tuple(quotas))


def pins_for(guards: Iterable[Guard], names: Collection[str]) -> Pins:
    """For a model with these names. Each value comes from the first guard that sets it."""
    matching = [guard for guard in guards if any(model_matches(guard.model, name) for name in names)]
    values = ([getattr(guard, pin) for guard in matching] for pin in Pins._fields)
    return Pins._make(next((value for value in of_pin if value is not None), None) for of_pin in values)


def policy_for(settings: Settings) -> Policy:
    rules = Rulebook(settings.rate_limiting)
    return Policy(
        leak_rate=settings.queue.leak_rate,
        slots=settings.queue.slots,
        capacity=settings.queue.capacity,
        max_bytes=settings.queue.max_bytes,
        max_wait=settings.queue.max_wait,
        max_turn=settings.queue.max_turn,
        preempts=settings.queue.preempt,
        outage_wait=settings.upstream.outage_wait,
        rate_limits=rules.rate_limits,
        quotas=rules.quotas,
        shares_limits=bool(settings.cluster.url),
    )


def _limits(name: str, rule: Rule) -> list[KeyedLimit]:
    rejects = rule.when_empty == "reject"
    limits: list[RateLimit | Quota] = []
    if rule.rate:
        limits.append(RateLimit(name, REQUESTS, rule.burst or ceil(rule.rate), rule.rate, rejects))
    if rule.tokens_per_minute:
        limits.append(RateLimit(name, TOKENS, rule.tokens_per_minute, rule.tokens_per_minute / 60, rejects))
    if rule.requests_per_day:
        limits.append(Quota(name, REQUESTS, rule.requests_per_day))
    if rule.tokens_per_day:
        limits.append(Quota(name, TOKENS, rule.tokens_per_day))
    return [KeyedLimit(limit, rule.key) for limit in limits]
