"""RETRIES: what is sent again, how often, and what waits for the upstream's pauses."""

import asyncio

import pytest
from aiohttp import web

from tests.support.pools import KEYS, keyed_pool, urls
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.upstream import always, refusal, sse
from tests.support.waiting import spawn, until


def fails_first(upstream, times, fault):
    async def behave(call):
        return await fault(call) if len(upstream.calls) <= times else None

    upstream.behave = behave


async def drops(call):
    call.http.transport.abort()
    return refusal(500)


async def chunked_error(call):
    response = web.StreamResponse(status=503)
    await response.prepare(call.http)
    await asyncio.sleep(0.02)
    await response.write(b"overloaded")
    return response


FAULTS = {
    "429": always(429, headers={"Retry-After-Ms": "60"}),
    "500": always(500),
    "529": always(529),
    "an error that comes in parts": chunked_error,
    "lost connection": drops,
}


@pytest.mark.parametrize("fields", [{}, {"stream": True}], ids=["whole", "streamed"])
@pytest.mark.parametrize("fault", FAULTS)
async def test_chat_is_sent_again_only_if_retries_is_set(launch, upstream, fault, fields):
    fails_first(upstream, 2, FAULTS[fault])
    assert (await (await launch()).chat("a", fields)).status >= 429
    replica = await launch(retries=1, max_in_flight=1)
    await chat_all(replica, ["a"], fields)
    assert len(upstream.calls) == 3
    await until(lambda: replica.is_idle)
    await chat_all(replica, ["the slot is free"])


@pytest.mark.parametrize("ask", ["chat", "embed", "complete"])
async def test_the_last_error_is_relayed_when_the_retries_are_used_up(launch, upstream, queue, ask):
    upstream.behave = always(500, "It failed")
    reply = await getattr(await launch(retries=2, **queue), ask)("a")
    assert (reply.status, reply.json["error"]["message"]) == (500, "It failed")
    assert len(upstream.calls) == 3


NOT_RETRIED = {
    "a bad request": always(400),
    "a bad key": always(401),
    "an empty account": always(429, code="insufficient_quota"),
    "a pause beyond the queue timeout": always(429, headers={"Retry-After": "3600"}),
    "an outage beyond the queue timeout": always(503, headers={"Retry-After": "3600"}),
    "a request not to": always(500, headers={"X-Should-Retry": "false"}),
}


@pytest.mark.parametrize("fault", NOT_RETRIED)
async def test_what_a_retry_cannot_help_is_relayed_at_once(launch, upstream, fault):
    upstream.behave = NOT_RETRIED[fault]
    assert (await (await launch(retries=3)).chat("a")).status >= 400
    assert len(upstream.calls) == 1


async def test_silence_a_begun_stream_and_an_upload_are_not_sent_again(launch, upstream):
    async def breaks_off(call):
        await (await call.open_stream()).write(sse({"choices": []}))
        await asyncio.sleep(0.05)
        return await drops(call)

    replica = await launch(retries=3, upstream_timeout_s=0.5)
    upstream.hold()
    assert (await replica.chat("a")).error == (504, "upstream_timeout")
    upstream.release()
    upstream.behave = breaks_off
    with pytest.raises(Exception, match="not completed"):
        await replica.chat("a", {"stream": True})
    upstream.behave, audio = always(500), {"Content-Type": "audio/wav"}
    assert (await replica.send("/v1/audio/transcriptions", b"a", headers=audio)).status == 500
    assert len(upstream.calls) == 3


async def test_a_batch_is_retried_whole_after_an_outage_status(launch, upstream, queue):
    fails_first(upstream, 1, always(503))
    await embed_all(await launch(retries=1, **when_full(40), **queue), inputs(40))
    assert [len(call.items) for call in upstream.calls] == [40, 40]


async def test_only_the_failed_piece_of_a_long_list_is_sent_again(launch, upstream):
    fails_first(upstream, 1, always(500))
    replica = await launch(retries=1, upstream_kind="tei")
    assert len((await replica.embed(inputs(96))).vectors) == 96
    assert len(upstream.items) == 128


@pytest.mark.parametrize("status", [401, 429, 500])
async def test_a_retry_prefers_another_endpoint(launch, upstream, second, status):
    upstream.behave = always(status, headers={"Retry-After": "20"})
    replica = await launch(keyed_pool(upstream, second), KEYS, retries=1)
    for text in inputs(30):
        await chat_all(replica, [text])
    assert 1 <= len(upstream.calls) <= 3


@pytest.mark.parametrize("fault", ["500", "429"])
async def test_retries_do_not_multiply_an_outage(launch, upstream, second, fault):
    upstream.behave = second.behave = FAULTS[fault]
    replica = await launch(upstream_url=urls(upstream, second), retries=3)
    replies = await asyncio.gather(*map(replica.chat, inputs(60)))
    assert {reply.status for reply in replies} == {int(fault)}
    assert 70 <= len(upstream.calls + second.calls) <= 90


async def test_requests_that_cannot_merge_wait_out_a_pause_in_order_of_priority(
    launch, upstream, queue
):
    fails_first(upstream, 1, always(429, headers={"Retry-After": "2"}))
    replica = await launch(retries=1, max_in_flight=1, **queue)
    calls = spawn(chat_all(replica, ["refused"], priority="low"))
    await until(lambda: upstream.calls and not replica.dispatcher.sender.in_flight)
    calls += spawn(chat_all(replica, ["low"], priority="low"))
    await until(lambda: replica.waiting == 1)
    await asyncio.gather(chat_all(replica, ["high"], priority="high"), *calls)
    assert upstream.items[:2] == ["refused", "high"]


async def test_a_burst_beyond_an_unknown_limit_is_served_without_an_error(launch, upstream):
    async def allows_twenty_at_once(call):
        if sum(call.at_s - 0.2 < each.at_s for each in accepted) >= 20:
            return refusal(429, headers={"Retry-After-Ms": "200"})
        return accepted.append(call)

    accepted, upstream.behave = [], allows_twenty_at_once
    await chat_all(await launch(retries=4), inputs(100))
    assert len(upstream.calls) > 100


async def test_a_request_that_is_always_refused_pauses_the_others_once(launch, upstream):
    async def refuses_one(call):
        if call.items != ["refused"]:
            return None
        return refusal(
            429, headers={"Retry-After-Ms": "50" if len(upstream.calls) == 1 else "20000"}
        )

    upstream.behave = refuses_one
    replica = await launch(retries=3)
    [refused] = spawn(replica.chat("refused"))
    await until(lambda: len(upstream.calls) == 2 and not replica.dispatcher.sender.in_flight)
    await chat_all(replica, ["other"], queue_timeout_ms=5000)
    refused.cancel()
    await until(lambda: replica.is_idle)


@pytest.mark.parametrize("ask", [chat_all, embed_all])
async def test_a_tenant_with_a_long_queue_timeout_waits_out_a_long_pause(launch, upstream, ask):
    fails_first(upstream, 1, always(429, headers={"Retry-After-Ms": "400"}))
    config = "[tenants.nightly]\nqueue_timeout_ms = 60000"
    await ask(await launch(config, retries=1, queue_timeout_ms=100), ["a"], tenant="nightly")


async def test_a_retry_does_not_count_against_its_tenants_rpm(launch, upstream, queue):
    fails_first(upstream, 2, always(500))
    replica = await launch("[tenants.a]\nrpm = 1\nmax_in_flight = 1", retries=2, **queue)
    await chat_all(replica, ["a"], tenant="a", queue_timeout_ms=10_000)
