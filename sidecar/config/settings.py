"""Every setting, with its default and the parser of its value. In the file the names are camelCase."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Network, IPv6Network
from typing import Annotated as Parsed

from sidecar.config import values as v
from sidecar.core.policy import Policy
from sidecar.core.request import Priority

_POLICY = Policy()  # the scheduler's own defaults


@dataclass(frozen=True)
class Server:
    listen: Parsed[v.Address, v.address] = field(default=v.Address("127.0.0.1", 11435))
    allowed_hosts: tuple[Parsed[str, v.host], ...] = ()
    trusted_proxies: tuple[Parsed[IPv4Network | IPv6Network, v.network], ...] = ()
    max_body_size: Parsed[int, v.size] = 64 << 20
    max_connections: Parsed[int, v.count] = 20_000
    client_timeout: Parsed[float, v.positive_duration] = 60.0
    drain_timeout: Parsed[float, v.duration] = 80.0


@dataclass(frozen=True)
class Upstream:
    url: Parsed[str, v.url] = "http://127.0.0.1:11434"
    api_key_env: Parsed[str | None, v.variable] = None
    outage_wait: Parsed[float, v.duration] = _POLICY.outage_wait
    retries: Parsed[int, v.count_or_zero] = 3
    retry_on: tuple[Parsed[int, v.status], ...] = (429, 502, 503, 504)
    silence_timeout: Parsed[float | None, v.positive_duration] = 3600.0


@dataclass(frozen=True, kw_only=True)
class Rule:
    rate: Parsed[float | None, v.rate] = None
    burst: Parsed[int | None, v.count] = None
    key: Parsed[str, v.limit_key] = "caller"
    when_empty: Parsed[str, v.when_empty] = "hold"
    tokens_per_minute: Parsed[int | None, v.count] = None
    requests_per_day: Parsed[int | None, v.count] = None
    tokens_per_day: Parsed[int | None, v.count] = None


@dataclass(frozen=True, kw_only=True)
class ModelRule(Rule):
    name: Parsed[str, v.model]


@dataclass(frozen=True, kw_only=True)
class RouteRule(Rule):
    path: Parsed[str, v.route]


@dataclass(frozen=True, kw_only=True)
class GroupRule(Rule):
    name: Parsed[str, v.name]


@dataclass(frozen=True)
class RateLimiting:
    enabled: Parsed[bool, v.flag] = True
    global_: Rule = field(default_factory=Rule)
    models: tuple[ModelRule, ...] = ()
    routes: tuple[RouteRule, ...] = ()
    groups: tuple[GroupRule, ...] = ()


@dataclass(frozen=True)
class Queue:
    leak_rate: Parsed[float | None, v.auto_or(v.rate)] = None
    slots: Parsed[int | None, v.auto_or(v.count)] = None
    capacity: Parsed[int, v.count_or_zero] = _POLICY.capacity
    max_bytes: Parsed[int, v.size] = 1 << 30
    max_wait: Parsed[float | None, v.duration] = None
    max_run: Parsed[float | None, v.positive_duration] = None
    keep_alive_after: Parsed[float | None, v.positive_duration] = 25.0
    max_turn: Parsed[float | None, v.auto_or(v.duration)] = _POLICY.max_turn
    preempt: Parsed[bool, v.flag] = _POLICY.preempts


@dataclass(frozen=True, kw_only=True)
class Grant:
    """What a key or a rule says of a caller. None leaves it to the next."""

    group: Parsed[str | None, v.name] = None
    weight: Parsed[float | None, v.positive] = None
    priority: Parsed[Priority | None, v.priority] = None
    models: tuple[Parsed[str, v.model_pattern], ...] | None = None


@dataclass(frozen=True, kw_only=True)
class CallerRule(Grant):
    match: Parsed[str, v.caller_pattern]


@dataclass(frozen=True)
class Guard:
    model: Parsed[str, v.model_pattern]
    num_ctx: Parsed[int | None, v.count] = None
    keep_alive: Parsed[int | None, v.keep_alive] = None
    max_tokens: Parsed[int | None, v.count] = None


@dataclass(frozen=True, kw_only=True)
class Key(Grant):
    name: Parsed[str, v.name]
    sha256: Parsed[str, v.digest]
    forwards_users: Parsed[bool, v.flag] = False
    manage_models: Parsed[bool, v.flag] = False


@dataclass(frozen=True)
class Auth:
    required: Parsed[bool, v.flag] = True
    keys: tuple[Key, ...] = ()

    @property
    def needs_key(self) -> bool:
        return self.required and bool(self.keys)

    @property
    def reads_keys(self) -> bool:
        """Otherwise a key that is sent is the upstream's business."""
        return bool(self.keys) or not self.required

    @cached_property
    def by_digest(self) -> dict[str, Key]:
        return {key.sha256: key for key in self.keys}

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(key.name for key in self.keys)


@dataclass(frozen=True)
class Admin:
    token_env: Parsed[str | None, v.variable] = None
    public_metrics: Parsed[bool, v.flag] = False
    public_status: Parsed[bool, v.flag] = False


@dataclass(frozen=True)
class Price:
    input: Parsed[float, v.price] = 0.0
    output: Parsed[float, v.price] = 0.0


@dataclass(frozen=True)
class Fallback:
    model: Parsed[str, v.model]
    to: Parsed[str, v.remote_model]
    after_wait: Parsed[float | None, v.duration] = 120.0
    url: Parsed[str | None, v.url] = None
    api_key_env: Parsed[str | None, v.variable] = None
    slots: Parsed[int | None, v.count] = None


@dataclass(frozen=True)
class Cluster:
    url: Parsed[str | None, v.store_url] = None
    password_env: Parsed[str | None, v.variable] = None


@dataclass(frozen=True)
class Settings:
    server: Server = field(default_factory=Server)
    upstream: Upstream = field(default_factory=Upstream)
    rate_limiting: RateLimiting = field(default_factory=RateLimiting)
    queue: Queue = field(default_factory=Queue)
    callers: tuple[CallerRule, ...] = ()
    guards: tuple[Guard, ...] = ()
    auth: Auth = field(default_factory=Auth)
    admin: Admin = field(default_factory=Admin)
    prices: Mapping[Parsed[str, v.model], Price] = field(default_factory=dict)
    fallbacks: tuple[Fallback, ...] = ()
    cluster: Cluster = field(default_factory=Cluster)


def spelled(attribute: str) -> str:
    """A setting's name as it is written in the file."""
    first, *rest = attribute.split("_")
    return first + "".join(word.title() for word in rest)
