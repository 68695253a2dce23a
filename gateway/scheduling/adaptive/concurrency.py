"""The adaptive controller's search for how many calls an upstream works on at once."""

import math
from statistics import median_low

from gateway.scheduling.adaptive.latency import Latency, Point

FIRST_CALLS = 3
# How many times the expected latency is slow.
_SLOW = 1.25
# Round trips between two tries at more calls, and the quick tries that lift the limit.
_LEAST_REST, _BACKLOG_REST, _MOST_REST = 2, 6, 256
_PASSES = 3
# One call that is overtaken may be stuck. Two within this many calls show a parallel upstream.
_TRUST, _MOST_TRUST = 24, 128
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
        # The slow calls that the last cut in `calls` is meant to cure.
        self._suspect: Point | None = None
        self._rest, self._rested, self._passes = float(_LEAST_REST), 0, 0
        # What the calls took that led to the limit.
        self._queued_ms = 0.0
        # The latest start of any call that has ended.
        self._latest_began_ms = -math.inf
        # For this many more calls, slow ones are not taken for a queue.
        self._trust = 0
        # On a parallel upstream, the most calls lately in flight when one was as quick as any.
        self.roomy = 0.0

    @property
    def allowed(self) -> int:
        """After each rest, twice the limit is tried for one round trip."""
        return 2 * self.calls if self._rested < 0 else self.calls

    def observe(self, point: Point, now_ms: float, *, backlog: bool) -> None:
        gap_ms, self._answered_ms = now_ms - self._answered_ms, now_ms
        began_ms, self._trust = now_ms - point.ms, max(0, self._trust - 1)
        overtaken = self._latest_began_ms > began_ms + _JITTER_MS
        self._latest_began_ms = max(self._latest_began_ms, began_ms)
        if overtaken:
            # A later call ended first, so they are not worked on in turn.
            self._trust = min(2 * self._trust + _TRUST, _MOST_TRUST)
        unqueued = self._trust > _TRUST and point.ms < _SLOW * self._latency.least_ms
        self.roomy = max(0.98 * self.roomy, point.calls * unqueued)
        # Holding calls back has made them slower than the queue ever did.
        backfired = point.calls <= self.calls and point.ms > 2 * self._queued_ms
        if self.limited and (self._trust > _TRUST or backfired):
            self._change(max(2 * self.calls, FIRST_CALLS), now_ms, limited=False)
        if began_ms < self._changed_ms:
            return
        if self.limited:
            self._rested += 1
            # Behind a backlog a try costs nothing: the requests would wait either way.
            rest = min(self._rest, _BACKLOG_REST) if backlog else self._rest
            if self._rested >= rest * self.calls:
                self._rested = -self.calls
        if self.limited and point.calls > self.calls:
            self._judge_try(point, gap_ms, now_ms)
        elif point.calls == 1:
            if self._suspect:
                self._judge_again(self._suspect, point, now_ms)
        else:
            self._round.append(point)
            if len(self._round) >= 2 + self._latency.samples:
                self._judge_round(now_ms)

    def _judge_try(self, point: Point, gap_ms: float, now_ms: float) -> None:
        latency, calm = self._latency, self._latency.calm
        close = self.calls == 1 and gap_ms < latency.least_ms / 2
        if close and point.items < calm.items / 2 and point.ms < _SLOW * calm.ms:
            # It cannot have waited for the other call, so this is what small calls take by now.
            latency.least_ms = min(point.ms, calm.ms)
        if latency.slowdown(point) > _SLOW + latency.noise / 2:
            self._passes = max(0, self._passes - 2)
            self._rest = min(self._rest * 4 ** (1 / self.calls), _MOST_REST)
            return
        self._passes, self._rested = self._passes + 1, -self.calls
        if self._passes >= _PASSES:
            self._change(point.calls + 1, now_ms, limited=False)

    def _judge_again(self, suspect: Point, alone: Point, now_ms: float) -> None:
        """A call that went alone shows whether the suspect was slow or only large."""
        latency, self._suspect = self._latency, None
        if latency.slowdown(alone) > _SLOW:
            latency.calm = alone
        if latency.slowdown(suspect) < math.sqrt(suspect.calls):
            self._change(2 * suspect.calls, now_ms, limited=False)

    def _judge_round(self, now_ms: float) -> None:
        latency, points, suspect = self._latency, self._round, self._suspect
        self._round, self._suspect = [], None
        points.sort(key=latency.slowdown)
        typical = points[len(points) // 2]._replace(calls=median_low(p.calls for p in points))
        slowdown, calm = latency.slowdown(typical), latency.calm
        # A queue slows even the quicker calls, or else most calls by a lot. Chance does neither.
        quicker = latency.slowdown(points[len(points) // 4])
        if self._trust > _TRUST or (quicker <= _SLOW + latency.noise and slowdown < 2):
            if typical.calls <= calm.calls or slowdown < 1 + 2 * latency.noise:
                latency.settle(typical, 0.3)
            if not self.limited:
                self.calls = max(self.calls, 2 * typical.calls)
                self._rest = max(0.9 * self._rest, _LEAST_REST)
        elif (
            suspect
            and suspect.calls >= 1.5 * typical.calls
            and 0.9 * latency.slowdown(suspect) < slowdown < 0.7 * typical.calls
        ):
            # Fewer calls were no quicker, so there was no queue: calls just take longer now.
            latency.calm = typical
            self._change(2 * suspect.calls, now_ms, limited=False)
        else:
            # Little's law.
            workers = typical.calls / slowdown
            if workers < 1.5 * calm.calls:
                # The calm calls may have queued as well.
                workers = min(workers, calm.calls / 2)
            self._change(max(1, min(round(workers), typical.calls - 1)), now_ms, limited=True)
            self._suspect = max(suspect or typical, typical)
            self._queued_ms = max(point.ms for point in points)

    def _change(self, calls: int, now_ms: float, *, limited: bool) -> None:
        self.calls, self.limited, self._changed_ms = calls, limited, now_ms
        self._round, self._suspect, self._rested, self._passes = [], None, 0, 0
