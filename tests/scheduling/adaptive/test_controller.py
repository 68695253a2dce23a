"""The controller in the real pipeline, against simulated upstreams in simulated time."""

from dataclasses import replace

import pytest

from loadtest.generated.case import Case, Phase
from loadtest.generated.gateway import through_gateway
from loadtest.generated.generator import generate
from loadtest.generated.upstream import Sharing, Upstream
from loadtest.generated.yardsticks import Fixed, best_fixed, direct, fixed
from tests.scheduling.adaptive.fleet import Fleet

# Requests have 10 tokens unless they say otherwise.
SERIAL = Upstream(20, 0.025, workers=1)
HOSTED = Upstream(100, 0.01)
LIMITED = replace(HOSTED, calls_per_s=10)
TEXT_BOUND = Upstream(50, 0.08)
KNEE = replace(SERIAL, knee=320)
FLEETS = pytest.mark.parametrize("replicas", [1, 3, 30])


def run(*phases, replicas=1, **details):
    case = Case(phases, **details)
    return through_gateway(case) if replicas == 1 else Fleet(case, replicas).run()


def assert_near_direct(case):
    ours, theirs = through_gateway(case).settled(), direct(case).settled()
    for percent in (50, 80, 99):
        assert ours.percentile_ms(percent) <= 1.3 * theirs.percentile_ms(percent) + 40


@FLEETS
@pytest.mark.parametrize("loads", [[(5, 30)], [(200, 6)], [(600, 5)], [(20, 5), (600, 2)]])
def test_it_matches_the_best_fixed_setting_on_a_serial_upstream(loads, replicas):
    phases = [Phase(seconds, SERIAL, rate_per_s) for rate_per_s, seconds in loads]
    settings = [Fixed(wait_ms, 256, slots) for wait_ms in (1, 5, 20) for slots in (0, 1)]
    best_ms = min(fixed(Case(phases), each).between(3).percentile_ms(99) for each in settings)
    assert run(*phases, replicas=replicas).between(3).percentile_ms(99) <= 1.25 * best_ms


def test_a_lone_caller_never_waits():
    assert run(Phase(5, Upstream(100, noise=0), callers=1)).percentile_ms(100) < 102


def test_waiting_for_returning_callers_does_not_lengthen_the_wait():
    outcome = run(Phase(60, replace(HOSTED, noise=0), 10))
    assert outcome.settled().percentile_ms(99.5) < 103 + 20


@FLEETS
def test_an_unlimited_upstream_costs_no_more_than_the_wait(replicas):
    outcome = run(Phase(5, HOSTED, 300), replicas=replicas)
    assert outcome.between(1).percentile_ms(99) < 107 + 1.5 * 20
    assert outcome.mean_batch > 5


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("rate_per_s", [20, 200])
def test_it_holds_nobody_back_while_it_learns_that(rate_per_s, seed):
    outcome = run(Phase(5, Upstream(100, noise=0), rate_per_s), seed=seed)
    assert outcome.between(0.3).percentile_ms(99) < 102 + 1.5 * 20


def test_looping_callers_on_a_single_worker_come_to_share_one_call():
    phase = Phase(6, Upstream(6, 0.15, workers=1), callers=32, think_ms=5)
    assert run(phase).between(2).mean_batch > 22


def test_looping_callers_are_divided_among_the_workers():
    def served(workers):
        return len(run(Phase(10, Upstream(10, 1, workers), callers=32)).between(3).answers)

    assert served(4) > 3.3 * served(1)


@pytest.mark.parametrize("seed", range(6))
def test_noise_is_not_taken_for_a_cost_per_token(seed):
    phase = Phase(25, Upstream(300, 0.002, noise=0.3), 150, lengths=[300])
    assert Fleet(Case([phase], seed=seed), 1).run().between(10).mean_batch > 3.5


def test_noise_is_not_taken_for_a_queue():
    assert run(Phase(12, replace(HOSTED, noise=0.3), 200)).percentile_ms(50) < 125


@pytest.mark.parametrize(
    "phases",
    [
        [Phase(4, TEXT_BOUND, 40), Phase(20, TEXT_BOUND, 40, lengths=[4000])],
        [Phase(4, TEXT_BOUND, 150), Phase(6, TEXT_BOUND, 150, lengths=[600])],
        [Phase(10, TEXT_BOUND, 100, lengths=[10] * 9 + [4000])],
        [Phase(4, Upstream(200, noise=0.05), 50), Phase(12, Upstream(2000, noise=0.05), 50)],
        [Phase(8, Upstream(100, 2), 200)],
        [Phase(10, Upstream(5, 0.2, workers=4), 35, lengths=[200, 300])],
        [Phase(10, Upstream(5, 0.2, 4, Sharing.PROCESSOR), 35, lengths=[200, 300])],
        [Phase(15, Upstream(5, 0.2, 4, Sharing.RANDOM), 30, lengths=[200, 300])],
        [Phase(15, Upstream(5, 0.1, workers=1, pads=True), 25, lengths=[10] * 9 + [1000])],
    ],
)
def test_where_merging_does_not_pay_it_is_close_to_direct(phases):
    assert_near_direct(Case(phases))


@pytest.mark.parametrize("seed", range(3))
def test_a_busy_random_balancer_is_given_enough_calls_to_keep_its_workers_busy(seed):
    case = Case([Phase(15, Upstream(10, 0.15, 8, Sharing.RANDOM), 140, lengths=[200])], seed=seed)
    ours, theirs = through_gateway(case).settled(), direct(case).settled()
    assert ours.percentile_ms(90) <= 1.3 * theirs.percentile_ms(90) + 40


def test_bursts_that_always_merge_are_compared_with_a_lone_call():
    assert_near_direct(Case([Phase(20, Upstream(2, 1), 100, burst=32)], seed=1))


@pytest.mark.parametrize("quiet_s", [0, 10])
@pytest.mark.parametrize("count", [200, 1000])
@pytest.mark.parametrize(
    ("upstream", "round_trips"), [(Upstream(300, 0.0001), 3.2), (Upstream(50, 0.0001, 1), 12)]
)
def test_a_burst_on_a_cold_or_quiet_route_takes_few_calls(upstream, round_trips, count, quiet_s):
    quiet = [Phase(quiet_s, upstream, callers=1, think_ms=500), Phase(1, upstream)]
    burst = Phase(0.002, upstream, callers=count, think_ms=0.001, lengths=[300])
    outcome = run(*quiet, burst).between(quiet_s + 1)
    assert len(outcome.answers) == count
    assert len(outcome.calls) <= 20
    assert outcome.percentile_ms(100) < round_trips * upstream.fixed_ms


def test_long_calls_do_not_hold_up_short_ones_on_an_upstream_with_room():
    upstream = Upstream(50, 0.05)
    quiet = Phase(5, upstream, callers=1, lengths=[10, 500])
    long = Phase(0.002, upstream, callers=8, think_ms=0.001, lengths=[200_000])
    outcome = run(quiet, Phase(1, upstream), long, Phase(8, upstream, 5))
    assert outcome.between(6.5).percentile_ms(100) < 200


def test_long_and_short_texts_share_calls_on_a_worker_that_does_not_pad():
    phase = Phase(60, Upstream(75, 0.2, workers=1), 20, burst=4, lengths=[15] * 9 + [1500])
    case = Case([phase])
    best_ms = fixed(case, Fixed(0, 256, 1)).settled().percentile_ms(99)
    assert through_gateway(case).settled().percentile_ms(99) < 1.3 * best_ms


def test_it_merges_again_when_text_becomes_cheap():
    costly, cheap = Upstream(10, 9), Upstream(100, 0.01)
    outcome = run(Phase(3, costly, 300), Phase(14, cheap, 300))
    assert outcome.between(2, 3).mean_batch < 1.1
    assert outcome.between(14).mean_batch > 3


def test_batches_widen_under_a_spike_and_narrow_after_it():
    outcome = run(Phase(2, SERIAL, 20), Phase(2, SERIAL, 1000), Phase(4, SERIAL, 20))
    before, during, after = outcome.between(0, 2), outcome.between(2, 4), outcome.between(5)
    assert max(before.mean_batch, after.mean_batch) < 2
    assert during.mean_batch > 25
    assert during.percentile_ms(99) < 80
    assert after.percentile_ms(50) < 30


@pytest.mark.parametrize("callers", [100, 256])
def test_batches_shrink_where_large_calls_cost_more_for_each_item(callers):
    case = Case([Phase(1, KNEE, 20), Phase(8, KNEE, callers=callers)])

    def served(outcome):
        return len(outcome.between(5).answers)

    ours = served(through_gateway(case))
    assert ours > 0.4 * served(fixed(case, Fixed(20, 32, 1)))
    assert ours > 1.5 * served(fixed(case, Fixed(20, 256, 1)))


@pytest.mark.parametrize(
    ("first", "then", "p99_ms"),
    [(SERIAL, HOSTED, 135), (HOSTED, SERIAL, 60), (HOSTED, Upstream(400, 0.01), 460)],
)
def test_it_follows_an_upstream_that_changes(first, then, p99_ms):
    outcome = run(Phase(3, first, 150), Phase(11, then, 150))
    assert outcome.between(10).percentile_ms(99) < p99_ms


def test_a_stalled_call_holds_up_nobody_for_long():
    outcome = run(Phase(5, SERIAL, 200), stalls_ms=[(2000, 5000)])
    assert outcome.percentile_ms(100) > 5000
    assert outcome.between(2.1).percentile_ms(100) < 150


@pytest.mark.parametrize("is_configured", [True, False])
def test_a_request_limit_is_kept_whether_configured_or_reported(is_configured):
    settled = run(Phase(6, LIMITED, 1000), limit_is_configured=is_configured).between(4)
    assert not settled.refused_ms
    assert settled.percentile_ms(99) < 3.5 * 110


def test_a_request_limit_is_found_from_bare_429s():
    silent = replace(LIMITED, reports_limit=False)
    settled = run(Phase(120, silent, 100), limit_is_configured=False).between(10)
    assert len(settled.refused_ms) < 0.01 * len(settled.calls)
    assert settled.percentile_ms(95) < 3.5 * 110


def test_quiet_sidecars_fill_their_batches_together():
    outcome = run(Phase(6, replace(LIMITED, noise=0.06), callers=8), replicas=8)
    assert outcome.between(1).mean_batch > 7


def test_under_a_request_limit_callers_who_are_slow_to_return_still_share_a_call():
    upstream = replace(LIMITED, noise=0.05)
    assert run(Phase(10, upstream, callers=8, think_ms=11)).between(3).mean_batch >= 7


def test_the_restated_fixed_rule_is_the_gateways_own():
    case = Case([Phase(5, replace(SERIAL, workers=2, noise=0), 300)])
    ours = through_gateway(case, ADAPTIVE="false", MAX_WAIT_MS=5, MAX_BATCH_SIZE=4, MAX_IN_FLIGHT=2)
    restated = fixed(case, Fixed(5, 4, 2))
    assert ours.mean_batch == pytest.approx(restated.mean_batch, rel=0.05)
    assert ours.percentile_ms(99) == pytest.approx(restated.percentile_ms(99), rel=0.05)


@pytest.mark.parametrize("seed", range(4))
def test_generated_cases_are_near_the_best_that_hindsight_offers(seed):
    case = generate(seed)
    best_ms = min(direct(case).settled().percentile_ms(99), best_fixed(case)[0])
    assert through_gateway(case).settled().percentile_ms(99) <= 1.3 * best_ms + 40
