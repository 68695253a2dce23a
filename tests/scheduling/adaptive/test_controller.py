"""The controller with the real queue, against simulated upstreams in simulated time."""

import pytest

from tests.scheduling.adaptive.simulation import Gateway, Simulation, Upstream

SERIAL = Upstream(20, 0.25, workers=1)
HOSTED = Upstream(100, 0.1)
KNEE = Upstream(20, 0.25, workers=1, knee=32)
FIXED = [Gateway(False, wait_ms, slots=slots) for wait_ms in (1, 5, 20) for slots in (0, 1)]
FLEETS = pytest.mark.parametrize("replicas", [1, 3])


@FLEETS
@pytest.mark.parametrize("phases", [[(5, 20)], [(200, 4)], [(600, 3)], [(20, 2), (600, 2)]])
def test_it_matches_the_best_fixed_setting_on_a_serial_upstream(phases, replicas):
    def p99_ms(gateway):
        return Simulation(SERIAL, gateway).poisson(*phases).run().between(1).p99_ms

    assert p99_ms(Gateway(replicas=replicas)) <= 1.25 * min(map(p99_ms, FIXED))


def test_a_lone_caller_never_waits():
    quiet = Upstream(100, noise=0)
    assert Simulation(quiet).callers(1, 5).run().percentile_ms(100) < 103


@FLEETS
def test_an_unlimited_upstream_costs_no_more_than_the_wait(replicas):
    outcome = Simulation(HOSTED, Gateway(replicas=replicas)).poisson((300, 4)).run()
    assert outcome.between(1).p99_ms < 107 + 1.5 * 20
    assert outcome.mean_batch > 5


def test_noise_is_not_taken_for_a_queue():
    jittery = Upstream(100, 0.1, noise=0.3, tail=0.02)
    assert Simulation(jittery).poisson((200, 12)).run().percentile_ms(50) < 125


@FLEETS
def test_large_calls_are_not_taken_for_a_queue(replicas):
    def served(gateway):
        bulky = Upstream(100, 2, noise=0.15)
        return len(Simulation(bulky, gateway).callers(1000, 8).run().between(3).answers)

    assert served(Gateway(replicas=replicas)) > 0.9 * served(Gateway(adaptive=False))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("upstream", "rate_per_s", "lengths"),
    [
        (Upstream(100, 0.05), 50, [20] * 9 + [8000]),
        (Upstream(50, 1), 30, [1, 1, 500]),
        (Upstream(50, 0.2), 100, [1, 1, 500]),
        (Upstream(100, 20), 200, [1]),
    ],
)
def test_long_texts_do_not_get_a_parallel_upstream_throttled(upstream, rate_per_s, lengths, seed):
    def run(gateway):
        return Simulation(upstream, gateway, seed, lengths).poisson((rate_per_s, 30)).run()

    adaptive, fixed = run(Gateway()), run(Gateway(adaptive=False))
    assert adaptive.percentile_ms(100) < 8000
    assert adaptive.between(12).p99_ms < 1.5 * fixed.between(12).p99_ms


def test_batches_widen_under_a_spike_and_narrow_after_it():
    outcome = Simulation(SERIAL).poisson((20, 2), (1000, 2), (20, 4)).run()
    before, during, after = outcome.between(0, 2), outcome.between(2, 4), outcome.between(5)
    assert max(before.mean_batch, after.mean_batch) < 2
    assert during.mean_batch > 25
    assert during.p99_ms < 80
    assert after.percentile_ms(50) < 30


@FLEETS
@pytest.mark.parametrize("callers", [100, 256])
def test_batches_stop_growing_at_the_knee(callers, replicas):
    def served(gateway):
        simulation = Simulation(KNEE, gateway).poisson((20, 1)).callers(callers, 13, from_s=1)
        return len(simulation.run().between(10).answers)

    at_the_knee = served(Gateway(False, max_size=32, slots=1))
    assert served(Gateway(replicas=replicas)) > 0.85 * at_the_knee
    assert served(Gateway(False, slots=1)) < 0.5 * at_the_knee


@pytest.mark.parametrize(
    ("first", "then", "p99_ms"),
    [(SERIAL, HOSTED, 135), (HOSTED, SERIAL, 60), (HOSTED, Upstream(400, 0.1), 460)],
)
def test_it_follows_an_upstream_that_changes(first, then, p99_ms):
    outcome = Simulation(first).change(3, then).poisson((150, 14)).run()
    assert outcome.between(10).p99_ms < p99_ms


def test_a_stalled_call_holds_up_nobody_for_long():
    outcome = Simulation(SERIAL).stall(2, 5).poisson((200, 5)).run()
    assert outcome.percentile_ms(100) > 5000
    assert outcome.between(2.1).percentile_ms(100) < 150


@FLEETS
@pytest.mark.parametrize("rpm", [600, 0])
def test_a_request_limit_is_kept_whether_configured_or_reported(rpm, replicas):
    limited = Upstream(100, 0.1, calls_per_s=10)
    gateway = Gateway(rpm=rpm, replicas=replicas)
    settled = Simulation(limited, gateway).poisson((1000, 7)).run().between(4)
    assert settled.refused_share == 0
    assert settled.p99_ms < 3.5 * 110


def test_a_request_limit_is_found_from_bare_429s():
    limited = Upstream(100, 0.1, calls_per_s=10, reports_limit=False)
    settled = Simulation(limited).poisson((100, 120)).run().between(10)
    assert settled.refused_share < 0.01
    assert settled.percentile_ms(95) < 3.5 * 110


def test_quiet_sidecars_fill_their_batches_together():
    limited = Upstream(100, 0.1, calls_per_s=10)
    outcome = Simulation(limited, Gateway(rpm=600, replicas=8)).callers(8, 6).run()
    assert outcome.between(1).mean_batch > 7
