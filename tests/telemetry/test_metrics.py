"""/metrics, held against what the callers and the upstream saw."""

import asyncio
import re
from pathlib import Path

import pytest
from aiohttp import web

from gateway.telemetry.series import MAX_SERIES, Label, counter, quantile, total
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until
from tests.support.watching import Scrape, fetch, scrape

MANUAL = Path(__file__).parents[2] / "docs" / "observability.md"


def billed(upstream):
    return sum(call.tokens for call in upstream.calls)


async def test_the_manual_lists_every_metric_with_its_type_and_labels(launch, redis_server):
    replica = await launch(redis_url=redis_server.url)
    await embed_all(replica, inputs(1))
    tables = replica.gateway.recorder.metrics.tables
    for table in tables:
        # A metric is published once it has a series.
        table[("x",) * len(table.labels)]
    types = re.findall(r"^# TYPE (\w+) (\w+)", await fetch(replica, "/metrics"), re.MULTILINE)
    published = [
        (*named, ", ".join(f"`{label.name.replace('.', '_')}`" for label in table.labels))
        for named, table in zip(types, tables, strict=True)
    ]
    row = r"^\| `(\w+)` \| (counter|gauge|histogram) \| (.*?) ?\|"
    assert sorted(re.findall(row, MANUAL.read_text(), re.MULTILINE)) == sorted(published)


async def test_merged_and_direct_requests_add_up(launch, upstream, queue):
    replica = await launch(**when_full(8), **queue)
    await asyncio.gather(
        embed_all(replica, inputs(5), tenant="a"), embed_all(replica, inputs(3, "b"), tenant="b")
    )
    await chat_all(replica, inputs(2), tenant="a")
    seen = await scrape(replica)
    assert seen.by("requests_total", "mode", status="200") == {"native": 8, "direct": 2}
    assert seen.by("upstream_calls_total", "mode", status="200") == {"native": 1, "direct": 2}
    assert seen.by("upstream_duration_seconds_count", "size") == {"5-16": 1, "1": 2}
    assert seen.by("flushes_total", "reason") == {"full": 1}
    assert seen.total("calls_saved") == 7
    for name in ("batch_size_sum", "queue_wait_seconds_count", "request_duration_seconds_count"):
        assert seen.total(name) == 10
    assert (seen.total("batch_size_bucket", le="4"), seen.total("batch_size_count")) == (2, 3)
    assert seen.by("tokens_total", "tenant").keys() == {"a", "b"}
    tokens = {"input": billed(upstream), "output": 2}
    assert seen.by("tokens_total", "type") == tokens
    assert seen.by("gen_ai_client_token_usage_sum", "gen_ai_token_type") == tokens
    operations = seen.by("gen_ai_client_operation_duration_seconds_count", "gen_ai_operation_name")
    assert operations == {"embeddings": 1, "chat": 2}
    assert seen.total("in_flight") == seen.total("queue_depth") == seen.total("held_bytes") == 0


async def test_a_fleets_sums_count_each_request_and_call_once(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, **when_full(6)) for _ in range(2)]
    await embed_all(replicas, inputs(6))
    assert [(await scrape(each)).total("requests_total") for each in replicas] == [3, 3]
    seen = await scrape(*replicas)
    assert (seen.total("upstream_calls_total"), seen.total("calls_saved")) == (1, 5)
    assert seen.total("tokens_total") == billed(upstream)
    assert seen.total("redis_up") == 2
    redis_server.kill()
    await until(lambda: replicas[0].dispatcher.redis.state == "alone")
    assert 'batchgate_redis_up{upstream="default"} 0' in await fetch(replicas[0], "/metrics")


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("kind", ["chat", "complete"])
async def test_streams_count_their_tokens_once(launch, upstream, queue, kind, size):
    replica = await launch(upstream_kind="vllm", **when_full(size), **queue)
    fields = {"stream": True, "stream_options": {"include_usage": True}}
    await asyncio.gather(*(getattr(replica, kind)(text, fields) for text in inputs(size)))
    seen = await scrape(replica)
    assert seen.by("tokens_total", "type") == {"input": billed(upstream), "output": size}
    assert seen.total("calls_saved") == size - len(upstream.calls)


@pytest.mark.parametrize(("status", "reason"), [(400, "content_error"), (500, "server_error")])
async def test_calls_spent_on_a_bad_item_are_taken_off_the_saving(launch, upstream, status, reason):
    async def behave(call):
        return refusal(status) if "bad" in call.items else None

    upstream.behave = behave
    replica = await launch(**when_full(16))
    await asyncio.gather(replica.embed("bad"), embed_all(replica, inputs(15)))
    seen = await scrape(replica)
    assert seen.by("requests_total", "status") == {"200": 15, str(status): 1}
    failed = sum("bad" in call.items for call in upstream.calls)
    calls = {"200": len(upstream.calls) - failed, str(status): failed}
    assert seen.by("upstream_calls_total", "status") == calls
    assert seen.total("calls_saved") == 16 - len(upstream.calls)
    assert seen.by("fallbacks_total", "reason").keys() == {reason}
    assert seen.total("tokens_total") == billed(upstream)


@pytest.mark.parametrize("size", [1, 4])
async def test_a_call_requeued_after_a_429_is_taken_off_the_saving(launch, upstream, queue, size):
    async def behave(_):
        return refusal(429, headers={"Retry-After-Ms": "20"}) if len(upstream.calls) == 1 else None

    upstream.behave = behave
    replica = await launch(**when_full(size), **queue)
    await embed_all(replica, inputs(size))
    seen = await scrape(replica)
    assert seen.by("requests_total", "status") == {"200": size}
    assert seen.by("upstream_calls_total", "status") == {"429": 1, "200": 1}
    assert seen.total("calls_saved") == size - 2


async def test_a_call_that_fails_for_everyone_saves_nothing(launch, upstream):
    async def behave(_):
        return refusal(401)

    upstream.behave = behave
    replica = await launch(**when_full(4))
    await asyncio.gather(*map(replica.embed, inputs(4)))
    seen = await scrape(replica)
    assert seen.by("requests_total", "status") == {"401": 4}
    assert seen.by("gen_ai_client_operation_duration_seconds_count", "error_type") == {"401": 1}
    assert seen.total("calls_saved") == seen.total("rejections_total") == 0


async def test_a_call_to_the_fallback_upstream_is_counted_under_its_name(launch, upstream):
    async def behave(call):
        return refusal(503) if call.http.path.startswith("/gpu") else None

    upstream.behave = behave
    config = f'[upstreams.gpu]\nurl = "{upstream.url}/gpu"\nmodels = ["m"]\nfallback = "default"'
    replica = await launch(config)
    await chat_all(replica, ["text"])
    seen = await scrape(replica)
    assert seen.by("upstream_calls_total", "upstream") == {"gpu": 1, "default": 1}
    assert seen.by("requests_total", "upstream") == {"default": 1}
    assert seen.by("fallbacks_total", "reason") == {"other_upstream": 1}
    assert seen.total("calls_saved") == -1


async def test_a_composite_prompt_saves_tokens_and_an_unusable_one_costs_them(launch, upstream):
    is_garbled = False

    async def behave(call):
        document = call.document()
        document["usage"]["prompt_tokens"] = len(call.raw) // 4
        if is_garbled and call.composite:
            document["choices"][0]["message"]["content"] = "Sorry, no."
        return web.json_response(document)

    async def ask(replica):
        system = {"role": "system", "content": "Label it. " * 400}
        chats = [{"messages": [system, {"role": "user", "content": x}]} for x in inputs(8)]
        await asyncio.gather(*(replica.chat("", fields, mode="composite") for fields in chats))
        return await scrape(replica)

    upstream.behave = behave
    seen = await ask(await launch(composite_max_size=8, **when_full(8)))
    await ask(await launch(composite="off"))
    merged, *alone = (len(call.raw) // 4 for call in upstream.calls)
    assert seen.total("tokens_saved") == pytest.approx(sum(alone) - merged, rel=0.05)
    is_garbled = True
    seen = await ask(await launch(composite_max_size=8, **when_full(8)))
    assert (seen.total("tokens_saved"), seen.total("calls_saved")) == (-merged, -1)
    assert seen.by("fallbacks_total", "reason") == {"unusable_reply": 1}


async def test_the_cache_counts_items_and_saves_whole_calls_only(launch):
    replica = await launch(cache_ttl_s=60)
    for items in (["a", "b"], ["a", "c"], ["b", "c"]):
        await replica.embed(items)
    seen = await scrape(replica)
    assert seen.by("cache_lookups_total", "result") == {"hit": 3, "miss": 3}
    assert seen.total("requests_total", mode="cache") == seen.total("calls_saved") == 1


async def test_waiting_refused_and_abandoned_requests_are_counted(launch, upstream, queue):
    replica = await launch(max_in_flight=1, max_queued_per_tenant=1, **queue)
    upstream.hold()
    calls = spawn(replica.chat("holds the slot"))
    await until(lambda: upstream.calls)
    assert (await replica.embed("x", tenant="b", queue_timeout_ms=1)).status == 503
    calls += spawn(replica.embed("x", tenant="a", priority="low"))
    await until(lambda: replica.waiting)
    assert (await replica.embed("x", tenant="a")).status == 429
    seen = Scrape([await fetch(replica, "/metrics")])
    assert seen.by("queue_depth", "tenant", priority="low") == {"a": 1}
    assert seen.total("in_flight") == 1 and seen.total("held_bytes") > 0
    assert seen.total("held_bytes") < seen.total("budget_used_bytes") < 2**20
    assert seen.total("budget_limit_bytes") == (2.25 * 256 + 16) * 2**20
    calls[1].cancel()
    await until(lambda: not replica.waiting)
    calls[0].cancel()
    seen = await scrape(replica)
    assert seen.by("requests_total", "status", mode="none") == {"429": 1, "503": 1, "499": 2}
    assert seen.by("upstream_calls_total", "status") == {"499": 1}
    assert seen.by("rejections_total", "code", tenant="a") == {"queue_full": 1}
    assert seen.by("rejections_total", "code", tenant="b") == {"queue_timeout": 1}
    assert seen.by("queue_timeouts_total", "priority") == {"normal": 1}
    assert seen.total("queue_wait_seconds_count") == 1
    assert seen.total("in_flight") == seen.total("queue_depth") == 0


async def test_a_label_takes_a_hundred_values_and_loses_no_count(launch, upstream):
    replica = await launch()
    for name in inputs(120, "name"):
        await replica.embed("x", {"model": name}, tenant=name)
    await replica.embed("x", {"model": "name 000"}, tenant="name 000")
    seen = await scrape(replica)
    models = seen.by("gen_ai_client_operation_duration_seconds_count", "gen_ai_request_model")
    assert models == dict.fromkeys(inputs(100, "name"), 1) | {"name 000": 2, "other": 20}
    tenants = seen.by("tokens_total", "tenant")
    assert tenants.keys() == models.keys()
    assert sum(tenants.values()) == billed(upstream)


def test_combinations_of_labels_are_bounded_too():
    table = counter("name", "about", Label("a"), Label("b"))
    for number in range(20_000):
        table[number % 150, number // 150].value += 1
    assert len(table) <= MAX_SERIES and len(table.series) <= MAX_SERIES + 1
    assert total(table) == 20_000


async def test_a_callers_text_cannot_break_or_add_a_line(launch):
    replica = await launch()
    await replica.embed("x", {"model": 'a"\\\nforged 1\n' + "z" * 500}, tenant='b"} 9 \\')
    seen = await scrape(replica)
    assert seen.by("tokens_total", "tenant").keys() == {'b"} 9 \\'}
    [model] = seen.by("gen_ai_client_token_usage_count", "gen_ai_request_model")
    assert model.startswith('a"\\\ufffdforged 1') and len(model) == 96


@pytest.mark.parametrize(
    ("counts", "median"),
    [([0, 0, 0], None), ([4, 0, 0], 5), ([1, 2, 1], 15), ([0, 1, 0], 15), ([0, 1, 9], 20)],
)
def test_a_quantile_is_interpolated_within_its_bucket(counts, median):
    assert quantile(0.5, counts, (10, 20)) == median
