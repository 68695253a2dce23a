"""Where a list is cut. Each cut is made as late as possible, when most is known of the upstream."""

import math
from collections.abc import Callable, Sequence

# A list up to this many times the wanted size stays whole, since another call has a fixed cost.
_SLACK = 1.25


def is_worth_cutting(items: int, tokens: int, piece_tokens: float) -> bool:
    return items > 1 and tokens > _SLACK * piece_tokens


class Pieces:
    """What remains of a list. It is true while anything does."""

    def __init__(
        self,
        sizes: Sequence[int],
        max_items: int,
        max_tokens: float,
        wanted_tokens: Callable[[], float],
    ) -> None:
        """The two maxima are kept to. `wanted_tokens` is what a latency target asks for."""
        self._sizes, self._max_items, self._max_tokens = sizes, max_items, max_tokens
        self._wanted_tokens = wanted_tokens
        self._start, self._left_tokens = 0, sum(sizes)

    def __bool__(self) -> bool:
        return self._start < len(self._sizes)

    @property
    def is_for_target(self) -> bool:
        return self._wanted_tokens() < math.inf

    def peek(self) -> range:
        """The places of the next piece's items."""
        # Equal pieces, so that the last is not a scrap.
        count = max(1, math.ceil(self._left_tokens / self._wanted_tokens() - (_SLACK - 1)))
        wanted, sizes = self._left_tokens / count, self._sizes
        end, tokens = self._start + 1, sizes[self._start]
        last = min(len(sizes), self._start + self._max_items)
        while end < last and tokens + sizes[end] <= self._max_tokens:
            if tokens + sizes[end] / 2 > wanted:
                break
            end, tokens = end + 1, tokens + sizes[end]
        return range(self._start, end)

    def take(self) -> range:
        places = self.peek()
        self._start = places.stop
        self._left_tokens -= sum(self._sizes[places.start : places.stop])
        return places
