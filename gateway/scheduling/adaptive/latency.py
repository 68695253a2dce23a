"""What the adaptive controller observes, and its estimate of what a call should take."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from gateway.scheduling.model import Permit

# A wait this short is hardly noticed, and a latency this short is largely the event loop's own.
BRIEF_MS = 20
# From this size on, much of a call's time may go on its items.
MANY_ITEMS = 32
_MIN_BURST = 4


class Sample(NamedTuple):
    """A call that succeeded. It crosses Redis with the response."""

    # In flight when it was sent, itself included.
    calls: Annotated[int, Meta(ge=1)]
    items: Annotated[int, Meta(ge=1)]
    took_ms: Annotated[float, Meta(gt=0, le=1e12)]
    # Its flush left requests waiting.
    backlog: bool
    # What request limits put between calls.
    spacing_ms: Annotated[float, Meta(ge=0, le=1e12)]
    # Its members arrived in a burst, as closed-loop callers do. None if there were too few to know.
    bursty: bool | None

    @classmethod
    def of(cls, permit: Permit, items: int, took_ms: float) -> "Sample":
        bursty = None
        # How long its members had to gather, if that was long enough to show a burst.
        window_ms = min(took_ms, permit.call_ms) if permit.overlap else took_ms
        if window_ms > took_ms / 2 and not permit.backlog and len(permit.members) >= _MIN_BURST:
            times_ms = sorted(member.arrived_ms for member in permit.members if not member.remote)
            if len(times_ms) >= _MIN_BURST:
                # The middle half of steady arrivals would span half the window.
                quarter = (len(times_ms) - 1) // 4
                bursty = times_ms[-1 - quarter] - times_ms[quarter] < window_ms / 4
        took_ms = max(0.01, took_ms)
        return cls(permit.overlap + 1, items, took_ms, permit.backlog > 0, permit.call_ms, bursty)


class Point(NamedTuple):
    calls: int
    items: float
    ms: float


def _are_alike(one: Point, other: Point) -> bool:
    fewer, more = sorted((one.items, other.items))
    return more <= max(MANY_ITEMS, 1.5 * fewer)


class Latency:
    """What a call takes when it does not queue, and how much that varies at random."""

    def __init__(self, first: Point) -> None:
        # A typical such call, with the fewest calls in flight at which one was seen.
        self.baseline = first
        # The latency of the smallest call.
        self.min_ms = first.ms
        # What calls have been taking, queued or not.
        self.recent_ms = first.ms
        self.noise = 0.0
        self._last, self._seen = first, 2
        self._last_by_calls: dict[int, Point] = {}
        self._covariance = self._variance = 0.0

    @property
    def samples(self) -> int:
        """How many samples it takes to distinguish a difference from noise."""
        return 1 + int(24 * self.noise)

    def slowdown(self, point: Point) -> float:
        baseline = self.baseline
        item_ms = self._covariance / self._variance if self._variance else 0
        if point.items < baseline.items and baseline.items > MANY_ITEMS:
            # Queued calls all take as long whatever their size, which hides what an item costs.
            item_ms = (baseline.ms - self.min_ms) / baseline.items
        item_ms = min(max(0, item_ms), baseline.ms / baseline.items)
        expected_ms = baseline.ms + item_ms * (point.items - baseline.items)
        return point.ms / max(expected_ms, min(self.min_ms, baseline.ms))

    def observe(self, point: Point) -> None:
        # Calls with as many others in flight queue alike, so they differ only by their size.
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
        if point.ms < self.min_ms or point.items == point.calls == 1:
            self.min_ms += 0.3 * (min(point.ms, 2 * self.min_ms) - self.min_ms)
        if point.calls == 1:
            # Latency need not be linear, so the mean of two unlike sizes may be true of neither.
            self.update_baseline(
                point, 2 / (3 + self.samples) if _are_alike(point, self.baseline) else 1
            )

    def update_baseline(self, point: Point, weight: float) -> None:
        baseline = self.baseline
        # One stalled call says little about the next.
        ms = point.ms / max(1, self.slowdown(point) / 4)
        self.baseline = Point(
            min(baseline.calls, point.calls),
            baseline.items + weight * (point.items - baseline.items),
            baseline.ms + weight * (ms - baseline.ms),
        )
