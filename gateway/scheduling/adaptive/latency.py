"""What the adaptive controller observes, and its estimate of what a call should take."""

from typing import Annotated, NamedTuple

from msgspec import Meta

from gateway.scheduling.model import Permit

# A wait this short is hardly felt, and a latency this short is much the event loop's.
BRIEF_MS = 20
# From this size on, much of a call's time may go on its items.
MANY_ITEMS = 32
_LEAST_BUNCH = 4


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
    def of(cls, permit: Permit, items: int, took_ms: float) -> "Sample":
        bunched = None
        # How long its members had to gather, if that was long enough to tell.
        window_ms = min(took_ms, permit.call_ms) if permit.overlap else took_ms
        if window_ms > took_ms / 2 and not permit.backlog and len(permit.members) >= _LEAST_BUNCH:
            times_ms = sorted(member.arrived_ms for member in permit.members if not member.remote)
            if len(times_ms) >= _LEAST_BUNCH:
                # The middle half of steady arrivals would span half the window.
                quarter = (len(times_ms) - 1) // 4
                bunched = times_ms[-1 - quarter] - times_ms[quarter] < window_ms / 4
        took_ms = max(0.01, took_ms)
        return cls(permit.overlap + 1, items, took_ms, permit.backlog > 0, permit.call_ms, bunched)


class Point(NamedTuple):
    calls: int
    items: float
    ms: float


def _are_alike(one: Point, other: Point) -> bool:
    fewer, more = sorted((one.items, other.items))
    return more <= max(MANY_ITEMS, 1.5 * fewer)


class Latency:
    """What a call takes when it does not queue, and how much that varies by chance."""

    def __init__(self, first: Point) -> None:
        # A typical such call, with the fewest calls in flight at which one was seen.
        self.calm = first
        # What a call takes however small it is.
        self.least_ms = first.ms
        # What calls have been taking, queued or not.
        self.recent_ms = first.ms
        self.noise = 0.0
        self._last, self._seen = first, 2
        self._last_by_calls: dict[int, Point] = {}
        self._covariance = self._variance = 0.0

    @property
    def samples(self) -> int:
        """How many it takes to believe a difference."""
        return 1 + int(24 * self.noise)

    def slowdown(self, point: Point) -> float:
        calm = self.calm
        item_ms = self._covariance / self._variance if self._variance else 0
        if point.items < calm.items and calm.items > MANY_ITEMS:
            # Queued calls all take as long whatever their size, which hides what an item costs.
            item_ms = (calm.ms - self.least_ms) / calm.items
        item_ms = min(max(0, item_ms), calm.ms / calm.items)
        expected_ms = calm.ms + item_ms * (point.items - calm.items)
        return point.ms / max(expected_ms, min(self.least_ms, calm.ms))

    def observe(self, point: Point) -> None:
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

    def settle(self, point: Point, weight: float) -> None:
        calm = self.calm
        # One stuck call says little about the next.
        ms = point.ms / max(1, self.slowdown(point) / 4)
        self.calm = Point(
            min(calm.calls, point.calls),
            calm.items + weight * (point.items - calm.items),
            calm.ms + weight * (ms - calm.ms),
        )
