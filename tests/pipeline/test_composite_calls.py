"""Composite batches that take more than one call, through the whole gateway."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.batching.composite.wire import CHAT_TOOL, RULES, whole_messages
from tests.support.replica import chat_all, inputs, when_full
from tests.support.upstream import refusal, text_for
from tests.support.waiting import until

SHORT = {"max_tokens": 4}
UNLIKE = [f"{n} " * 150 for n in range(12)]


def composite_of(size, mode="auto"):
    return when_full(256) | {"composite": mode, "composite_max_size": size}


async def reads_templates(call):
    if not call.composite:
        return None
    document = call.document()
    answers = {key: text_for(text) for key, text in whole_messages(call.body).items()}
    document["choices"][0]["message"]["content"] = json.dumps(answers)
    return web.json_response(document)


async def test_auto_sends_each_template_once_and_the_rest_alone(launch, upstream, queue):
    upstream.behave, replica = reads_templates, await launch(**queue, **composite_of(6))
    rules = RULES[:1500]
    texts = [f"{rules} a", f"b {rules.upper()}", f"{rules} c", f"d {rules.upper()}", *UNLIKE[:2]]
    for _ in range(4):
        replies = await chat_all(replica, texts, SHORT)
        assert [(each.mode, each.reason) for each in replies] == [
            *[("composite", "full")] * 4,
            *[("direct", "no_saving")] * 2,
        ]
    assert len(upstream.calls) == 4 * 4
    await until(lambda: replica.is_idle)


async def test_a_batch_is_divided_across_replicas(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, **composite_of(4)) for _ in range(2)]
    asked = (
        chat_all(each, UNLIKE[n : n + 2], SHORT) for each, n in zip(replicas, (0, 2), strict=True)
    )
    assert {reply.reason for half in await asyncio.gather(*asked) for reply in half} == {
        "no_saving"
    }


@pytest.mark.parametrize("fields", [{}, {"stream": True}])
async def test_the_calls_of_a_divided_batch_run_side_by_side(launch, upstream, fields):
    async def waits_for_all(_):
        await until(lambda: len(upstream.calls) == 3)

    upstream.behave = waits_for_all
    await chat_all(await launch(**composite_of(3)), UNLIKE[:3], SHORT | fields)


async def test_a_hang_up_in_a_divided_batch_harms_nobody(launch, upstream):
    release = asyncio.Event()

    async def holds(_):
        await release.wait()

    upstream.behave, replica = holds, await launch(**composite_of(3))
    tasks = [asyncio.create_task(replica.chat(text, SHORT)) for text in UNLIKE[:3]]
    await until(lambda: len(upstream.calls) == 3)
    for task in tasks[:2]:
        task.cancel()
    await until(lambda: any(call.cancelled for call in upstream.calls))
    release.set()
    assert (await tasks[2]).text == text_for(UNLIKE[2])
    await until(lambda: replica.is_idle)


async def test_auto_does_not_hold_back_requests_that_cannot_save(launch):
    replies = await chat_all(await launch(**composite_of(16)), inputs(3), SHORT)
    assert {(reply.mode, reply.reason) for reply in replies} == {("direct", "no_saving")}


async def test_auto_merges_at_a_loss_under_a_request_limit(launch, upstream):
    await chat_all(await launch(**composite_of(12), upstream_rpm=120), UNLIKE, SHORT)
    assert len(upstream.calls) == 1


async def test_a_refused_tool_schema_is_tried_once(launch, upstream):
    async def behave(call):
        if call.composite:
            return refusal(400, "tools[0].function.parameters has too many properties")
        return web.json_response(CHAT_TOOL.reply(json.dumps({"label": text_for(call.items[0])})))

    upstream.behave, replica = behave, await launch(**composite_of(3, "always"))
    for _ in range(2):
        asked = (replica.send("/v1/chat/completions", CHAT_TOOL.request(x)) for x in inputs(3))
        labels = [json.loads(CHAT_TOOL.text(each.json)) for each in await asyncio.gather(*asked)]
        assert labels == [{"label": text_for(x)} for x in inputs(3)]
    assert [bool(call.composite) for call in upstream.calls] == [True, *[False] * 6]
