"""Audits, as callers, the upstream and operators see them."""

import asyncio
import itertools
import json
from functools import partial

import pytest
from aiohttp import web

from gateway.pipeline.auditor import MAX_PENDING_PER_TENANT, MAX_RUNNING_PER_TENANT
from tests.support import replica as support
from tests.support.replica import LONG_PROMPT, embed_all, inputs, when_full
from tests.support.upstream import refusal
from tests.support.waiting import until
from tests.support.watching import fetch, scrape

AUDITED = {**when_full(4), "composite_max_size": 4, "composite": "auto", "audit_rate": 1}
SHORT = {"max_tokens": 8}
chat_all = partial(support.chat_all, system=LONG_PROMPT)


def answering(lone):
    """A model whose lone answers come from `lone`, and whose merged ones are the usual."""

    async def behave(call):
        if len(call.items) > 1:
            return None
        document = call.document()
        if "data" in document:
            document["data"][0]["embedding"] = [9, 9, 9, 9]
        else:
            document["choices"][0]["message"]["content"] = lone()
        return web.json_response(document)

    return behave


def holding_lone_calls(release):
    async def behave(call):
        if len(call.items) == 1:
            await release.wait()

    return behave


async def results(*replicas):
    return (await scrape(*replicas)).by("audits_total", "result")


async def state(replica):
    await until(lambda: replica.is_idle)
    return json.loads(await fetch(replica, "/stats"))["audits"]


async def test_nothing_is_audited_by_default(launch, upstream):
    replica = await launch(**when_full(4))
    await embed_all(replica, inputs(4))
    assert (await results(replica), len(upstream.calls)) == ({}, 1)


async def test_a_request_that_went_alone_is_not_audited(launch, upstream):
    replica = await launch(audit_rate=1)
    await embed_all(replica, inputs(1))
    assert (await results(replica), len(upstream.calls)) == ({}, 1)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_answer_that_agrees_costs_one_call_that_no_caller_waits_for(
    launch, upstream, queue, stream
):
    upstream.behave = holding_lone_calls(release := asyncio.Event())
    replica = await launch(**AUDITED, **queue)
    await chat_all(replica, inputs(4), SHORT | {"stream": stream}, headers={"X-Request-Id": "r"})
    release.set()
    assert await results(replica) == {"agreed": 4}
    lone = upstream.calls[1:]
    assert sorted(call.items[0] for call in lone) == inputs(4)
    assert {call.http.headers["Authorization"] for call in lone} == {"Bearer sk-a"}
    assert not any(call.body.get("stream") or "X-Request-Id" in call.http.headers for call in lone)
    assert (await scrape(replica)).total("calls_saved") == 3 - 4
    assert replica.gateway.pipeline.budget.used_bytes == 0


async def test_drift_stops_only_that_tenants_prompt(launch, upstream):
    upstream.behave = answering(lambda: "other")
    replica = await launch(**AUDITED)
    await chat_all(replica, inputs(12), SHORT, tenant="a")
    assert await results(replica) == {"differed": 12}
    assert (await scrape(replica)).by("drifts_total", "mode") == {"composite": 1}
    [subject] = (await state(replica))["subjects"]
    assert (subject["tenant"], subject["state"], subject["differed"]) == ("a", "stopped", 12)
    assert 500 < subject["drift_ends_in_s"] <= 600

    reply = await replica.chat("next", SHORT, system=LONG_PROMPT, tenant="a")
    assert (reply.mode, reply.reason, reply.text) == ("direct", "drift", "other")
    await chat_all(replica, inputs(4), SHORT, tenant="b")
    await chat_all(replica, inputs(4), SHORT | {"temperature": 0}, tenant="a")
    replica.gateway.pipeline.drain()
    assert (await replica.chat("last", SHORT, system=LONG_PROMPT, tenant="a")).reason == "drift"


async def test_under_always_drift_is_only_reported(launch, upstream):
    upstream.behave = answering(lambda: "other")
    replica = await launch(**AUDITED | {"composite": "always"})
    await chat_all(replica, inputs(12))
    assert [each["state"] for each in (await state(replica))["subjects"]] == ["drifting"]
    assert {reply.mode for reply in await chat_all(replica, inputs(4))} == {"composite"}


async def test_drift_stops_native_batches_of_that_model_even_under_always(launch, upstream):
    upstream.behave = answering(None)
    replica = await launch(**AUDITED | {"composite": "always"}, upstream_kind="openai")
    await embed_all(replica, inputs(12))
    assert await results(replica) == {"differed": 12}
    assert (await replica.embed("next")).reason == "drift"
    await embed_all(replica, inputs(4), {"model": "another"})
    # The upstream takes 2,048 in a call.
    upstream.behave, listed = None, inputs(2052)
    reply = await replica.embed(listed)
    assert (reply.reason, len(reply.vectors)) == ("cut", 2052)


async def test_a_random_model_is_noisy_and_goes_on_merging(launch, upstream):
    guesses = itertools.count()
    upstream.behave = answering(lambda: f"guess {next(guesses)}")
    replica = await launch(**AUDITED)
    await chat_all(replica, inputs(12), SHORT)
    assert await results(replica) == {"noisy": 12}
    await chat_all(replica, inputs(4), SHORT)


async def test_an_ignored_seed_is_left_out_as_the_merged_call_left_it_out(launch, upstream):
    replica = await launch(**AUDITED, ignore_fields="seed")
    await chat_all(replica, inputs(4), SHORT | {"seed": 1})
    assert await results(replica) == {"agreed": 4}
    assert not any("seed" in call.body for call in upstream.calls)


async def test_a_lone_call_that_fails_proves_nothing(launch, upstream):
    async def behave(call):
        return refusal(500) if len(call.items) == 1 else None

    upstream.behave = behave
    replica = await launch(**AUDITED)
    await embed_all(replica, inputs(4))
    assert (await results(replica), (await state(replica))["skipped"]) == ({}, {"failed": 4})


async def test_each_tenant_pays_for_its_own_audits_in_tokens_but_not_in_rpm(launch, queue):
    config = "".join(f"[tenants.{name}]\nrpm = 1\n" for name in "ab")
    replica = await launch(config, **AUDITED | when_full(2), **queue)
    await asyncio.gather(replica.embed("x" * 99, tenant="a"), replica.embed("y" * 9, tenant="b"))
    assert await results(replica) == {"agreed": 2}
    used = (await scrape(replica)).by("usage_tokens_total", "tenant")
    assert sum(used.values()) == 109 + 100 + 10
    assert used["a"] > 180 and used["b"] > 10


async def test_audits_spend_their_tenants_token_quota(launch, upstream, queue):
    async def behave(call):
        tokens = 60_000 if len(call.items) == 1 else 2
        return web.json_response(call.document() | {"usage": {"prompt_tokens": tokens}})

    upstream.behave = behave
    replica = await launch("[tenants.a]\ntpm = 60000", **AUDITED | when_full(2), **queue)
    await embed_all(replica, inputs(2), tenant="a")
    await until(lambda: replica.gateway.pipeline.auditor.records.by_subject)
    reply = await replica.embed("next", tenant="a", queue_timeout_ms=200)
    assert "tpm quota" in reply.json["error"]["message"]


async def test_callers_go_before_audits(launch, upstream):
    upstream.behave = holding_lone_calls(release := asyncio.Event())
    replica = await launch(**AUDITED, max_in_flight=1)
    await embed_all(replica, inputs(4))
    await until(lambda: len(upstream.calls) == 2)
    later = asyncio.ensure_future(embed_all(replica, inputs(4, "later")))
    await until(lambda: replica.waiting == 4)
    release.set()
    await later
    assert len(upstream.calls[2].items) == 4


async def test_audits_are_bounded_fill_no_tenants_queue_and_end_with_a_drain(launch, upstream):
    upstream.behave = holding_lone_calls(asyncio.Event())
    replica = await launch(**AUDITED, max_queued_per_tenant=4)
    for _ in range(MAX_PENDING_PER_TENANT // 4 + 2):
        await embed_all(replica, inputs(4))
    auditor = replica.gateway.pipeline.auditor
    assert (len(auditor.tasks), auditor.skipped) == (MAX_PENDING_PER_TENANT, {"busy": 8})
    assert sum(len(call.items) == 1 for call in upstream.calls) == MAX_RUNNING_PER_TENANT
    replica.gateway.pipeline.drain()
    await until(lambda: replica.is_idle)
    assert replica.gateway.pipeline.budget.used_bytes == 0


async def test_each_replica_audits_its_own_callers(launch, redis_server):
    replicas = [await launch(**AUDITED, redis_url=redis_server.url) for _ in range(2)]
    await embed_all(replicas, inputs(4))
    assert [await results(replica) for replica in replicas] == [{"agreed": 2}] * 2
