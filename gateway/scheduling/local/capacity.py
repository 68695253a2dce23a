"""What one upstream may be sent just now: its slots, and its two GCRA rate limits."""

import math

from gateway.scheduling.constants import BURST_MS, CALL_SLACK_MS
from gateway.scheduling.local.state import PAST, repriced, spend
from gateway.scheduling.model import Limits, Priority


class Capacity:
    def __init__(self, limits: Limits, replicas: int, first_call_ms: float) -> None:
        self._replicas = replicas
        self.limits = self._share_of(limits)
        self._call_at_ms, self._token_at_ms = first_call_ms, PAST
        self._in_flight = self._unreserved_in_flight = 0

    def set_limits(self, limits: Limits, now_ms: float) -> None:
        old, new = self.limits, self._share_of(limits)
        self._call_at_ms = repriced(self._call_at_ms, old.call_ms, new.call_ms, now_ms)
        self._token_at_ms = repriced(self._token_at_ms, old.token_ms, new.token_ms, now_ms)
        self.limits = new

    def _share_of(self, limits: Limits) -> Limits:
        """One replica's share always has a slot that anyone may use."""
        replicas = self._replicas
        slots = limits.slots and max(1, limits.slots // replicas)
        reserved = min(math.ceil(limits.reserved / replicas), max(0, slots - 1))
        return Limits(slots, reserved, limits.call_ms * replicas, limits.token_ms * replicas)

    def free_at_ms(self) -> float:
        if 0 < self.limits.slots <= self._in_flight:
            return math.inf
        return max(self._call_at_ms, self._token_at_ms)

    def open_priorities(self) -> int:
        """How many priorities, from the top, may take a free slot."""
        slots, reserved = self.limits[:2]
        return 1 if reserved and self._unreserved_in_flight >= slots - reserved else len(Priority)

    def hold(self, *, high: bool) -> None:
        self._in_flight += 1
        self._unreserved_in_flight += not high

    def free(self, *, high: bool) -> None:
        self._in_flight -= 1
        self._unreserved_in_flight -= not high

    def spend_call(self, now_ms: float) -> None:
        self._call_at_ms = spend(self._call_at_ms, self.limits.call_ms, now_ms, CALL_SLACK_MS)

    def spend_tokens(self, tokens: int, now_ms: float) -> None:
        cost_ms = tokens * self.limits.token_ms
        self._token_at_ms = spend(self._token_at_ms, cost_ms, now_ms, BURST_MS)
