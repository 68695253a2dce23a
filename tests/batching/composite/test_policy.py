import random

import pytest

from gateway.batching.composite.policy import (
    MAX_PROMPTS,
    CompositePolicy,
    MergeDecision,
    prompt_key,
)
from tests.batching.composite.wire import CHAT, MESSAGES, RULES

SHORT, OPEN = (MESSAGES.batch_input("a", system=RULES, max_tokens=n) for n in (4, 1000))


def answer(policy, count, now_ms=0, *, size=1, fell_back=False, tokens=None, key="k"):
    for _ in range(count):
        policy.observe(
            key, batch_size=size, fell_back=fell_back, output_tokens=tokens, now_ms=now_ms
        )


def calls_per_request(policy, *, garbled, size, gap_ms, start_ms=0, rounds=1000):
    """Rounds of `size` requests, whose merged call is garbled with the given probability."""
    chance, calls = random.Random(1), 0
    for now_ms in range(start_ms, start_ms + rounds * gap_ms, gap_ms):
        if policy.decide("k", SHORT, now_ms) is MergeDecision.MERGE:
            fell_back = chance.random() < garbled
            calls += 1 + size * fell_back
            answer(policy, size, now_ms, size=size, fell_back=fell_back)
        else:
            calls += size
            answer(policy, size, now_ms)
    return calls / (rounds * size)


def test_an_unknown_prompt_goes_by_its_limit():
    assert [CompositePolicy().decide("k", batch_input, 0) for batch_input in (SHORT, OPEN)] == [
        MergeDecision.MERGE,
        MergeDecision.LONG,
    ]


def test_observed_lengths_decide_when_the_limit_does_not():
    policy = CompositePolicy()
    answer(policy, 1, tokens=3)
    assert policy.decide("k", OPEN, 0) is MergeDecision.LONG
    answer(policy, 4, tokens=3)
    assert policy.decide("k", OPEN, 0) is MergeDecision.MERGE
    assert policy.decide("other", OPEN, 0) is MergeDecision.LONG
    assert policy.decide("k", OPEN, 120_000) is MergeDecision.LONG
    answer(policy, 1, tokens=200)
    assert policy.decide("k", OPEN, 0) is MergeDecision.LONG


@pytest.mark.parametrize("garbled", [0.6, 0.9, 1.0])
@pytest.mark.parametrize("size", [2, 5, 16])
@pytest.mark.parametrize("gap_ms", [10, 1000, 3_600_000])
def test_garbled_replies_cost_at_most_a_tenth_more_calls(garbled, size, gap_ms):
    assert calls_per_request(CompositePolicy(), garbled=garbled, size=size, gap_ms=gap_ms) <= 1.1


def test_an_occasional_fallback_does_not_stop_merging():
    assert calls_per_request(CompositePolicy(), garbled=0.05, size=8, gap_ms=100) < 0.2


def test_it_tries_again_with_back_off_and_recovers():
    policy = CompositePolicy()
    answer(policy, 16, size=8, fell_back=True)
    answer(policy, 100)
    assert policy.decide("k", SHORT, 4_999) is MergeDecision.LOSING
    assert policy.decide("k", SHORT, 5_000) is MergeDecision.MERGE
    answer(policy, 8, 5_000, size=8, fell_back=True)
    answer(policy, 100, 5_000)
    assert policy.decide("k", SHORT, 14_999) is MergeDecision.LOSING
    assert calls_per_request(policy, garbled=0, size=8, gap_ms=10, start_ms=15_000) == 1 / 8


def test_the_least_recently_answered_prompt_is_forgotten():
    policy = CompositePolicy()
    answer(policy, 16, size=8, fell_back=True)
    for number in range(MAX_PROMPTS):
        assert policy.decide("k", SHORT, 0) is MergeDecision.LOSING
        answer(policy, 1, key=str(number))
    assert policy.decide("k", SHORT, 0) is MergeDecision.MERGE


def test_the_key_names_the_prompt_and_not_the_item():
    key = prompt_key(CHAT.batch_input("a", temperature=0, top_p=1))
    assert key == prompt_key(CHAT.batch_input("b" * 9000, top_p=1, temperature=0))
    assert key != prompt_key(CHAT.batch_input("a", temperature=1, top_p=1))


def decide_for(policy, texts):
    return [policy.decide("k", CHAT.batch_input(text, max_tokens=4), 0) for text in texts]


def test_short_items_under_a_short_prompt_cannot_save():
    assert set(decide_for(CompositePolicy(), ["a", "b"])) == {MergeDecision.NO_SAVING}


@pytest.mark.parametrize("template", [RULES + " {}", "{} " + RULES])
def test_long_items_stop_waiting_for_each_other_until_a_template_shows(template):
    policy = CompositePolicy()
    unlike = decide_for(policy, [f"{n} " * 200 for n in range(20)])
    assert (unlike[0], unlike[-1]) == (MergeDecision.MERGE, MergeDecision.NO_SAVING)
    assert set(decide_for(policy, map(template.format, range(40)))[1:]) == {MergeDecision.MERGE}


def test_one_broken_stream_pauses_its_prompt():
    policy = CompositePolicy()
    policy.observe_break("k", 0)
    assert policy.decide("k", SHORT, 1) is MergeDecision.LOSING
    assert (
        policy.decide("other", SHORT, 1) is policy.decide("k", SHORT, 60_000) is MergeDecision.MERGE
    )
