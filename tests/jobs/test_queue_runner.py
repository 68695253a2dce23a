"""Batches that run through the gateway's own queue."""

import asyncio

import pytest
from aiohttp import web

from gateway.jobs import line_policy
from tests.support.batch_api import jsonl
from tests.support.jobs import CHAT, EMBEDDINGS, HELD_KEY, file_of, line
from tests.support.replica import chat_all, inputs
from tests.support.upstream import always, refusal
from tests.support.waiting import spawn, until
from tests.support.watching import scrape

RED = '[tenants.red]\nkey_env = "RED_KEY"\n'
KEYS = {"RED_KEY": "sk-a"}


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(line_policy, "_FIRST_BACKOFF_S", 0.002)


def hold_after(upstream, count):
    """Answers that many calls, and the rest once the event is set."""
    release = asyncio.Event()

    async def behave(call):
        if any(call is later for later in upstream.calls[count:]):
            await release.wait()
        return await upstream.answer_ordinary(call)

    upstream.behave = behave
    return release


async def test_lines_merge_and_a_refused_one_fails_no_other(start, upstream):
    replica, texts = await start(), [*inputs(1500, "é漢"), "poison"]
    bad = await replica.client().run(texts, EMBEDDINGS)
    assert {name: row["response"]["status_code"] for name, row in bad.items()} == {"poison": 400}
    assert sorted(upstream.full_price) == sorted(texts[:-1])
    assert len(upstream.calls) < 75
    seen = await scrape(replica)
    assert seen.by("job_lines_total", "result", via="queue") == {"completed": 1500, "failed": 1}
    await until(lambda: not replica.gateway.pipeline.budget.used_bytes)


async def test_two_replicas_share_a_batch_and_send_each_line_once(start, upstream):
    first, second, texts = await start(), await start(), inputs(300)
    upstream.hold()
    batch = await first.client().submit(file_of(texts))
    await until(lambda: first.dispatcher.sender.in_flight and second.dispatcher.sender.in_flight)
    upstream.release()
    assert not await second.client().results(batch, texts)
    assert sorted(upstream.items) == texts


async def test_live_requests_go_first_and_are_never_refused_for_lines(start, upstream):
    replica = await start(max_in_flight=1, max_queued_per_tenant=5, queue_timeout_ms=20_000)
    client, texts, live = replica.client(), inputs(200), inputs(5, "live")
    upstream.hold()
    batch = await client.submit(file_of(texts))
    await until(lambda: upstream.calls and replica.planner.open_requests > 5)
    assert replica.planner.open_requests <= 64
    [calls] = spawn(chat_all(replica, live))
    await until(lambda: replica.waiting == 5)
    upstream.release()
    await calls
    assert sorted(upstream.items[1:6]) == live
    assert not await client.results(batch, texts)


async def test_a_tenants_live_low_requests_go_before_its_lines(start, upstream, queue):
    replica = await start(RED + "rpm = 60000", KEYS, max_in_flight=1, **queue)
    client, texts, live = replica.client(), inputs(40), inputs(3, "live")
    upstream.hold()
    batch = await client.submit(file_of(texts))
    await until(lambda: upstream.calls and replica.planner.open_requests == 40)
    [calls] = spawn(chat_all(replica, live, priority="low"))
    await until(lambda: replica.waiting == 3)
    upstream.release()
    await calls
    assert sorted(upstream.items[1:4]) == live
    assert not await client.results(batch, texts)


async def test_all_jobs_together_leave_a_slot_for_live_requests(start, upstream, queue):
    replica, release = await start(max_in_flight=4, reserved_high=1, **queue), asyncio.Event()

    async def behave(call):
        if call.items != ["live"]:
            await release.wait()

    upstream.behave, clients = behave, [replica.client(key) for key in ("sk-a", "sk-b")]
    batches = [await client.submit(file_of(inputs(10))) for client in clients]
    await until(lambda: replica.planner.open_requests == 20 and len(upstream.calls) >= 2)
    await chat_all(replica, ["live"], priority="low")
    assert len(upstream.calls) == 3
    release.set()
    for client, batch in zip(clients, batches, strict=True):
        assert not await client.results(batch, inputs(10))


async def test_lines_take_only_their_part_of_the_memory_budget(start, upstream):
    replica, padding = await start(max_queued_mb=8, max_body_mb=8), "x" * 300_000
    client, texts, budget = replica.client(), inputs(40), replica.gateway.pipeline.budget
    upstream.hold()
    batch = await client.submit(file_of(texts, user=padding))
    await until(lambda: len(upstream.calls) > 5)
    await asyncio.sleep(0.2)
    assert len(upstream.calls) < 20 and budget.used_bytes < 0.3 * budget.max_bytes
    upstream.release()
    assert not await client.results(batch, texts)


async def test_lines_wait_out_429s_and_outages_however_long(start, upstream, quick_retries):
    refusals = [429, 503, 502, 529] * 2

    async def behave(call):
        return refusal(refusals.pop()) if refusals else await upstream.answer_ordinary(call)

    upstream.behave, replica = behave, await start()
    assert not await replica.client().run(["one"])
    assert len(upstream.calls) == 9


async def test_a_429_pauses_the_lines_behind_it_too(start, upstream):
    upstream.behave = always(429, headers={"Retry-After": "60"})
    await (await start()).client().submit(file_of(inputs(500)))
    await until(lambda: upstream.calls)
    await asyncio.sleep(0.7)
    assert len(upstream.calls) == len(set(upstream.items)) <= 64


async def test_a_line_that_always_fails_ends_with_what_was_said(start, upstream, quick_retries):
    async def behave(call):
        if call.items == ["crashes"]:
            return web.Response(status=500, text="<p>Oops</p>\n")
        if call.items == ["unpaid"]:
            return refusal(429, code="insufficient_quota")
        if call.items == ["binary"]:
            return web.Response(body=b"ID3\xff")
        return await upstream.answer_ordinary(call)

    upstream.behave = behave
    bad = await (await start()).client().run(["fine", "crashes", "unpaid", "binary"])
    assert "not JSON" in bad["binary"]["response"]["body"]["error"]["message"]
    assert bad["crashes"]["response"]["body"] == "<p>Oops</p>\n"
    assert bad["unpaid"]["response"]["status_code"] == 429
    assert sorted(upstream.items) == ["binary", *["crashes"] * 5, "fine", "unpaid"]


async def test_502s_end_a_line_only_if_others_have_succeeded(start, upstream, monkeypatch):
    async def behave(call):
        is_outage = call.items == ["alone"] and len(upstream.calls) < 20
        return refusal(502) if is_outage or call.items == ["crashes"] else None

    monkeypatch.setattr(line_policy, "_MAX_BACKOFF_S", 0.02)
    upstream.behave, client = behave, (await start()).client()
    assert not await client.run(["alone"])
    [row] = (await client.run(["crashes", "fine"])).values()
    assert (row["custom_id"], row["response"]["status_code"]) == ("crashes", 502)


async def test_a_cancel_keeps_calls_under_way_and_makes_no_other(start, upstream):
    release, replica, texts = hold_after(upstream, 5), await start(max_in_flight=3), inputs(100)
    client = replica.client()
    batch = await client.submit(file_of(texts))
    await until(lambda: len(upstream.calls) == 7)
    assert (await client.batches.cancel(batch.id)).status == "cancelling"
    await until(lambda: replica.planner.open_requests == 2)
    release.set()
    bad = await client.results(batch, texts, "cancelled")
    assert set(texts) - set(bad) == set(upstream.items) and len(upstream.calls) == 7
    seen = await scrape(replica)
    assert seen.by("job_lines_total", "result") == {"completed": 7, "cancelled": 93}
    assert seen.total("queue_timeouts_total") == 0


async def test_a_drain_finishes_calls_under_way_and_another_replica_does_the_rest(start, upstream):
    release, first, texts = hold_after(upstream, 5), await start(max_in_flight=3), inputs(100)
    batch = await first.client().submit(file_of(texts))
    await until(lambda: len(upstream.calls) == 7)
    [draining] = spawn(first.gateway.drain())
    await until(lambda: first.planner.open_requests == 2)
    release.set()
    await draining
    await first.gateway.stop()
    assert len(upstream.calls) == 7
    assert not await (await start()).client().results(batch, texts)
    assert sorted(upstream.items) == texts


async def test_lines_are_routed_by_model_and_obey_their_tenant(start, upstream, second):
    config = f"""{RED}models = ["m", "fast"]\nrpm = 600
        [upstreams.other]\nurl = "{second.url}"\naliases = {{ fast = "small" }}"""
    client, texts = (await start(config, KEYS)).client(), ["a", "b", "costly", *inputs(15)]
    rows = [line("a"), line("b", model="fast"), line("costly", model="large")]
    batch = await client.submit(jsonl(rows) + file_of(inputs(15)))
    [(name, row)] = (await client.results(batch, texts)).items()
    assert (name, row["response"]["status_code"]) == ("costly", 403)
    assert [call.body["model"] for call in second.calls] == ["small"]
    # Ten may go at once, and the rest a tenth of a second apart.
    assert upstream.calls[-1].at_s - upstream.calls[0].at_s > 0.3


async def test_the_lines_of_a_tenant_that_was_removed_are_refused(start, upstream):
    other = '[tenants.blue]\nkey_env = "BLUE_KEY"\n'
    replica, texts = await start(RED + other, KEYS | {"BLUE_KEY": "b"}), inputs(100)
    upstream.hold()
    batch = await replica.client().submit(file_of(texts))
    await until(lambda: len(upstream.calls) == 64)
    await replica.rewrite(other)
    upstream.release()
    await until(lambda: [each for each in replica.jobs.overview.batches if each.ended_at])
    await replica.rewrite(RED + other)
    assert len(await replica.client().results(batch, texts)) == 36


@pytest.mark.parametrize("held", [{}, {"upstream_api_key": HELD_KEY}], ids=["no key", "bad key"])
async def test_a_401_fails_the_batch_early_and_names_the_setting(
    start, upstream, held, quick_retries
):
    upstream.behave, client, texts = always(401), (await start(**held)).client(), inputs(1000)
    batch = await client.submit(file_of(texts))
    assert len(await client.results(batch, texts, "failed")) == 1000
    assert "BATCHGATE_UPSTREAM_API_KEY" in (await client.ended(batch)).errors.data[0].message
    assert len(set(upstream.items)) <= 64
    sent = {call.http.headers.get("Authorization") for call in upstream.calls}
    assert sent == {f"Bearer {HELD_KEY}" if held else None}


async def test_results_that_overrun_the_store_pause_their_batch_and_no_other(start, upstream):
    async def behave(call):
        return web.json_response(call.document() | {"padding": "x" * 4000})

    upstream.behave, replica, texts = behave, await start(job_store_mb=2), inputs(550)
    client = replica.client()
    spare = await client.upload(bytes(800_000))
    batch = await client.submit(file_of(texts))

    async def errors():
        return (await client.batches.retrieve(batch.id)).errors

    [error] = (await until(errors)).data
    assert error.code == "store_full"
    assert not await replica.client("sk-b").run(["another tenant's"])
    # About 260 results fit, or 440 without the spare file, and up to 64 more are under way.
    assert len(upstream.calls) < 380
    assert (await client.batches.retrieve(batch.id)).status == "in_progress"
    await client.files.delete(spare.id)
    await until(lambda: len(upstream.calls) > 380)
    await replica.gateway.stop()
    client = (await start(job_store_mb=4)).client()
    assert not await client.results(batch, texts) and not await errors()


async def test_a_line_that_asks_for_a_stream_gets_a_whole_answer(start, upstream):
    client = (await start()).client()
    assert not await client.run(["a"], CHAT, stream=True, stream_options={"include_usage": True})
    assert upstream.calls[0].body == line("a")["body"]


async def test_a_batch_goes_on_while_redis_is_away(start, upstream, redis_server):
    release, texts = hold_after(upstream, 1), inputs(600)
    client = (await start(redis_url=redis_server.url, max_batch_size=16, max_in_flight=2)).client()
    batch = await client.submit(file_of(texts, EMBEDDINGS), EMBEDDINGS)
    await until(lambda: len(upstream.calls) > 1)
    redis_server.kill()
    release.set()
    assert not await client.results(batch, texts)
