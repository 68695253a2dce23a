"""X-Batchgate-Detail, its count in /stats, and the setting that each one points to."""

import asyncio
import json

import pytest
from aiohttp import web

from gateway.batching.details import Detail, Obstacle
from gateway.pipeline.diagnostics import Diagnostics
from gateway.pipeline.response import Reason
from tests.admin.test_stats import rows_of, stats_of
from tests.support.replica import when_full

DETAIL = "X-Batchgate-Detail"
CHAT = {"model": "m", "messages": [{"role": "user", "content": "private"}]}
VLLM = {"upstream_kind": "vllm"}


@pytest.mark.parametrize(
    ("settings", "path", "body", "detail", "advice"),
    [
        ({}, "/v1/completions", {"prompt": "a", "seed": 1}, "field: seed", "seed to BATCHGATE_IGN"),
        (VLLM, "/v1/chat/completions", CHAT | {"n": 2}, "field: n", "cannot be ignored"),
        ({}, "/v1/embeddings", {"input": ["private", 1]}, "items: input", "must hold text"),
        ({}, "/v1/embeddings", {"input": ["private" * 9999, 1]}, "items: input", "must hold text"),
        ({}, "/v1/embeddings", b"private", "body: not a JSON object", "JSON"),
        ({}, "/v1/embeddings", b"private" * 9999, "body: not a JSON object", "JSON"),
        ({}, "/v1/embeddings", {"input": "a", "x": "private" * 9999}, "body: too large", "smaller"),
        ({}, "/v1/chat/completions", CHAT, "setting: COMPOSITE", ""),
        ({}, "/private/rerank?key=private", {}, "route: /rerank", "UPSTREAM_KIND=vllm"),
        (
            *({}, "/v1beta/models/private:embedContent", {}),
            *("route: /models/{model}:embedContent", "UPSTREAM_KIND=gemini"),
        ),
        ({}, "/v1/private", {}, "route: unknown", ""),
    ],
    ids=lambda value: str(value)[:24],
)
async def test_the_reply_and_the_stats_name_the_cause_and_no_value(
    launch, settings, path, body, detail, advice
):
    replica = await launch(**settings)
    reply = await replica.send(path, body)
    assert (reply.reason, reply.headers[DETAIL]) == ("unbatchable", detail)
    [row] = await rows_of(replica, "requests")
    [counted] = row["details"]
    assert (counted["detail"], counted["requests"]) == (detail, 1)
    assert advice in counted["advice"]
    assert "private" not in json.dumps(await stats_of(replica))


async def test_a_header_that_a_merged_call_would_lose_is_named(launch):
    replica = await launch(**VLLM)
    reply = await replica.chat("a", {"max_tokens": 4}, headers={"X-Vllm-Priority": "1"})
    assert reply.headers[DETAIL] == "header: x-vllm-priority"


async def test_a_field_name_cannot_write_a_header(launch):
    reply = await (await launch()).embed("a", {"a\r\nSet-Cookie: é" + "x" * 999: [1]})
    assert reply.headers[DETAIL] == ("field: a??Set-Cookie:??" + "x" * 99)[:71]
    assert "Set-Cookie" not in reply.headers


async def test_the_detail_replaces_that_of_a_gateway_further_up(launch, upstream):
    async def behave(call):
        return web.json_response({}, headers={DETAIL: "field: theirs"})

    upstream.behave = behave
    reply = await (await launch()).send("/v1/other", {})
    assert reply.headers.getall(DETAIL) == ["route: unknown"]


async def test_following_the_advice_on_a_field_merges_the_requests(launch, upstream):
    def send(replica):
        return asyncio.gather(*(replica.embed(x, {"user": x}) for x in "abc"))

    replica = await launch()
    await send(replica)
    [row] = await rows_of(replica, "name")
    assert "add user to BATCHGATE_IGNORE_FIELDS" in row["advice"]
    replies = await send(await launch(ignore_fields=row["name"], **when_full(3)))
    assert [len(call.items) for call in upstream.calls] == [1, 1, 1, 3]
    assert not any(DETAIL in reply.headers for reply in replies)


async def test_no_advice_names_a_setting_that_would_be_refused(launch):
    replica = await launch()
    for dimensions in (2, 4):
        await replica.embed("a", {"dimensions": dimensions})
    [row] = await rows_of(replica, "name")
    assert row["name"] == "dimensions" and "IGNORE_FIELDS" not in row["advice"]


def test_a_flood_of_names_takes_bounded_space_and_hides_no_common_cause():
    diagnostics, common = Diagnostics(), Detail(Obstacle.FIELD, "seed")
    for number in range(1000):
        diagnostics.went_alone(Reason.UNBATCHABLE, Detail(Obstacle.FIELD, f"x{number}"))
        if number % 20 == 0:
            diagnostics.went_alone(Reason.UNBATCHABLE, common)
    assert (len(diagnostics.details), diagnostics.details[common]) == (64, 50)
    assert diagnostics.alone == {"body": 1050}


def test_a_new_cause_is_counted_when_the_table_is_full_of_old_ones():
    diagnostics, new = Diagnostics(), Detail(Obstacle.FIELD, "seed")
    for number in 2 * list(range(64)):
        diagnostics.went_alone(Reason.UNBATCHABLE, Detail(Obstacle.FIELD, f"x{number}"))
    for _ in range(5):
        diagnostics.went_alone(Reason.UNBATCHABLE, new)
    assert diagnostics.details[new] == 5
