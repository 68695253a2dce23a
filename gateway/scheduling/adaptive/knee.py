"""The adaptive controller's search for the batch size beyond which an item costs more."""

from collections import deque

from gateway.scheduling.adaptive.latency import BRIEF_MS, MANY_ITEMS, Latency, Sample

# A size is too large if an item costs this many times what it does in a smaller call.
_COST_RATIO = 1.15
# A size's measured cost expires after this many calls.
_MAX_AGE_CALLS = 128
_MIN_SIZE = 4


class Knee:
    """Finds the size beyond which an item costs more. Sizes are ranked by powers of two."""

    def __init__(self, max_size: int, latency: Latency) -> None:
        self.size = self._max_size = max_size
        self._latency = latency
        self._item_ms: dict[int, deque[float]] = {}
        self._seen_at: dict[int, int] = {}
        self._calls = self._decided_at = 0

    def tick(self) -> None:
        """One more call, whether or not it says anything about size."""
        self._calls += 1
        if self._calls - self._decided_at > _MAX_AGE_CALLS:
            self.size, self._decided_at = min(2 * self.size, self._max_size), self._calls

    def reset(self) -> None:
        self.size = self._max_size

    def observe(self, sample: Sample) -> None:
        items, latency = sample.items, self._latency
        # Under a request limit, a call costs at least the spacing between calls.
        rank, call_ms = (items - 1).bit_length(), max(sample.took_ms, sample.spacing_ms)
        self._item_ms.setdefault(rank, deque(maxlen=16)).append(call_ms / items)
        self._seen_at[rank] = self._calls
        size, cost = 2**rank, self._cost(rank)
        if size <= _MIN_SIZE < self.size or cost is None:
            return
        below, above, ratio = (
            self._cost(rank - 1),
            self._cost(rank + 1),
            _COST_RATIO + latency.noise,
        )
        may_shrink = size > _MIN_SIZE and cost * items > BRIEF_MS
        is_bulky = items > MANY_ITEMS and cost * items > 2 * ratio * latency.min_ms
        worth_halving = is_bulky and not (below or sample.spacing_ms or (above and above < cost))
        if may_shrink and below and cost > ratio * below:
            size //= 2
        elif may_shrink and worth_halving:
            # Half as many might take less than half as long.
            size //= 2
        elif size >= self.size and sample.backlog and not (above and above > ratio * cost):
            size *= 2
        elif size < self.size:
            return
        self.size, self._decided_at = min(size, self._max_size), self._calls

    def _cost(self, rank: int) -> float | None:
        """The best recent time per item. The fewer calls showed it, the sooner it is forgotten."""
        seen, needed = self._item_ms.get(rank, ()), min(self._latency.samples, 16)
        memory = min(4 << len(seen), _MAX_AGE_CALLS)
        if len(seen) < needed or self._calls - self._seen_at[rank] > memory:
            return None
        return min(list(seen)[-needed:])
