"""Who is charged for what, as callers and operators see it."""

import asyncio
import gzip
import json

import pytest
from aiohttp import web

from gateway.upstream.encodings import zstd
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal, sse, vector_of
from tests.support.waiting import spawn, until
from tests.support.watching import scrape

GEMINI = "/v1beta/models/g:generateContent"


def quotas(setting, tenants="a"):
    return "".join(f"[tenants.{name}]\n{setting}\n" for name in tenants)


def answering(document):
    async def behave(call):
        return web.json_response(document)

    return behave


async def quota_wait_s(replica, tenant="a"):
    """How long its quota holds the tenant's next request."""
    reply = await replica.chat("next", tenant=tenant, queue_timeout_ms=200)
    assert reply.status == 200 or "quota" in reply.json["error"]["message"]
    return int(reply.headers.get("Retry-After", 0))


async def used(*replicas, **labels):
    return (await scrape(*replicas)).by("usage_tokens_total", "type", **labels)


async def test_usage_in_a_tool_argument_is_not_charged(launch, upstream, queue):
    content = [{"type": "tool_use", "input": {"usage": {"prompt_tokens": 50_000_000}}}]
    usage = {"input_tokens": 5, "output_tokens": 2}
    upstream.behave = answering({"usage": usage, "content": content})
    replica = await launch(quotas("tpm = 6000"), **queue, upstream_tpm=6000)
    for _ in range(2):
        reply = await replica.send("/v1/messages", {}, tenant="a", queue_timeout_ms=5000)
        assert reply.status == 200
    assert await used(replica, tenant="a") == {"input": 10, "output": 4}


async def test_routes_that_run_no_model_take_no_slot_and_spend_nothing(launch, upstream, queue):
    async def behave(call):
        if call.items:
            await asyncio.Event().wait()
        return web.json_response({"usage": {"input_tokens": 10**6}, "input_tokens": 10**6})

    upstream.behave = behave
    replica = await launch(quotas("rpm = 1\ntpm = 600"), **queue, max_in_flight=1)
    [blocker] = spawn(replica.chat("holds the slot", tenant="b"))
    await until(lambda: upstream.calls)
    for method, path in (
        *(("GET", "/v1/models"), ("GET", "/v1/batches/b"), ("OPTIONS", "/v1/embeddings")),
        *(("POST", "/v1/messages/count_tokens"), ("POST", "/v1/files")),
    ):
        body = {"model": "m"} if method == "POST" else None
        reply = await replica.send(path, body, method=method, tenant="a", queue_timeout_ms=500)
        assert reply.status == 200
    blocker.cancel()
    assert await used(replica, tenant="a") == {}
    upstream.behave = None
    await chat_all(replica, ["within the quota"], tenant="a", queue_timeout_ms=5000)


async def test_geminis_usage_is_charged_in_full_to_its_tenant(launch, upstream, queue):
    upstream.behave = answering({"usageMetadata": {"totalTokenCount": 120_000}})
    replica = await launch(quotas("tpm = 6000"), **queue)
    await replica.send(GEMINI, {"contents": []}, tenant="a")
    assert 1150 < await quota_wait_s(replica) <= 1200
    assert await used(replica, tenant="a", model="g", source="reported") == {"input": 120_000}


async def test_anthropics_cache_reads_count_in_telemetry_only(launch, upstream, queue):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 90_000, "output_tokens": 2}
    upstream.behave = answering({"usage": usage})
    replica = await launch(quotas("tpm = 6000"), **queue, upstream_tpm=6000)
    for _ in range(2):
        reply = await replica.send("/v1/messages", {}, tenant="a", queue_timeout_ms=5000)
        assert reply.status == 200
    assert await used(replica, tenant="a") == {"input": 6, "cached": 180_000, "output": 4}


@pytest.mark.parametrize("route", ["chat", "complete"])
async def test_a_vast_output_limit_does_not_hold_up_the_next_tenant(launch, upstream, queue, route):
    replica = await launch(**queue, upstream_tpm=600_000)
    upstream.hold()
    calls = spawn(getattr(replica, route)("a", {"max_tokens": 500_000}, tenant="a"))
    await until(lambda: upstream.calls)
    calls += spawn(replica.chat("b", tenant="b", queue_timeout_ms=5000))
    await until(lambda: len(upstream.calls) == 2)
    upstream.release()
    assert [reply.status for reply in await asyncio.gather(*calls)] == [200, 200]


async def test_high_priority_does_not_wait_for_the_debt_of_lower_ones(launch, upstream, queue):
    upstream.behave = answering({"usage": {"prompt_tokens": 50_000}})
    replica = await launch(**queue, upstream_tpm=60_000)
    await replica.chat("costly", priority="low")
    assert (await replica.chat("a", queue_timeout_ms=200)).error == (503, "queue_timeout")
    assert (await replica.chat("a", priority="high", queue_timeout_ms=5000)).status == 200


@pytest.mark.parametrize("status", [400, 500])
async def test_retries_are_charged_to_their_own_tenants(launch, upstream, queue, status):
    """With Redis, one of the two good requests is a remote member whichever replica leads."""
    bad, costs = "bad " * 2000, {"a": 3000, "b": 6000}

    async def behave(call):
        if bad in call.items:
            return refusal(status)
        tokens = sum(costs.get(item[0], 0) for item in call.items)
        return web.json_response(call.document() | {"usage": {"prompt_tokens": tokens}})

    upstream.behave, config = behave, quotas("tpm = 600", "abc")
    replicas = [await launch(config, **queue, **when_full(3)) for _ in range(2 if queue else 1)]
    first, last = replicas[0], replicas[-1]
    replies = await asyncio.gather(
        first.embed("a" * 30, tenant="a"),
        last.embed("b" * 60, tenant="b"),
        first.embed(bad, tenant="c"),
    )
    assert [reply.status for reply in replies] == [200, 200, status]
    charged = (await scrape(*replicas)).by("usage_tokens_total", "tenant")
    assert charged == pytest.approx(costs, rel=0.05)
    waits = await asyncio.gather(*(quota_wait_s(first, tenant) for tenant in "abc"))
    assert waits[:2] == pytest.approx([300, 600], abs=30)
    # At most three refused calls of 64 tokens, at 10 tokens a second.
    assert waits[2] <= 20


async def test_a_bisected_request_counts_once_against_rpm(launch, upstream, queue):
    async def behave(call):
        return refusal(400) if len(call.items) > 1 else None

    upstream.behave = behave
    replica = await launch(quotas("rpm = 1", "abcd"), **queue, **when_full(4))
    await asyncio.gather(*(embed_all(replica, [name], tenant=name) for name in "abcd"))
    assert len(upstream.calls) > 4
    for wait_s in await asyncio.gather(*(quota_wait_s(replica, name) for name in "abcd")):
        assert 30 < wait_s <= 60


async def test_a_requeued_request_counts_once_and_pays_its_tokens(launch, upstream, queue):
    async def behave(call):
        return refusal(429, headers={"retry-after-ms": "20"}) if len(upstream.calls) < 3 else None

    for setting, text, wait_s in (("rpm = 1", "a", 60), ("rpm = 1\ntpm = 600", "b" * 2999, 300)):
        upstream.behave, upstream.calls, tenant = behave, [], text[0]
        replica = await launch(quotas(setting, tenant), **queue, upstream_rpm=60_000)
        await embed_all(replica, [text], tenant=tenant, queue_timeout_ms=10_000)
        assert len(upstream.calls) == 3
        assert wait_s - 30 < await quota_wait_s(replica, tenant) <= wait_s


async def test_a_list_cut_into_pieces_counts_once_against_rpm(launch, upstream, queue):
    replica, texts = await launch(quotas("rpm = 1"), **queue, upstream_kind="openai"), inputs(4100)
    reply = await replica.embed(texts, tenant="a", queue_timeout_ms=10_000)
    assert reply.vectors == list(map(vector_of, texts))
    assert len(upstream.calls) >= 3
    assert 30 < await quota_wait_s(replica) <= 60
    assert await used(replica) == {"input": sum(call.tokens for call in upstream.calls)}


@pytest.mark.parametrize("route", ["chat", "embed"])
@pytest.mark.parametrize(("quota", "limit"), [("rpm", 1), ("tpm", 100)])
async def test_a_quota_timeout_names_the_quota_and_is_no_outage(launch, queue, quota, limit, route):
    replica = await launch(quotas(f"{quota} = {limit}"), **queue)
    await embed_all(replica, ["x" * 99], tenant="a")
    reply = await getattr(replica, route)("more", tenant="a", queue_timeout_ms=100)
    assert reply.error == (503, "queue_timeout")
    assert f"{quota} quota" in reply.json["error"]["message"]
    assert 30 < int(reply.headers["Retry-After"]) <= 60
    metrics = await scrape(replica)
    assert metrics.by("quota_timeouts_total", "quota", tenant="a") == {quota: 1}
    assert metrics.total("queue_timeouts_total") == 0


async def test_a_wait_for_the_upstream_is_not_blamed_on_a_quota(launch, queue):
    replica = await launch(quotas("rpm = 60000"), **queue, upstream_rpm=1)
    for status in (200, 503):
        assert (await replica.chat("a", tenant="a", queue_timeout_ms=300)).status == status
    metrics = await scrape(replica)
    assert (metrics.total("queue_timeouts_total"), metrics.total("quota_timeouts_total")) == (1, 0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "encode"), [("identity", bytes), ("gzip", gzip.compress), ("zstd", zstd.compress)]
)
async def test_usage_is_counted_by_type_in_any_encoding(launch, upstream, name, encode, stream):
    usage = {"prompt_tokens": 30, "completion_tokens": 7}
    document = {"usage": usage | {"prompt_tokens_details": {"cached_tokens": 20}}}

    async def behave(call):
        if not stream:
            body = encode(json.dumps(document).encode())
            return web.Response(body=body, headers={"Content-Encoding": name})
        headers = {"Content-Encoding": name, "Content-Type": "text/event-stream"}
        response = web.StreamResponse(headers=headers)
        await response.prepare(call.http)
        for byte in encode(sse(document)):
            await response.write(bytes([byte]))
            await asyncio.sleep(0)
        return response

    upstream.behave, replica = behave, await launch()
    assert b"cached_tokens" in (await replica.chat("a", {"stream": stream}, tenant="a")).raw
    counts = await used(replica, tenant="a", model="m", source="reported")
    assert counts == {"input": 10, "cached": 20, "output": 7}


@pytest.mark.parametrize("abandoned", [False, True])
async def test_a_stream_without_usage_is_estimated(launch, upstream, http, abandoned):
    async def behave(call):
        response = await call.open_stream()
        await response.write(sse({"choices": [{"delta": {"content": "word"}}]}) * 50 + b":end\n")
        if abandoned:
            await asyncio.Event().wait()
        return response

    upstream.behave, replica = behave, await launch()
    body = {"messages": [{"content": "word " * 800}], "stream": True, "max_tokens": 4000}
    async with http.post(f"{replica.url}/v1/chat/completions", json=body) as response:
        await (response.content.readuntil(b":end") if abandoned else response.read())
        response.close()
    counts = await used(replica, source="estimated")
    assert counts == {"input": pytest.approx(1000, abs=50), "output": 50}
    assert await used(replica, source="reported") == {}


@pytest.mark.parametrize(("asks", "source"), [(True, "reported"), (False, "estimated")])
async def test_a_merged_streams_usage_is_divided_among_its_tenants(launch, upstream, asks, source):
    replica = await launch(**when_full(2))
    asking = {"stream_options": {"include_usage": True}} if asks else {}
    await asyncio.gather(
        replica.complete("x" * 399, {"stream": True}, tenant="a"),
        replica.complete("y" * 1199, {"stream": True, **asking}, tenant="b"),
    )
    assert len(upstream.calls) == 1
    # The simulated upstream counts a token a character, and the estimator one in four.
    for tenant, size in (("a", 400), ("b", 1200)):
        expected = {"input": size, "output": 1} if asks else {"input": size / 4, "output": 3}
        counts = await used(replica, tenant=tenant, source=source)
        assert counts == pytest.approx(expected, rel=0.02)


async def test_the_pieces_of_a_list_keep_to_their_tenants_token_quota(launch, upstream, queue):
    replica = await launch("[tenants.a]\nrpm = 1000\ntpm = 600", **queue, upstream_kind="tei")
    reply = await replica.embed(inputs(2100), tenant="a", queue_timeout_ms=300)
    assert reply.error == (503, "queue_timeout")
    assert len(upstream.items) < 200
