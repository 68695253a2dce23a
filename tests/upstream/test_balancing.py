"""The choice of an endpoint, in injected time."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.upstream.balancing import (
    Demand,
    EndpointState,
    choose,
    combined_ms,
    free_at_ms,
    owner,
    take,
)

ANY = Demand("tenant", "scope")
WEIGHTS = st.lists(st.integers(1, 5), min_size=2, max_size=6)


def pool(weights, **limits):
    return [EndpointState(b"%d" % n, weight, **limits) for n, weight in enumerate(weights)]


def start(endpoints, demand=ANY, now_ms=0, slack_ms=0):
    if chosen := choose(endpoints, demand, now_ms, slack_ms):
        take(endpoints, chosen, demand, now_ms)
    return chosen


def eject(endpoint):
    for _ in range(3):
        endpoint.health.failed(0, 0)


@given(WEIGHTS, st.booleans())
def test_calls_are_spread_by_weight_whether_they_overlap_or_not(weights, overlap):
    endpoints, calls = pool(weights), Counter()
    for _ in range(20 * sum(weights)):
        calls[chosen := start(endpoints)] += 1
        chosen.in_flight -= not overlap
    assert [calls[each] for each in endpoints] == pytest.approx([20 * w for w in weights], abs=1)


@given(st.integers(2, 6), st.integers(0, 1000))
def test_a_conversation_stays_up_to_the_load_bound_and_no_further(size, seed):
    endpoints, rng, running = pool([1] * size), random.Random(seed), []
    for _ in range(100):
        key = rng.choice([b"hot", b"hot", rng.randbytes(4)])
        own, bound = owner(endpoints, key), math.ceil(1.25 * (len(running) + 1) / size)
        may_stay, fewest = own.in_flight + 1 <= bound, min(e.in_flight for e in endpoints)
        running.append(start(endpoints, ANY._replace(affinity=key)))
        assert running[-1] is own if may_stay else running[-1].in_flight == fewest + 1
        if rng.random() < 0.4:
            running.pop(rng.randrange(len(running))).in_flight -= 1


@given(WEIGHTS)
def test_keys_follow_the_weights_and_only_those_of_a_lost_endpoint_move(weights):
    endpoints, keys = pool(weights), [b"%d" % n for n in range(300)]
    owners = [owner(endpoints, key) for key in keys]
    for each in endpoints:
        assert owners.count(each) / 300 == pytest.approx(each.weight / sum(weights), abs=0.1)
    rest = endpoints[:0:-1]
    assert all(owner(rest, k) is was for k, was in zip(keys, owners, strict=True) if was in rest)


@given(st.lists(st.sampled_from(["up", "ejected", "paused", "failed"]), min_size=2, max_size=5))
def test_a_call_goes_to_the_best_kind_of_endpoint_that_there_is(states):
    endpoints = pool([1] * len(states))
    by_endpoint = dict(zip(endpoints, states, strict=True))
    for endpoint, state in by_endpoint.items():
        if state == "ejected":
            eject(endpoint)
        endpoint.learn("scope" if state == "paused" else "another", paused_until_ms=100)
    failed = tuple(each for each, state in by_endpoint.items() if state == "failed")
    best = min(states, key=["up", "failed", "paused", "ejected"].index)
    for _ in range(10):
        assert by_endpoint[start(endpoints, ANY._replace(failed=failed), 1)] == best


def test_a_call_waits_for_a_slot_rather_than_go_to_an_ejected_endpoint():
    healthy, ejected = endpoints = pool([1, 1], max_in_flight=1)
    eject(ejected)
    assert [start(endpoints), start(endpoints)] == [healthy, None]
    assert start(endpoints, ANY._replace(runs_model=False)) is healthy


def test_an_endpoint_on_trial_takes_one_call_and_none_that_it_missed():
    healthy, back = endpoints = pool([1, 1])
    eject(back)
    for _ in range(50):
        start(endpoints).in_flight -= 1
    assert Counter(start(endpoints, now_ms=6000) for _ in range(5)) == {back: 1, healthy: 4}
    back.health.succeeded(6000, 6001)
    healthy.in_flight = back.in_flight = 0
    turns = Counter()
    for _ in range(10):
        turns[chosen := start(endpoints, now_ms=7000)] += 1
        chosen.in_flight -= 1
    assert 4 <= turns[back] <= 6


@given(st.lists(st.integers(10, 1000), min_size=2, max_size=5))
def test_calls_at_the_sum_of_the_rates_keep_to_each_and_do_not_fall_behind(rpms):
    endpoints, calls = pool(rpms), Counter()
    for endpoint, rpm in zip(endpoints, rpms, strict=True):
        endpoint.call_ms = 60_000 / rpm
    slack_ms, now_ms = combined_ms([each.call_ms for each in endpoints]), 0
    for number in range(300):
        due_ms = number * slack_ms / 0.97
        now_ms = max(now_ms, due_ms, min(free_at_ms(e, ANY, slack_ms) for e in endpoints))
        calls[chosen := start(endpoints, ANY, now_ms, slack_ms)] += 1
        chosen.in_flight -= 1
        assert now_ms - due_ms <= 2 * slack_ms
    assert all(calls[each] <= now_ms / each.call_ms + 2 for each in endpoints)


def test_an_endpoint_in_token_debt_is_passed_over_until_its_estimate_is_settled():
    indebted, other = endpoints = pool([1, 1], token_ms=1)
    indebted.spend_tokens(30_000, 0)
    assert {start(endpoints) for _ in range(3)} == {other}
    assert start(endpoints, ANY._replace(is_high=True)) is indebted
    indebted.spend_tokens(100, 10, estimate=30_000)
    assert start(endpoints, now_ms=10) is indebted
