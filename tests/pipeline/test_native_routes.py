"""The routes that merge on some kinds only, through a gateway: with its cache, caps and fleet."""

import asyncio

import pytest
from aiohttp import web

from tests.batching.formats import FORMATS, GEMINI, gemini_request, served, without_id
from tests.batching.replies import dump, load
from tests.support.replica import FIXED, inputs, when_full
from tests.support.upstream import refusal

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
RERANK = FORMATS["rerank"]


def serving(kind, refused=None):
    async def behave(call):
        if refused and call.http.path.endswith("/score"):
            return refusal(refused)
        reply = served(kind, call.http.path, call.body, 0)
        return web.Response(body=dump(reply), content_type="application/json")

    return behave


async def as_if_direct(replicas, form, bodies):
    sends = (replicas[at % len(replicas)].send(form.path, x) for at, x in enumerate(bodies))
    replies = await asyncio.gather(*sends)
    assert [without_id(load(reply.raw)) for reply in replies] == [
        without_id(form.reply(body, 0)) for body in bodies
    ]
    return replies


def when_holding(form, count):
    """Settings under which a batch goes once it has this many of the format's own requests."""
    return when_full(count * {"/score": 2, "/v1/rerank": 3}.get(form.path, 1))


@each_format
async def test_small_and_large_requests_share_a_call(launch, upstream, form):
    upstream.behave = serving(form.kind)
    replica = await launch(**when_holding(form, 3), upstream_kind=form.kind)
    replies = await as_if_direct([replica], form, [form.about("a " * n) for n in (1, 900, 20_000)])
    assert ({reply.mode for reply in replies}, len(upstream.calls)) == ({"native"}, 1)


@pytest.mark.parametrize("name", ["gemini one", "tei predict", "rerank"])
async def test_a_leader_answers_another_replicas_caller_in_its_own_form(
    launch, upstream, redis_server, name
):
    form = FORMATS[name]
    upstream.behave = serving(form.kind)
    fleet = when_holding(form, 4) | {"upstream_kind": form.kind, "redis_url": redis_server.url}
    await as_if_direct([await launch(**fleet) for _ in "ab"], form, list(map(form.about, "abcd")))
    assert len(upstream.calls) == 1


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"rerank"}))
async def test_a_lone_reply_comes_back_from_the_cache_in_the_same_form(launch, upstream, name):
    form = FORMATS[name]
    upstream.behave = serving(form.kind)
    replica = await launch(upstream_kind=form.kind, cache_ttl_s=60)
    modes = [(await as_if_direct([replica], form, [form.about("a")]))[0].mode for _ in "12"]
    assert modes == ["direct", "cache"]


@pytest.mark.parametrize(
    ("name", "body", "calls"),
    [
        ("tei predict", {"inputs": [[text, "b"] for text in inputs(33)]}, 2),
        ("gemini batch", {"requests": list(map(gemini_request, inputs(201)))}, 3),
        ("cohere floats", {"texts": inputs(97)}, 2),
    ],
)
async def test_a_list_over_the_cap_is_split_and_joined(launch, upstream, name, body, calls):
    form = FORMATS[name]
    upstream.behave = serving(form.kind)
    [reply] = await as_if_direct([await launch(upstream_kind=form.kind)], form, [body])
    assert (reply.reason, len(upstream.calls)) == ("cut", calls)


@pytest.mark.parametrize("status", [404, 401])
async def test_rerank_is_soon_left_alone_where_it_cannot_be_scored(launch, upstream, status):
    upstream.behave = serving("vllm", refused=status)
    replica = await launch(**when_full(12), upstream_kind="vllm")
    bodies = [{"query": "q", "documents": inputs(count)} for count in (1, 1, 2, 8)]
    for _ in range(3):
        upstream.calls.clear()
        await as_if_direct([replica], RERANK, bodies)
    assert [call.http.path for call in upstream.calls] == [RERANK.path] * 4


@pytest.mark.parametrize(
    ("name", "bodies"),
    [
        ("rerank", [{"query": query, "documents": ["a"]} for query in ("a secret query", "q")]),
        ("gemini one", list(map(gemini_request, ("a secret query", "q")))),
    ],
)
async def test_an_error_that_quotes_an_item_is_not_shared(launch, upstream, name, bodies):
    async def quoting(call):
        return refusal(402, "a secret query" if b"secret" in call.raw else "no credit")

    upstream.behave, form = quoting, FORMATS[name]
    replica = await launch(**when_full(2), upstream_kind=form.kind)
    sends = (replica.send(form.path, x, tenant=t) for x, t in zip(bodies, "ab", strict=True))
    _, other = await asyncio.gather(*sends)
    assert other.status == 402 and b"secret" not in other.raw


async def test_gemini_keeps_its_query_and_each_model_has_its_own_call(launch, upstream):
    async def behave(call):
        return web.json_response({"embeddings": [{"values": [1]}] * len(call.body["requests"])})

    upstream.behave = behave
    replica = await launch(**when_full(2), upstream_kind="gemini")
    paths = [f"{GEMINI}{n}:embedContent?key=k" for n in "1122"]
    bodies = [{"content": {"parts": [{"text": text}]}} for text in "abcd"]
    await asyncio.gather(*map(replica.send, paths, bodies))
    assert sorted((c.http.path_qs, c.body["requests"][0]["model"]) for c in upstream.calls) == [
        (f"{GEMINI}{n}:batchEmbedContents?key=k", f"models/m{n}") for n in "12"
    ]


async def test_an_unknown_kind_is_sent_each_request_as_it_came(launch, upstream):
    replica = await launch(**FIXED)
    sent = [(form.path, dump(form.about(x))) for form in FORMATS.values() for x in "ab"]
    replies = await asyncio.gather(*(replica.send(*each) for each in sent))
    assert {reply.reason for reply in replies} == {"unbatchable"}
    assert sorted((call.http.path, call.raw) for call in upstream.calls) == sorted(sent)
