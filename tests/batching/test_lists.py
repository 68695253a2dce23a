"""The formats with one result per item: embeddings, moderations, TEI, Ollama and Cohere."""

import json
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.base import SplitError
from gateway.batching.usage import zero_usage
from tests.batching import replies
from tests.batching.replies import callers, dump, items_of, load, merge, recognise, vector


def embeddings(items, used):
    rows = [
        {"object": "embedding", "index": index, "embedding": vector(item)}
        for index, item in enumerate(items)
    ]
    usage = {"prompt_tokens": used, "total_tokens": used}
    return {"id": "embd-1", "object": "list", "data": rows, "model": "m", "usage": usage}


def moderations(items, used):
    rows = [{"flagged": False, "category_scores": {"hate": vector(item)[0]}} for item in items]
    return {"id": "modr-1", "model": "m", "results": rows, "usage": {"prompt_tokens": used}}


def tei(items, used):
    return [vector(item) for item in items]


def ollama(items, used):
    durations = {"total_duration": 14143917, "load_duration": 1019500}
    return {"model": "m", "embeddings": tei(items, used), **durations, "prompt_eval_count": used}


def cohere(items, used):
    by_type = {
        "float": [vector(item, "float") for item in items],
        "int8": None,
        "base64": [replies.mark(item) for item in items],
    }
    meta = {"api_version": {"version": "2"}, "billed_units": {"input_tokens": used}}
    return {
        "id": "da6e531f-54c6",
        "embeddings": by_type,
        "texts": items,
        "images": [],
        "meta": meta,
    }


class Route(NamedTuple):
    path: str
    field: str
    reply: Callable
    callers: st.SearchStrategy


TEXT = callers(replies.text_inputs)
ANY_SHAPE = TEXT | callers(replies.token_inputs)
ROUTES = [
    Route("/v1/embeddings", "input", embeddings, ANY_SHAPE),
    Route("/v1/moderations", "input", moderations, TEXT),
    Route("/embed", "inputs", tei, ANY_SHAPE),
    Route("/api/embed", "input", ollama, TEXT),
    Route("/v2/embed", "texts", cohere, callers(replies.text_inputs.map(items_of))),
]
each_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route.path)


def without_id(reply):
    return {**reply, "id": None} if "id" in reply else reply


def merge_three(route):
    return merge(route.path, [{route.field: [text]} for text in "abc"])


@each_route
@given(data=st.data(), used=st.integers(0, 500), indent=replies.indents)
def test_each_caller_gets_the_reply_of_a_direct_call(route, data, used, indent):
    inputs = data.draw(route.callers)
    tenants = [data.draw(st.sampled_from("xy")) for _ in inputs]
    merged = merge(route.path, [{"model": "m", route.field: x} for x in inputs], tenants=tenants)
    sent = json.loads(merged.body)
    items = sent.pop(route.field)
    assert sent == {"model": "m"}
    asked = {(t, str(item)) for t, x in zip(tenants, inputs, strict=True) for item in items_of(x)}
    assert sorted(map(str, items)) == sorted(item for _, item in asked)

    reply = route.reply(items, used)
    if "data" in reply:
        reply["data"] = data.draw(st.permutations(reply["data"]))
    parts = merged.split(dump(reply, indent), {"x-compute-tokens": str(used)})

    for value, part in zip(inputs, parts, strict=True):
        direct = route.reply(items_of(value), part.usage.input_tokens)
        assert without_id(load(part.body)) == without_id(direct)
    replies.assert_adds_up([part.usage.input_tokens for part in parts], used)
    if "id" in reply:
        assert len({reply["id"], *(load(part.body)["id"] for part in parts)}) == len(parts) + 1


@each_route
def test_rows_of_different_replies_survive_messagepack_under_one_head(route):
    batcher = replies.native_batcher(route.path)

    def stored(items):
        sheet = batcher.read(dump(route.reply(items, 7)), len(items))
        return msgspec.msgpack.decode(
            msgspec.msgpack.encode((sheet.head, sheet.rows, sheet.counts))
        )

    (head, first, counts), (_, second, _) = stored(["a", "b"]), stored(["c"])
    written = batcher.write(head, [second[0], first[1], second[0]], zero_usage(counts))
    assert without_id(load(written)) == without_id(route.reply(["c", "b", "c"], 0))
    assert load(batcher.write(head, first, {}))


@each_route
@pytest.mark.parametrize(
    "value",
    ["", " ", [], [""], ["a", ""], None, 7, ["a", 1], [[]], [[1], "a"], [True], [-1], [1.5], {}],
    ids=repr,
)
def test_doubtful_items_go_alone(route, value):
    assert recognise(route.path, {route.field: value}) is None


@each_route
@pytest.mark.parametrize(
    "extra",
    [
        '"user":"\\ud83d"',
        f'"vendor":{2**70}',
        '"vendor":' + '{"a":' * 300 + "1" + "}" * 300,
        '"rid":"mine"',
        '"cache_salt":["one"]',
        '"stream":true',
        '"broken"',
    ],
    ids=lambda extra: extra[:16],
)
def test_fields_that_would_not_survive_merging_go_alone(route, extra):
    start = f'{{"{route.field}":["a"]'
    assert recognise(route.path, f"{start}}}".encode())
    assert recognise(route.path, f"{start},{extra}}}".encode()) is None


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/embeddings", {"input": "a", "late_chunking": True}),
        ("/api/embeddings", {"prompt": "a"}),
        ("/moderations", {"input": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}),
        ("/moderations", {"input": [1, 2]}),
        ("/api/embed", {"input": [1, 2]}),
        ("/v2/embed", {"texts": "a"}),
        ("/v2/embed", {"texts": ["a"], "images": ["data:"]}),
        ("/v2/embed", {"inputs": [{"content": [{"type": "text", "text": "a"}]}]}),
    ],
)
def test_what_is_not_a_batch_goes_alone(path, body):
    assert recognise(path, body) is None


def test_a_token_list_is_one_item_and_never_joins_text():
    inputs = [
        recognise("/embeddings", {"input": x}) for x in ("hi", ["a", "b"], [1, 2], [[1], [2]])
    ]
    assert [len(batch_input.items) for batch_input in inputs] == [1, 2, 1, 2]
    assert inputs[0].variant == inputs[1].variant != inputs[2].variant == inputs[3].variant


def test_cohere_merges_with_several_embedding_types():
    one, two = ({"texts": ["a"], "embedding_types": x} for x in (["float"], ["float", "int8"]))
    assert recognise("/v2/embed", two).reply_bytes == 2 * recognise("/v2/embed", one).reply_bytes


def test_the_order_of_a_shared_object_is_kept():
    body = {"input": "a", "vendor": {"reason": 2**63, "label": 1.5}}
    assert b'{"reason":9223372036854775808,"label":1.5}' in merge("/embeddings", [body] * 2).body


@each_route
@pytest.mark.parametrize("count", [0, 1, 2, 4])
def test_a_reply_with_the_wrong_count_is_not_split(route, count):
    with pytest.raises(SplitError):
        merge_three(route).split(dump(route.reply(["a"] * count, 9)), {})


@each_route
@pytest.mark.parametrize("raw", [b"", b"<html>", b"null", b"{}", b"[null,null,null]", b"[" * 9999])
def test_a_reply_of_another_kind_is_not_split(route, raw):
    with pytest.raises(SplitError):
        merge_three(route).split(raw, {})


@pytest.mark.parametrize("route", [r for r in ROUTES if r.reply is not tei], ids=lambda r: r.path)
@pytest.mark.parametrize("name", ["vendor", "usage"])
def test_an_unknown_list_about_the_items_is_not_handed_out(route, name):
    reply = {**route.reply(list("abc"), 9), name: {"truncated": ["a", "b", "c"]}}
    with pytest.raises(SplitError):
        merge_three(route).split(dump(reply), {})


def indexed(indexes):
    reply = embeddings(list("abc"), 9)
    for row, index in zip(reply["data"], indexes, strict=True):
        row["index"] = index
        if index is ...:
            del row["index"]
    return dump(reply)


@pytest.mark.parametrize(
    "indexes",
    [(0, 0, 0), (1, 2, 3), (..., ..., 2), (0, ..., 2), (0, True, 2), (0, "1", 2), (None, 1, 2)],
    ids=str,
)
def test_odd_indexes_are_not_guessed_at(indexes):
    with pytest.raises(SplitError):
        merge_three(ROUTES[0]).split(indexed(indexes), {})


def test_a_missing_index_zero_has_one_reading():
    parts = merge_three(ROUTES[0]).split(indexed((2, ..., 1)), {})
    assert [load(part.body)["data"][0]["embedding"] for part in parts] == tei("bca", 0)


def test_absent_usage_stays_absent():
    reply = embeddings(list("abc"), 9)
    del reply["usage"]
    for part in merge_three(ROUTES[0]).split(dump(reply), {}):
        assert part.usage is None
        assert "usage" not in load(part.body)


def test_tei_headers_are_shared_out_unless_they_are_not_counts():
    headers = {"x-compute-tokens": "9" * 5000, "x-compute-characters": "3"}
    parts = merge_three(ROUTES[2]).split(dump(tei("abc", 0)), headers)
    assert [part.headers for part in parts] == [(("x-compute-characters", "1"),)] * 3


@pytest.mark.parametrize(
    "change",
    [
        {"texts": ["a", "b"]},
        {"embeddings": {"float": tei("abc", 0), "int8": tei("ab", 0)}},
        {"meta": {"warnings": ["text 2 was truncated"]}},
    ],
)
def test_cohere_side_fields_must_be_attributable(change):
    with pytest.raises(SplitError):
        merge_three(ROUTES[4]).split(dump(cohere(list("abc"), 9) | change), {})
