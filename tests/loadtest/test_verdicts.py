"""A broken promise is reported as one."""

import json
import math
from collections import Counter

import pytest

from loadtest import chaos, fairness, isolation, rolling
from loadtest.bench import report
from loadtest.bench.overhead import BASELINE_LIMIT, Cost, compare_costs
from loadtest.bench.row import Result, at_most
from loadtest.command import show
from loadtest.load import Outcome, Sample, Tally

SERVED = Sample(0.0, 0.01, Outcome.OK, 200)


def test_failing_fast_does_not_improve_a_percentile():
    tally = Tally([SERVED] * 98 + [Sample(0.0, 0.0, Outcome.ERROR, 429)] * 2)
    assert tally.percentile_ms(98) == 10
    assert tally.percentile_ms(99) == math.inf
    assert not at_most("p99", math.inf / math.inf, 1.25, "").met


@pytest.mark.parametrize(
    ("sample", "met_fault", "expected"),
    [
        (Sample(9.5, 1.0, Outcome.BROKEN), False, "own replica"),
        (Sample(5.0, 1.0, Outcome.BROKEN), True, "other"),
        (Sample(5.0, 1.0, Outcome.BROKEN, 200), True, "broken stream"),
        (Sample(5.0, 1.0, Outcome.BROKEN, 200), False, "other"),
        (Sample(5.0, 1.0, Outcome.ERROR, 502), True, "upstream"),
        (Sample(5.0, 1.0, Outcome.ERROR, 502), False, "other"),
        (Sample(5.0, 1.0, Outcome.ERROR, 400), True, "other"),
        (Sample(9.5, 45.0, Outcome.HUNG), True, "hung"),
        (Sample(9.5, 1.0, Outcome.WRONG, 200), True, "wrong"),
    ],
)
def test_chaos_excuses_only_a_fault_that_the_request_met(sample, met_fault, expected):
    assert chaos.cause(sample, [(10.0, 20.0)], met_fault) == expected


def test_shares_must_follow_the_weights():
    assert show(fairness.judge_shares("", Counter(light=105, middle=200, heavy=400)))
    assert not show(fairness.judge_shares("", Counter(light=120, middle=200, heavy=400)))
    assert not show(fairness.judge_shares("", Counter()))


def beside_neighbour(latency_s, unsettled=(), endings=None):
    settled = Tally([SERVED._replace(latency_s=latency_s)])
    return isolation.Measurement(Tally(list(unsettled)) + settled, settled, endings or {"200": 9})


@pytest.mark.parametrize(
    ("harmless", "bad", "met"),
    [
        (beside_neighbour(1), beside_neighbour(2, [SERVED._replace(latency_s=9)]), True),
        (beside_neighbour(1), beside_neighbour(2.1), False),
        (beside_neighbour(1), beside_neighbour(1, [Sample(0, 0, Outcome.ERROR, 504)]), False),
        (beside_neighbour(1, endings={"200": 9, "429": 1}), beside_neighbour(1), False),
        (beside_neighbour(1, endings={"200": 1, "unanswered": 9}), beside_neighbour(1), False),
    ],
)
def test_a_neighbour_may_slow_others_only_until_settled_and_never_fail_them(harmless, bad, met):
    assert show(isolation.judge("", harmless, bad)) is met


def test_only_picks_scenarios_backends_and_kinds():
    assert fairness.select(["shares"]) == (["shares"], [], [])
    assert fairness.select(["dense"]) == ([], ["local", "redis"], ["dense"])
    assert fairness.select(["redis"]) == ([], ["redis"], list(isolation.KINDS))


def test_one_lost_request_or_unclean_exit_fails_a_rolling_restart():
    lost = Sample(0.0, 0.0, Outcome.BROKEN)
    assert show(rolling.judge(Tally([SERVED]), [(0, 0.1)]))
    assert not show(rolling.judge(Tally([SERVED, lost]), [(0, 0.1)]))
    assert not show(rolling.judge(Tally([SERVED]), [(0, 0.1), (None, 30.0)]))


@pytest.mark.parametrize(
    ("ours_us", "theirs_us", "met"),
    [
        pytest.param((105, 300, 100), (100, 100, 100), True, id="one noisy round"),
        pytest.param((115, 50, 120), (100, 100, 100), False, id="one lucky round"),
        pytest.param((100, 200, 400), (100, 200, 400), True, id="a machine that slows down"),
    ],
)
def test_cpu_is_judged_by_the_median_of_the_rounds_ratios(ours_us, theirs_us, met):
    ours, theirs = ([Cost([us], 1000) for us in side] for side in (ours_us, theirs_us))
    figure, _, _ = compare_costs("case", ours, theirs, BASELINE_LIMIT, "times")
    assert figure.met is met


def test_rows_run_separately_accumulate(tmp_path):
    for name, ratio in (("cpu", 0.5), ("lone", 0.5), ("cpu", 2.0)):
        report.record(tmp_path, name, "Title", Result([at_most(name, ratio, 1, "x")]), quick=False)
    assert list(json.loads((tmp_path / "results.json").read_text())) == ["cpu", "lone"]
    table = (tmp_path / "results.md").read_text()
    assert "| cpu | 2.00 x | at most 1 | MISSED |" in table
    assert "| lone | 0.50 x | at most 1 | met |" in table
