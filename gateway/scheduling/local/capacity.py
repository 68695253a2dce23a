"""What one upstream may be sent just now: its slots, and its two GCRA rate limits."""

import math

from gateway.scheduling.constants import BURST_MS, CALL_SLACK_MS
from gateway.scheduling.local.gcra import TokenLimit, repriced, spend
from gateway.scheduling.model import Limits, Priority


class Capacity:
    def __init__(self, limits: Limits, replicas: int, first_call_ms: float) -> None:
        self._replicas = replicas
        self.limits = self._share_of(limits)
        self.tokens = TokenLimit(BURST_MS, self.limits.token_ms)
        self._call_at_ms = first_call_ms
        self._in_flight = self._unreserved_in_flight = 0

    def set_limits(self, limits: Limits, now_ms: float) -> None:
        old, new = self.limits, self._share_of(limits)
        self._call_at_ms = repriced(self._call_at_ms, old.call_ms, new.call_ms, now_ms)
        self.tokens.set_rate(new.token_ms, now_ms)
        self.limits = new

    def _share_of(self, limits: Limits) -> Limits:
        """One replica's share always has a slot that anyone may use."""
        replicas = self._replicas
        slots = limits.slots and max(1, limits.slots // replicas)
        reserved = min(math.ceil(limits.reserved / replicas), max(0, slots - 1))
        return Limits(slots, reserved, limits.call_ms * replicas, limits.token_ms * replicas)

    def free_at_ms(self, priority: int, now_ms: float) -> float:
        """When this priority may make a call: now at the earliest, never without a free slot."""
        slots, reserved, high = self.limits.slots, self.limits.reserved, priority == Priority.HIGH
        if 0 < slots <= self._in_flight:
            return math.inf
        if not high and reserved and self._unreserved_in_flight >= slots - reserved:
            return math.inf
        at_ms = max(now_ms, self._call_at_ms)
        if high and self.tokens.high_allowance(at_ms):
            return at_ms
        return max(at_ms, self.tokens.at_ms)

    def hold(self, *, high: bool) -> None:
        self._in_flight += 1
        self._unreserved_in_flight += not high

    def free(self, *, high: bool) -> None:
        self._in_flight -= 1
        self._unreserved_in_flight -= not high

    def spend_call(self, now_ms: float) -> None:
        self._call_at_ms = spend(self._call_at_ms, self.limits.call_ms, now_ms, CALL_SLACK_MS)
