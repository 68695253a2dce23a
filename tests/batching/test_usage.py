from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.batching.usage import add_usage, apportion, count_tokens, share_usage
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
    ("usage", "counts"),
    [
        ({"prompt_tokens": 3, "completion_tokens": 2}, (3, 2)),
        ({"input_tokens": 1, "cache_read_input_tokens": 38, "output_tokens": 3}, (39, 3)),
        ({"total_tokens": 7}, (7, 0)),
        ({"prompt_tokens": "3"}, (None, 0)),
        (None, (None, 0)),
    ],
)
def test_each_providers_usage_is_counted(usage, counts):
    assert count_tokens(usage) == counts
