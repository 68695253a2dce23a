"""The adaptive part of the flush rule: from an upstream's replies to a Tuning. No I/O, no clock.

Two searches share the samples: for how many calls the upstream works on at once, and for the
size beyond which an item costs more. Neither answer is final. Every replica with a member in a call
gets its sample, so their controllers agree under load. They need not: a sample is judged by what
it says was in flight, never by what this controller last asked for.
"""

import math
from collections import deque
from statistics import median_low
from typing import Annotated, NamedTuple

from msgspec import Meta

from gateway.scheduling.model import Grant, Tuning

_FIRST_CALLS = 3
_LEAST_PATIENCE_MS = 25
# A wait this short is hardly felt, and a latency this short is much the event loop's.
_BRIEF_MS = 20
# How many times the expected latency is slow, and a smaller call's cost per item dear.
_SLOW, _DEAR = 1.25, 1.15
# From this size on, much of a call's time may go on its items.
_MANY_ITEMS = 32
# Round trips between two tries at more calls, and the quick tries that lift the limit.
_LEAST_REST, _BACKLOG_REST, _MOST_REST = 2, 6, 256
_PASSES = 3
# Calls for which a size's cost is believed.
_MOST_MEMORY = 128
_LEAST_SIZE = _LEAST_BUNCH = 4


class Sample(NamedTuple):
    """A call that succeeded. Crosses Redis inside a Reply."""

    # In flight when it was sent, itself included.
    calls: Annotated[int, Meta(ge=1)]
    items: Annotated[int, Meta(ge=1)]
    took_ms: Annotated[float, Meta(gt=0, le=1e12)]
    # Its cut left requests waiting.
    backlog: bool
    # What request limits put between calls.
    spacing_ms: Annotated[float, Meta(ge=0, le=1e12)]
    # Its members came in a bunch, as callers in a loop do. None if too few can tell.
    bunched: bool | None

    @classmethod
    def of(cls, grant: Grant, items: int, took_ms: float) -> "Sample":
        bunched = None
        # How long its members had to gather, if that was long enough to tell.
        window_ms = min(took_ms, grant.call_ms) if grant.overlap else took_ms
        if window_ms > took_ms / 2 and not grant.backlog and len(grant.members) >= _LEAST_BUNCH:
            times_ms = sorted(member.arrived_ms for member in grant.members if not member.guest)
            if len(times_ms) >= _LEAST_BUNCH:
                # The middle half of steady arrivals would span half the window.
                quarter = (len(times_ms) - 1) // 4
                bunched = times_ms[-1 - quarter] - times_ms[quarter] < window_ms / 4
        took_ms = max(0.01, took_ms)
        return cls(grant.overlap + 1, items, took_ms, grant.backlog > 0, grant.call_ms, bunched)


class _Point(NamedTuple):
    calls: int
    items: float
    ms: float


def _are_alike(one: _Point, other: _Point) -> bool:
    fewer, more = sorted((one.items, other.items))
    return more <= max(_MANY_ITEMS, 1.5 * fewer)


class _Latency:
    """What a call takes when it does not queue, and how much that varies by chance."""

    def __init__(self, first: _Point) -> None:
        # A typical such call, with the fewest calls in flight at which one was seen.
        self.calm = first
        # What a call takes however small it is.
        self.least_ms = first.ms
        # What calls have been taking, queued or not.
        self.recent_ms = first.ms
        self.noise = 0.0
        self._last, self._seen = first, 2
        self._last_by_calls: dict[int, _Point] = {}
        self._covariance = self._variance = 0.0

    @property
    def samples(self) -> int:
        """How many it takes to believe a difference."""
        return 1 + int(24 * self.noise)

    def slowdown(self, point: _Point) -> float:
        calm = self.calm
        item_ms = self._covariance / self._variance if self._variance else 0
        if point.items < calm.items and calm.items > _MANY_ITEMS:
            # Queued calls all take as long whatever their size, which hides what an item costs.
            item_ms = (calm.ms - self.least_ms) / calm.items
        item_ms = min(max(0, item_ms), calm.ms / calm.items)
        expected_ms = calm.ms + item_ms * (point.items - calm.items)
        return point.ms / max(expected_ms, min(self.least_ms, calm.ms))

    def observe(self, point: _Point) -> None:
        # Calls with as many others in flight queue alike, so what sets them apart is their size.
        peer = self._last_by_calls.get(point.calls, point)
        if more := point.items - peer.items:
            self._covariance = 0.95 * self._covariance + more * (point.ms - peer.ms)
            self._variance = 0.95 * self._variance + more * more
        if point.calls <= 64:
            self._last_by_calls[point.calls] = point
        if point.calls >= self._last.calls and _are_alike(point, self._last):
            # Only falls count, because a growing queue has none.
            fall = max(0, 1 - self.slowdown(point) / self.slowdown(self._last))
            self._seen = min(self._seen + 1, 32)
            self.noise += (2 * fall - self.noise) / self._seen
        self._last = point
        self.recent_ms += 0.3 * (min(point.ms, 4 * self.recent_ms) - self.recent_ms)
        if point.ms < self.least_ms or point.items == point.calls == 1:
            self.least_ms += 0.3 * (min(point.ms, 2 * self.least_ms) - self.least_ms)
        if point.calls == 1:
            # Latency need not be linear, so the mean of two unlike sizes may be true of neither.
            self.settle(point, 2 / (3 + self.samples) if _are_alike(point, self.calm) else 1)

    def settle(self, point: _Point, weight: float) -> None:
        calm = self.calm
        # One stuck call says little about the next.
        ms = point.ms / max(1, self.slowdown(point) / 4)
        self.calm = _Point(
            min(calm.calls, point.calls),
            calm.items + weight * (point.items - calm.items),
            calm.ms + weight * (ms - calm.ms),
        )


class _Concurrency:
    """Finds how many calls the upstream takes before further ones only queue there."""

    def __init__(self, latency: _Latency) -> None:
        self._latency = latency
        self.calls = _FIRST_CALLS
        # More than `calls` were seen to queue. Until then, `calls` is twice what was seen not to.
        self.limited = False
        self._round: list[_Point] = []
        self._changed_ms = self._answered_ms = -math.inf
        # The slow calls that the last cut in `calls` is meant to cure.
        self._suspect: _Point | None = None
        self._rest, self._rested, self._passes = float(_LEAST_REST), 0, 0

    @property
    def allowed(self) -> int:
        """After each rest, twice the limit is tried for one round trip."""
        return 2 * self.calls if self._rested < 0 else self.calls

    def observe(self, point: _Point, now_ms: float, *, backlog: bool) -> None:
        gap_ms, self._answered_ms = now_ms - self._answered_ms, now_ms
        if now_ms - point.ms < self._changed_ms:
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

    def _judge_try(self, point: _Point, gap_ms: float, now_ms: float) -> None:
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

    def _judge_again(self, suspect: _Point, alone: _Point, now_ms: float) -> None:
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
        if latency.slowdown(points[len(points) // 4]) <= _SLOW + latency.noise and slowdown < 2:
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

    def _change(self, calls: int, now_ms: float, *, limited: bool) -> None:
        self.calls, self.limited, self._changed_ms = calls, limited, now_ms
        self._round, self._suspect, self._rested, self._passes = [], None, 0, 0


class _Knee:
    """Finds the size beyond which an item costs more. Sizes are ranked by powers of two."""

    def __init__(self, max_size: int, latency: _Latency) -> None:
        self.size = self._max_size = max_size
        self._latency = latency
        self._item_ms: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self._calls = self._judged_at = 0

    def tick(self) -> None:
        """One more call, whether or not it says anything about size."""
        self._calls += 1
        if self._calls - self._judged_at > _MOST_MEMORY:
            self.size, self._judged_at = min(2 * self.size, self._max_size), self._calls

    def lift(self) -> None:
        self.size = self._max_size

    def observe(self, sample: Sample) -> None:
        items, latency = sample.items, self._latency
        # Under a request limit, a call costs its turn however quick it is.
        rank, call_ms = (items - 1).bit_length(), max(sample.took_ms, sample.spacing_ms)
        self._item_ms.setdefault(rank, deque(maxlen=16)).append(call_ms / items)
        self._seen_at[rank] = self._calls
        size, cost = 2**rank, self._cost(rank)
        if size <= _LEAST_SIZE < self.size or cost is None:
            return
        below, above, dear = self._cost(rank - 1), self._cost(rank + 1), _DEAR + latency.noise
        may_shrink = size > _LEAST_SIZE and cost * items > _BRIEF_MS
        is_bulky = items > _MANY_ITEMS and cost * items > 2 * dear * latency.least_ms
        worth_halving = is_bulky and not (below or sample.spacing_ms or (above and above < cost))
        if may_shrink and below and cost > dear * below:
            size //= 2
        elif may_shrink and worth_halving:
            # Half as many might take less than half as long.
            size //= 2
        elif size >= self.size and sample.backlog and not (above and above > dear * cost):
            size *= 2
        elif size < self.size:
            return
        self.size, self._judged_at = min(size, self._max_size), self._calls

    def _cost(self, rank: int) -> float | None:
        """The best recent time per item. The fewer calls showed it, the sooner it is forgotten."""
        seen, needed = self._item_ms.get(rank, ()), min(self._latency.samples, 16)
        memory = min(4 << len(seen), _MOST_MEMORY)
        if len(seen) < needed or self._calls - self._seen_at[rank] > memory:
            return None
        return min(list(seen)[-needed:])


class _Estimates(NamedTuple):
    latency: _Latency
    concurrency: _Concurrency
    knee: _Knee


class Controller:
    """One per kind of work on one upstream, in each replica."""

    def __init__(self, max_size: int, max_wait_ms: float) -> None:
        self._max_size, self._max_wait_ms = max_size, max_wait_ms
        self._estimates: _Estimates | None = None
        # How often a batch's members came in a bunch.
        self._bunched = 0.5
        wait_ms = min(max_wait_ms, _BRIEF_MS)
        self.tuning = Tuning(max_size, wait_ms, _FIRST_CALLS, patience_ms=_LEAST_PATIENCE_MS)

    def observe(self, sample: Sample, now_ms: float) -> None:
        point = _Point(sample.calls, sample.items, sample.took_ms)
        if self._estimates is None:
            first = _Latency(point)
            self._estimates = _Estimates(first, _Concurrency(first), _Knee(self._max_size, first))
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
        wait_ms = min(self._max_wait_ms, max(least_ms, _BRIEF_MS))
        gap_ms = max(wait_ms, spacing_ms)
        # What is in flight when a call leaves after every gap.
        steady_calls = calm_ms / gap_ms if gap_ms else calls
        patience_ms = max(1.5 * gap_ms, _LEAST_PATIENCE_MS)
        if concurrency.limited:
            patience_ms += 2 * max(calm_ms, latency.recent_ms)
        open_calls, regroup_ms = int(1.25 * steady_calls), least_ms / 10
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
