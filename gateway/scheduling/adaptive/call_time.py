"""How large a call may be in order to take a given time, for latency targets. No I/O, no clock."""

import math

from gateway.scheduling.adaptive.line import Line
from gateway.scheduling.adaptive.parameters import REACH

# The line is trusted once it has been seen at sizes this far apart.
_SPREAD = 2
# A list's first piece, before anything is known: a dozen short texts, or one passage.
_FIRST_PIECE_TOKENS = 128


class CallTime:
    """It learns from every call, with or without the adaptive controller."""

    def __init__(self) -> None:
        self._line = Line.through(1, 1)
        self._smallest, self._largest = math.inf, 0

    def observe(self, tokens: int, took_ms: float) -> None:
        tokens, took_ms = max(1, tokens), max(0.01, took_ms)
        if self._largest:
            self._line.update(1, tokens, took_ms, self._line.predict_ms(tokens), tokens)
        else:
            self._line = Line.through(tokens, took_ms, token_share=0.5)
        self._smallest, self._largest = min(self._smallest, tokens), max(self._largest, tokens)

    def batch_tokens(self, budget_ms: float) -> float:
        """The size of a call that takes this long, or else of one that is half fixed cost.

        Infinite unless calls of nearly that size have been seen: a guess must not shrink batches.
        """
        line = self._line
        if not (self._has_spread and line.token_ms):
            return math.inf
        tokens = max(budget_ms - line.fixed_ms, line.fixed_ms) / line.token_ms
        return max(1, tokens) if tokens <= REACH * self._largest else math.inf

    def piece_tokens(self, budget_ms: float, item_tokens: int) -> float:
        """As `batch_tokens`, but where that is unknown it starts small and grows with each call."""
        small = max(_FIRST_PIECE_TOKENS, item_tokens)
        # Calls of one size cannot tell the two costs apart, so the next is unlike them.
        if not self._has_spread and REACH * small <= self._largest:
            return small
        return min(self.batch_tokens(budget_ms), max(small, REACH * self._largest))

    @property
    def _has_spread(self) -> bool:
        return self._largest >= _SPREAD * self._smallest
