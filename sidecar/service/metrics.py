"""Prometheus metrics. No caller can make a label take more than a fixed number of values."""

from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.metrics import disable_created_metrics
from prometheus_client.registry import Collector

from sidecar.core.ticket import State
from sidecar.proxy.exchange import UNKNOWN_MODEL, Record
from sidecar.proxy.handler import Proxy

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
MOST_VALUES = 200
_SECONDS = (0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 900, 3600)
_RATIOS = (0.05, 0.1, 0.2, 0.3, 0.5, 1, 2)


class Bounded:
    """The first MOST_VALUES values stand for themselves, and the rest share one."""

    def __init__(self) -> None:
        self._seen: set[str] = set()

    def __call__(self, value: str) -> str:
        if len(self._seen) < MOST_VALUES:
            self._seen.add(value)
        return value if value in self._seen else "(others)"


class Metrics(Collector):
    def __init__(self, proxy: Proxy) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._proxy = proxy
        self._registry = registry = CollectorRegistry()
        self._gauges: list[tuple[str, str, Callable[[], float]]] = []
        self._caller, self._model, self._key = Bounded(), Bounded(), Bounded()

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"sidecar_{name}", meaning, labels, registry=registry).labels)

        self._requests = counter("requests", "Requests that ended", "route", "model", "outcome")
        self._tokens = counter("llm_tokens", "LLM tokens used", "model", "direction")
        self._gpu = counter("gpu_seconds", "GPU time used", "caller")
        self._waits = counter("wait_cause_seconds", "Time waited, by cause", "cause")
        self._wasted = counter("wasted_gpu_seconds", "GPU time of attempts that were given up", "model")
        self._events = counter("events", "Reloads, retries, interruptions and fallbacks", "model", "event")
        waits = Histogram("sidecar_wait_seconds", "Time held", ["priority"], buckets=_SECONDS, registry=registry)
        self._wait = cache(waits.labels)
        self._forecast_error = Histogram(
            "sidecar_forecast_error_ratio",
            "How far the forecast was off, as a share of the wait, for waits over a second",
            buckets=_RATIOS,
            registry=registry,
        )
        ProcessCollector(namespace="sidecar", registry=registry)
        registry.register(self)

    def add_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        self._gauges.append((name, meaning, read))

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def add(self, record: Record) -> None:
        model = self._model(record.model) if record.model_exists else UNKNOWN_MODEL if record.queued else ""
        self._requests(record.route, model, record.outcome).inc()
        if not record.ran:
            return
        self._tokens(model, "input").inc(record.report.prompt_tokens)
        self._tokens(model, "output").inc(record.report.output_tokens)
        self._gpu(record.caller if record.is_configured else self._caller(record.caller)).inc(record.gpu_seconds)
        self._wait(record.priority).observe(record.wait)
        if record.wait or record.load_wait:
            self._waits("own_limit").inc(record.own_limit_wait)
            self._waits("other_callers").inc(max(0.0, record.wait - record.own_limit_wait))
            self._waits("model_load").inc(record.load_wait)
        if record.wait > 1:
            self._forecast_error.observe(abs(record.forecast - record.wait) / record.wait)
        if record.wasted_seconds:
            self._wasted(model).inc(record.wasted_seconds)
        for event, count in (
            ("reload", record.reloaded),
            ("retry", record.retries),
            ("interruption", record.interruptions),
            ("fallback", record.fallback_from is not None),
        ):
            if count:
                self._events(model, event).inc(count)

    def collect(self) -> Iterator[Metric]:
        proxy, now = self._proxy, self._proxy.gate.clock()
        scheduler = proxy.gate.scheduler
        scheduler.gpu.account(now)
        oldest = next((t.arrived for t in scheduler.tickets if t.state is not State.RUNNING), now)
        for name, meaning, value in (
            ("queue_depth", "Requests waiting", scheduler.room.depth),
            ("queue_capacity", "Requests that may wait", scheduler.policy.capacity),
            ("queue_bytes", "Bytes of the requests waiting", scheduler.room.bytes),
            ("oldest_wait_seconds", "How long the oldest waiting request has waited", now - oldest),
            ("running", "Requests sent upstream", len(scheduler.tickets) - scheduler.room.depth),
            ("upstream_up", "1 if the upstream answered when last asked", proxy.catalog.answers),
            ("breaker_open", "1 while the circuit breaker is not closed", scheduler.breaker.opened is not None),
            *((name, meaning, read()) for name, meaning, read in self._gauges),
        ):
            yield GaugeMetricFamily(f"sidecar_{name}", meaning, value)
        yield CounterMetricFamily("sidecar_gpu_busy_seconds", "Time with a request running", scheduler.gpu.busy_seconds)
        paused = scheduler.dispatcher.turns.paused_seconds
        yield CounterMetricFamily("sidecar_gpu_paused_seconds", "Time kept idle for a warm caller", paused)

        slots = GaugeMetricFamily("sidecar_slots", "Requests that a loaded model runs at once", labels=["model"])
        on_gpu = GaugeMetricFamily("sidecar_model_on_gpu_ratio", "Share of a loaded model in VRAM", labels=["model"])
        for model in proxy.catalog.loaded:
            slots.add_metric([model.name], proxy.catalog.slots(model))
            on_gpu.add_metric([model.name], model.size_vram / (model.size or 1))
        yield from (slots, on_gpu, self._tokens_remaining(now))

    def _tokens_remaining(self, now: float) -> Metric:
        lowest: dict[tuple[str, str, str], float] = {}
        for (rule, unit, key), account in self._proxy.gate.scheduler.limiter.accounts.items():
            labels, level = (rule, unit, self._key(key)), account.bucket.level_at(now)
            if level < lowest.get(labels, float("inf")):
                lowest[labels] = level
        family = GaugeMetricFamily("sidecar_tokens_remaining", "A bucket's level", labels=["rule", "unit", "key"])
        for labels, level in lowest.items():
            family.add_metric(labels, level)
        return family
