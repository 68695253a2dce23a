"""The released admin routes, `/stats` keys and metrics."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.record import assert_kept, key_paths
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import until
from tests.support.watching import fetch

# Labels whose values come from a fixed set. Queries and alerts match on them.
ENUMERATED = ("mode", "priority", "type", "code", "result", "reason", "size", "gen_ai_token_type")


def describe_metrics(text):
    types = re.findall(r"^# TYPE (\S+) (\S+)$", text, re.MULTILINE)
    metrics = {}
    # The parser drops a counter's `_total`, so the names are read from the text.
    for (name, kind), family in zip(types, text_string_to_metric_families(text), strict=True):
        pairs = sorted({pair for sample in family.samples for pair in sample.labels.items()})
        labels = {label: [] for label, _ in pairs if label != "le"}
        for label, value in pairs:
            if label in ENUMERATED:
                labels[label].append(value)
        metrics[name] = {"type": kind, "labels": labels}
    return metrics


async def send_varied_traffic(replica, upstream):
    """A series or a row appears only once it has something to count."""

    async def refuses_bad(call):
        return refusal(400) if "bad" in call.items else None

    upstream.behave = refuses_bad
    for _ in ("a miss", "a hit"):
        await embed_all(replica, inputs(2), tenant="search")
    await embed_all(replica, inputs(2, "bulk"), priority="low")
    await embed_all(replica, inputs(2, "team"), headers={"X-Team": "differs"})
    await embed_all(replica, ["urgent"], priority="high")
    await chat_all(replica, inputs(2), mode="composite")
    await chat_all(replica, ["alone"])
    await replica.embed(["bad"], priority="high")
    await replica.embed("refused", priority="?")


async def test_the_admin_routes(launch, http):
    replica, routes = await launch(), {}
    for path in ("/", "/stats", "/metrics", "/readyz", "/healthz"):
        async with http.get(replica.admin + path) as reply:
            routes[path] = {"status": reply.status, "content type": reply.content_type}
    assert_kept("admin", "routes", routes)


async def test_the_stats_keys_and_the_metrics(launch, upstream, redis_server):
    settings = when_full(2) | {"composite_max_size": 2, "cache_ttl_s": 60}
    replica = await launch(**settings, redis_url=redis_server.url)
    await send_varied_traffic(replica, upstream)

    async def stats_with_history():
        stats = json.loads(await fetch(replica, "/stats"))
        return stats["history"] and stats

    stats = await until(stats_with_history)
    assert "search" in [tenant["name"] for tenant in stats["tenants"]]
    assert_kept("admin", "stats", key_paths(stats))
    assert_kept("admin", "metrics", describe_metrics(await fetch(replica, "/metrics")))
