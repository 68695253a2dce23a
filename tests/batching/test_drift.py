import random
from itertools import chain, cycle, islice, repeat

import pytest

from gateway.batching.drift import AuditResult
from loadtest.bench.audits import audits_of, audits_until_stop

AGREED, DIFFERED, NOISY = AuditResult


def test_nine_differences_with_no_noise_are_drift():
    assert audits_until_stop(repeat(DIFFERED, 100)) == 9


def test_a_long_good_record_does_not_delay_the_finding():
    assert audits_until_stop(chain(repeat(AGREED, 5000), repeat(DIFFERED, 100))) == 5009


def test_differences_within_the_margin_are_not_drift():
    assert audits_until_stop(islice(cycle([DIFFERED, *[AGREED] * 49]), 20_000)) > 20_000


@pytest.mark.parametrize(("noise", "within"), [(0, 120), (0.15, 2000)])
def test_drift_is_found_with_noise_or_without(noise, within):
    rng = random.Random(1)
    for _ in range(20):
        assert audits_until_stop(islice(audits_of(rng, noise, 0.2), within)) <= within


def test_a_coin_is_seldom_blamed():
    rng = random.Random(1)
    stops = [audits_until_stop(islice(audits_of(rng, 0.5, 0), 200)) for _ in range(300)]
    assert sum(each <= 200 for each in stops) <= 3
