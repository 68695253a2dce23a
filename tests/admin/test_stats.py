"""/stats: the status page's figures, and its reasons why requests did not merge."""

import asyncio
import json
from collections import Counter

import pytest

from gateway.admin.advice import explain
from gateway.clock import now_ms
from tests.support.replica import chat_all, embed_all, inputs, when_full
from tests.support.waiting import until
from tests.support.watching import fetch, scrape


async def stats_of(replica):
    return json.loads(await fetch(replica, "/stats"))


async def rows_of(replica, having):
    return [row for row in (await stats_of(replica))["not_merged"] if having in row]


async def differences(replica):
    return [(row["cause"], row["name"]) for row in await rows_of(replica, "name")]


async def test_figures_add_up_and_reach_the_history(launch, upstream):
    replica = await launch(**when_full(6))
    await embed_all(replica, inputs(6), tenant="search")
    await replica.embed("x", priority="soon")
    await until(lambda: replica.gateway.history.snapshots[-1].requests == 7)
    stats = await stats_of(replica)
    totals = {"requests": 7, "calls": 1, "calls_saved": 5, "rejected": 1, "failed": 0}
    assert totals.items() <= stats["totals"].items()
    assert stats["recent"]["mean_batch_size"] == 6
    sizes = [size for size in stats["recent"]["batch_sizes"] if size["calls"]]
    assert sizes == [{"from": 5, "to": 8, "calls": 1}]
    assert any(second["calls_per_s"] and second["requests_per_s"] for second in stats["history"])
    search = stats["tenants"][0]
    assert (search["name"], search["input_tokens"]) == ("search", upstream.calls[0].tokens)
    assert (f"http://{stats['listen']}", stats["not_merged"]) == (replica.url, [])


async def test_the_controller_shows_what_it_has_learned(launch):
    replica = await launch()
    assert (await stats_of(replica))["upstreams"][0]["controllers"] == []
    for text in inputs(3):
        await embed_all(replica, [text])
    [shown] = (await stats_of(replica))["upstreams"][0]["controllers"]
    assert {
        "kind": "embeddings",
        "calls": 3,
        "workers": None,
        "max_calls": 4,
    }.items() <= shown.items()
    seen = await scrape(replica)
    assert seen.by("controller_max_calls", "kind") == {"embeddings": 4}
    [fixed_s] = seen.by("controller_fixed_cost_seconds", "model").values()
    assert 1000 * fixed_s == pytest.approx(shown["fixed_ms"], abs=1e-5)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"headers": {"X-Job-Id": "private"}}, ("header", "x-job-id")),
        ({"key": "sk-private"}, ("credential", "authorization")),
        ({"fields": {"user": "private"}}, ("field", "user")),
        ({"fields": {"model": "private"}}, ("field", "model")),
        ({"tenant": "apart"}, ("tenant", "")),
        ({"value": [1, 2]}, ("shape", "")),
    ],
)
async def test_what_keeps_requests_apart_is_named_without_its_value(launch, change, named):
    replica = await launch("[tenants.apart]\nisolate = true")
    await replica.embed("text")
    await replica.embed(**{"value": "text"} | change)
    assert await differences(replica) == [named]
    assert "private" not in await fetch(replica, "/stats")


async def test_following_the_advice_on_a_header_merges_the_requests(launch, upstream):
    def send(replica):
        return asyncio.gather(*(replica.embed(x, headers={"X-Job-Id": x}) for x in inputs(4)))

    replica = await launch()
    await send(replica)
    [row] = await rows_of(replica, "name")
    assert row["merge_keys"] == 3 and "add x-job-id to BATCHGATE_IGNORE_HEADERS" in row["advice"]
    replica = await launch(ignore_headers=row["name"], **when_full(4))
    await send(replica)
    assert [len(call.items) for call in upstream.calls] == [1, 1, 1, 1, 4]
    assert (await stats_of(replica))["not_merged"] == []


@pytest.mark.parametrize(
    ("name", "start"),
    [
        *((name, "") for name in ("Ocp-Apim-Subscription-Key", "Cookie", "X-Amz-Signature")),
        *(("X-Caller", start) for start in ("Bearer ", "sk-", "eyJ")),
    ],
)
async def test_nobody_is_advised_to_ignore_a_credential_header(launch, name, start):
    replica = await launch()
    for value in (f"{start}one", f"{start}two", "three"):
        await replica.embed("text", headers={name: value})
    assert await differences(replica) == [("credential", name.lower())]
    text = await fetch(replica, "/stats")
    assert "It decides who pays" in text and "IGNORE" not in text


async def test_nobody_is_advised_to_ignore_a_credential_in_the_body(launch):
    replica = await launch()
    for value in ("one", "two"):
        await replica.embed("text", {"api_key": value})
        await replica.complete("text", {"api_key": value})
    text = await fetch(replica, "/stats")
    assert "api_key" in text and "IGNORE" not in text


@pytest.mark.parametrize("name", ["anthropic-version", "anthropic-beta"])
async def test_nobody_is_advised_to_ignore_a_header_that_chooses_the_api(launch, name):
    replica = await launch()
    for value in ("one", "two"):
        await replica.embed("text", headers={name: value})
    assert await differences(replica) == [("header", name)]
    assert "IGNORE" not in await fetch(replica, "/stats")


async def test_nobody_is_advised_to_ignore_a_field_that_would_stop_the_start(launch):
    replica = await launch()
    for value in ("one", "two"):
        await replica.embed("text", {"trace.id": value})
    assert await differences(replica) == [("field", "trace.id")]
    assert "IGNORE" not in await fetch(replica, "/stats")


async def test_several_differences_at_once_are_all_named(launch):
    replica, names = await launch(), ["x-job", "x-step", "x-team", "x-zone"]
    for value in "ab":
        await replica.embed("text", {"user": value}, headers=dict.fromkeys(names, value))
    assert await differences(replica) == [("field", "user"), *(("header", x) for x in names)]
    assert "Normal in light traffic" not in await fetch(replica, "/stats")


async def test_a_difference_between_lasting_callers_is_current_while_they_call(launch):
    replica = await launch()
    planner, diagnostics = replica.planner, replica.gateway.pipeline.diagnostics
    find, later_ms = planner.groups.find, 0
    planner.groups.find = lambda *args: find(*args[:-1], args[-1] + later_ms)

    async def row_after(seconds, users):
        nonlocal later_ms
        for _ in range(seconds // 5):
            later_ms += 5000
            for user in users:
                await replica.embed("text", {"user": user}, priority="high")
        return explain(diagnostics, Counter(), now_ms() + later_ms, has_redis=False)[0]

    row = await row_after(50, inputs(20))
    assert (row["name"], row["current"]) == ("user", True) and row["last_seen_s"] < 10
    row = await row_after(60, inputs(1))
    assert (row["name"], row["current"]) == ("user", False) and row["last_seen_s"] > 30


async def test_noise_and_wholly_different_requests_are_not_blamed(launch):
    replica = await launch()
    for number in "12":
        await replica.embed("text", headers={"X-Request-Id": number, "User-Agent": number})
    await replica.embed("text", {"model": "another", "dimensions": 4})
    assert await differences(replica) == []


@pytest.mark.parametrize(
    ("settings", "send", "cause"),
    [
        ({}, lambda replica: replica.embed("text"), "sparse"),
        ({}, lambda replica: replica.embed("text", priority="high"), "urgent"),
        ({}, lambda replica: replica.embed("text", mode="direct"), "asked"),
        ({}, lambda replica: replica.embed(["text", [1]]), "body"),
        ({}, lambda replica: replica.send("/v1/models", method="GET"), "route"),
        ({}, lambda replica: chat_all(replica, ["text"]), "composite_off"),
        ({}, lambda replica: replica.complete("text", {"max_tokens": 4000}), "long"),
        (when_full(2), lambda replica: replica.embed(inputs(2)), "full"),
        (when_full(2), lambda replica: replica.embed(inputs(3)), "full"),
    ],
)
async def test_a_request_that_went_alone_is_explained(launch, settings, send, cause):
    replica = await launch(**settings)
    await send(replica)
    rows = await rows_of(replica, "requests")
    assert [(row["cause"], row["requests"]) for row in rows] == [(cause, 1)]


async def test_redis_is_advised_only_to_those_without_it(launch, queue):
    replica = await launch(**queue)
    await replica.embed("text")
    [row] = await rows_of(replica, "requests")
    assert ("BATCHGATE_REDIS_URL" in row["advice"]) is not bool(queue)
