"""Ordinary requests that run as jobs."""

import asyncio
import json
from pathlib import Path

import anthropic
import pytest
from aiohttp import web

from gateway.jobs.store import requests
from gateway.jobs.store.overview import overview
from gateway.server.jobs import deferral
from tests.support.jobs import (
    ANTHROPIC,
    AZURE,
    CHAT,
    HELD_KEY,
    OPENAI,
    file_of,
    is_answer_to,
    line,
    user,
)
from tests.support.replica import chat_all, embed_all, inputs
from tests.support.upstream import always, refusal, text_for
from tests.support.waiting import spawn, until

pytestmark = pytest.mark.usefixtures("quick_polls")


def defer(replica, texts, **options):
    return spawn(*(chat_all(replica, [text], mode="deferred", **options) for text in texts))


async def stored(replica, count):
    async def has_them():
        return (await replica.jobs.store.read(overview)).requests_waiting == count

    await until(has_them)


async def hang_up(replica, calls):
    for call in calls:
        call.cancel()
    await until(lambda: not (replica.jobs.deferred.callers or replica.jobs.deferred.is_busy))


async def test_requests_share_a_batch_and_an_error_keeps_its_status(start, upstream):
    replica, texts = await start(**OPENAI | {"defer_wait_s": 1}), inputs(6)
    pretty = json.dumps(line("pretty")["body"], indent=2).encode()
    red, blue, spaced, refused = await asyncio.gather(
        chat_all(replica, texts[:3], mode="deferred", tenant="red"),
        chat_all(replica, texts[3:], mode="deferred", tenant="blue"),
        replica.send(CHAT, pretty, mode="deferred"),
        replica.chat("poison", mode="deferred"),
    )
    assert {reply.mode for reply in (*red, *blue, spaced, refused)} == {"deferred"}
    assert (spaced.text, refused.error) == (text_for("pretty"), (400, "poison"))
    assert (len(upstream.batches), upstream.calls) == (1, [])


async def test_an_isolated_tenant_and_another_project_share_no_batch(start, upstream):
    replica = await start("[tenants.alone]\nisolate = true", **OPENAI | {"defer_wait_s": 0.5})
    callers = ({}, {"tenant": "alone"}, {"headers": {"OpenAI-Project": "other"}})
    await asyncio.gather(*(call for each in callers for call in defer(replica, ["a"], **each)))
    assert [len(batch.bodies) for batch in upstream.batches] == [1, 1, 1]
    assert {batch.headers.get("openai-project") for batch in upstream.batches} == {None, "other"}


async def test_defer_chooses_the_requests_and_what_cannot_wait_goes_live(start, upstream):
    config = '[tenants.never]\ndefer = "off"\n[tenants.always]\ndefer = "all"'
    replica = await start(config, defer="low")
    for options, mode in (
        ({}, "direct"),
        ({"priority": "low"}, "deferred"),
        ({"mode": "deferred"}, "deferred"),
        ({"tenant": "always"}, "deferred"),
        ({"tenant": "always", "mode": "direct"}, "direct"),
        ({"tenant": "never", "mode": "deferred"}, "direct"),
        ({"tenant": "always", "fields": {"stream": True}}, "direct"),
    ):
        assert [reply.mode for reply in await chat_all(replica, ["a"], **options)] == [mode]
    for path, body in (("/api/chat", {"model": "m"}), (CHAT, b"{broken"), ("/v1/unknown", {})):
        assert (await replica.send(path, body, tenant="always")).mode == "direct"


async def test_without_a_batch_api_they_merge_in_the_queue_at_low_priority(start, upstream):
    replica = await start(adaptive="false", max_wait_ms=200)
    replies = await embed_all(replica, inputs(40), mode="deferred")
    assert {reply.mode for reply in replies} == {"deferred"} and len(upstream.calls) < 10
    upstream.behave = always(401)
    refused = await replica.chat("a", mode="deferred")
    assert refused.status == 401 and b"BATCHGATE_UPSTREAM_API_KEY" in refused.raw


async def test_a_model_that_is_away_holds_up_no_other(start, upstream):
    async def behave(call):
        return refusal(503) if call.body["model"] == "away" else None

    upstream.behave, replica = behave, await start()
    calls = defer(replica, inputs(70), fields={"model": "away"})
    await stored(replica, 70)
    async with asyncio.timeout(20):
        await asyncio.gather(*defer(replica, ["a"]))
    await hang_up(replica, calls)


async def test_a_forbidden_model_is_refused_at_once(start, upstream):
    replica = await start('[tenants.red]\nmodels = ["other"]', **OPENAI | {"defer_wait_s": 600})
    assert (await replica.chat("a", mode="deferred", tenant="red")).error == (403, "not_allowed")


async def test_the_sdks_outlast_their_timeouts_and_no_other_client_gets_102(
    start, upstream, monkeypatch
):
    monkeypatch.setattr(deferral, "PROCESSING_S", 0.1)
    upstream.holds_batches, replica = True, await start(defer="all", **ANTHROPIC)
    sdk = anthropic.AsyncAnthropic(base_url=replica.url, api_key="k", timeout=1.5, max_retries=0)
    [call] = spawn(sdk.messages.create(model="m", max_tokens=8, messages=[user("a")]))
    body = json.dumps({"model": "m", "max_tokens": 8, "messages": [user("b")]})
    reader, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
    head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    writer.write((head + body).encode())
    await asyncio.sleep(2)
    upstream.holds_batches = False
    assert (await call).content[0].text == text_for("a")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    assert sorted(upstream.half_price) == ["a", "b"]
    writer.close()
    await sdk.close()


async def test_an_azure_deployment_in_the_path_is_the_lines_model(start, upstream):
    replica, path = (
        await start(**AZURE),
        "/openai/deployments/batch-4o/chat/completions?api-version=1",
    )
    reply = await replica.send(path, {"messages": [user("a")]}, mode="deferred")
    assert reply.text == text_for("a")
    assert [body["model"] for body in upstream.batches[0].bodies.values()] == ["batch-4o"]


async def test_a_rerun_takes_abandoned_work_once_and_nobody_else_does(start, upstream):
    upstream.holds_batches, replica = True, await start(**OPENAI)
    calls = defer(replica, ["place", "result"])
    await until(lambda: len(upstream.batched) == 2)
    await hang_up(replica, calls)
    others = ({"key": "sk-b"}, {"tenant": "other"}, {"headers": {"OpenAI-Beta": "1"}})
    calls = [call for each in others for call in defer(replica, ["result"], **each)]
    calls += defer(replica, ["place", "place"], headers={"X-Request-Id": "another"})
    await until(lambda: len(upstream.batched) == 6 and replica.jobs.deferred.callers == 5)
    upstream.holds_batches = False
    await asyncio.gather(*calls)
    await stored(replica, 0)
    for billed in (6, 7):
        await asyncio.gather(*defer(replica, ["result"]))
        assert len(upstream.half_price) == billed


async def test_a_long_answer_that_is_broken_off_is_kept_for_the_retry(start, upstream):
    async def behave(call):
        return web.json_response(call.document() | {"padding": "x" * 24_000_000})

    upstream.behave, replica = behave, await start()
    body = json.dumps(line("a")["body"]).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n"
    head += "Content-Type: application/json\r\nX-Batchgate-Mode: deferred\r\n"
    for is_whole, calls in ((False, 1), (True, 1), (True, 2)):
        reader, writer = await asyncio.open_connection(*replica.gateway.addresses[0])
        writer.write(f"{head}Connection: close\r\n\r\n".encode() + body)
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 200")
        if is_whole:
            assert is_answer_to("a", json.loads(await reader.read()))
        writer.transport.abort()
        await until(lambda: not replica.gateway.pipeline.budget.used_bytes)
        assert len(upstream.calls) == calls


async def test_at_its_deadline_it_is_an_ordinary_call_and_its_batch_is_cancelled(start, upstream):
    upstream.holds_batches = True
    replica = await start(**OPENAI | {"defer_wait_s": 0, "defer_deadline_s": 1})
    await asyncio.gather(*defer(replica, ["a"]))
    assert upstream.batched == upstream.full_price == ["a"]
    await until(lambda: upstream.batches[0].status == "cancelled" and not upstream.files)


async def test_what_a_batch_has_finished_is_collected_before_the_deadline(
    start, upstream, monkeypatch
):
    monkeypatch.setattr(requests, "_CANCEL_SHARE", 0.999)
    upstream.holds_batches, upstream.answered_when_cancelled = True, 3
    replica = await start(**OPENAI | {"defer_wait_s": 1, "defer_deadline_s": 600})
    await asyncio.gather(*defer(replica, inputs(5)))
    assert upstream.half_price and sorted(upstream.half_price + upstream.full_price) == inputs(5)


async def test_a_drain_sends_callers_away_and_their_retry_collects_elsewhere(start, upstream):
    upstream.holds_batches, first = True, await start(**OPENAI)
    [call] = spawn(first.chat("a", mode="deferred"))
    await until(lambda: upstream.batches)
    await first.gateway.drain()
    for reply in (await call, await first.chat("b", mode="deferred")):
        assert (reply.error, reply.headers["Retry-After"]) == ((503, "draining"), "1")
    await first.gateway.stop()
    upstream.holds_batches = False
    await asyncio.gather(*defer(await start(**OPENAI, fleet_secret="rotated"), ["a"]))
    assert upstream.batched == ["a"]


async def test_waiting_callers_hold_neither_their_bodies_nor_their_tenants_room(start, upstream):
    upstream.holds_batches, replica = True, await start(**OPENAI)
    calls = defer(replica, ["x" * 100_000], tenant="red")
    await until(lambda: upstream.batches)
    assert replica.admission.held_bytes == 0
    assert "red" not in replica.gateway.pipeline.budget.by_tenant
    await hang_up(replica, calls)


async def test_a_full_store_refuses_only_a_caller_who_asked_to_be_deferred(start, upstream):
    replica = await start(job_store_mb=0.01, defer="all")
    assert (await replica.chat("x" * 6000)).mode == "direct"
    assert (await replica.chat("x" * 6000, mode="deferred")).error == (429, "store_full")
    await chat_all(replica, ["fits"], mode="deferred")


async def test_the_store_holds_no_credential(start, upstream, tmp_path):
    upstream.holds_batches, path = True, str(tmp_path / "own.db")
    replica = await start(job_store=path, fleet_secret="hunter2", **OPENAI)
    names = ("X-Api-Key", "Cookie", "X-Gateway-Token", "Ocp-Apim-Subscription-Key", "X-Password")
    headers = dict.fromkeys((*names, "X-Amzn-Oidc-Data"), "hunter2") | {"X-Flavour": "vanilla"}
    headers |= {"X-User": "Bearer hunter2", "X-Claims": "eyJ.hunter2"}
    await replica.client("hunter2", default_headers=headers).submit(file_of(["a"]))
    asked = f"{CHAT}?key=hunter2&sig=hunter2&my_token=hunter2&colour=green"
    calls = spawn(replica.send(asked, line("b")["body"], headers=headers, mode="deferred"))
    await until(lambda: len(upstream.batches) == 2)
    content = b"".join(each.read_bytes() for each in Path(tmp_path).glob("own.db*"))
    assert b"vanilla" in content and b"colour=green" in content
    assert b"hunter2" not in content and HELD_KEY.encode() not in content
    await hang_up(replica, calls)
