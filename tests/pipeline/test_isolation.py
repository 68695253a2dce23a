"""What one tenant sends cannot fail, expose or hold up another's requests."""

import asyncio
import json

import aiohttp
import pytest
from aiohttp import web

from gateway.clock import now_ms
from gateway.config.file import Tenant
from gateway.errors import Code, GatewayError
from gateway.pipeline.isolation import QUARANTINE_MS, Quarantine
from gateway.pipeline.response import Response
from gateway.pipeline.retry import Cause, History, Step
from gateway.pipeline.tenants import tenant_policy
from tests.support.replica import FIXED, embed_all, inputs, when_full
from tests.support.upstream import refusal, sse, text_for
from tests.support.waiting import spawn, until


def refuses_bad(status=400, message="refused"):
    async def behave(call):
        return refusal(status, message) if any("bad" in item for item in call.items) else None

    return behave


async def hangs_on_bad(call):
    if any("bad" in item for item in call.items):
        await asyncio.Event().wait()


@pytest.mark.parametrize("status", [403, 404, 410])
async def test_an_error_that_quotes_the_middle_of_an_input_reaches_only_its_owner(
    launch, upstream, queue, status
):
    upstream.behave = refuses_bad(status, "blocked near 4711")
    replica = await launch(**queue, **when_full(4))
    own, _ = await asyncio.gather(
        replica.embed("a bad record, number 4711", tenant="a"),
        embed_all(replica, inputs(3), tenant="b"),
    )
    assert (own.status, own.json["error"]["message"]) == (status, "blocked near 4711")
    # Tenants are parted first.
    assert len(upstream.calls) == 3


async def test_an_input_that_hangs_the_upstream_fails_alone(launch, upstream, queue):
    upstream.behave = hangs_on_bad
    replica = await launch(**queue, **when_full(20), upstream_timeout_s=0.5)
    hung, _ = await asyncio.gather(replica.embed("bad"), embed_all(replica, inputs(19)))
    assert hung.error == (504, "upstream_timeout")


@pytest.mark.parametrize(("slots", "calls"), [({}, 9), ({"max_in_flight": 1}, 3)])
async def test_a_silent_upstream_gets_one_round_of_retries(launch, upstream, slots, calls):
    upstream.hold()
    replica = await launch(**when_full(32), **slots, upstream_timeout_s=0.3)
    replies = await asyncio.gather(*map(replica.embed, inputs(32)))
    assert {reply.error for reply in replies} == {(504, "upstream_timeout")}
    assert len(upstream.calls) == calls


@pytest.mark.parametrize("status", [400, 500])
async def test_a_tenant_that_keeps_failing_batches_is_batched_apart(
    launch, upstream, queue, status
):
    upstream.behave = refuses_bad(status)
    careless, careful = [await launch(**queue, **FIXED) for _ in range(2 if queue else 1)] * (
        1 if queue else 2
    )
    for _ in range(3):
        upstream.calls.clear()
        failed, replies = await asyncio.gather(
            careless.embed("bad", tenant="careless"),
            embed_all(careful, inputs(3), tenant="careful"),
        )
        assert failed.status == status
    assert sorted(len(call.items) for call in upstream.calls) == [1, 3]
    assert "fallback" not in {reply.reason for reply in replies}


async def test_an_outage_puts_nobody_in_quarantine(launch, upstream):
    replica = await launch(**when_full(2))
    upstream.behave = refuses_bad(500)
    for _ in range(3):
        await asyncio.gather(*(replica.embed("bad", tenant=name) for name in "ab"))
    upstream.behave = None
    await asyncio.gather(*(embed_all(replica, [name], tenant=name) for name in "ab"))
    assert sorted(upstream.calls[-1].items) == ["a", "b"]


def is_in_quarantine(replica, name):
    tenant = tenant_policy(replica.gateway.settings, name, Tenant()).flow.tenant
    return replica.planner.groups._quarantine.holds(tenant, now_ms())


async def test_chance_failures_put_nobody_in_quarantine_and_hide_no_bad_input(launch, upstream):
    failing_calls = set()

    async def flaky(call):
        is_bad = len(upstream.calls) in failing_calls or "bad" in call.items
        return refusal(500) if is_bad else None

    async def send_batch(texts, failing):
        upstream.calls.clear()
        failing_calls.clear()
        failing_calls.update(failing)
        replies = await asyncio.gather(*(replica.embed(text, tenant="a") for text in texts))
        return sum(reply.status == 500 for reply in replies)

    upstream.behave, replica = flaky, await launch(**FIXED)
    assert await send_batch(inputs(4), failing={1}) == 0
    for _ in range(3):
        # The second call is the first member's own.
        assert await send_batch(inputs(4), failing={1, 2}) == 1
    assert not is_in_quarantine(replica, "a")
    for _ in range(2):
        assert await send_batch([*inputs(31), "bad"], failing=()) == 1
    assert is_in_quarantine(replica, "a")


def test_chance_failures_do_not_prolong_a_quarantine():
    quarantine = Quarantine()
    for _ in range(2):
        quarantine.observe("a", Response(500, failed_batch=True), 0)
    quarantine.observe("a", Response(500), 1)
    quarantine.assign_blame(Step(), History(2, successes=2), Cause.OUTAGE, 2)
    quarantine.observe("a", Response(502), QUARANTINE_MS)
    assert quarantine.holds("a", QUARANTINE_MS) and not quarantine.holds("a", QUARANTINE_MS + 1)


def test_quarantine_lasts_until_the_tenant_stops_failing():
    quarantine, blamed = Quarantine(), Response(400, failed_batch=True)
    quarantine.observe("a", blamed, 0)
    quarantine.observe("a", blamed, QUARANTINE_MS)
    assert not quarantine.holds("a", QUARANTINE_MS)
    quarantine.observe("a", blamed, QUARANTINE_MS + 1)
    quarantine.observe("a", Response(400), 2 * QUARANTINE_MS)
    for not_its_fault in (Response(429), Response.of(GatewayError(Code.queue_timeout))):
        quarantine.observe("a", not_its_fault, 3 * QUARANTINE_MS - 2)
    assert quarantine.holds("a", 3 * QUARANTINE_MS - 1)
    assert not quarantine.holds("a", 3 * QUARANTINE_MS)
    assert not quarantine.holds("b", 0)


async def test_one_tenants_long_texts_do_not_limit_anothers_batches(launch, upstream):
    async def pads(call):
        return refusal(400) if len(call.items) * max(map(len, call.items)) > 1500 else None

    upstream.behave, replica = pads, await launch(**FIXED)
    for _ in range(3):
        upstream.calls.clear()
        await asyncio.gather(
            embed_all(replica, inputs(3, "x" * 1000), tenant="bulk"),
            embed_all(replica, inputs(20), tenant="search"),
        )
    assert sorted(len(call.items) for call in upstream.calls) == [1, 1, 1, 20]


async def test_a_429_that_counts_items_shrinks_the_batch(launch, upstream, queue):
    async def has_four_permits(call):
        return refusal(429, headers={"Retry-After-Ms": "50"}) if len(call.items) > 4 else None

    upstream.behave = has_four_permits
    replica = await launch(**queue, **FIXED, max_batch_size=8, upstream_rpm=6000)
    for _ in range(3):
        upstream.calls.clear()
        await embed_all(replica, inputs(8))
    assert [len(call.items) for call in upstream.calls] == [4, 4]


async def test_a_passing_run_of_429s_leaves_batches_whole(launch, upstream):
    async def limited(call):
        return refusal(429, headers={"Retry-After-Ms": "50"}) if len(upstream.calls) <= 3 else None

    upstream.behave = limited
    replica = await launch(**FIXED, upstream_rpm=6000)
    await embed_all(replica, inputs(8))
    assert [len(call.items) for call in upstream.calls[:3]] == [8, 8, 4]
    assert {r.headers["X-Batchgate-Batch-Size"] for r in await embed_all(replica, inputs(8))} == {
        "8"
    }


async def test_a_lone_requests_later_429s_pause_nobody_else(launch, upstream, queue):
    async def behave(call):
        pause = "50" if len(upstream.calls) == 1 else "20000"
        return refusal(429, headers={"Retry-After-Ms": pause}) if "bad" in call.items else None

    upstream.behave, replica = behave, await launch(**queue)
    [refused] = spawn(replica.embed("bad", tenant="bulk"))
    await until(lambda: len(upstream.calls) == 2 and not replica.dispatcher.batches)
    await embed_all(replica, ["short"], tenant="search", queue_timeout_ms=3000)
    assert not refused.done()
    refused.cancel()
    await until(lambda: replica.is_idle)


async def test_a_tenants_streams_leave_slots_for_others(launch, upstream, queue):
    upstream.behave = hangs_on_bad
    replica = await launch("[tenants.a]\nmax_in_flight = 1", **queue)
    [held] = spawn(replica.chat("bad", tenant="a"))
    await until(lambda: upstream.calls)
    second = await replica.chat("more", tenant="a", queue_timeout_ms=200)
    assert second.error == (503, "queue_timeout") and b"max_in_flight" in second.raw
    await embed_all(replica, ["mine"], tenant="b")
    held.cancel()


@pytest.mark.parametrize(("agents", "sent"), [("aa", "a"), ("ab", "batchgate")])
async def test_a_user_agent_that_all_share_is_sent(launch, upstream, queue, agents, sent):
    replicas = [await launch(**queue, **when_full(2)) for _ in range(2 if queue else 1)]
    await asyncio.gather(
        *(
            embed_all(replicas[-at], [str(at)], headers={"User-Agent": agent})
            for at, agent in enumerate(agents)
        )
    )
    assert [call.http.headers["User-Agent"] for call in upstream.calls] == [sent]


async def test_vllms_priority_header_keeps_a_chat_off_the_batch_route(launch, upstream):
    replica = await launch(**FIXED, upstream_kind="vllm")
    asks = (replica.chat(x, {"max_tokens": 4}, headers={"X-Vllm-Priority": "1"}) for x in "ab")
    assert [reply.mode for reply in await asyncio.gather(*asks)] == ["direct"] * 2


async def test_a_server_that_joins_prompts_leaks_nothing_even_within_a_tenant(launch, upstream):
    async def joins(call):
        choice = {"index": 0, "text": "+".join(call.items), "finish_reason": "stop"}
        return web.Response(body=sse({"choices": [choice]}) + b"data: [DONE]\n\n")

    upstream.behave, replica = joins, await launch(**when_full(2), upstream_kind="sglang")
    replies = await asyncio.gather(*(replica.complete(x, {"stream": True}) for x in "ab"))
    assert [reply.text for reply in replies] == ["a", "b"]


async def test_once_an_upstream_has_numbered_its_choices_text_is_not_held(launch, upstream, http):
    async def first_only(call):
        response = await call.open_stream()
        await response.write(sse({"choices": [{"index": 0, "text": "early"}]}))
        await asyncio.Event().wait()

    async def first_line(prompt):
        body = {"model": "m", "prompt": prompt, "max_tokens": 8, "stream": True}
        headers = {"Authorization": "Bearer sk-a"}
        async with http.post(replica.url + "/v1/completions", json=body, headers=headers) as reply:
            return await reply.content.readline()

    replica = await launch(**when_full(2))
    await asyncio.gather(*(replica.complete(x, {"stream": True}) for x in "ab"))
    upstream.behave = first_only
    done, [waiting] = await asyncio.wait(
        spawn(*map(first_line, "ab")), return_when=asyncio.FIRST_COMPLETED
    )
    assert b"early" in done.pop().result()
    waiting.cancel()


async def test_a_stream_that_was_kept_alive_can_still_be_retried_or_fail(launch, upstream, http):
    async def behave(call):
        if len(call.items) == 1:
            return refusal(400, "no good") if call.items == ["bad"] else None
        response = await call.open_stream()
        for _ in range(6):
            await response.write(b": about somebody\n\n")
            await asyncio.sleep(0.25)
        await response.write(sse({"error": {"message": "about somebody"}}))
        return response

    async def ask(prompt):
        body, seen = {"model": "m", "prompt": prompt, "stream": True}, b""
        async with http.post(replica.url + "/v1/completions", json=body) as reply:
            try:
                async for chunk in reply.content.iter_any():
                    seen += chunk
            except aiohttp.ClientPayloadError:
                return seen, False
        return seen, True

    upstream.behave, replica = behave, await launch(**when_full(2), max_in_flight=2)
    (good, is_whole), (bad, is_bad_whole) = await asyncio.gather(ask("good"), ask("bad"))
    assert good.startswith(b": keep-alive\n\n") and is_whole and text_for("good").encode() in good
    error = json.loads(bad.partition(b"event: error\ndata: ")[2])
    assert (error["error"]["message"], is_bad_whole) == ("no good", False)
    assert b"somebody" not in good + bad
    await until(lambda: replica.is_idle)
