"""Completions and composite prompts through the whole gateway, streamed and not."""

import asyncio
import json
from functools import partial

import aiohttp
import pytest
from aiohttp import web

from tests.support.replica import FIXED, LONG_PROMPT, chat_all, inputs, when_full
from tests.support.upstream import refusal, sse, text_for
from tests.support.waiting import spawn, until

STREAM = {"stream": True}


def composite_of(size, mode="always"):
    return when_full(256) | {"composite": mode, "composite_max_size": size}


def chunk(index, text, finish=None):
    return sse({"id": "c", "choices": [{"index": index, "text": text, "finish_reason": finish}]})


@pytest.mark.parametrize("fields", [{}, STREAM])
async def test_completions_share_a_call(launch, upstream, queue, fields):
    replica = await launch(**queue, **when_full(3))
    replies = await asyncio.gather(*(replica.complete(text, fields) for text in inputs(3)))
    assert [reply.text for reply in replies] == list(map(text_for, inputs(3)))
    assert (len(upstream.calls), replies[0].mode) == (1, "native")
    await until(lambda: replica.is_idle)


async def test_lone_stream_is_relayed_unchanged(launch, upstream, queue):
    async def odd(call):
        response = await call.open_stream()
        await response.write(b": ping\r\n\r\ndata:{ }\r\n\r\n")
        return response

    upstream.behave, replica = odd, await launch(**queue, max_in_flight=1)
    for _ in range(2):
        assert (await replica.complete("a", STREAM)).raw == b": ping\r\n\r\ndata:{ }\r\n\r\n"


async def test_reader_that_stops_holds_up_nobody_and_is_cut_off(launch, upstream, http):
    async def floods(call):
        response, idle = await call.open_stream(), call.items.index("idle")
        for _ in range(400):
            await response.write(chunk(idle, "x" * 2**16))
        await response.write(chunk(idle, "", "stop") + chunk(1 - idle, "mine", "stop"))
        return response

    upstream.behave, replica = floods, await launch(**when_full(2), upstream_kind="vllm")
    body = {"model": "m", "prompt": "idle", "max_tokens": 8, **STREAM}
    [busy] = spawn(replica.complete("busy", STREAM, key=None))
    async with http.post(f"{replica.url}/v1/completions", json=body) as idle:
        assert (await busy).text == "mine"
        with pytest.raises(aiohttp.ClientPayloadError):
            await idle.read()


@pytest.mark.parametrize("ending", ["reset", "error event", "early end"])
async def test_broken_shared_stream(launch, upstream, ending):
    async def breaks(call):
        if len(call.items) == 1:
            return None
        response = await call.open_stream()
        done, begun = call.items.index("done"), call.items.index("begun")
        await response.write(chunk(done, "whole", "stop") + chunk(begun, "half"))
        await asyncio.sleep(0.05)
        if ending == "reset":
            call.http.transport.abort()
        elif ending == "error event":
            await response.write(sse({"error": {"message": str(call.items)}}))
        return response

    upstream.behave, replica = breaks, await launch(**when_full(3))
    done, begun, silent = spawn(*(replica.complete(x, STREAM) for x in ("done", "begun", "silent")))
    assert (await done).text == "whole"
    with pytest.raises(aiohttp.ClientPayloadError):
        await begun
    if ending == "reset":
        assert (await silent).error == (502, "upstream_unreachable")
    else:
        assert (await silent).text == text_for("silent")


async def test_long_answers_merge_only_under_a_request_limit(launch, upstream, queue):
    free, capped = await launch(**queue, **FIXED), await launch(**queue, **FIXED, upstream_rpm=120)
    for replica, reasons in ((free, {"long"}), (capped, {"long", "paced"})):
        upstream.calls.clear()
        replies = await asyncio.gather(
            *(replica.complete(x, {"max_tokens": 500}) for x in inputs(12))
        )
        assert [reply.text for reply in replies] == list(map(text_for, inputs(12)))
        assert {reply.reason for reply in replies} <= reasons
    assert len(upstream.calls) <= 4


async def test_composite_prompt_is_shared_across_replicas(launch, upstream, redis_server):
    replicas = [await launch(redis_url=redis_server.url, **composite_of(4)) for _ in range(2)]
    halves = await asyncio.gather(*(chat_all(r, inputs(2, str(i))) for i, r in enumerate(replicas)))
    assert {reply.mode for half in halves for reply in half} == {"composite"}
    assert len(upstream.calls) == 1


async def test_composite_streams(launch, upstream, queue):
    replies = await chat_all(await launch(**queue, **composite_of(3)), inputs(3), STREAM)
    assert ({reply.mode for reply in replies}, len(upstream.calls)) == ({"composite"}, 1)


async def test_tenants_own_composite_setting_wins(launch):
    config = '[tenants.trusting]\ncomposite = "always"\n[tenants.wary]\ncomposite = "off"'
    replica = await launch(config, **composite_of(2, "request"))
    for tenant, mode in (("trusting", "composite"), ("wary", "direct"), ("other", "composite")):
        replies = await chat_all(replica, inputs(2), tenant=tenant, mode="composite")
        assert {reply.mode for reply in replies} == {mode}


async def test_upstream_that_rejects_schemas_is_asked_without_one_from_then_on(launch, upstream):
    async def no_schemas(call):
        return (
            refusal(400, "response_format is not supported")
            if "response_format" in call.body
            else None
        )

    upstream.behave, replica = no_schemas, await launch(**composite_of(3))
    for _ in range(2):
        assert {reply.mode for reply in await chat_all(replica, inputs(3))} == {"composite"}
    assert ["response_format" in call.body for call in upstream.calls] == [True, False, False]


async def test_only_the_missing_answer_is_asked_again(launch, upstream):
    async def forgets(call):
        document = call.document()
        if call.composite:
            answers = {key: text_for(x) for key, x in call.composite.items() if x != "input 001"}
            document["choices"][0]["message"]["content"] = json.dumps(answers)
        return web.json_response(document)

    upstream.behave = forgets
    replies = await chat_all(await launch(**composite_of(3)), inputs(3))
    assert [(reply.mode, reply.reason) for reply in replies] == [
        ("composite", "full"),
        ("direct", "fallback"),
        ("composite", "full"),
    ]


async def test_auto_stops_merging_a_prompt_that_keeps_failing(launch, upstream):
    async def garbles(call):
        document = call.document()
        if call.composite:
            document["choices"][0]["message"]["content"] = "Certainly!"
        return web.json_response(document)

    upstream.behave, replica = garbles, await launch(**composite_of(4, "auto"))
    for _ in range(4):
        replies = await chat_all(replica, inputs(4), {"max_tokens": 8}, system=LONG_PROMPT)
    assert {reply.reason for reply in replies} == {"losing"}


async def test_auto_learns_that_answers_are_short(launch):
    replica = await launch(**composite_of(4, "auto"))
    ask = partial(chat_all, replica, fields={"max_tokens": 900}, system=LONG_PROMPT)
    upfront = [(await ask([x]))[0] for x in inputs(4)]
    assert {reply.reason for reply in upfront} == {"long"}
    assert {r.mode for r in await ask(inputs(4))} == {"composite"}
