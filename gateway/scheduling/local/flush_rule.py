"""When a batch group is due, and how large its next batch may be. flush_rule.lua does the same.

docs/adaptive.md explains the rule. With the default `Tuning`, only the fixed caps limit a batch.
"""

import math
from dataclasses import dataclass

from gateway.scheduling.constants import (
    IN_FLIGHT_WEIGHT,
    LEFT_BEHIND,
    MAX_DOUBLINGS,
    PADDING_SHARE,
    PAIR_ITEMS,
)
from gateway.scheduling.local.gcra import PAST
from gateway.scheduling.model import FlushPolicy, Probe, Rules, Tuning


@dataclass(slots=True, eq=False)
class FlushRule:
    """One group's totals. Wherever they are passed, `slots` are the upstream's."""

    rules: Rules
    tuning: Tuning
    # What is waiting.
    items: int = 0
    tokens: int = 0
    urgent: int = 0
    oldest_ms: float = math.inf
    in_flight: int = 0
    flushed_at_ms: float = PAST
    ended_at_ms: float = PAST
    # The calls in flight that count against `max_calls`, and their tokens. When they stall, a new
    # generation begins without them. `stalls` is how often that has happened since a call ended.
    active: int = 0
    active_tokens: int = 0
    generation: int = 0
    stalls: int = 0
    # Callers just answered who have not come back yet, and until when they are waited for.
    expected: int = 0
    return_until_ms: float = PAST
    # It stays due until such a batch has gone.
    probe: Probe = Probe.NONE

    @property
    def mean_active_tokens(self) -> float:
        return self.active_tokens / max(1, self.active)

    def progress_ms(self, now_ms: float) -> float:
        return now_ms - max(self.flushed_at_ms, self.ended_at_ms) if self.in_flight else 0

    def batch_tokens(self, slots: int) -> float:
        """What the tuning lets the next batch hold."""
        tuning = self.tuning
        if self.probe is Probe.ALONE:
            return 0
        calls = max(1, min(tuning.max_calls, slots or tuning.max_calls))
        share = (self.tokens + IN_FLIGHT_WEIGHT * self.active_tokens) / calls
        tokens = max(tuning.free_tokens, min(share, tuning.backlog_tokens))
        if self.probe is Probe.PAIR:
            tokens = max(tokens, PAIR_ITEMS * self.tokens / self.items)
        return max(tokens, tuning.paced_tokens, tuning.paced_share * self.tokens)

    def max_padding(self, requests: int) -> float:
        """The padding that another request may bring a batch of this many up to."""
        tuning = self.tuning
        saved = tuning.max_padding * max(1, PADDING_SHARE * requests)
        return max(saved, tuning.paced_tokens * max(1, LEFT_BEHIND * self.items))

    @property
    def is_at_caps(self) -> bool:
        return self.items >= self.rules.max_items or self.tokens >= self.rules.max_tokens

    def is_full(self, slots: int) -> bool:
        """Whether one more typical item would not fit."""
        return self.is_at_caps or self.tokens + self.tokens / self.items > self.batch_tokens(slots)

    def _cannot_improve(self, slots: int) -> bool:
        """Whether the next batch is as large as is useful, or as the caps allow."""
        rules, tokens = self.rules, min(self.tokens, self.batch_tokens(slots))
        at_caps = min(rules.max_tokens, rules.max_items * self.tokens / self.items)
        return tokens >= min(self.tuning.efficient_tokens, at_caps)

    @property
    def _stalled_at_ms(self) -> float:
        tuning = self.tuning
        timeout_ms = max(tuning.stall_ms, tuning.stall_token_ms * self.mean_active_tokens)
        return self.flushed_at_ms + timeout_ms * (1 << min(self.stalls, MAX_DOUBLINGS))

    def due_at_ms(self, slots: int, now_ms: float) -> float:
        """When a batch may go, if nothing changes before. Something must be waiting."""
        flush, tuning = self.rules.flush, self.tuning
        if self.urgent or flush is FlushPolicy.WHEN_PACED:
            return PAST
        waited_ms = self.oldest_ms + tuning.wait_ms
        if flush is FlushPolicy.FIXED:
            return PAST if self.is_at_caps else waited_ms
        is_full = self.is_full(slots)
        if 0 < tuning.max_calls <= self.active:
            if not is_full:
                return max(waited_ms, self._stalled_at_ms)
            # Such a batch may as well wait at the upstream, which also tests the limit.
            return PAST if self._cannot_improve(slots) else self._stalled_at_ms
        # On a single worker, a batch that takes the whole backlog would gladly take more.
        is_single = 1 in (tuning.max_calls, slots) and not self.in_flight
        if is_full and (not is_single or self._cannot_improve(slots)):
            return PAST
        if self.in_flight:
            return waited_ms
        if not self.expected or now_ms >= self.return_until_ms:
            return PAST
        # Only a batch that was already being held for capacity may outlast its wait.
        was_held = waited_ms <= self.ended_at_ms
        return self.return_until_ms if was_held else min(self.return_until_ms, waited_ms)

    def reason(self, priority: int, slots: int, now_ms: float) -> str:
        if self.is_at_caps:
            return "full"
        if self.urgent:
            return "hurried" if priority else "priority"
        if (self.in_flight or self.items > 1) and self.is_full(slots):
            return "costly" if self.batch_tokens(slots) < 2 * self.tokens / self.items else "full"
        waited = now_ms >= self.oldest_ms + self.tuning.wait_ms
        return "waited" if waited or self.in_flight else "idle"

    def begin_call(self, requests: int, tokens: int, now_ms: float) -> None:
        if 0 < self.tuning.max_calls <= self.active and now_ms >= self._stalled_at_ms:
            self.active = self.active_tokens = 0
            self.generation, self.stalls = self.generation + 1, self.stalls + 1
        self.in_flight, self.active = self.in_flight + 1, self.active + 1
        self.active_tokens += tokens
        self.flushed_at_ms = now_ms
        if self.probe is Probe.ALONE or requests > 1:
            self.probe = Probe.NONE

    def end_call(self, tokens: int, generation: int, now_ms: float) -> None:
        self.in_flight, self.stalls, self.ended_at_ms = self.in_flight - 1, 0, now_ms
        if generation == self.generation:
            self.active, self.active_tokens = self.active - 1, self.active_tokens - tokens

    def retune(self, tuning: Tuning) -> None:
        """A replica that knows less replaces the tuning only once others have stopped doing so."""
        if tuning.samples >= self.tuning.samples:
            self.tuning, self.probe = tuning, tuning.probe or self.probe
        else:
            self.tuning = self.tuning._replace(samples=self.tuning.samples - 1)

    def expect(self, answered: int, now_ms: float) -> None:
        if now_ms >= self.return_until_ms:
            self.expected = 0
        self.expected += answered
        self.return_until_ms = now_ms + self.tuning.return_wait_ms
