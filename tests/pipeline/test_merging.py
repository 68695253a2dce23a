"""Embeddings through the whole gateway: what shares a call, and what each caller gets."""

import asyncio
import gzip
import json

import openai
import pytest
from aiohttp import web

from tests.support.replica import FIXED, embed_all, inputs, when_full
from tests.support.upstream import packed_vector_of, refusal, vector_of
from tests.support.waiting import spawn, until


async def test_full_batches_go_at_once_and_say_so(launch, upstream, queue):
    replies = await embed_all(await launch(**queue, **when_full(4)), inputs(8))
    assert [len(call.items) for call in upstream.calls] == [4, 4]
    assert {(r.mode, r.reason, r.headers["X-Batchgate-Batch-Size"]) for r in replies} == {
        ("native", "full", "4")
    }
    assert len({reply.headers["X-Batchgate-Batch-Id"] for reply in replies}) == 2
    billed = sum(call.tokens for call in upstream.calls)
    assert sum(reply.json["usage"]["total_tokens"] for reply in replies) == billed


async def test_lone_caller_never_waits_for_other_requests(launch, queue):
    replica = await launch(**queue, max_wait_ms=25_000)
    for text in inputs(4):
        [reply] = await embed_all(replica, [text])
        assert (reply.mode, reply.reason) == ("direct", "idle")


async def test_request_with_a_short_timeout_does_not_spend_it_waiting_for_a_batch(launch, queue):
    replica = await launch(**queue, **when_full(8))
    [reply] = await embed_all(replica, ["soon"], queue_timeout_ms=5000)
    assert reply.reason == "hurried"


async def test_text_and_tokens_never_share_a_call(launch, upstream, queue):
    replica = await launch(**queue, **when_full(3))
    values = ["one", ["two", "three"], [7, 8], [[1], [2, 3]]]
    replies = await asyncio.gather(
        *(replica.embed(v, {"encoding_format": "base64"}) for v in values)
    )
    expected = [["one"], ["two", "three"], [[7, 8]], [[1], [2, 3]]]
    assert [reply.vectors for reply in replies] == [
        list(map(packed_vector_of, e)) for e in expected
    ]
    assert sorted(len({type(item) for item in call.items}) for call in upstream.calls) == [1, 1]


@pytest.mark.parametrize(
    "difference",
    [
        {"fields": {"user": "u"}},
        {"fields": {"options": {"b": 1, "a": 2}}},
        {"key": "sk-b"},
        {"headers": {"OpenAI-Organization": "org"}},
        {"headers": {"Cookie": "session=1"}},
    ],
)
async def test_whatever_could_change_an_answer_keeps_requests_apart(launch, upstream, difference):
    replica = await launch(**FIXED, ignore_headers="openai-*,authorization")
    base = {"fields": {"options": {"a": 2, "b": 1}}}
    await asyncio.gather(
        embed_all(replica, ["x"], **base), embed_all(replica, ["y"], **base | difference)
    )
    assert len(upstream.calls) == 2


async def test_noise_and_field_order_do_not_keep_requests_apart(launch, upstream):
    replica = await launch(**when_full(3), ignore_headers="X-Pod-*")
    zipped = gzip.compress(b'{"input": "c", "model": "m"}')
    replies = await asyncio.gather(
        replica.embed("a", headers={"X-Pod-Name": "1", "X-Request-Id": "r", "User-Agent": "one"}),
        replica.embed("b", headers={"Connection": "X-Hop", "X-Hop": "1"}, tenant="other"),
        replica.send("/v1/embeddings", zipped, headers={"Content-Encoding": "gzip"}),
    )
    assert [reply.vectors for reply in replies] == [[vector_of(x)] for x in "abc"]
    [call] = upstream.calls
    assert not {"X-Pod-Name", "X-Request-Id", "X-Hop", "Content-Encoding"} & set(call.http.headers)


async def test_request_that_ends_up_alone_goes_byte_for_byte(launch, upstream, queue):
    async def odd_spacing(call):
        return web.Response(body=b'{ "data" : 1.50 }', headers={"Set-Cookie": "a=b"})

    upstream.behave, body = odd_spacing, b'{ "input":"a",\n "model" : "m", "x": 1.50 }'
    reply = await (await launch(**queue)).send(
        "/v1/embeddings", body, headers={"X-Request-Id": "r"}
    )
    assert (reply.raw, reply.headers["Set-Cookie"]) == (b'{ "data" : 1.50 }', "a=b")
    assert (upstream.calls[0].raw, upstream.calls[0].http.headers["X-Request-Id"]) == (body, "r")


@pytest.mark.parametrize(
    "field", [b'"n": 123456789012345678901234567890', b'"n": ' + b"[" * 600 + b"]" * 600]
)
async def test_body_that_would_not_survive_re_encoding_goes_alone(launch, upstream, field):
    replica, body = await launch(**when_full(2)), b'{"input": "a", %s}' % field
    replies = await asyncio.gather(*(replica.send("/v1/embeddings", body) for _ in range(2)))
    assert [reply.reason for reply in replies] == ["unbatchable"] * 2
    assert [call.raw for call in upstream.calls] == [body] * 2


async def test_merged_reply_keeps_headers_but_not_those_of_the_whole(launch, upstream):
    async def compressed(call):
        headers = {"Content-Encoding": "gzip", "ETag": "e", "Set-Cookie": "a=b", "X-Region": "eu"}
        return web.Response(
            body=gzip.compress(json.dumps(call.document()).encode()), headers=headers
        )

    upstream.behave = compressed
    for reply in await embed_all(await launch(**when_full(2)), inputs(2)):
        assert reply.headers["X-Region"] == "eu"
        assert not {"ETag", "Set-Cookie", "Content-Encoding"} & set(reply.headers)


async def test_expected_reply_size_caps_a_batch(launch, upstream):
    replica = await launch(**FIXED)
    upstream.hold()
    [calls] = spawn(embed_all(replica, inputs(40), {"dimensions": 50_000}))
    await until(lambda: len(upstream.items) == 40)
    upstream.release()
    await calls
    assert 1 < max(len(call.items) for call in upstream.calls) <= 8


async def test_list_over_the_batch_size_goes_alone_and_holds_up_nobody(launch, upstream, queue):
    replica, long = await launch(**queue, **when_full(4)), inputs(9, "long")
    reply, _ = await asyncio.gather(replica.embed(long), embed_all(replica, inputs(4)))
    assert reply.vectors == list(map(vector_of, long))
    assert sorted(len(call.items) for call in upstream.calls) == [4, 9]


async def test_list_over_the_upstreams_cap_is_cut_up_all_or_nothing(launch, upstream, queue):
    async def fails_on_bad(call):
        return refusal(400, "bad input") if "bad" in call.items else None

    upstream.behave = fails_on_bad
    replica, texts = await launch(**queue, upstream_kind="gemini"), inputs(450)
    reply = await replica.embed(texts)
    assert (reply.vectors, reply.reason) == (list(map(vector_of, texts)), "cut")
    assert sorted(len(call.items) for call in upstream.calls) == [50, 100, 100, 100, 100]
    assert reply.json["usage"]["prompt_tokens"] == sum(call.tokens for call in upstream.calls)
    assert (await replica.embed([*texts, "bad"])).status == 400


async def test_replicas_share_a_call_through_redis(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, **when_full(3)) for _ in range(3)]
    clients = [openai.AsyncOpenAI(base_url=f"{r.url}/v1", api_key="sk-a") for r in replicas]
    texts = inputs(3)
    replies = await asyncio.gather(
        *(c.embeddings.create(model="m", input=x) for c, x in zip(clients, texts, strict=True))
    )
    assert [reply.data[0].embedding for reply in replies] == list(map(vector_of, texts))
    assert len(upstream.calls) == 1
    for client in clients:
        await client.close()


async def test_replicas_with_different_secrets_share_no_batch(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, fleet_secret=s, **FIXED) for s in "ab"]
    await embed_all(replicas, inputs(2))
    assert len(upstream.calls) == 2


async def test_large_requests_merge_only_within_their_replica(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, **when_full(2)) for _ in range(2)]
    texts = [text + "." * 2**16 for text in inputs(4)]
    await embed_all(replicas, texts)
    assert sorted(sorted(call.items) for call in upstream.calls) == [texts[::2], texts[1::2]]


async def test_a_replica_learns_from_a_call_that_another_led(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, max_in_flight=1) for _ in range(2)]
    upstream.hold()
    [blocker] = spawn(replicas[0].chat("blocker"))
    await until(lambda: upstream.calls)
    [calls] = spawn(embed_all(replicas, inputs(2)))
    await until(lambda: redis_server.command("KEYS", "*:queue"))
    [queue] = await redis_server.command("KEYS", "*:queue")

    async def both_are_queued():
        return await redis_server.command("ZCARD", queue) == 3

    await until(both_are_queued)
    upstream.release()
    await asyncio.gather(blocker, calls)
    assert len(upstream.calls) == 2
    for replica in replicas:
        [route] = replica.planner.groups._routes.values()
        assert route.controller.tuning.samples


async def test_what_was_learned_outlasts_an_idle_spell(launch):
    replica = await launch()
    for text in inputs(4):
        await embed_all(replica, [text])
    [group] = replica.planner.groups._groups.values()
    learned = group.route.controller.tuning
    await embed_all(replica, ["next"])
    assert group.rules.tuning is learned
