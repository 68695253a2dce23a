"""The dashboard and the alert rules, against promtool and a real gateway's metrics."""

import asyncio
import json
import re
from collections import defaultdict
from pathlib import Path

import openai
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.environments import DEPLOY, PROJECT
from tests.deploy.programs import promtool, run
from tests.support.jobs import Client
from tests.support.replica import embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until
from tests.support.watching import fetch

ALERTS = DEPLOY / "monitoring" / "alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((DEPLOY / "monitoring" / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
# The dashboard shows these through others, or they are for other dashboards.
NOT_SHOWN = {"request_duration_seconds", "redis_replicas", "redis_dropped_total"}


def as_grafana_sends(query):
    return re.sub(r"\$(job|instance)", ".*", query).replace("$__rate_interval", "5m")


def samples_of(scrapes):
    """With the labels that Prometheus adds."""
    return [
        each._replace(labels=each.labels | {"job": "batchgate", "instance": str(instance)})
        for instance, scrape in enumerate(scrapes)
        for family in text_string_to_metric_families(scrape)
        for each in family.samples
    ]


def run_rule_tests(folder, **case):
    document = {"rule_files": [str(ALERTS)], "tests": [{"interval": "1m", **case}]}
    (folder / "case.yaml").write_text(yaml.safe_dump(document))
    run(promtool(), "test", "rules", folder / "case.yaml")


@pytest.fixture
async def scrapes(launch, upstream, redis_server, tmp_path):
    """From gateways that between them have met everything that the alerts look for."""

    async def behave(call):
        if "unpaid" in call.items:
            return refusal(429, code="insufficient_quota")
        return refusal(400) if "wrong" in call.items else None

    upstream.behave = behave
    config = "[tenants.small]\nmax_queued = 1\n[tenants.slow]\nrpm = 1"
    busy = await launch(config, redis_url=redis_server.url, max_in_flight=1, cache_ttl_s=60)
    audited = await launch(audit_rate=1, high_latency_ms=1, **when_full(2))
    storing = await launch(job_store=tmp_path / "jobs.db", job_store_mb=1)
    await meet_limits(busy, upstream)
    await merge_late(audited)
    await run_jobs(storing)
    return [await fetch(replica, "/metrics") for replica in (busy, audited, storing)]


async def merge_late(replica):
    first = spawn(replica.embed("first", priority="high"))
    await asyncio.sleep(0.01)
    await asyncio.gather(*first, replica.embed("second", priority="high"))
    await embed_all(replica, inputs(2))
    await until(lambda: replica.gateway.recorder.metrics.audits.series)


async def run_jobs(replica):
    client = Client(replica.url, "sk-a")
    assert list(await client.run(["right", "wrong"])) == ["wrong"]
    with pytest.raises(openai.RateLimitError):
        await client.upload(b"a" * 2**20)
    await client.sdk.close()

    async def has_estimates():
        await embed_all(replica, inputs(8))
        return "batchgate_controller_workers" in await fetch(replica, "/metrics")

    await until(has_estimates)


async def meet_limits(replica, upstream):
    for _ in range(2):
        await embed_all(replica, inputs(4), {"model": 'odd "\\\n'}, tenant='odd "\\{')
    assert (await replica.embed("unpaid")).status == 429
    for status in (200, 503):
        assert (await replica.chat("hi", tenant="slow", queue_timeout_ms=300)).status == status
    upstream.hold()
    held = spawn(replica.chat("holds the slot"))
    await until(lambda: "holds the slot" in upstream.items)
    held += spawn(replica.embed("waits", tenant="small"))
    await until(lambda: replica.waiting)
    assert (await replica.embed("one too many", tenant="small")).status == 429
    assert (await replica.embed("hasty", queue_timeout_ms=1)).status == 503
    upstream.release()
    await asyncio.gather(*held)
    Path(replica.gateway.settings.config).write_text("[broken")
    await until(lambda: replica.gateway.recorder.metrics.config_reloads["rejected"].value)


def test_promtool_accepts_the_rules_and_a_real_scrape(scrapes):
    run(promtool(), "check", "rules", ALERTS)
    for scrape in scrapes:
        run(promtool(), "check", "metrics", input=scrape)


def test_every_metric_has_a_panel_or_an_alert():
    page = (PROJECT / "docs" / "observability.md").read_text()
    queries = " ".join(each["expr"] for each in (*TARGETS, *RULES.values()))
    used = set(re.findall(r"batchgate_(\w+?)(?:_bucket|_sum|_count)?\b", queries))
    assert set(re.findall(r"^\| `batchgate_(\w+)`", page, re.MULTILINE)) - used == NOT_SHOWN


def test_every_metric_and_label_in_use_is_in_a_real_scrape(scrapes):
    labels = defaultdict(set)
    for sample in samples_of(scrapes):
        labels[sample.name] |= set(sample.labels)
    labels = dict(labels, up={"job", "instance"})
    uses = [(each["expr"], each.get("legendFormat", "")) for each in TARGETS]
    uses += [(rule["expr"], rule["annotations"]["summary"]) for rule in RULES.values()]
    uses += [(each["query"], "") for each in DASHBOARD["templating"]["list"][1:]]
    for query, wording in uses:
        selectors = re.findall(r"(\bbatchgate_\w+|^up\b)(\{.*?\})?", query)
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        shown = set(re.findall(r"\{\{(?: \$labels\.)?(\w+) ?\}\}", wording))
        assert selectors and {name for name, _ in selectors} <= set(labels), query
        for name, matchers in selectors:
            matched = set(re.findall(r'(\w+)(?:=~?|![=~])"', matchers))
            assert matched | grouped | shown <= labels[name], query
        assert not grouped or shown <= grouped, query


def test_every_query_finds_data_in_a_real_scrape(scrapes, tmp_path):
    series = []
    for sample in samples_of(scrapes):
        pairs = [f"{name}={json.dumps(v)}" for name, v in sample.labels.items()]
        values = f"0+{sample.value:f}x5".replace("+-", "-")
        series.append({"series": f"{sample.name}{{{','.join(pairs)}}}", "values": values})
    queries = [as_grafana_sends(target["expr"]) for target in TARGETS]
    for rule in RULES.values():
        queries += re.findall(r"batchgate_\w+(?:\{.*?\})?", rule["expr"])
    checks = [{"expr": f"absent({each})", "eval_time": "5m", "exp_samples": []} for each in queries]
    run_rule_tests(tmp_path, input_series=series, promql_expr_test=checks)


def lag(slow_a_minute):
    buckets = {"0.1": 600 - slow_a_minute, "0.25": 600, "+Inf": 600}
    name = "batchgate_event_loop_lag_seconds_bucket"
    return {f'{name}{{le="{le}"}}': f"0+{count}x30" for le, count in buckets.items()}


def share(name, status, percent):
    return {
        f'{name}{{upstream="default",status="{status}"}}': f"0+{percent}x30",
        f'{name}{{upstream="default",status="200"}}': f"0+{100 - percent}x30",
    }


def over_quota(percent):
    labels = 'upstream="default",tenant="search",quota="rpm"'
    return {f"batchgate_quota_timeouts_total{{{labels}}}": f"0+{percent}x30"}


ONCE, ALWAYS = "0 1+0x30", "0+1x30"
REQUESTS, CALLS = "batchgate_requests_total", "batchgate_upstream_calls_total"
TIMEOUTS = 'batchgate_queue_timeouts_total{{priority="{}"}}'.format
REJECTIONS = 'batchgate_rejections_total{{tenant="search",code="{}"}}'.format
RELOADS = 'batchgate_config_reloads_total{{result="{}"}}'.format
ENDPOINT = 'batchgate_endpoint_up{upstream="default",endpoint="gpu-1:8000"}'
REDIS = 'batchgate_redis_up{upstream="default"}'
FALLBACKS = 'batchgate_fallbacks_total{{reason="{}"}}'.format
TARGET = 'batchgate_latency_target_total{{tenant="search",result="{}"}}'.format
DROPPED = 'batchgate_connections_dropped_total{{port="{}",reason="{}"}}'.format
LINES = 'batchgate_job_lines_total{{tenant="search",via="queue",result="{}"}}'.format
DRIFTS, LOGS = 'batchgate_drifts_total{mode="composite"}', "batchgate_logs_dropped_total{}"
BUDGET, BUDGET_LIMIT = "batchgate_budget_used_bytes{}", {"batchgate_budget_limit_bytes{}": "100x30"}
STORE, STORE_UP = "batchgate_job_store_held_bytes{}", "batchgate_job_store_up{}"
STORE_LIMIT = {"batchgate_job_store_limit_bytes{}": "100x30"}
# By alert: the first minute in which it fires, series that fire it, and then some that never do.
CASES = {
    "BatchgateDown": (5, {"up{}": "0x30"}, {"up{}": "0 0 0 1+0x30"}),
    "BatchgateErrors": (
        *(6, share(REQUESTS, 502, 6)),
        *(share(REQUESTS, 502, 4), share(REQUESTS, 400, 50)),
        share(REQUESTS, 503, 50) | over_quota(50),
    ),
    "BatchgateUpstreamThrottling": (11, share(CALLS, 429, 6), share(CALLS, 429, 4)),
    "BatchgateEndpointEjected": (
        *(10, {ENDPOINT: "0 0 0 0 1 0+0x30"}),
        {ENDPOINT: "0 0 1+0x30"},
    ),
    "BatchgateQueueTimeouts": (
        *(11, {TIMEOUTS("normal"): ALWAYS}),
        *({TIMEOUTS("normal"): ONCE}, {TIMEOUTS("low"): ALWAYS}),
    ),
    "BatchgateQueueFull": (
        *(11, {REJECTIONS("queue_full"): ALWAYS}),
        *({REJECTIONS("queue_full"): ONCE}, {REJECTIONS("invalid_header"): ALWAYS}),
    ),
    "BatchgateRetrying": (
        *(11, share(CALLS, 502, 6) | {FALLBACKS("retried"): "0+6x30"}),
        share(CALLS, 502, 4) | {FALLBACKS("retried"): "0+4x30"},
        share(CALLS, 400, 50) | {FALLBACKS("content_error"): "0+50x30"},
    ),
    "BatchgateLatencyTargetMissed": (
        *(11, {TARGET("missed"): "0+11x30", TARGET("met"): "0+89x30"}),
        *({TARGET("missed"): "0+9x30", TARGET("met"): "0+91x30"}, {TARGET("missed"): ONCE}),
    ),
    "BatchgateMemoryBudgetLow": (
        *(10, {BUDGET: "72x30"} | BUDGET_LIMIT),
        *({BUDGET: "68x30"} | BUDGET_LIMIT, {BUDGET: "90 90 90 5x30"} | BUDGET_LIMIT),
    ),
    "BatchgateConnectionsDropped": (
        *(11, {DROPPED("proxy", "connection_limit"): ALWAYS}),
        {DROPPED("proxy", "connection_limit"): ONCE},
        {DROPPED("proxy", "tls_handshake"): ALWAYS, DROPPED("admin", "connection_limit"): ALWAYS},
    ),
    "BatchgateDrift": (1, {DRIFTS: ONCE}, {DRIFTS: "0x30"}),
    "BatchgateJobStoreDown": (5, {STORE_UP: "0x30"}, {STORE_UP: "0 0 0 1+0x30"}),
    "BatchgateJobStoreFull": (10, {STORE: "81x30"} | STORE_LIMIT, {STORE: "79x30"} | STORE_LIMIT),
    "BatchgateJobLinesFailing": (
        *(12, {LINES("expired"): "_ _ 11x30", LINES("completed"): "89x30"}),
        *({LINES("failed"): "9x30", LINES("completed"): "91x30"}, {LINES("cancelled"): ALWAYS}),
    ),
    "BatchgateLogsDropped": (11, {LOGS: ALWAYS}, {LOGS: ONCE}),
    "BatchgateRedisDown": (2, {REDIS: "0x30"}, {REDIS: "0 1+0x30"}),
    "BatchgateOverloaded": (11, lag(12), lag(3)),
    "BatchgateConfigRejected": (
        *(1, {RELOADS("rejected"): ONCE, RELOADS("applied"): "0x30"}),
        {RELOADS("rejected"): ONCE, RELOADS("applied"): ONCE},
    ),
}
OTHER_CAUSES = [
    ("BatchgateErrors", (6, share(REQUESTS, 503, 50) | over_quota(44))),
    ("BatchgateJobStoreFull", (11, {REJECTIONS("store_full"): ALWAYS})),
]


@pytest.mark.parametrize(
    ("alert", "case"), [*((alert, CASES[alert]) for alert in RULES), *OTHER_CAUSES]
)
def test_an_alert_fires_when_it_should_and_only_then(alert, case, tmp_path):
    first_minute, bad, *harmless = case
    query = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
    for given in (bad, *harmless):
        series = [
            {"series": name.replace("{", '{job="batchgate",instance="a",'), "values": values}
            for name, values in given.items()
        ]
        firing = {at: int(given is bad and at >= first_minute) for at in range(25)}
        checks = [
            {"expr": query, "eval_time": f"{at}m", "exp_samples": [{"labels": "{}", "value": n}]}
            for at, n in firing.items()
        ]
        run_rule_tests(tmp_path, input_series=series, promql_expr_test=checks)


def test_the_manual_lists_every_alert():
    page = (PROJECT / "docs" / "deploy.md").read_text()
    assert re.findall(r"^\| `(Batchgate\w+)`", page, re.MULTILINE) == list(RULES)
