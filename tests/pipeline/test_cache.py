import asyncio

import pytest

from tests.support.replica import chat_all, embed_all, inputs
from tests.support.upstream import refusal, vector_of
from tests.support.waiting import until

COLD = {"temperature": 0}


async def stored(server):
    """The cache's hash in Redis, once it is there."""
    [key] = await until(lambda: server.command("KEYS", "*:cache"))
    return key, await server.command("HGETALL", key)


async def test_only_the_missing_items_are_asked_for(launch, upstream, queue):
    replica = await launch(**queue, cache_ttl_s=60)
    await replica.embed(["a", "b"])
    partly, wholly = await replica.embed(["b", "c", "a", "b"]), await replica.embed(["c", "a"])
    assert partly.vectors == list(map(vector_of, "bcab"))
    assert (wholly.vectors, wholly.mode) == (list(map(vector_of, "ca")), "cache")
    assert upstream.items == ["a", "b", "c"]
    usages = [reply.json["usage"]["total_tokens"] for reply in (partly, wholly)]
    assert usages == [upstream.calls[1].tokens, 0]


@pytest.mark.parametrize(
    "other",
    [{"key": "sk-b", "tenant": "t"}, {"tenant": "u"}, {"tenant": "t", "fields": {"dimensions": 4}}],
)
async def test_entries_never_cross_tenants_credentials_or_parameters(
    launch, upstream, queue, other
):
    replica = await launch(**queue, cache_ttl_s=60)
    await embed_all(replica, ["a"], tenant="t")
    await embed_all(replica, ["a"], **other)
    assert len(upstream.calls) == 2


async def test_entries_expire_and_errors_are_not_kept(launch, upstream, queue):
    async def fails_first(call):
        return refusal(500) if len(upstream.calls) == 1 else None

    upstream.behave, replica = fails_first, await launch(**queue, cache_ttl_s=0.1)
    assert (await replica.embed("a")).status == 500
    await embed_all(replica, ["a"])
    await asyncio.sleep(0.15)
    await embed_all(replica, ["a"])
    assert len(upstream.calls) == 3


async def test_replicas_share_entries_that_redis_cannot_read_or_forge(
    launch, upstream, redis_server
):
    first, second = [await launch(redis_url=redis_server.url, cache_ttl_s=60) for _ in range(2)]
    await first.embed(["a", "b"])
    key, entries = await stored(redis_server)
    assert not any(b"embedding" in value for value in entries.values())
    assert (await until(lambda: cached(second, "a"))).vectors == [vector_of("a")]
    one, other = (name for name in entries if name != b"bytes")
    await redis_server.command("HSET", key, one, entries[other], other, entries[one])
    await embed_all(second, ["b"])
    assert (upstream.items.count("b"), second.dispatcher.redis.dropped) == (2, 1)


async def cached(replica, text):
    reply = await replica.embed(text)
    return reply.mode == "cache" and reply


async def test_cache_is_bounded_in_bytes(launch, redis_server):
    replica = await launch(redis_url=redis_server.url, cache_ttl_s=60, cache_mb=0.01)
    for text in inputs(100):
        await embed_all(replica, [text])
    _, entries = await stored(redis_server)
    assert 0 < replica.planner.cache.held_bytes <= 10_486
    assert 0 < sum(map(len, entries.values())) <= 10_486
    assert await cached(replica, "input 099")
    assert not await cached(replica, "input 000")


async def test_cached_chat_has_its_own_id_and_costs_nothing(launch, upstream):
    replica = await launch(cache_ttl_s=60)
    [[first], [again]] = [await chat_all(replica, ["q"], COLD) for _ in range(2)]
    assert (again.mode, again.json["usage"]["total_tokens"]) == ("cache", 0)
    assert again.json["id"] != first.json["id"]
    assert again.json["choices"] == first.json["choices"]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1},
        COLD | {"stream": True},
        COLD | {"store": True},
        COLD | {"tools": [{"type": "web_search_20250305"}]},
    ],
)
async def test_chat_that_may_not_repeat_is_not_cached(launch, upstream, fields):
    replica = await launch(cache_ttl_s=60)
    for _ in range(2):
        await chat_all(replica, ["q"], fields)
    assert len(upstream.calls) == 2


async def test_composite_answers_are_not_cached(launch):
    settings = {
        "composite": "always",
        "composite_max_size": 2,
        "adaptive": "false",
        "max_wait_ms": 9000,
    }
    replica = await launch(cache_ttl_s=60, **settings)
    for _ in range(2):
        assert {reply.mode for reply in await chat_all(replica, inputs(2), COLD)} == {"composite"}


async def test_a_request_to_responses_is_not_looked_up(launch):
    replica = await launch(cache_ttl_s=60)
    await replica.send("/v1/responses", {"model": "m", "input": "a", "temperature": 0})
    lookups = replica.gateway.recorder.metrics.cache_lookups.series
    assert not any(cell.value for cell in lookups.values())
