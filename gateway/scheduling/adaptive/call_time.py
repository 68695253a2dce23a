"""An online model of a call's time: a fixed cost, plus a cost for each token. No I/O, no clock.

    time = fixed + per_token * tokens

A Kalman filter follows the two costs. It needs no history, and keeps what it knows of the fixed
cost through a run of calls of one size, where a least-squares fit would lose it.
"""

import math

# How much a call's time varies by chance, as a share of it.
_NOISE = 0.2
# How far the costs may drift from one call to the next, as a share of a call's time.
_DRIFT = 0.005
# The gain of the average error. A run of misses in one direction rescales the line at once.
_BIAS_GAIN = 0.3
# The line is trusted once it has been seen at sizes this far apart, and then up to this many times
# the largest call.
_SPREAD, _REACH = 2, 3
# What a call may hold before anything is known: a few dozen short texts, or one passage.
_FIRST_TOKENS = 128


class CallTime:
    def __init__(self) -> None:
        self.fixed_ms = self.token_ms = 0.0
        self._smallest, self._largest = math.inf, 0
        self._bias = 0.0
        # The covariance of the two costs: fixed with fixed, fixed with token, token with token.
        self._covariance = (0.0, 0.0, 0.0)

    def observe(self, tokens: int, took_ms: float) -> None:
        tokens, took_ms = max(1, tokens), max(0.01, took_ms)
        is_first, self._largest = not self._largest, max(self._largest, tokens)
        self._smallest = min(self._smallest, tokens)
        if is_first:
            # Any line through this point is as likely as another.
            self.fixed_ms, self.token_ms, spread = took_ms / 2, took_ms / 2 / tokens, took_ms**2
            self._covariance = 1.1 * spread, -spread / tokens, spread / tokens**2
            return
        fixed, token, expected_ms = self.fixed_ms, self.token_ms, self.predict_ms(tokens)
        # One stalled call says little about the next.
        error_ms = min(took_ms, 4 * expected_ms) - expected_ms
        self._bias += _BIAS_GAIN * (error_ms / max(took_ms, expected_ms) - self._bias)
        rescale, drift = self._bias**4, (_DRIFT * expected_ms) ** 2
        ff, ft, tt = self._covariance
        ff += rescale * fixed * fixed + drift
        ft += rescale * fixed * token
        tt += rescale * token * token + drift / tokens**2
        to_fixed, to_token = ff + ft * tokens, ft + tt * tokens
        variance = to_fixed + to_token * tokens + (_NOISE * expected_ms) ** 2
        self.fixed_ms = max(0.001, fixed + error_ms * to_fixed / variance)
        self.token_ms = max(0.0, token + error_ms * to_token / variance)
        self._covariance = (
            ff - to_fixed * to_fixed / variance,
            ft - to_fixed * to_token / variance,
            tt - to_token * to_token / variance,
        )

    def predict_ms(self, tokens: int) -> float:
        return self.fixed_ms + self.token_ms * tokens

    def batch_tokens(self, budget_ms: float) -> float:
        """The size of a call that takes this long, or else of one that is half fixed cost.

        Infinite unless calls of nearly that size have been seen: a guess must not shrink batches.
        """
        if not (self._has_spread and self.token_ms):
            return math.inf
        tokens = max(budget_ms - self.fixed_ms, self.fixed_ms) / self.token_ms
        return max(1, tokens) if tokens <= _REACH * self._largest else math.inf

    def piece_tokens(self, budget_ms: float, item_tokens: int) -> float:
        """As `batch_tokens`, but where that is unknown it starts small and grows with each call."""
        small = max(_FIRST_TOKENS, item_tokens)
        # Calls of one size cannot tell the two costs apart, so the next is unlike them.
        if not self._has_spread and _REACH * small <= self._largest:
            return small
        return min(self.batch_tokens(budget_ms), max(small, _REACH * self._largest))

    @property
    def _has_spread(self) -> bool:
        return self._largest >= _SPREAD * self._smallest
