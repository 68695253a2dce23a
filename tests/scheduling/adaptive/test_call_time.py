"""The model of a call's time, against simulated upstreams whose costs are known."""

import math
import random

import pytest

from gateway.scheduling.adaptive.call_time import CallTime

BUDGET_MS = 250


def cut_lists(model, fixed_ms, token_ms, rng, calls=30):
    """The times that the pieces would take without noise."""
    times_ms = []
    for _ in range(calls):
        tokens = int(model.piece_tokens(BUDGET_MS, 10))
        times_ms.append(fixed_ms + token_ms * tokens)
        model.observe(tokens, times_ms[-1] * rng.uniform(0.9, 1.1))
    return times_ms


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("fixed_ms", "token_ms"), [(2, 0.4), (10, 0.01), (80, 0.05), (5, 1.5)])
def test_pieces_settle_at_the_budget_and_never_far_exceed_it(seed, fixed_ms, token_ms):
    times_ms = cut_lists(CallTime(), fixed_ms, token_ms, random.Random(seed))
    assert all(0.75 * BUDGET_MS < took_ms < 1.25 * BUDGET_MS for took_ms in times_ms[15:])
    assert max(times_ms) < 2.5 * BUDGET_MS


@pytest.mark.parametrize("seed", range(10))
def test_pieces_are_not_mostly_fixed_cost(seed):
    times_ms = cut_lists(CallTime(), 1000, 0.1, random.Random(seed))
    assert all(1600 < took_ms < 2800 for took_ms in times_ms[15:])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("factor", [0.25, 4])
def test_it_follows_an_upstream_that_changes_speed(seed, factor):
    model, rng = CallTime(), random.Random(seed)
    cut_lists(model, 10, 0.1, rng)
    times_ms = cut_lists(model, 10 * factor, 0.1 * factor, rng)
    assert all(0.6 * BUDGET_MS < took_ms < 1.4 * BUDGET_MS for took_ms in times_ms[15:])


def test_one_stalled_call_does_not_shrink_pieces_for_long():
    model, rng = CallTime(), random.Random(0)
    cut_lists(model, 10, 0.1, rng)
    model.observe(2400, 60_000)
    assert min(cut_lists(model, 10, 0.1, rng)) > 0.4 * BUDGET_MS


def test_a_guess_does_not_shrink_batches():
    model = CallTime()
    assert model.batch_tokens(BUDGET_MS) == math.inf
    for tokens, took_ms in [(10, 100), (10, 104), (40, 112), (12, 99)]:
        model.observe(tokens, took_ms)
        assert model.batch_tokens(BUDGET_MS) == math.inf
    model.observe(1000, 400)
    assert 400 < model.batch_tokens(BUDGET_MS) < 600
