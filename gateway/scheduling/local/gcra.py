"""Rate limits, by the generic cell rate algorithm (GCRA). redis/lua/gcra.lua is the same in Lua.

A limit is one clock, GCRA's theoretical arrival time. Spending moves it forward by the time that
the calls or tokens cost, and the limit allows more whenever it is not in the future. So a call of
any size can go, and the next one waits for the *debt*: the time by which the clock is ahead.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from gateway.scheduling.constants import HIGH_ALLOWANCE_MS, MAX_CHARGE_MS

PAST = -math.inf


def spend(clock_ms: float, cost_ms: float, now_ms: float, burst_ms: float) -> float:
    return max(clock_ms, now_ms - burst_ms) + cost_ms if cost_ms else clock_ms


def repriced(clock_ms: float, old_ms: float, new_ms: float, now_ms: float) -> float:
    """A debt is owed in calls or tokens, so the time to pay it changes with the limit."""
    if old_ms == new_ms or not old_ms or clock_ms <= now_ms:
        return clock_ms
    return now_ms + (clock_ms - now_ms) * new_ms / old_ms


class CallTokens(NamedTuple):
    """One call's tokens: those of high priority, and those of the lower ones."""

    high: int = 0
    lower: int = 0

    def plus(self, priority: int, tokens: int) -> "CallTokens":
        high, lower = self
        return CallTokens(high, lower + tokens) if priority else CallTokens(high + tokens, lower)


NO_TOKENS = CallTokens()


@dataclass(slots=True)
class TokenLimit:
    """A token limit that tenants share: the upstream's, or the one that a scope has learned.

    The debt of the lower priorities is paid first, and ends at `lower_at_ms`. From there to `at_ms`
    is high priority's own.
    """

    burst_ms: float
    token_ms: float = 0
    at_ms: float = PAST
    lower_at_ms: float = PAST

    def high_allowance(self, now_ms: float) -> float:
        """The tokens that high priority may spend: infinite with no debt, 0 if it must wait."""
        if self.at_ms <= now_ms:
            return math.inf
        if self.lower_at_ms <= now_ms:
            return 0
        return max(0, HIGH_ALLOWANCE_MS - (self.at_ms - self.lower_at_ms)) / self.token_ms

    def charge(self, tokens: CallTokens, now_ms: float, before: CallTokens = NO_TOKENS) -> None:
        """Charge a call, in place of what it was charged `before`."""
        if not self.token_ms:
            return
        high_ms, lower_ms = self._costs_ms(tokens)
        high_before_ms, lower_before_ms = self._costs_ms(before)
        self.at_ms = spend(self.at_ms, high_ms - high_before_ms, now_ms, self.burst_ms)
        self.lower_at_ms = min(self.lower_at_ms, self.at_ms)
        if lower_ms != lower_before_ms:
            high_debt_ms = max(0, self.at_ms - max(self.lower_at_ms, now_ms))
            self.at_ms = spend(self.at_ms, lower_ms - lower_before_ms, now_ms, self.burst_ms)
            self.lower_at_ms = self.at_ms - high_debt_ms

    def set_rate(self, token_ms: float, now_ms: float) -> None:
        """A lower limit stretches a debt, but not beyond what one call may be charged."""
        latest_ms = max(self.at_ms, now_ms + MAX_CHARGE_MS)
        self.at_ms = min(repriced(self.at_ms, self.token_ms, token_ms, now_ms), latest_ms)
        lower_at_ms = repriced(self.lower_at_ms, self.token_ms, token_ms, now_ms)
        self.lower_at_ms, self.token_ms = min(lower_at_ms, self.at_ms), token_ms

    def _costs_ms(self, tokens: CallTokens) -> tuple[float, float]:
        high_ms = min(tokens.high * self.token_ms, MAX_CHARGE_MS)
        return high_ms, min(tokens.lower * self.token_ms, MAX_CHARGE_MS - high_ms)
