"""The adaptive controller's search for how many calls an upstream works on at once."""

import math
from statistics import median_low

from gateway.scheduling.adaptive.latency import Latency, Point

FIRST_CALLS = 3
# A call is slow if it takes this many times its expected latency.
_SLOW = 1.25
# Round trips between two probes, each of which allows more calls than the limit.
_MIN_PROBE_INTERVAL, _BACKLOG_PROBE_INTERVAL, _MAX_PROBE_INTERVAL = 2, 6, 256
# This many probes that are not slow remove the limit.
_GOOD_PROBES = 3
# One overtaken call may have stalled. Two within this many calls show a parallel upstream.
_PARALLEL_WINDOW, _MAX_PARALLEL_SCORE = 24, 128
# Calls that start this close together may arrive in either order.
_JITTER_MS = 5


class Concurrency:
    """Finds how many calls the upstream takes before further ones only queue there."""

    def __init__(self, latency: Latency) -> None:
        self._latency = latency
        self.calls = FIRST_CALLS
        # More than `calls` were seen to queue. Until then, `calls` is twice what was seen not to.
        self.limited = False
        self._round: list[Point] = []
        self._changed_ms = self._answered_ms = -math.inf
        # The slow calls that the last decrease of `calls` should have made faster.
        self._suspect: Point | None = None
        self._probe_interval = float(_MIN_PROBE_INTERVAL)
        self._since_probe = self._good_probes = 0
        # The latency of the calls that led to the limit.
        self._queued_ms = 0.0
        # The latest start of any call that has ended.
        self._latest_began_ms = -math.inf
        # While this is above _PARALLEL_WINDOW, slow calls are not taken as a sign of queueing.
        self._parallel_score = 0
        # On a parallel upstream, the recent peak of calls in flight that added no latency.
        self.unqueued_calls = 0.0

    @property
    def allowed(self) -> int:
        """After each probe interval, twice the limit is allowed for one round trip."""
        return 2 * self.calls if self._since_probe < 0 else self.calls

    def observe(self, point: Point, now_ms: float, *, backlog: bool) -> None:
        gap_ms, self._answered_ms = now_ms - self._answered_ms, now_ms
        began_ms, self._parallel_score = now_ms - point.ms, max(0, self._parallel_score - 1)
        overtaken = self._latest_began_ms > began_ms + _JITTER_MS
        self._latest_began_ms = max(self._latest_began_ms, began_ms)
        if overtaken:
            # A later call ended first, so they are not processed one at a time.
            self._parallel_score = min(
                2 * self._parallel_score + _PARALLEL_WINDOW, _MAX_PARALLEL_SCORE
            )
        unqueued = (
            self._parallel_score > _PARALLEL_WINDOW and point.ms < _SLOW * self._latency.min_ms
        )
        self.unqueued_calls = max(0.98 * self.unqueued_calls, point.calls * unqueued)
        # Holding calls back has made them slower than the queue ever did.
        backfired = point.calls <= self.calls and point.ms > 2 * self._queued_ms
        if self.limited and (self._parallel_score > _PARALLEL_WINDOW or backfired):
            self._change(max(2 * self.calls, FIRST_CALLS), now_ms, limited=False)
        if began_ms < self._changed_ms:
            return
        if self.limited:
            self._since_probe += 1
            # Behind a backlog a probe costs nothing: the requests would wait either way.
            interval = (
                min(self._probe_interval, _BACKLOG_PROBE_INTERVAL)
                if backlog
                else self._probe_interval
            )
            if self._since_probe >= interval * self.calls:
                self._since_probe = -self.calls
        if self.limited and point.calls > self.calls:
            self._assess_probe(point, gap_ms, now_ms)
        elif point.calls == 1:
            if self._suspect:
                self._assess_suspect(self._suspect, point, now_ms)
        else:
            self._round.append(point)
            if len(self._round) >= 2 + self._latency.samples:
                self._assess_round(now_ms)

    def _assess_probe(self, point: Point, gap_ms: float, now_ms: float) -> None:
        latency, baseline = self._latency, self._latency.baseline
        close = self.calls == 1 and gap_ms < latency.min_ms / 2
        if close and point.items < baseline.items / 2 and point.ms < _SLOW * baseline.ms:
            # It cannot have waited for the other call, so this is what small calls take by now.
            latency.min_ms = min(point.ms, baseline.ms)
        if latency.slowdown(point) > _SLOW + latency.noise / 2:
            self._good_probes = max(0, self._good_probes - 2)
            self._probe_interval = min(
                self._probe_interval * 4 ** (1 / self.calls), _MAX_PROBE_INTERVAL
            )
            return
        self._good_probes, self._since_probe = self._good_probes + 1, -self.calls
        if self._good_probes >= _GOOD_PROBES:
            self._change(point.calls + 1, now_ms, limited=False)

    def _assess_suspect(self, suspect: Point, alone: Point, now_ms: float) -> None:
        """A call that went alone shows whether the suspect was slow or only large."""
        latency, self._suspect = self._latency, None
        if latency.slowdown(alone) > _SLOW:
            latency.baseline = alone
        if latency.slowdown(suspect) < math.sqrt(suspect.calls):
            self._change(2 * suspect.calls, now_ms, limited=False)

    def _assess_round(self, now_ms: float) -> None:
        latency, points, suspect = self._latency, self._round, self._suspect
        self._round, self._suspect = [], None
        points.sort(key=latency.slowdown)
        typical = points[len(points) // 2]._replace(calls=median_low(p.calls for p in points))
        slowdown, baseline = latency.slowdown(typical), latency.baseline
        # A queue slows even the quicker calls, or else most calls by a lot. Noise does neither.
        quicker = latency.slowdown(points[len(points) // 4])
        if self._parallel_score > _PARALLEL_WINDOW or (
            quicker <= _SLOW + latency.noise and slowdown < 2
        ):
            if typical.calls <= baseline.calls or slowdown < 1 + 2 * latency.noise:
                latency.update_baseline(typical, 0.3)
            if not self.limited:
                self.calls = max(self.calls, 2 * typical.calls)
                self._probe_interval = max(0.9 * self._probe_interval, _MIN_PROBE_INTERVAL)
        elif (
            suspect
            and suspect.calls >= 1.5 * typical.calls
            and 0.9 * latency.slowdown(suspect) < slowdown < 0.7 * typical.calls
        ):
            # Fewer calls were no quicker, so there was no queue: calls just take longer now.
            latency.baseline = typical
            self._change(2 * suspect.calls, now_ms, limited=False)
        else:
            # Little's law: busy workers = throughput * the latency of a call that does not queue.
            workers = typical.calls / slowdown
            if workers < 1.5 * baseline.calls:
                # The baseline calls may have queued as well.
                workers = min(workers, baseline.calls / 2)
            self._change(max(1, min(round(workers), typical.calls - 1)), now_ms, limited=True)
            self._suspect = max(suspect or typical, typical)
            self._queued_ms = max(point.ms for point in points)

    def _change(self, calls: int, now_ms: float, *, limited: bool) -> None:
        self.calls, self.limited, self._changed_ms = calls, limited, now_ms
        self._round, self._suspect, self._since_probe, self._good_probes = [], None, 0, 0
