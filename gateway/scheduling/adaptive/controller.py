"""The adaptive part of the flush rule: from an upstream's replies to a Tuning. No I/O, no clock.

Two searches share the samples: for how many calls the upstream works on at once, and for the
size beyond which an item costs more. Neither answer is final. Every replica with a member in a call
gets its sample, so their controllers agree under load. They need not: a sample is judged by what
it says was in flight, never by what this controller last asked for.
"""

from typing import NamedTuple

from gateway.scheduling.adaptive.concurrency import FIRST_CALLS, Concurrency
from gateway.scheduling.adaptive.knee import Knee
from gateway.scheduling.adaptive.latency import BRIEF_MS, Latency, Point, Sample
from gateway.scheduling.model import Tuning

_LEAST_PATIENCE_MS = 25


class _Estimates(NamedTuple):
    latency: Latency
    concurrency: Concurrency
    knee: Knee


class Controller:
    """One per kind of work on one upstream, in each replica."""

    def __init__(self, max_size: int, max_wait_ms: float) -> None:
        self._max_size, self._max_wait_ms = max_size, max_wait_ms
        self._estimates: _Estimates | None = None
        # How often a batch's members came in a bunch.
        self._bunched = 0.5
        wait_ms = min(max_wait_ms, BRIEF_MS)
        self.tuning = Tuning(max_size, wait_ms, FIRST_CALLS, patience_ms=_LEAST_PATIENCE_MS)

    def observe(self, sample: Sample, now_ms: float) -> None:
        point = Point(sample.calls, sample.items, sample.took_ms)
        if self._estimates is None:
            first = Latency(point)
            self._estimates = _Estimates(first, Concurrency(first), Knee(self._max_size, first))
        latency, concurrency, knee = self._estimates
        latency.observe(point)
        knee.tick()
        if point.calls <= (concurrency.calls if concurrency.limited else 1):
            knee.observe(sample)
        was_limited = concurrency.limited
        concurrency.observe(point, now_ms, backlog=sample.backlog)
        if not concurrency.limited and (was_limited or (sample.spacing_ms and sample.backlog)):
            # Small batches would only take more calls.
            knee.lift()
        if sample.bunched is not None:
            self._bunched += 0.2 * (sample.bunched - self._bunched)
        self.tuning = self._tuning(self._estimates, sample.spacing_ms)

    def _tuning(self, estimates: _Estimates, spacing_ms: float) -> Tuning:
        latency, concurrency, knee = estimates
        calls, calm_ms, least_ms = concurrency.allowed, latency.calm.ms, latency.least_ms
        wait_ms = min(self._max_wait_ms, max(least_ms, BRIEF_MS))
        gap_ms = max(wait_ms, spacing_ms)
        # What is in flight when a call leaves after every gap.
        steady_calls = calm_ms / gap_ms if gap_ms else calls
        patience_ms = max(1.5 * gap_ms, _LEAST_PATIENCE_MS)
        if concurrency.limited:
            patience_ms += 2 * max(calm_ms, latency.recent_ms)
        open_calls = int(max(1.25 * steady_calls, 2 * concurrency.roomy))
        regroup_ms = least_ms / 10
        if self._bunched > 0.55:
            # The wait ends as soon as they are all back, so a generous one costs little.
            regroup_ms = max(least_ms / 2, calm_ms / 4)
        elif self._bunched < 0.25 and spacing_ms > wait_ms:
            # Waiting for a reply would waste a turn, and gather no callers who are in a loop.
            open_calls += 1
        return Tuning(
            knee.size,
            wait_ms,
            open_calls=max(1, min(calls, open_calls)),
            calls=calls if concurrency.limited else 0,
            regroup_ms=min(wait_ms, 0.5 + regroup_ms),
            patience_ms=patience_ms,
            quiet_calls=int(min(steady_calls, concurrency.calls) / 2),
        )
