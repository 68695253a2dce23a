import base64
import itertools
import json
import struct

import pytest
from aiohttp import web

LINES = [f"text {n}" for n in range(16)]
PLAIN = ("--model", "m", "--system", "Label it.")
PRICES = ("--price-input", "1", "--price-output", "4")


def is_merged(body):
    return body["messages"][-1]["content"].startswith("{")


@pytest.mark.parametrize("kind", ["generic", "anthropic"])
async def test_reports_what_each_size_costs_and_recommends_no_needless_cap(compare, upstream, kind):
    flags = ("--json", "--upstream-kind", kind, "--upstream-api-key", "sk-1")
    result = await compare(LINES, *PLAIN, *PRICES, "--price-cached", "0.5", *flags)
    assert result.status == 0
    assert result.column("calls") == [16, 16, 4, 2, 1]
    assert result.json["planned_calls"] == len(upstream.calls) == 39
    assert result.column("input_tokens") == [16_000, 16_000, 4000, 2000, 1000]
    assert result.column("cached_tokens")[-1] == 900
    assert result.column("output_tokens") == [16, 16, 96, 96, 96]
    assert result.column("cost")[-1] == pytest.approx((100 + 450 + 4 * 96) / 1e6)
    assert result.column("agreement") == [None, 1, 1, 1, 1]
    assert result.json["recommendation"]["settings"] == {"BATCHGATE_COMPOSITE": "auto"}
    request, _ = upstream.calls[0]
    if kind == "anthropic":
        assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", "sk-1")
        assert "anthropic-version" in request.headers
    else:
        assert request.headers["authorization"] == "Bearer sk-1"
    assert "80/80" in result.err


async def test_lists_disagreements_and_stops_below_the_size_that_causes_them(compare, upstream):
    upstream.answer = lambda item, batch_size: (
        "b\x1b[2J" if (item, batch_size) == ("text 3", 8) else "a"
    )
    result = await compare(LINES, *PLAIN)
    assert 'line 4 "text 3": "a" became "b\\u001b[2J"' in result.out
    assert "93.8% of 16" in result.out
    assert result.out.endswith("BATCHGATE_COMPOSITE_MAX_SIZE=4\n")


async def test_cheap_cached_input_can_make_merging_dearer(compare):
    prices = ("--price-input", "0.1", "--price-cached", "0.01", "--price-output", "8")
    result = await compare(LINES, *PLAIN, *prices)
    assert "Recommendation: do not merge." in result.out
    assert "only under a request limit" in result.out
    assert result.out.endswith("BATCHGATE_COMPOSITE=off\n")


async def test_answers_that_vary_anyway_prove_nothing(compare, upstream):
    counter = itertools.count()
    upstream.answer = lambda item, batch_size: f"answer {next(counter)}"
    advice = (await compare(LINES, *PLAIN, "--json")).json["recommendation"]
    assert not advice["merge"]
    assert "cannot be judged" in advice["reasons"][0]


async def test_fallbacks_are_paid_for_and_do_not_count_as_agreement(compare, upstream):
    upstream.script = lambda body: upstream.reply("", "Sure!", 2) if is_merged(body) else None
    result = await compare(LINES, *PLAIN, "--sizes", "8", "--json")
    row = result.json["rounds"][2]
    assert (row["calls"], row["fallbacks"], row["input_tokens"]) == (18, 16, 18_000)
    assert row["agreement"] is None
    assert not result.json["recommendation"]["merge"]


async def test_an_upstream_that_refuses_schemas_is_asked_without(compare, upstream):
    def refuse(body):
        return (
            web.Response(status=400, text="no json_schema") if "response_format" in body else None
        )

    upstream.script = refuse
    result = await compare(LINES, *PLAIN, "--sizes", "8,16", "--json")
    assert result.json["schema_refused"]
    assert result.column("fallbacks") == [0, 0, 0, 0]
    assert result.column("calls")[-1] == 2


@pytest.mark.parametrize("packed", [False, True])
async def test_vectors_are_compared_with_a_tolerance(compare, upstream, packed):
    def drifting(item, batch_size):
        values = [1.0, 1.0 + (0.2 if batch_size > 8 else 1e-5 * batch_size)]
        return base64.b64encode(struct.pack("<2f", *values)).decode() if packed else values

    upstream.vector = drifting
    lines = [
        json.dumps({"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}})
        for text in LINES
    ]
    result = await compare(lines, "--json")
    assert result.column("size") == [1, 1, 8, 16]
    assert result.column("agreement") == [None, 1, 1, 0]
    assert result.column("disagreements")[3][0]["distance"] == pytest.approx(0.128, abs=0.001)
    assert result.json["recommendation"]["settings"] == {"BATCHGATE_MAX_BATCH_SIZE": "8"}


async def test_a_dry_run_sends_nothing_and_shows_what_a_real_run_sends(compare, upstream):
    dry = await compare(LINES, *PLAIN, "--limit", "10", "--dry-run", "--json")
    shown = await compare(LINES, *PLAIN, "--limit", "10", "--dry-run")
    assert not upstream.calls
    assert "first 10 of 16" in shown.out
    assert "Label it." in shown.out
    await compare(LINES, *PLAIN, "--limit", "10")
    assert len(upstream.calls) == dry.json["planned_calls"]
    assert dry.json["first_merged_call"]["body"] in [body for _, body in upstream.calls]


async def test_only_requests_that_the_gateway_would_merge_are_merged(compare):
    def line(text, **fields):
        return json.dumps({"model": "m", "messages": [{"role": "user", "content": text}]} | fields)

    lines = [line("a"), line("b", seed=1), line("c", stream=True), line("d", temperature=0)]
    result = await compare(lines, "--json")
    assert result.json["unbatchable_lines"] == [2]
    assert (result.column("calls"), result.column("compared")) == ([4, 4, 3], [0, 4, 2])


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        (['{"input": "a"}', "", '{"input": "b"'], (), "line 3 is not valid JSON"),
        (['{"input": "a"}', '{"input": "b"}', "c"], ("--limit", "2"), "line 3"),
        (LINES, (), "give --model"),
        (["one"], PLAIN, "no two"),
        (LINES, ("--model", "m", "--path", "/v1/audio/speech"), "none of these"),
        (['{"messages": [{"role": "user", "content": "a"}], "stop": "b"}'], (), "kept alone by"),
        (['{"input": "a", "y": 1}'] * 2, ("--label-column", "y"), "not with a label"),
        (LINES, (*PLAIN, "--price-input", "1"), "--price-output"),
        (LINES, (*PLAIN, "--sizes", "500"), "at most 100"),
        (LINES, (*PLAIN, "--upstream-kind", "nobody"), "BATCHGATE_UPSTREAM_KIND"),
    ],
)
async def test_bad_input_is_named_before_any_call(compare, upstream, lines, flags, message):
    result = await compare(lines, *flags)
    assert (result.status, result.out, upstream.calls) == (2, "", [])
    assert message in result.err
    assert result.err.count("\n") == 1


async def test_a_wrong_key_costs_one_call_and_is_not_shown(compare, upstream):
    upstream.script = lambda body: web.Response(status=401, text="bad key sk-secret")
    result = await compare(LINES, *PLAIN, "--upstream-api-key", "sk-secret")
    assert (result.status, len(upstream.calls)) == (1, 1)
    assert "HTTP 401 bad key <key>" in result.err


@pytest.mark.parametrize(("paid_calls", "calls"), [(16, 32), (20, 36), (32, 36)])
async def test_a_quota_that_runs_out_is_not_blamed_on_merging(compare, upstream, paid_calls, calls):
    def script(body):
        spent = len(upstream.calls) > paid_calls
        return web.Response(status=429, text="insufficient_quota") if spent else None

    upstream.script = script
    result = await compare(LINES, *PLAIN)
    assert "Recommendation: none." in result.out
    assert "failed outright" in result.out
    assert "BATCHGATE_" not in result.out
    assert len(upstream.calls) == calls


async def test_an_upstream_that_is_down_is_reported(compare, upstream):
    await upstream.server.close()
    result = await compare(LINES, *PLAIN)
    assert result.status == 1
    assert "could not be reached" in result.err


async def test_a_rate_limit_is_waited_out_and_a_refused_line_is_listed(compare, upstream):
    def script(body):
        if len(upstream.calls) == 2:
            return web.Response(status=429, headers={"retry-after-ms": "1"})
        refused = body["messages"][-1]["content"] == "text 0"
        return web.Response(status=400, text="too long") if refused else None

    upstream.script = script
    row = (await compare(LINES, *PLAIN, "--json")).json["rounds"][0]
    assert (row["calls"], row["failures"]) == (17, {"1": "HTTP 400 too long"})


async def test_native_batches_that_all_agree_need_no_setting(compare):
    result = await compare(LINES, "--model", "m", "--path", "/v1/embeddings", "--json")
    advice = result.json["recommendation"]
    assert (advice["merge"], advice["settings"]) == (True, {})


async def test_each_round_is_scored_against_the_users_labels(compare, upstream):
    def answer(item, batch_size):
        return "No." if item == "text 0" or (item, batch_size) == ("text 1", 16) else "Yes."

    upstream.answer = answer
    table = ["gold,review", *(f"yes,{text}" for text in LINES[:-1]), f",{LINES[-1]}"]
    flags = (*PLAIN, "--column", "review", "--label-column", "gold")
    result = await compare(table, *flags, "--json")
    assert result.column("labelled") == [15] * 5
    assert result.column("accuracy") == pytest.approx([14 / 15] * 4 + [13 / 15])
    assert "yes" not in json.dumps([body for _, body in upstream.calls])
    assert "86.7% of 15" in (await compare(table, *flags)).out


async def test_a_size_that_gets_more_labels_wrong_fails_though_it_agrees_enough(compare, upstream):
    lone = itertools.count()

    def answer(item, batch_size):
        if batch_size == 1:
            # Two that are wrong anyway vary from run to run.
            return f"guess {next(lone)}" if item in LINES[:2] else "yes"
        return "no" if item in LINES[:3] else "yes"

    upstream.answer = answer
    table = ["gold,review", *(f"yes,{text}" for text in LINES[:8])]
    table += [f",{text}" for text in LINES[8:]]
    flags = ("--column", "review", "--label-column", "gold", "--margin", "10", "--sizes", "16")
    result = await compare(table, *PLAIN, *flags)
    assert "62.5% of answers are right, against 75.0% alone" in result.out
    assert result.out.endswith("BATCHGATE_COMPOSITE=off\n")


async def test_ignored_fields_apply_as_in_the_gateway(compare):
    lines = [json.dumps({"model": "m", "input": text, "user": text}) for text in LINES]
    assert (await compare(lines)).status == 2
    result = await compare(lines, "--ignore-fields", "user", "--json")
    assert result.column("calls") == [16, 16, 2, 1]
