"""Percentiles of waits, held against the exact ones."""

import math
from bisect import bisect
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.telemetry.activity import WAIT_EDGES_MS, Activity, wait_percentile_ms
from gateway.telemetry.series import MAX_VALUES, Label

DAY_MS = 86_400_000


@given(st.lists(st.integers(0, 100) | st.integers(0, DAY_MS), min_size=1), st.integers(1, 100))
def test_a_percentile_is_within_four_percent(waits_ms, percent):
    bins = Counter(bisect(WAIT_EDGES_MS, each) for each in waits_ms)
    exact = sorted(waits_ms)[math.ceil(percent * len(waits_ms) / 100) - 1]
    assert wait_percentile_ms(percent, bins) == pytest.approx(exact, rel=0.04)


def test_a_flood_of_tenants_takes_bounded_space():
    activity = Activity(Label("tenant"))
    for number in range(1000):
        activity[str(number)].requests += 1
    assert (len(activity), len(activity.tenants)) == (MAX_VALUES, MAX_VALUES + 1)
    assert activity.requests == 1000
