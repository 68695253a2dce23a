"""/stats: whether the gateway is working, and who waits or fails."""

import asyncio
import json
import math

import pytest
from aiohttp import web

from gateway.admin.failures import meaning_of
from gateway.admin.health import health
from gateway.errors import Code
from gateway.telemetry.activity import Activity
from tests.admin.test_stats import stats_of
from tests.support.jobs import Client, file_of
from tests.support.replica import embed_all, inputs, when_full
from tests.support.upstream import always, refusal
from tests.support.waiting import spawn, until


async def health_of(replica):
    found = (await stats_of(replica))["health"]
    return found["state"], json.dumps(found["problems"])


async def tenants_of(replica):
    return {each["name"]: each for each in (await stats_of(replica))["tenants"]}


async def endpoints_of(replica):
    return (await stats_of(replica))["upstreams"][0]["endpoints"]


async def leave(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_it_is_idle_then_waiting_then_working(launch, upstream):
    replica = await launch()
    assert (await health_of(replica))[0] == "idle"
    upstream.hold()
    [sent] = spawn(replica.embed("a"))
    await until(lambda: upstream.calls)
    assert (await health_of(replica))[0] == "waiting"
    [tenant] = (await stats_of(replica))["tenants"]
    assert (tenant["unanswered"], tenant["waiting_for"]) == (1, [])
    upstream.release()
    await sent
    assert not replica.dispatcher.sender.unanswered
    assert (await health_of(replica))[0] == "working"


@pytest.mark.parametrize(
    ("behave", "words"),
    [
        (always(401), "refused the key (401)"),
        (always(429), "rate limit was reached (429)"),
        (always(429, code="insufficient_quota"), "out of credit"),
        (always(500), "error of its own (500)"),
    ],
)
async def test_a_lone_endpoint_that_refuses_everything_is_failing(launch, upstream, behave, words):
    upstream.behave, replica = behave, await launch()
    for text in inputs(3):
        await replica.chat(text)
    state, problems = await health_of(replica)
    assert state == "failing" and words in problems and "3 of the last 3" in problems
    [endpoint] = await endpoints_of(replica)
    assert (endpoint["state"], endpoint["ejected_s"]) == ("failing", 0)
    upstream.behave = None
    await replica.chat("again")
    [endpoint] = await endpoints_of(replica)
    assert endpoint["state"] == "working" and words in endpoint["last_outage"]["what"]


async def test_a_model_list_does_not_vouch_for_an_endpoint(launch, upstream):
    async def behave(call):
        return refusal(503) if call.http.method == "POST" else None

    upstream.behave, replica = behave, await launch()
    for text in inputs(3):
        await replica.chat(text)
        await replica.send("/v1/models", method="GET")
    assert (await health_of(replica))[0] == "failing"


async def test_one_dead_endpoint_of_a_pool_only_degrades_it(launch, upstream, refusing):
    replica = await launch(upstream_url=f"{refusing},{upstream.url}")
    for text in inputs(8):
        await embed_all(replica, [text])
    dead, alive = await endpoints_of(replica)
    assert (dead["state"], alive["state"]) == ("failing", "working") and dead["ejected_s"] > 0
    state, problems = await health_of(replica)
    assert state == "degraded" and "No connection could be made" in problems


@pytest.mark.parametrize(
    ("first", "then", "state"),
    [(503, None, "degraded"), (503, 503, "failing"), (500, None, "failing")],
)
async def test_an_upstream_that_is_down_is_failing_unless_its_fallback_answers(
    launch, upstream, second, first, then, state
):
    upstream.behave, second.behave = always(first), then and always(then)
    config = f'[upstreams.default]\nfallback = "spare"\n[upstreams.spare]\nurl = "{second.url}"'
    replica = await launch(config)
    statuses = {(await replica.chat(text)).status for text in inputs(3)}
    assert (statuses == {200}) == (state == "degraded")
    problems = (await stats_of(replica))["health"]["problems"]
    assert {each["level"] for each in problems if " is failing" in each["what"]} == {state}
    assert (await health_of(replica))[0] == state


async def test_one_callers_bad_requests_are_not_blamed_on_the_endpoint(launch, upstream):
    upstream.behave, replica = always(400), await launch()
    for text in inputs(3):
        await replica.chat(text, tenant="careless")
    assert (await endpoints_of(replica))[0]["state"] == "working"
    [failure] = (await tenants_of(replica))["careless"]["recent"]["failures"]
    assert (failure["status"], failure["code"], failure["requests"]) == (400, None, 3)


async def test_a_stray_request_is_neither_trouble_nor_use(launch, upstream):
    replica = await launch()
    await replica.send("/v1/models", method="GET")
    upstream.behave = always(404)
    await replica.send("/favicon.ico", method="GET")
    stats = await stats_of(replica)
    assert not stats["used"] and stats["health"]["state"] == "working"


async def test_a_pause_is_shown_and_is_why_requests_wait(launch, upstream, queue):
    upstream.behave = always(429, headers={"Retry-After": "25"})
    replica = await launch(**queue)
    sent = spawn(replica.embed("a", tenant="patient"))
    await until(lambda: upstream.calls and replica.waiting)
    stats = await stats_of(replica)
    assert 10 < stats["upstreams"][0]["learned"][0]["paused_s"] <= 25
    assert stats["tenants"][0]["waiting_for"] == ["the end of a pause after a 429"]
    assert stats["health"]["state"] == "degraded"
    await leave(sent)


async def test_configured_and_reported_limits_are_shown(launch, upstream):
    async def behave(call):
        return web.json_response(call.document(), headers={"x-ratelimit-limit-tokens": "90000"})

    upstream.behave, replica = behave, await launch(upstream_rpm=600, max_in_flight=3)
    await embed_all(replica, ["a"])
    [shown] = (await stats_of(replica))["upstreams"]
    assert {"rpm": 600, "tpm": None, "max_in_flight": 3}.items() <= shown["limits"].items()
    assert shown["learned"] == [{"paused_s": 0, "rpm": None, "tpm": 90_000, "guessed": False}]


@pytest.mark.parametrize(
    ("quota", "settings", "cause"),
    [
        ("rpm = 1", {}, "its own rpm quota"),
        ("max_in_flight = 1", {}, "its own max_in_flight quota"),
        ("", {"max_in_flight": 1}, "a free slot at the upstream"),
        ("", {"upstream_rpm": 1}, "the upstream's request limit"),
    ],
)
async def test_a_tenant_waits_for_the_limit_that_holds_it(launch, upstream, quota, settings, cause):
    replica = await launch(f"[tenants.a]\n{quota}", **settings)
    upstream.hold()
    sent = spawn(*(replica.chat(text, tenant="a") for text in inputs(3)))
    await until(lambda: upstream.calls and replica.waiting + len(upstream.calls) == 3)
    tenant = (await tenants_of(replica))["a"]
    assert tenant["waiting_for"] == [cause] and tenant["queued"]["normal"] == replica.waiting
    await leave(sent)


async def test_a_queue_timeout_counts_once(launch):
    replica = await launch(upstream_rpm=1, queue_timeout_ms=50)
    assert [(await replica.chat(text)).status for text in "ab"] == [200, 503]
    stats = await stats_of(replica)
    assert (stats["totals"]["failed"], stats["totals"]["rejected"]) == (1, 0)
    assert (stats["tenants"][0]["errors"], stats["tenants"][0]["rejected"]) == (1, 0)
    assert [(x["code"], x["requests"]) for x in stats["recent"]["failures"]] == [
        ("queue_timeout", 1)
    ]


async def test_tenants_are_listed_apart_without_usage_and_however_long_their_names(
    launch, upstream
):
    async def behave(call):
        return web.json_response(call.document() | {"usage": None})

    upstream.behave, replica = behave, await launch()
    for last in "ab":
        await replica.chat("text", tenant="x" * 200 + last)
    rows = (await stats_of(replica))["tenants"]
    assert [(row["requests"], row["input_tokens"]) for row in rows] == [(1, 0), (1, 0)]
    assert all(row["estimated_tokens"] for row in rows)


async def test_requests_per_call_counts_retries_and_the_cache(launch, upstream):
    async def behave(call):
        return refusal(400) if "bad" in call.items else None

    upstream.behave, replica = behave, await launch(cache_ttl_s=60, **when_full(4))
    await asyncio.gather(*(replica.embed(text) for text in ("a", "b", "c", "bad")))
    await embed_all(replica, ["a", "b", "c"])
    recent, calls = (await stats_of(replica))["recent"], len(upstream.calls)
    assert (recent["answered"], recent["calls"]) == (6, calls) and calls > 1
    assert recent["requests_per_call"] == round(6 / calls, 2)


async def test_percentiles_agree_with_the_replies_headers(launch):
    replica = await launch(upstream_rpm=1200)
    replies = await asyncio.gather(*(replica.chat(text) for text in inputs(30)))
    waits = sorted(int(reply.headers["X-Batchgate-Queue-Ms"]) for reply in replies)
    wanted = {f"p{rank}": waits[math.ceil(rank * 30 / 100) - 1] for rank in (50, 95, 99)}
    assert (await stats_of(replica))["recent"]["wait_ms"] == pytest.approx(wanted, rel=0.05)


async def test_failures_reach_the_history_by_status(launch, upstream):
    upstream.behave, replica = always(401), await launch()
    await replica.chat("a")
    await replica.chat("a", priority="?")
    await until(lambda: replica.gateway.history.snapshots[-1].requests == 2)
    failed = [pair for x in (await stats_of(replica))["history"] for pair in x["failed"].items()]
    assert sorted(failed) == [("400", 1), ("401", 1)]


async def test_a_missed_latency_target_is_a_problem(launch, upstream):
    upstream.behave = lambda _: asyncio.sleep(0.03)
    replica = await launch("[tenants.live]\nlatency_ms = 10")
    await embed_all(replica, inputs(3), tenant="live")
    live = (await tenants_of(replica))["live"]
    assert (live["latency_ms"], live["recent"]["met"], live["recent"]["missed"]) == (10, 0, 3)
    state, problems = await health_of(replica)
    assert state == "degraded" and "live missed its latency target on 3 of 3" in problems


def test_each_of_the_gateways_errors_is_put_into_words():
    assert all(" " in meaning_of(code.status, code.name).what for code in Code)


async def test_a_batch_whose_lines_are_refused_is_a_problem_for_a_while(launch, upstream, tmp_path):
    async def stats_once_counted():
        stats = await stats_of(replica)
        return any(each["failed"] == 4 for each in stats["jobs"]["batches"]) and stats

    upstream.behave, replica = always(404), await launch(job_store=tmp_path / "jobs.db")
    client = Client(replica.url, "sk-a")
    async with client.sdk:
        await client.submit(file_of(inputs(4)))
    stats = await until(stats_once_counted)
    [problem], [batch] = stats["health"]["problems"][:1], stats["jobs"]["batches"]
    assert stats["health"]["state"] == "degraded"
    assert f"4 of 4 lines failed in {batch['id']}" in problem["what"]
    for harmless in ({"ended_ago_s": 301}, {"status": "cancelled"}, {"completed": 100}):
        stats["jobs"]["batches"] = [batch | harmless]
        assert health(stats, Activity(None), is_healthy=True)["state"] != "degraded"
