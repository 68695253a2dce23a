from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.usage import (
    Usage,
    add_usage,
    apportion,
    divide,
    read_usage,
    share_usage,
    zero_usage,
)
from tests.batching import replies

weights = st.integers(0, 1000)


@given(total=st.integers(0, 10**6), weights=st.lists(weights, min_size=1, max_size=9))
def test_shares_add_up_and_nobody_is_free_when_there_is_enough(total, weights):
    shares = apportion(total, weights, minimum=1)
    replies.assert_adds_up(shares, total)
    assert min(shares) >= 1 or total < len(weights)


@given(total=replies.usages(), members=st.lists(st.tuples(weights, weights), min_size=1))
def test_each_share_is_consistent_and_they_add_back_up(total, members):
    shares = share_usage(total, *zip(*members, strict=True))
    for share in shares:
        replies.assert_consistent(share)
    assert reduce(add_usage, shares) == total


def test_shares_follow_the_size_of_the_input():
    total = {"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": 40}}
    assert share_usage(total, [1, 3, 6]) == [
        {"prompt_tokens": used, "prompt_tokens_details": {"cached_tokens": cached}}
        for used, cached in ((10, 4), (30, 12), (60, 24))
    ]


def test_a_total_above_its_parts_still_covers_them_in_every_share():
    total = {"prompt_tokens": 100, "completion_tokens": 100, "total_tokens": 210}
    shares = share_usage(total, [99, 1], [1, 9])
    assert [share["total_tokens"] for share in shares] == [99 + 10 + 1, 1 + 90 + 9]


def test_counts_written_as_floats_stay_whole():
    assert share_usage({"input_tokens": 4.0}, [1, 2]) == [{"input_tokens": x} for x in (1.0, 3.0)]


@pytest.mark.parametrize(
    ("counts", "usage"),
    [
        ({"prompt_tokens": 3, "completion_tokens": 2}, Usage(3, 2)),
        ({"total_tokens": 7}, Usage(7)),
        ({"prompt_tokens": 0, "total_tokens": 7}, Usage(7)),
        ({"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 50}, Usage(3, 47)),
        ({"prompt_tokens": 9, "prompt_tokens_details": {"cached_tokens": 8}}, Usage(9, 0, 8)),
        ({"input_tokens": 9, "input_tokens_details": {"cached_tokens": 80}}, Usage(9, 0, 9)),
        ({"input_tokens": 4.0, "output_tokens": 1.0}, Usage(4, 1)),
        (
            {"input_tokens": 1, "cache_read_input_tokens": 38, "output_tokens": 3}
            | {"cache_creation_input_tokens": 10},
            Usage(49, 3, 38, 38),
        ),
        # A translating proxy's, in which the cache reads are a part of the prompt.
        ({"prompt_tokens": 40, "cache_read_input_tokens": 38}, Usage(40, 0, 38)),
        (
            {"input_tokens": 5, "output_tokens": 1}
            | {"iterations": [{"input_tokens": 900, "output_tokens": 30}, {"input_tokens": 5}, 7]},
            Usage(905, 30),
        ),
        ({"input_tokens": 5, "output_tokens": 1, "iterations": [{"input_tokens": 2}]}, Usage(5, 1)),
        (
            {"promptTokenCount": 10, "cachedContentTokenCount": 4, "thoughtsTokenCount": 90}
            | {"candidatesTokenCount": 5, "totalTokenCount": 105},
            Usage(10, 95, 4),
        ),
        ({"promptTokenCount": 10, "thoughtsTokenCount": 90, "totalTokenCount": 100}, Usage(10, 90)),
        ({"prompt_tokens": 10**30}, Usage(2**31)),
        ({"prompt_tokens": "3"}, None),
        ({"prompt_tokens": -3, "completion_tokens": True}, None),
        (None, None),
    ],
)
def test_each_providers_usage_is_counted(counts, usage):
    assert read_usage(counts) == usage


@given(st.lists(st.builds(Usage, weights, weights), min_size=1), weights, weights, weights)
def test_a_divided_usage_adds_back_up(estimates, uncached, cached, output_tokens):
    total = Usage(uncached + cached, output_tokens, cached, cached)
    shares = divide(total, estimates)
    assert [sum(column) for column in zip(*shares, strict=True)] == list(total)
    assert all(share.limited_tokens >= 0 for share in shares)


def test_counts_survive_beside_objects_nested_as_deep_as_a_decoder_goes():
    deep = reduce(lambda inner, _: {"a": inner}, range(2000), 1)
    usage = {"prompt_tokens": 4, "extra": deep}
    assert [share["prompt_tokens"] for share in share_usage(usage, [1, 1])] == [2, 2]
    assert add_usage(usage, usage)["prompt_tokens"] == 8
    assert zero_usage(usage)["prompt_tokens"] == 0


def test_a_negative_count_makes_no_other_share_negative():
    usage = {"prompt_tokens": -12, "cached_tokens": 4, "total_tokens": 12}
    for share in share_usage(usage, [1, 0], [0, 1]):
        assert share["total_tokens"] >= 0 and share["cached_tokens"] >= 0
