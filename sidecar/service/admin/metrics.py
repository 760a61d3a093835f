"""Prometheus metrics. No caller can make a label take more than a fixed number of values."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache
from math import inf
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from sidecar.core.request import Priority, Usage
from sidecar.core.snapshot import Wait
from sidecar.proxy.record import UNKNOWN_MODEL, QueueRecord, Record
from sidecar.proxy.scheduler_driver import SchedulerDriver
from sidecar.proxy.upstream.health import Health

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_VALUES = 200
_CAUSES = (*Wait._fields, "model_load")
_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)
_RATIOS = (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2)


class _BoundedLabel:
    """The first MOST_VALUES values stand for themselves, and the rest share one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, value: str) -> str:
        if len(self._seen) < MOST_VALUES:
            self._seen.add(value)
        return value if value in self._seen else "(others)"


class RequestMetrics:
    """Those that count the requests that have ended."""

    def __init__(self, registry: CollectorRegistry) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._caller = _BoundedLabel()
        self._model = _BoundedLabel()

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"sidecar_{name}", meaning, labels, registry=registry).labels)

        self._requests = counter("requests", "Requests that ended", "route", "model", "outcome")
        self._tokens = counter("llm_tokens", "LLM tokens used", "model", "direction")
        self._gpu = counter("gpu_seconds", "GPU time used", "caller")
        self._waits = counter("wait_cause_seconds", "Time waited, by cause", "cause")
        self._wasted = counter("wasted_gpu_seconds", "GPU time thrown away by interruptions and retries", "model")
        self._events = counter(
            "events", "Reloads, retries, interruptions, continuations and fallbacks", "model", "event"
        )
        waits = Histogram("sidecar_wait_seconds", "Time held", ["priority"], buckets=_SECONDS, registry=registry)
        self._wait = cache(waits.labels)
        self._forecast_error = Histogram(
            "sidecar_forecast_error_ratio",
            "How far the forecast was off, as a share of the wait, for waits over a second",
            buckets=_RATIOS,
            registry=registry,
        )
        # Prometheus sees no increase in a series' first value. So each that can be foreseen begins at 0.
        for cause in _CAUSES:
            self._waits(cause)
        for priority in Priority:
            self._wait(priority.name.lower())

    def add(self, record: Record) -> None:
        queue = record.queue
        if not queue:
            self._requests(record.route, "", record.outcome).inc()
            return
        model = self._model(queue.model) if queue.model_exists else UNKNOWN_MODEL
        self._requests(record.route, model, record.outcome).inc()
        self._add_setbacks(queue, model)
        if queue.usage:
            self._add_use(record, queue, queue.usage, model)
            self._add_wait(queue)

    def _add_use(self, record: Record, queue: QueueRecord, usage: Usage, model: str) -> None:
        self._tokens(model, "input").inc(usage.prompt_tokens)
        self._tokens(model, "output").inc(usage.output_tokens)
        self._gpu(record.caller if record.is_configured else self._caller(record.caller)).inc(queue.ticket.gpu_seconds)
        if queue.load_payer:
            self._gpu(self._caller(queue.load_payer)).inc(queue.ticket.load_seconds)

    def _add_wait(self, queue: QueueRecord) -> None:
        ticket = queue.ticket
        waited = ticket.wait.total
        self._wait(queue.priority).observe(waited)
        for cause, seconds in zip(_CAUSES, (*ticket.wait, ticket.load_seconds), strict=True):
            if seconds:
                self._waits(cause).inc(seconds)
        if waited > 1 and ticket.forecast is not None:
            self._forecast_error.observe(abs(ticket.forecast - waited) / waited)

    def _add_setbacks(self, queue: QueueRecord, model: str) -> None:
        """Looking a series up makes it, so a model has these from its first request on."""
        ticket = queue.ticket
        for series, amount in (
            (self._wasted(model), ticket.wasted_seconds),
            (self._events(model, "reload"), ticket.evicted),
            (self._events(model, "retry"), queue.retries),
            (self._events(model, "interruption"), ticket.interruptions),
            (self._events(model, "continuation"), ticket.was_continued),
            (self._events(model, "fallback"), queue.fallback_from is not None),
        ):
            if amount:
                series.inc(amount)


class Gauge(NamedTuple):
    name: str
    meaning: str
    read: Callable[[], float]


class LiveMetrics(Collector):
    """Those that are read at each scrape."""

    def __init__(
        self, registry: CollectorRegistry, driver: SchedulerDriver, health: Health, gauges: Iterable[Gauge]
    ) -> None:
        self._registry = registry
        self._clock = driver.clock
        self._views = driver.views
        self._health = health
        self._gauges = tuple(gauges)
        self._key = _BoundedLabel()
        ProcessCollector(namespace="sidecar", registry=registry)
        registry.register(self)

    def render(self) -> bytes:
        """Everything in the registry."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        now = self._clock()
        snapshot = self._views.snapshot(now)
        for name, meaning, value in (
            ("queue_depth", "Requests waiting", snapshot.waiting),
            ("queue_bytes", "Bytes of the requests waiting", snapshot.waiting_bytes),
            ("oldest_wait_seconds", "How long the oldest waiting request has waited", snapshot.oldest_wait),
            ("running", "Requests sent upstream", snapshot.running),
            ("upstream_up", "1 if the upstream answered when last asked", self._health.answers),
            ("breaker_open", "1 while a circuit breaker is not closed", bool(snapshot.outages)),
            *((gauge.name, gauge.meaning, gauge.read()) for gauge in self._gauges),
        ):
            yield GaugeMetricFamily(f"sidecar_{name}", meaning, value)
        for name, meaning, seconds in (
            ("gpu_busy_seconds", "Time with a request running", snapshot.busy_seconds),
            ("gpu_paused_seconds", "Time kept idle for a warm caller", snapshot.paused_seconds),
        ):
            yield CounterMetricFamily(f"sidecar_{name}", meaning, seconds)

        slots = GaugeMetricFamily("sidecar_slots", "Requests that a loaded model runs at once", labels=["model"])
        on_gpu = GaugeMetricFamily("sidecar_model_on_gpu_ratio", "Share of a loaded model in VRAM", labels=["model"])
        for model, weights in self._health.loaded.items():
            slots.add_metric([model.name], snapshot.slots_of(weights))
            if model.size:  # a router tells none
                on_gpu.add_metric([model.name], model.size_vram / model.size)
        yield from (slots, on_gpu, self._tokens_remaining(now))

    def _tokens_remaining(self, now: float) -> Metric:
        lowest: dict[tuple[str, str, str], float] = {}
        for account, level in self._views.bucket_levels(now).items():
            labels = (account.rule, account.unit, self._key(account.key))
            if level < lowest.get(labels, inf):
                lowest[labels] = level
        family = GaugeMetricFamily("sidecar_tokens_remaining", "A bucket's level", labels=["rule", "unit", "key"])
        for labels, level in lowest.items():
            family.add_metric(labels, level)
        return family
