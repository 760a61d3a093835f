"""The metrics, and the alert rules, the dashboard and the page that name them."""

import asyncio
import json
import re
import socket
import subprocess
import sys

import yaml
from prometheus_client.parser import text_string_to_metric_families

from sidecar.service.admin.metrics import MOST_VALUES
from tests.support.needs import ROOT, missing, program
from tests.support.process import bearer, chat, key_entry, until, user

RULES, DASHBOARD = ROOT / "conf/prometheus-alerts.yml", ROOT / "conf/grafana-dashboard.json"
PAGE = ROOT / "docs/monitoring.md"


def promtool(*arguments, text=None):
    done = subprocess.run([program("promtool"), *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


async def scrape(sidecar):
    async with sidecar.http.get("/metrics", headers=sidecar.admin) as response:
        return await response.text()


def names_in(path):
    return set(re.findall(r"\bsidecar_\w+", path.read_text()))


async def test_the_gauges_tell_when_work_has_drained(start, ollama):
    sidecar = await start("{queue: {slots: 1}, admin: {publicMetrics: true}}")
    sidecar.admin = {}
    go = ollama.block()
    sent = [sidecar.send(chat(5), headers=user("alice")) for _ in range(3)]

    async def gauges_read(running, waiting):
        return [await sidecar.metric(f"sidecar_{name}") for name in ("running", "queue_depth")] == [running, waiting]

    await until(lambda: gauges_read(1, 2))
    assert await sidecar.metric("sidecar_oldest_wait_seconds") > 0
    assert 997 <= await sidecar.metric("sidecar_tokens_remaining", rule="global") <= 1000
    go.set()
    await asyncio.gather(*sent)
    await until(lambda: gauges_read(0, 0))
    assert await sidecar.metric("sidecar_requests_total", route="/api/chat", model="qwen3:32b", outcome="ok") == 3
    assert await sidecar.metric("sidecar_llm_tokens_total", direction="output") == 15
    assert await sidecar.metric("sidecar_wait_seconds_count") == 3
    used = await sidecar.metric("sidecar_gpu_seconds_total", caller="alice")
    assert 0.1 < used <= await sidecar.metric("sidecar_gpu_busy_seconds_total") + 1e-6


async def test_a_series_is_at_zero_before_its_first_event_so_that_an_increase_sees_that(start):
    sidecar = await start()
    text = await scrape(sidecar)
    for cause in ("own_limit", "own_requests", "other_callers", "upstream", "operator", "model_load"):
        assert f'sidecar_wait_cause_seconds_total{{cause="{cause}"}} 0.0' in text
    for priority in ("interactive", "normal", "background"):
        assert f'sidecar_wait_seconds_count{{priority="{priority}"}} 0.0' in text

    await sidecar.post()
    text = await scrape(sidecar)
    assert 'sidecar_wasted_gpu_seconds_total{model="qwen3:32b"} 0.0' in text
    for event in ("reload", "retry", "interruption", "continuation", "fallback"):
        assert f'sidecar_events_total{{event="{event}",model="qwen3:32b"}} 0.0' in text


async def test_one_off_identities_models_and_paths_add_no_series(start, ollama):
    ollama.profile.output_rate = 1e6
    keys = f"[{key_entry('webui', 'forwardsUsers: true, manageModels: true')}, {key_entry('late')}]"
    sidecar = await start(f"{{auth: {{keys: {keys}}}, rateLimiting: {{global: {{rate: 0.001, burst: 5}}}}}}")

    async def visit(number):
        headers = bearer("webui-secret") | user(f"visitor{number}")
        await sidecar.post(chat(1), headers=headers)
        if number % 10 == 0:
            await sidecar.post(chat(model=f"model{number}"), headers=headers)
            await sidecar.post(path=f"/path{number}", headers=headers)

    async def series_after(numbers):
        await asyncio.gather(*map(visit, numbers))
        families = text_string_to_metric_families(await scrape(sidecar))
        return {
            (s.name, *s.labels.values())
            for f in families
            for s in f.samples
            if {"caller", "key", "route"} & {*s.labels}
        }

    before = await series_after(range(MOST_VALUES + 10))
    assert await series_after(range(1000, 1100)) == before
    assert len(before) < 2 * MOST_VALUES + 10
    assert await sidecar.metric("sidecar_gpu_seconds_total", caller="(others)") > 0
    await sidecar.post(headers=bearer("late-secret"))
    await until(lambda: sidecar.metric("sidecar_gpu_seconds_total", caller="late"))


async def test_promtool_accepts_the_metrics_and_everything_names_only_those(start):
    if sys.platform != "linux":
        missing("Linux, for the process metrics")
    with socket.socket() as store:  # it never answers, which is enough for its gauge to exist
        store.bind(("127.0.0.1", 0))
        sidecar = await start(f"cluster: {{url: 'valkey://127.0.0.1:{store.getsockname()[1]}'}}")
        for context, name in enumerate(('a"b\\c{d}', "张伟"), 1):
            await sidecar.post(chat(num_ctx=context), headers=user(name))
        text = await scrape(sidecar)
        await sidecar.close()

    families = dict(re.findall(r"^# TYPE (\S+) (\S+)", text, re.MULTILINE))
    parts = {f"{name}_{part}" for name in families if families[name] == "histogram" for part in ("bucket", "count")}
    for path in (RULES, DASHBOARD):
        assert names_in(path)
        assert names_in(path) <= (families.keys() | parts)
    assert names_in(PAGE) <= families.keys()
    assert {name for name in families if not name.startswith("sidecar_process_")} <= names_in(PAGE)
    promtool("check", "metrics", text=text)


def test_promtool_accepts_the_rules_and_the_dashboards_queries(tmp_path):
    queries = [target["expr"] for panel in json.loads(DASHBOARD.read_text())["panels"] for target in panel["targets"]]
    rules = [{"record": f"q{n}", "expr": query.replace("$__rate_interval", "1m")} for n, query in enumerate(queries)]
    (as_rules := tmp_path / "queries.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", RULES, as_rules)
    assert set(re.findall(r"alert: (\w+)", RULES.read_text())) == set(re.findall(r"`(Sidecar\w+)`", PAGE.read_text()))


def test_each_alert_fires_for_a_sick_sidecar_and_none_for_a_busy_one(tmp_path):
    interactive = 'sidecar_wait_seconds_bucket{priority="interactive",le='
    series = {  # a value each minute: when sick, and when well
        "up{": ("0+0", "1+0"),
        "sidecar_upstream_up{": ("0+0", "1+0"),
        "sidecar_running{": ("1+0", "1+0"),
        "sidecar_oldest_wait_seconds{": ("0+60", "0+60"),
        'sidecar_wait_seconds_count{priority="normal",': ("5+0", "5+1"),
        "sidecar_queue_depth{": ("9000+0", "5000+0"),
        "sidecar_queue_capacity{": ("10000+0", "10000+0"),
        interactive + '"30",': ("0+1", "0+10"),
        interactive + '"60",': ("0+10", "0+10"),
        interactive + '"+Inf",': ("0+10", "0+10"),
        "sidecar_model_on_gpu_ratio{": ("0.8+0", "1+0"),
        'sidecar_events_total{event="reload",': ("0+2", "3+0"),
        "sidecar_config_ok{": ("0+0", "1+0"),
        "sidecar_usage_store_ok{": ("0+0", "1+0"),
        "sidecar_cluster_up{": ("0+0", "1+0"),
    }
    inputs = [
        {"series": f'{start}job="ollama-sidecar",instance="{instance}"}}', "values": f"{values}x30"}
        for start, both in series.items()
        for instance, values in zip(("sick", "well"), both, strict=True)
    ]
    alerts = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
    expected = {
        "expr": 'count by (alertname, instance) (ALERTS{alertstate="firing"})',
        "eval_time": "30m",
        "exp_samples": [{"labels": f'{{alertname="{alert}",instance="sick"}}', "value": 1} for alert in alerts],
    }
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [expected]}
    (path := tmp_path / "test.yml").write_text(json.dumps({"rule_files": [str(RULES)], "tests": [test]}))
    promtool("test", "rules", path)
