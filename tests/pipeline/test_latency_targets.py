"""Latency targets through the whole gateway. Call times are given to its model, not measured."""

import asyncio

import pytest
from aiohttp import web

from gateway.clock import now_ms
from gateway.pipeline.latency_targets import ACTIVE_MS
from gateway.scheduling.adaptive.call_time import CallTime
from tests.support.replica import FIXED, embed_all, inputs, when_full
from tests.support.upstream import refusal, sse, vector_of
from tests.support.waiting import spawn, until

SHOP = "[tenants.shop]\nlatency_ms = {}"
ELSEWHERE = """
upstreams = ["other"]
[upstreams.other]
url = "http://127.0.0.1:9"
models = ["other"]
"""
# Each is estimated at 10 tokens.
BULK = inputs(400, "a passage to be indexed, as number")


@pytest.fixture
def known_costs(monkeypatch):
    """A call takes 50 ms and 10 ms for each of BULK's texts, so 20 take half the default target."""
    observe = CallTime.observe

    def ideal(self, tokens, took_ms):
        for size in (10, 1000) * 5:
            observe(self, size, 50 + size)

    monkeypatch.setattr(CallTime, "observe", ideal)


async def embed_list(replica, texts, **options):
    reply = await replica.embed(texts, tenant="bulk", priority="low", **options)
    assert reply.vectors == list(map(vector_of, texts))
    return reply


def bulk_sizes(upstream):
    return [len(call.items) for call in upstream.calls if call.items[0] in BULK]


def results(replica):
    table = replica.gateway.recorder.metrics.latency_targets
    return {labels: cell.value for labels, cell in table.items()}


async def test_a_high_request_gets_in_between_pieces_and_has_its_own_call(
    launch, upstream, queue, known_costs
):
    replica = await launch(**queue, max_in_flight=1)
    await embed_all(replica, ["first"], priority="high")
    upstream.hold()
    [bulk] = spawn(embed_list(replica, BULK))
    await until(lambda: len(upstream.calls) == 2)
    [urgent] = spawn(embed_all(replica, ["urgent"], priority="high"))
    await until(lambda: replica.waiting == 1)
    upstream.release()
    await urgent
    assert (await bulk).headers["X-Batchgate-Reason"] == "cut"
    assert upstream.calls[2].items == ["urgent"]
    assert bulk_sizes(upstream) == [20] * 20


@pytest.mark.parametrize(
    ("config", "settings", "priority", "is_cut"),
    [
        (None, {"max_in_flight": 1}, "normal", False),
        (None, {}, "high", False),
        (None, {"max_in_flight": 1, "high_latency_ms": 60_000}, "high", False),
        (None, {"max_in_flight": 1, **FIXED}, "high", True),
        (SHOP.format(500), {"max_in_flight": 1}, "normal", True),
        (SHOP.format(500) + ELSEWHERE, {"max_in_flight": 1}, "normal", False),
    ],
)
async def test_lists_are_cut_only_for_an_active_target_on_limited_slots(
    launch, upstream, known_costs, config, settings, priority, is_cut
):
    replica = await launch(config, **settings)
    await embed_all(replica, ["first"], priority=priority)
    await embed_list(replica, BULK[:200])
    assert bulk_sizes(upstream) == ([20] * 10 if is_cut else [200])


async def test_a_high_requests_target_lapses(launch, upstream, known_costs):
    replica = await launch(max_in_flight=1)
    await embed_all(replica, ["first"])
    replica.planner.targets.saw_high(now_ms() - ACTIVE_MS)
    await embed_list(replica, BULK)
    assert bulk_sizes(upstream) == [400]


async def test_pieces_start_small_and_do_not_waste_a_request_limit(launch, upstream):
    replica = await launch(SHOP.format(1), max_in_flight=100, upstream_rpm=600)
    await embed_list(replica, BULK)
    sizes = bulk_sizes(upstream)
    assert sizes[0] < 20 and len(sizes) < 7


async def test_a_high_request_at_one_replica_cuts_lists_at_another(launch, upstream, redis_server):
    live, bulk = [await launch(redis_url=redis_server.url, max_in_flight=1) for _ in range(2)]
    await embed_all(live, ["first"], priority="high")
    await embed_list(bulk, BULK)
    assert bulk_sizes(upstream)[0] < 20


async def test_a_high_request_takes_only_as_much_backlog_as_fits_its_target(
    launch, upstream, queue, known_costs
):
    replica = await launch(**queue, **when_full(256))
    await embed_all(replica, ["first"], queue_timeout_ms=5000)
    backlog = spawn(embed_all(replica, BULK[:50]))
    await until(lambda: replica.waiting == 50)
    [reply] = await embed_all(replica, ["urgent"], priority="high")
    assert 15 < int(reply.headers["X-Batchgate-Batch-Size"]) <= 21
    replica.gateway.pipeline.drain()
    await backlog[0]


async def test_a_failed_piece_answers_for_the_list(launch, upstream, known_costs):
    async def refuses(call):
        return refusal(400, "bad input") if BULK[70] in call.items else None

    upstream.behave, replica = refuses, await launch(SHOP.format(500), max_in_flight=1)
    reply = await replica.embed(BULK)
    assert reply.status == 400
    assert BULK[-1] not in upstream.items


async def test_a_tenants_target_shortens_the_wait_but_its_requests_still_merge(
    launch, upstream, queue
):
    replica = await launch(SHOP.format(2000), **queue, **when_full(256))
    [other] = spawn(embed_all(replica, ["no target"]))
    await until(lambda: replica.waiting == 1)
    replies = await embed_all(replica, inputs(3), tenant="shop")
    await other
    assert len(upstream.calls) == 1
    assert all(int(reply.headers["X-Batchgate-Queue-Ms"]) < 5000 for reply in replies)


async def test_results_are_counted(launch, upstream):
    async def behave(call):
        if call.items == ["late"]:
            await asyncio.sleep(0.02)
        return web.Response(status=503) if call.items == ["unavailable"] else None

    upstream.behave, replica = behave, await launch(SHOP.format(10), high_latency_ms=60_000)
    await replica.chat("late", tenant="shop", priority="high")
    await replica.chat("in time", tenant="live", priority="high")
    await replica.chat("unavailable", tenant="live", priority="high")
    await replica.chat("no target", tenant="other")
    await replica.send("/v1/models", method="GET", tenant="shop")
    assert results(replica) == {("shop", "missed"): 1, ("live", "met"): 1, ("live", "missed"): 1}


async def test_a_stream_is_judged_by_its_first_byte(launch, upstream):
    ended = asyncio.Event()

    async def trickles(call):
        response = await call.open_stream()
        await response.write(sse({"choices": []}))
        await ended.wait()
        return response

    upstream.behave, replica = trickles, await launch(SHOP.format(60_000))
    [stream] = spawn(replica.chat("hello", {"stream": True}, tenant="shop"))
    await until(lambda: results(replica))
    ended.set()
    await stream
    assert results(replica) == {("shop", "met"): 1}


async def test_a_caller_that_gives_up_late_has_missed(launch, upstream):
    replica = await launch(SHOP.format(1))
    upstream.hold()
    [call] = spawn(replica.chat("hello", tenant="shop"))
    await until(lambda: upstream.calls)
    await asyncio.sleep(0.01)
    call.cancel()
    await until(lambda: results(replica) == {("shop", "missed"): 1})
