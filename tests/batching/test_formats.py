"""The formats that merge on some kinds only: each caller gets the reply of a direct call."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.batching.base import BrokenResult, SplitError
from gateway.batching.details import Unbatchable
from gateway.config.profiles import PROFILES
from gateway.pipeline.list_assembly import Assembly
from tests.batching import replies
from tests.batching.formats import FORMATS, GEMINI, gemini_request, served, without_id
from tests.batching.replies import callers, dump, load, merge, native_batcher

each_format = pytest.mark.parametrize("form", FORMATS.values(), ids=FORMATS)
PAIRS = {"query": "q", "documents": ["a", "b"]}


def upstream_reply(form, merged, used=9):
    path = merged.reroute(form.path) if merged.reroute else form.path
    return served(form.kind, path, json.loads(merged.body), used)


def merge_about(form, texts):
    return merge(form.path, list(map(form.about, texts)), form.kind)


@each_format
@settings(max_examples=60)
@given(data=st.data(), used=st.integers(0, 500), indent=replies.indents)
def test_each_caller_gets_the_reply_of_a_direct_call(form, data, used, indent):
    bodies = data.draw(callers(form.bodies))
    tenants = [data.draw(st.sampled_from("xy")) for _ in bodies]
    merged = merge(form.path, bodies, form.kind, tenants)
    reply = upstream_reply(form, merged, used)
    if "data" in reply and "index" in reply["data"][0]:
        reply["data"] = data.draw(st.permutations(reply["data"]))

    parts = merged.split(dump(reply, indent), {"x-compute-tokens": str(used)})

    for body, part in zip(bodies, parts, strict=True):
        direct = form.reply(body, part.usage.input_tokens)
        assert without_id(load(part.body)) == without_id(direct)
    replies.assert_adds_up([part.usage.input_tokens for part in parts], used)
    if "id" in reply:
        assert len({reply["id"], *(load(part.body)["id"] for part in parts)}) == len(parts) + 1


@each_format
@pytest.mark.parametrize("answered", ["ab", "abcd"])
def test_a_reply_for_another_number_of_items_is_not_split(form, answered):
    reply = upstream_reply(form, merge_about(form, answered))
    with pytest.raises(SplitError):
        merge_about(form, "abc").split(dump(reply), {})


@each_format
@pytest.mark.parametrize("gap", [None, float("nan")])
def test_a_result_that_is_no_number_reaches_nobody(form, gap):
    def spoiled(value):
        if type(value) is dict:
            return {name: spoiled(each) for name, each in value.items()}
        if type(value) is list:
            return list(map(spoiled, value))
        return gap if str(value).startswith("#") else value

    merged = merge_about(form, "abc")
    with pytest.raises(BrokenResult):
        merged.split(dump(spoiled(upstream_reply(form, merged))), {})


@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"gemini one", "rerank"}))
async def test_pieces_written_in_turn_make_the_whole_reply(name):
    form = FORMATS[name]
    batcher = native_batcher(form.path, form.kind)
    assembly = Assembly(batcher, None)
    inputs = [batcher.read_request(form.about(x), PROFILES[form.kind]) for x in "abc"]

    def reply_to(items, used):
        return form.reply(json.loads(batcher.body_for(inputs[0].shared, items)), used)

    for each in inputs:
        assembly.add(batcher.read(dump(reply_to(each.items, 2)), len(each.items)), 0)
    written = b""
    while chunk := await assembly.read():
        written += chunk
    whole = reply_to([item for each in inputs for item in each.items], 6)
    assert without_id(load(written)) == without_id(whole)


@each_format
def test_no_other_kind_merges_the_route(form):
    classifiers = {"/classify": {"vllm", "infinity"}, "/v1/classify": {"vllm", "sglang"}}
    merging = {kind for kind in PROFILES if replies.recognise(form.path, form.about("a"), kind)}
    assert form.kind in merging and merging <= classifiers.get(form.path, {form.kind})


@pytest.mark.parametrize(
    ("path", "merged_path"),
    [
        ("/rerank", "/score"),
        ("/v1/rerank", "/v1/score"),
        ("/v2/rerank", "/v1/score"),
        ("/rerank/v1/rerank", "/rerank/v1/score"),
    ],
)
def test_rerank_is_scored_behind_the_same_key_check(path, merged_path):
    assert merge(path, [PAIRS, PAIRS], "vllm").reroute(path) == merged_path


@pytest.mark.parametrize(
    ("kind", "path", "body", "detail"),
    [
        ("cohere", "/v1/embed", {"texts": "a"}, "items: texts"),
        ("cohere", "/v1/embed", {"texts": ["a"], "images": ["data:"]}, "field: images"),
        ("gemini", f"{GEMINI}2:embedContent", gemini_request("a"), "field: model"),
        ("gemini", f"{GEMINI}:embedContent", gemini_request(" "), "items: content"),
        ("gemini", f"{GEMINI}:embedContent", gemini_request("a") | {"n": 2**70}, "field: n"),
        (
            *("gemini", f"{GEMINI}:batchEmbedContents"),
            {"requests": [{"content": {"parts": [{"inlineData": {"data": "AA=="}}]}}]},
            "items: requests",
        ),
        ("gemini", f"{GEMINI}:batchEmbedContents", {"requests": ["a"]}, "items: requests"),
        *(
            ("tei", "/predict", {"inputs": value}, "items: inputs")
            for value in (["a", "b", "c"], [["a"], "b"], ["a", ["b"]], [[]], [], [1], None, "")
        ),
        ("vllm", "/classify", {"input": "a", "messages": []}, "field: messages"),
        ("sglang", "/v1/classify", {"input": [1, 2]}, "items: input"),
        ("sglang", "/v1/classify", {"input": "a", "rid": "mine"}, "field: rid"),
        ("infinity", "/classify", {"input": "a"}, "items: input"),
        ("vllm", "/score", {"text_1": ["q", "r"], "text_2": "a"}, "items: text_1"),
        ("vllm", "/score", {"text_1": "q", "text_2": "a", "items": ["b"]}, "items: items"),
        ("vllm", "/score", {"text_1": "q", "text_2": {"content": []}}, "items: text_2"),
        ("vllm", "/score", {"text_1": "q" * 40_000, "text_2": ["a"] * 99}, "body: too large"),
        *(("vllm", "/rerank", PAIRS | {"top_n": n}, "field: top_n") for n in (-1, None, "2", True)),
        ("vllm", "/rerank", PAIRS | {"documents": ["a"] * 40_000}, "body: too large"),
        ("vllm", "/rerank", PAIRS | {"return_documents": "no"}, "field: return_documents"),
        ("vllm", "/rerank", PAIRS | {"query": ["q", "r"]}, "items: query"),
        ("vllm", "/rerank", PAIRS | {"documents": [{"text": "a"}]}, "items: documents"),
        ("vllm", "/rerank", PAIRS | {"rank_fields": "title"}, "field: rank_fields"),
        ("vllm", "/rerank", PAIRS | {"queries": None}, "field: queries"),
        ("vllm", "/rerank", PAIRS | {"model": "jinaai/jina-reranker-v3"}, "field: model"),
        ("vllm", "/completions", {"prompt": "a", "seed": 0}, "field: seed"),
        ("vllm", "/chat/completions", {"messages": [], "tools": []}, "field: tools"),
        ("openai", "/embeddings", {"input": "a", "é\r\n" * 99: [1]}, "field: " + "?" * 64),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_doubtful_request_goes_alone_and_is_told_why(kind, path, body, detail):
    with pytest.raises(Unbatchable) as refusal:
        native_batcher(path, kind).read_request(body, PROFILES[kind])
    assert str(refusal.value.detail) == detail
