"""An online model of a call's time: a fixed cost, plus a cost for each token. No I/O, no clock.

    time = fixed * calls + per_token * tokens

`calls` is 1 unless the time includes waiting for other calls. A Kalman filter follows the two
costs. It needs no history, and keeps what it knows of the fixed cost through a run of calls of one
size, where a least-squares fit would lose it.
"""

import math
from dataclasses import dataclass

from gateway.scheduling.adaptive.parameters import BIAS_GAIN, CONFIDENCE, DRIFT, NOISE

_MIN_FIXED_MS = 0.01


@dataclass(slots=True)
class Line:
    fixed_ms: float
    token_ms: float
    # The covariance of the two costs: fixed with fixed, fixed with token, token with token.
    covariance: tuple[float, float, float]
    bias: float = 0

    @classmethod
    def through(cls, tokens: float, took_ms: float, token_share: float = 0) -> "Line":
        """Any line through one call is as likely as another. `token_share` picks the first."""
        spread = took_ms**2
        covariance = 1.1 * spread, -spread / tokens, spread / tokens**2
        return cls(took_ms * (1 - token_share), took_ms * token_share / tokens, covariance)

    def predict_ms(self, tokens: float) -> float:
        return self.fixed_ms + self.token_ms * tokens

    @property
    def least_token_ms(self) -> float:
        """The cost per token that the calls so far have shown beyond their noise."""
        return max(0, self.token_ms - CONFIDENCE * math.sqrt(max(0, self.covariance[2])))

    def update(
        self, calls: float, tokens: float, took_ms: float, typical_ms: float, typical_tokens: float
    ) -> float:
        """Returns how far off its prediction was, from 0 to 1."""
        fixed, token = self.fixed_ms, self.token_ms
        expected_ms = fixed * calls + token * tokens
        # Measured against the larger of the two, one stalled call cannot move the line far.
        error_ms, scale_ms = took_ms - expected_ms, max(took_ms, expected_ms)
        self.bias += BIAS_GAIN * (error_ms / scale_ms - self.bias)
        # The fourth power ignores noise, and frees the costs at once after a run of large misses.
        doubt, drift = self.bias**4, (DRIFT * typical_ms) ** 2
        ff, ft, tt = self.covariance
        ff += doubt * fixed * fixed + drift
        tt += doubt * token * token + drift / typical_tokens**2
        to_fixed, to_token = ff * calls + ft * tokens, ft * calls + tt * tokens
        variance = to_fixed * calls + to_token * tokens + (NOISE * scale_ms) ** 2
        self.fixed_ms = max(_MIN_FIXED_MS, fixed + error_ms * to_fixed / variance)
        self.token_ms = max(0.0, token + error_ms * to_token / variance)
        self.covariance = (
            ff - to_fixed * to_fixed / variance,
            ft - to_fixed * to_token / variance,
            tt - to_token * to_token / variance,
        )
        return abs(error_ms) / scale_ms
