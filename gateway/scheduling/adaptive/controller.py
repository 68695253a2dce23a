"""The adaptive part of the flush rule: from an upstream's replies to a Tuning. No I/O, no clock.

Two searches share the samples: for how many calls the upstream works on at once, and for the
size beyond which an item costs more. Both keep probing. Every replica with a member in a call
gets its sample, so their controllers converge under load. Nothing depends on that: a sample records
how many calls were in flight, whatever this controller last asked for.
"""

from typing import NamedTuple

from gateway.scheduling.adaptive.concurrency import FIRST_CALLS, Concurrency
from gateway.scheduling.adaptive.knee import Knee
from gateway.scheduling.adaptive.latency import BRIEF_MS, Latency, Point, Sample
from gateway.scheduling.model import Tuning

_MIN_STALL_TIMEOUT_MS = 25


class _Estimates(NamedTuple):
    latency: Latency
    concurrency: Concurrency
    knee: Knee


class Controller:
    """One per kind of work on one upstream, in each replica."""

    def __init__(self, max_size: int, max_wait_ms: float) -> None:
        self._max_size, self._max_wait_ms = max_size, max_wait_ms
        self._estimates: _Estimates | None = None
        # The moving average of how often a batch's members arrived in a burst.
        self._burstiness = 0.5
        wait_ms = min(max_wait_ms, BRIEF_MS)
        self.tuning = Tuning(max_size, wait_ms, FIRST_CALLS, stall_timeout_ms=_MIN_STALL_TIMEOUT_MS)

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
            knee.reset()
        if sample.bursty is not None:
            self._burstiness += 0.2 * (sample.bursty - self._burstiness)
        self.tuning = self._tuning(self._estimates, sample.spacing_ms)

    def _tuning(self, estimates: _Estimates, spacing_ms: float) -> Tuning:
        latency, concurrency, knee = estimates
        calls, baseline_ms, min_ms = concurrency.allowed, latency.baseline.ms, latency.min_ms
        wait_ms = min(self._max_wait_ms, max(min_ms, BRIEF_MS))
        gap_ms = max(wait_ms, spacing_ms)
        # Little's law: the calls in flight if one leaves after every gap.
        steady_calls = baseline_ms / gap_ms if gap_ms else calls
        stall_timeout_ms = max(1.5 * gap_ms, _MIN_STALL_TIMEOUT_MS)
        if concurrency.limited:
            stall_timeout_ms += 2 * max(baseline_ms, latency.recent_ms)
        max_partial_calls = int(max(1.25 * steady_calls, 2 * concurrency.unqueued_calls))
        return_wait_ms = min_ms / 10
        if self._burstiness > 0.55:
            # The wait ends as soon as they are all back, so a generous one costs little.
            return_wait_ms = max(min_ms / 2, baseline_ms / 4)
        elif self._burstiness < 0.25 and spacing_ms > wait_ms:
            # Waiting for a reply would waste a call that the rate limit allows, and gather nobody.
            max_partial_calls += 1
        return Tuning(
            knee.size,
            wait_ms,
            max_partial_calls=max(1, min(calls, max_partial_calls)),
            max_calls=calls if concurrency.limited else 0,
            return_wait_ms=min(wait_ms, 0.5 + return_wait_ms),
            stall_timeout_ms=stall_timeout_ms,
            min_busy_calls=int(min(steady_calls, concurrency.calls) / 2),
        )
