"""The released request headers are obeyed, and replies carry the released modes and reasons."""

import asyncio

import pytest
from aiohttp import web

from tests.compatibility.record import assert_kept
from tests.support.replica import LONG_PROMPT, chat_all, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import spawn, until

SHORT = {"max_tokens": 8}


def assert_labelled(name, reply):
    headers = sorted(h.lower() for h in reply.headers if h.lower().startswith("x-batchgate-"))
    size = reply.headers["X-Batchgate-Batch-Size"]
    assert reply.status == 200
    assert reply.headers["X-Batchgate-Queue-Ms"].isdecimal()
    labels = {"mode": reply.mode, "reason": reply.reason, "size": size, "headers": headers}
    assert_kept("replies", name, labels)


@pytest.mark.parametrize(
    ("name", "settings", "requests", "headers"),
    [
        ("a full batch", when_full(2), 2, {}),
        ("a wait that is up", {"adaptive": "false", "max_wait_ms": 1}, 1, {}),
        ("a lone caller", {}, 1, {}),
        ("high priority", when_full(2), 1, {"priority": "high"}),
        ("a short queue timeout", when_full(2), 1, {"queue_timeout_ms": 5000}),
        ("direct mode", when_full(2), 1, {"mode": "direct"}),
    ],
)
async def test_an_embedding(launch, name, settings, requests, headers):
    for reply in await embed_all(await launch(**settings), inputs(requests), **headers):
        assert_labelled(name, reply)


async def test_an_unknown_route(launch):
    assert_labelled("an unknown route", await (await launch()).send("/v1/other", {"model": "m"}))


async def test_a_list_over_the_upstreams_cap(launch):
    replica = await launch(upstream_kind="gemini")
    assert_labelled("a list over the cap", await replica.embed(inputs(200)))


async def test_a_cache_hit(launch):
    replica = await launch(cache_ttl_s=60)
    await replica.embed("again")
    assert_labelled("a cache hit", await replica.embed("again"))


async def test_a_retry_after_a_merged_call_failed(launch, upstream):
    async def refuses_lists(call):
        return refusal(400) if len(call.items) > 1 else None

    upstream.behave = refuses_lists
    for reply in await embed_all(await launch(**when_full(2)), inputs(2)):
        assert_labelled("a failed merged call", reply)


async def test_a_composite_prompt(launch):
    replica = await launch(**when_full(2), composite_max_size=2)
    for reply in await chat_all(replica, inputs(2), mode="composite"):
        assert_labelled("composite mode", reply)


async def test_a_long_answer(launch):
    replica = await launch(composite="auto")
    assert_labelled("a long answer", await replica.chat("essay", {"max_tokens": 2000}))


async def test_long_answers_under_a_request_limit(launch):
    replica = await launch(composite="auto", upstream_rpm=120)
    replies = await chat_all(replica, inputs(8), {"max_tokens": 2000})
    assert ("composite", "paced") in {(reply.mode, reply.reason) for reply in replies}


async def test_a_prompt_whose_composite_calls_keep_failing(launch, upstream):
    async def garbles(call):
        document = call.document()
        if call.composite:
            document["choices"][0]["message"]["content"] = "Certainly!"
        return web.json_response(document)

    upstream.behave = garbles
    replica = await launch(**when_full(4), composite="auto", composite_max_size=4)
    for _ in range(4):
        replies = await chat_all(replica, inputs(4), SHORT, system=LONG_PROMPT)
    assert_labelled("failing composite calls", replies[0])


async def test_request_headers_are_not_forwarded(launch, upstream):
    replica = await launch()
    headers = {"tenant": "t", "mode": "direct", "queue_timeout_ms": 5000, "session": "s"}
    for priority in ("high", "normal", "low"):
        await embed_all(replica, [priority], priority=priority, **headers)
    sent = {name.lower() for call in upstream.calls for name in call.http.headers}
    assert not [name for name in sent if name.startswith("x-batchgate-")]


async def test_a_session_is_answered_in_order(launch, upstream):
    released = asyncio.Event()

    async def delays_the_first(call):
        if call.items == ["first"]:
            await released.wait()

    upstream.behave, replica = delays_the_first, await launch()
    [first] = spawn(replica.chat("first", session="s"))
    await until(lambda: upstream.calls)
    [second] = spawn(replica.chat("second", session="s"))
    await until(lambda: len(upstream.calls) == 2)
    # A later request from outside the session overtakes both.
    await chat_all(replica, ["third"])
    assert not second.done()
    released.set()
    assert [reply.status for reply in await asyncio.gather(first, second)] == [200, 200]
