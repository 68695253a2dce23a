"""Merged calls that fail: who is told what, at the cost of how many calls, and what is learned."""

import asyncio
from dataclasses import replace

import pytest
from aiohttp import web

from gateway.batching.embeddings import Embeddings
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal, vector_of


def refusing(condition, status=400, message=None):
    async def behave(call):
        return refusal(status, message or f"cannot take {call.items}") if condition(call) else None

    return behave


@pytest.mark.parametrize("status", [400, 413, 422, 500, 503])
@pytest.mark.parametrize("bad_count", [1, 2])
async def test_bad_items_fail_alone(launch, upstream, status, bad_count):
    upstream.behave = refusing(lambda call: any("bad" in item for item in call.items), status)
    replica, bad = await launch(**when_full(16)), inputs(bad_count, "bad")
    *failed, _ = await asyncio.gather(
        *map(replica.embed, bad), embed_all(replica, inputs(16 - bad_count, "private"))
    )
    for text, reply in zip(bad, failed, strict=True):
        assert (reply.status, reply.json["error"]["message"]) == (status, f"cannot take {[text]}")
    assert len(upstream.calls) <= 2 + 8 * bad_count + 2


async def test_bad_remote_member_gets_its_own_error(launch, upstream, redis_server):
    upstream.behave = refusing(lambda call: "bad" in call.items)
    replicas = [await launch(redis_url=redis_server.url, **when_full(4)) for _ in range(2)]
    for origin in replicas:
        failed, _ = await asyncio.gather(origin.embed("bad"), embed_all(replicas, inputs(3)))
        assert failed.json["error"]["message"] == "cannot take ['bad']"


async def test_one_tenants_bad_items_do_not_pass_for_an_outage(launch, upstream):
    upstream.behave = refusing(lambda call: any("bad" in item for item in call.items), 503)
    replica = await launch(**when_full(16))
    bad = [replica.embed(text, tenant="careless") for text in inputs(15, "bad")]
    *failed, _ = await asyncio.gather(*bad, embed_all(replica, ["good"], tenant="careful"))
    assert {reply.status for reply in failed} == {503}


@pytest.mark.parametrize(
    ("status", "max_calls"), [(400, 35), (401, 1), (403, 35), (404, 35), (500, 33), (503, 4)]
)
async def test_failure_that_is_everyones_is_not_multiplied(launch, upstream, status, max_calls):
    upstream.behave = refusing(lambda call: True, status, "nope")
    replica = await launch(**when_full(32))
    replies = await asyncio.gather(*map(replica.embed, inputs(32)))
    assert {reply.status for reply in replies} == {status}
    assert len(upstream.calls) <= max_calls


@pytest.mark.parametrize("status", [403, 404, 429, 503])
async def test_no_status_lets_one_callers_text_reach_another(launch, upstream, status):
    upstream.behave = refusing(lambda call: True, status)
    replica, texts = await launch(**when_full(6)), inputs(6, "private")
    replies = await asyncio.gather(
        *(replica.embed(x, queue_timeout_ms=26_000 if status != 429 else 900) for x in texts)
    )
    for text, reply in zip(texts, replies, strict=True):
        assert reply.status == status
        assert b"private" not in reply.raw.replace(text.encode(), b"")


async def test_retries_respect_the_slots(launch, upstream, queue):
    open_now, most = 0, 0

    async def counts(call):
        nonlocal open_now, most
        open_now += 1
        most = max(most, open_now)
        await asyncio.sleep(0.01)
        open_now -= 1
        return refusal(400) if len(call.items) > 1 else None

    upstream.behave = counts
    await embed_all(await launch(**queue, **when_full(8), max_in_flight=1), inputs(8))
    assert most == 1


@pytest.mark.parametrize("reply", [b"<html>", b'{"data": []}', b""])
async def test_reply_that_cannot_be_split_is_asked_again_alone(launch, upstream, queue, reply):
    async def mangles(call):
        return web.Response(body=reply) if len(call.items) > 1 else None

    upstream.behave = mangles
    replies = await embed_all(await launch(**queue, **when_full(3)), inputs(3))
    assert {(reply.mode, reply.reason) for reply in replies} == {("direct", "fallback")}


async def test_lost_connection_is_tried_once_more_but_only_for_embeddings(launch, upstream):
    async def hangs_up_first(call):
        if len(upstream.calls) == 1:
            call.http.transport.close()

    upstream.behave, replica = hangs_up_first, await launch(**when_full(2))
    await embed_all(replica, inputs(2))
    assert len(upstream.calls) == 2
    upstream.calls.clear()
    assert (await replica.chat("hi")).error == (502, "upstream_unreachable")
    assert len(upstream.calls) == 1


async def test_item_cap_is_learned_and_long_lists_are_then_cut(launch, upstream):
    upstream.behave = refusing(lambda call: len(call.items) > 5, 422, "too many")
    replica = await launch(**when_full(16))
    await embed_all(replica, inputs(16))
    upstream.calls.clear()
    await embed_all(replica, inputs(16))
    assert (await replica.embed(inputs(12))).vectors == list(map(vector_of, inputs(12)))
    assert {len(call.items) for call in upstream.calls} == {4}


async def test_token_cap_is_learned_without_shrinking_batches_of_short_texts(launch, upstream):
    def too_long(call):
        return sum(map(len, call.items)) > 2500

    upstream.behave = refusing(too_long, 429, "Request too large for m on tokens per min")
    replica, long = await launch(**when_full(8)), inputs(8, "x" * 1000)
    await embed_all(replica, long)
    upstream.calls.clear()
    await embed_all(replica, long)
    await embed_all(replica, inputs(8))
    assert [len(call.items) for call in upstream.calls] == [2, 2, 2, 2, 8]


async def test_bad_input_sets_no_limit(launch, upstream):
    upstream.behave = refusing(lambda call: "bad" in call.items)
    replica = await launch(**when_full(4))
    for _ in range(4):
        await asyncio.gather(replica.embed("bad"), embed_all(replica, inputs(3)))
    assert {reply.reason for reply in await embed_all(replica, inputs(4))} == {"full"}


async def test_vllm_without_its_batch_route_is_soon_left_alone(launch, upstream):
    upstream.behave = refusing(lambda call: call.http.path.endswith("/batch"), 404, "Not Found")
    replica = await launch(**when_full(3), upstream_kind="vllm")
    for _ in range(3):
        upstream.calls.clear()
        await chat_all(replica, inputs(3), {"max_tokens": 4})
    assert len(upstream.calls) == 3


class Faulty(Embeddings):
    def to_input(self, body, profile):
        if body["input"] == "unreadable":
            raise RuntimeError
        return super().to_input(body, profile)

    def merge(self, jobs, tenants, profile, *, minimal=False):
        if ["unmergeable"] in [job.items for job in jobs]:
            raise RuntimeError
        return super().merge(jobs, tenants, profile)


async def test_exception_in_one_batch_stops_nothing_else(launch, queue, surprises):
    replica = await launch(**queue, **when_full(2), max_in_flight=1)
    await embed_all(replica, inputs(2))
    # Every later request with the same head is given the batcher that this one was.
    [head] = replica.gateway.handler._heads._known.values()
    head.route = head.route._replace(api=replace(head.route.api, native=Faulty()))
    head._targets.clear()
    replies = await asyncio.gather(
        *(replica.embed(x, {"user": "u"}) for x in ("unmergeable", "other"))
    )
    assert [reply.error for reply in replies] == [(500, "internal_error")] * 2
    await embed_all(replica, ["unreadable", *inputs(2)])
    assert surprises == ["batch_failed", "recognition_failed"]
    surprises.clear()


async def test_a_passing_outage_sets_no_limit(launch, upstream):
    upstream.behave = refusing(lambda call: len(call.items) > 1, 503)
    replica = await launch(**when_full(2))
    for _ in range(3):
        await embed_all(replica, inputs(2))
    upstream.behave = None
    assert {reply.mode for reply in await embed_all(replica, inputs(2))} == {"native"}


async def test_an_item_that_drops_the_connection_fails_alone(launch, upstream):
    async def drops(call):
        if "bad" in call.items:
            call.http.transport.abort()

    upstream.behave, replica = drops, await launch(**when_full(4))
    failed, _ = await asyncio.gather(replica.embed("bad"), embed_all(replica, inputs(3)))
    assert failed.error == (502, "upstream_unreachable")


async def test_streams_are_all_resent_before_any_has_ended(launch, upstream):
    all_resent = asyncio.Event()

    async def behave(call):
        if "bad" in call.items:
            return refusal(400)
        if sum("bad" not in each.items for each in upstream.calls) == 7:
            all_resent.set()
        await asyncio.wait_for(all_resent.wait(), 15)
        return None

    upstream.behave, replica = behave, await launch(**when_full(8))
    texts = ["bad", *inputs(7)]
    replies = await asyncio.gather(*(replica.complete(x, {"stream": True}) for x in texts))
    assert [reply.status for reply in replies] == [400, *[200] * 7]


async def test_a_list_between_what_worked_and_what_did_not_is_cut(launch, upstream):
    upstream.behave = refusing(lambda call: len(call.items) > 5, 422, "too many")
    replica = await launch(**when_full(16))
    await embed_all(replica, inputs(16))
    # The last piece waits for its batch to fill, unless it is urgent.
    reply = await replica.embed(inputs(7), priority="high")
    assert reply.vectors == list(map(vector_of, inputs(7)))


@pytest.mark.parametrize(("kind", "value"), [("tokens", [[7] * 1000] * 350), ("texts", 5000)])
async def test_a_list_over_openais_caps_is_cut(launch, upstream, kind, value):
    items = value if kind == "tokens" else inputs(value)
    reply = await (await launch(upstream_kind="openai")).embed(items)
    assert (reply.reason, reply.vectors) == ("cut", list(map(vector_of, items)))
