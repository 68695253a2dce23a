"""Limits, 429s and overload, as callers see them. Times are only ever lower bounds."""

import asyncio

import pytest
from aiohttp import web

from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until


def limited_at_first(upstream, headers, times=1):
    async def behave(call):
        if len(upstream.calls) <= times:
            return refusal(429, "Slow down", "rate_limit_exceeded", headers)
        return None

    return behave


async def fill_the_slot(replica, upstream):
    upstream.hold()
    [blocker] = spawn(replica.chat("blocker", tenant="blocker"))
    await until(lambda: upstream.calls)
    return blocker


async def test_temporary_429_is_waited_out(launch, upstream, queue):
    upstream.behave = limited_at_first(upstream, {"retry-after-ms": "300"})
    replicas = [await launch(**queue, **when_full(4)) for _ in range(2 if queue else 1)]
    await embed_all(replicas, inputs(4))
    refused, repeated = upstream.calls
    assert repeated.at_s - refused.at_s >= 0.29


async def test_caller_that_cannot_wait_gets_the_upstreams_429(launch, upstream, queue):
    upstream.behave = limited_at_first(upstream, {"Retry-After": "20"})
    replica = await launch(**queue)
    for text in ("refused", "behind the pause"):
        reply = await replica.embed(text, queue_timeout_ms=200)
        assert (reply.error, reply.headers["Retry-After"]) == ((429, "rate_limit_exceeded"), "20")
    await embed_all(replica, ["another model"], {"model": "other"})
    await chat_all(replica, ["not mergeable"])
    assert len(upstream.calls) == 3


async def test_endless_429s_end(launch, upstream):
    upstream.behave = limited_at_first(upstream, {"retry-after-ms": "1"}, times=1000)
    reply = await (await launch(upstream_rpm=60_000)).embed("a")
    assert (reply.status, len(upstream.calls)) == (429, 10)


@pytest.mark.parametrize("merged", [True, False])
async def test_billing_429_is_relayed_and_sdks_are_told_not_to_retry(launch, upstream, merged):
    async def unpaid(call):
        return refusal(429, "Out of credit", "insufficient_quota")

    upstream.behave, replica = unpaid, await launch(**when_full(2))
    replies = await asyncio.gather(*map(replica.embed if merged else replica.chat, "ab"))
    assert {(r.error[1], r.headers["X-Should-Retry"]) for r in replies} == {
        ("insufficient_quota", "false")
    }
    assert len(upstream.calls) == (1 if merged else 2)


@pytest.mark.parametrize(
    "header", ["x-ratelimit-limit-requests", "anthropic-ratelimit-requests-limit"]
)
async def test_pace_is_learned_from_headers(launch, upstream, queue, header):
    async def reports(call):
        return web.json_response(call.document(), headers={header: "600"})

    upstream.behave, replica = reports, await launch(**queue)
    began = asyncio.get_running_loop().time()
    for text in inputs(5):
        await embed_all(replica, [text])
    assert asyncio.get_running_loop().time() - began >= 0.39


@pytest.mark.parametrize("stream", [False, True])
async def test_tokens_are_settled_on_real_usage(launch, upstream, queue, stream):
    usage = b'{"usage": {"prompt_tokens": 100, "completion_tokens": 1400}}'

    async def costly(call):
        if not stream:
            return web.Response(body=usage)
        response = await call.open_stream()
        for byte in b"data: " + usage + b"\n\n":
            await response.write(bytes([byte]))
        return response

    upstream.behave, replica = costly, await launch(**queue, upstream_tpm=60_000)
    for _ in range(2):
        reply = await replica.chat("hi", {"max_tokens": 1, "stream": stream})
    assert usage in reply.raw
    # 1,500 tokens, less the second's worth that is at hand, at 1,000 a second.
    assert upstream.calls[1].at_s - upstream.calls[0].at_s >= 0.45


async def test_overestimate_is_given_back(launch, queue):
    replica = await launch(**queue, upstream_tpm=6000)
    for text in inputs(3):
        await chat_all(replica, [text], {"max_tokens": 4000}, queue_timeout_ms=5000)


async def test_tenant_quota_holds_only_that_tenant(launch, queue):
    replica = await launch("[tenants.slow]\nrpm = 1", **queue)
    await chat_all(replica, ["first"], tenant="slow")
    reply = await replica.embed("second", tenant="slow", queue_timeout_ms=200)
    assert (reply.error, reply.headers["Retry-After"]) == ((503, "queue_timeout"), "60")
    await embed_all(replica, inputs(5), tenant="other")


@pytest.mark.parametrize("route", ["embed", "chat"])
async def test_a_queue_timeout_says_how_long_it_waited(launch, upstream, route):
    replica = await launch(max_in_flight=1)
    blocker = await fill_the_slot(replica, upstream)
    reply = await getattr(replica, route)("late", queue_timeout_ms=200)
    assert reply.error == (503, "queue_timeout")
    assert int(reply.headers["X-Batchgate-Queue-Ms"]) >= 190
    upstream.release()
    await blocker


async def test_call_that_outlasts_the_queue_timeout_is_not_cut_short(launch, upstream, queue):
    async def slow(call):
        await asyncio.sleep(1.5)

    upstream.behave = slow
    settings = {
        "adaptive": "false",
        "max_batch_size": 2,
        "max_wait_ms": 500,
        "queue_timeout_ms": 1000,
    }
    await embed_all([await launch(**queue, **settings) for _ in range(2)], inputs(2))


async def test_one_tenant_may_hold_half_of_the_bytes(launch, upstream):
    replica, text = await launch(max_in_flight=1, max_queued_mb=1), "x" * 300_000
    calls = [await fill_the_slot(replica, upstream)]
    for count, tenant in enumerate("abc", 1):
        calls += spawn(replica.chat(text, tenant=tenant))
        await until(lambda count=count: replica.waiting == count)
        assert (await replica.chat(text, tenant=tenant)).error == (429, "queue_full")
    assert (await replica.chat(text, tenant="d")).error == (429, "queue_full")
    upstream.release()
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}
    await until(lambda: replica.is_idle)


async def test_tenants_own_queue_bound_overrides_the_setting(launch, upstream, queue):
    replica = await launch("[tenants.a]\nmax_queued = 2", **queue, max_in_flight=1)
    calls = [await fill_the_slot(replica, upstream)]
    calls += spawn(*(replica.embed(x, tenant=tenant) for x in inputs(2) for tenant in "ab"))
    await until(lambda: replica.waiting == 4)
    refused = await replica.embed("more", tenant="a")
    assert refused.error == (429, "queue_full")
    assert b"MAX_QUEUED_PER_TENANT" in refused.raw
    calls += spawn(replica.embed("more", tenant="b"))
    upstream.release()
    assert {reply.status for reply in await asyncio.gather(*calls)} == {200}


@pytest.mark.parametrize("status", [400, 500])
@pytest.mark.parametrize("mode", ["direct", "composite"])
async def test_a_refused_giant_uses_up_nobodys_tokens(launch, upstream, queue, mode, status):
    async def refuses_the_giant(call):
        return refusal(status) if len(call.raw) > 10_000 else None

    upstream.behave = refuses_the_giant
    replica = await launch(**queue, upstream_tpm=150_000)
    assert (await replica.embed("x" * 900_000, tenant="careless", mode=mode)).status == status
    await embed_all(replica, ["hi"], tenant="other", queue_timeout_ms=10_000)


async def test_a_429_that_cannot_be_quoted_still_says_when_to_retry(launch, upstream):
    async def quotes(call):
        return refusal(429, "See your account", headers={"Retry-After": "60"})

    upstream.behave = quotes
    replica = await launch(**when_full(2))
    for reply in await asyncio.gather(replica.embed("zebra"), replica.embed("account")):
        assert (reply.error, reply.headers["Retry-After"]) == ((429, "upstream_error"), "60")
        assert "X-Should-Retry" not in reply.headers


@pytest.mark.parametrize("carrier", ["query", "header"])
async def test_one_credentials_429_is_not_anothers(launch, upstream, carrier):
    upstream.behave = limited_at_first(upstream, {"Retry-After": "20"})
    replica, statuses = await launch(), []
    for key in "AB":
        query = f"?key={key}" if carrier == "query" else ""
        headers = {"Ocp-Apim-Subscription-Key": key} if carrier == "header" else {}
        body, options = {"model": "m", "input": "a"}, {"key": None, "queue_timeout_ms": 3000}
        reply = await replica.send(f"/v1/embeddings{query}", body, headers=headers, **options)
        statuses.append(reply.status)
    assert statuses == [429, 200]
