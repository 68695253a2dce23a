"""The audits' drift test against simulated models whose noise and drift are known."""

import random
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from statistics import median

from gateway.batching.drift import AuditResult, DriftTest
from loadtest.bench.row import Result, RunLength
from loadtest.command import Figure
from loadtest.rig import Rig

# Tune the test only on other seeds.
SEED = 1000
HONEST_AUDITS = 2000


def audits_of(rng: random.Random, noise: float, drift: float) -> Iterator[AuditResult]:
    """A model with two labels, which is the kind whose noise looks most like drift.

    It gives the wrong label with probability `noise`, and merging then flips it with `drift`.
    """
    while True:
        merged = (rng.random() < noise) != (rng.random() < drift)
        if (lone := rng.random() < noise) == merged:
            yield AuditResult.AGREED
        else:
            yield AuditResult.DIFFERED if (rng.random() < noise) == lone else AuditResult.NOISY


def audits_until_stop(results: Iterable[AuditResult]) -> float:
    test = DriftTest()
    for count, result in enumerate(results, 1):
        test.add(result)
        if test.found_drift:
            return count
    return float("inf")


def _drifting(rng: random.Random, runs: int, noise: float, honest_first: int = 0) -> list[float]:
    def run() -> float:
        before = islice(audits_of(rng, noise, 0), honest_first)
        after = islice(audits_of(rng, noise, 0.2), 5000)
        return audits_until_stop(chain(before, after)) - honest_first

    return [run() for _ in range(runs)]


def _within_100(name: str, stops: list[float], target: float | None = None) -> Figure:
    share = sum(each <= 100 for each in stops) / len(stops)
    value = f"{share:.1%} of {len(stops)} runs, median {median(stops):.0f} audits"
    if target is None:
        return Figure(name, value)
    return Figure(name, value, f"at least {target:.0%}", share >= target)


def _false_stops(rng: random.Random, runs: int, noise: float) -> Figure:
    results = (islice(audits_of(rng, noise, 0), HONEST_AUDITS) for _ in range(runs))
    share = sum(audits_until_stop(each) <= HONEST_AUDITS for each in results) / runs
    name = f"honest, {noise:.0%} noise: stopped in {HONEST_AUDITS} audits"
    return Figure(name, f"{share:.2%} of {runs} runs", "under 1%", share < 0.01)


async def audits(_: Rig, length: RunLength) -> Result:
    """Audits of simulated models: how soon a 20% drift is stopped, and how often an honest model"""
    rng, runs = random.Random(SEED), 1000 if length.quick else 2000
    return Result(
        [
            _within_100("20% drift: stopped within 100 audits", _drifting(rng, runs, 0), 0.99),
            _within_100("the same after 500 good audits", _drifting(rng, runs, 0, 500), 0.99),
            *(
                _within_100(f"the same with {noise:.0%} noise", _drifting(rng, runs, noise))
                for noise in (0.01, 0.05, 0.15)
            ),
            *(_false_stops(rng, runs, noise) for noise in (0.05, 0.15, 0.5)),
        ]
    )
