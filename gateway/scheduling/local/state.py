"""The in-process queue's records, and the rules that concern one record alone.

redis/lua/rules.lua has the same rules. The contract and parity tests hold the two together.
"""

import math
from collections import deque
from dataclasses import dataclass, field

from gateway.scheduling.constants import (
    BURST_MS,
    CALL_SLACK_MS,
    CAP_WAIT_MS,
    FADE_MS,
    IDLE_MS,
    LEARNED_BURST_MS,
    PACE_MEMORY_MS,
    RECENT_MS,
)
from gateway.scheduling.local.flush_rule import FlushRule
from gateway.scheduling.local.gcra import PAST, CallTokens, TokenLimit, repriced, spend
from gateway.scheduling.local.ranking import Ranking
from gateway.scheduling.model import Entry, Flow, Pace, QuotaWait, Rules


@dataclass(slots=True, eq=False)
class TenantState:
    policy: Flow
    flows: dict[int, "FlowState"] = field(default_factory=dict)
    request_at_ms: float = PAST
    token_at_ms: float = PAST
    # Its flows are unranked until its quota allows more.
    blocked: bool = False
    # The same, until one of the calls that count against its `max_in_flight` ends.
    capped: bool = False
    touched_ms: float = PAST

    @property
    def free_at_ms(self) -> float:
        return max(self.request_at_ms, self.token_at_ms)

    def quota_wait(self, now_ms: float, *, at_cap: bool) -> QuotaWait | None:
        # A tenant that is still capped or blocked was held until this very moment.
        if (at_cap or self.capped) and self.free_at_ms < now_ms + CAP_WAIT_MS:
            return QuotaWait("max_in_flight", CAP_WAIT_MS)
        if not self.blocked and self.free_at_ms <= now_ms:
            return None
        wait_ms = max(0, self.free_at_ms - now_ms)
        return QuotaWait("rpm" if self.request_at_ms >= self.token_at_ms else "tpm", wait_ms)

    def set_policy(self, policy: Flow, now_ms: float) -> None:
        old, self.policy = self.policy, policy
        self.request_at_ms = repriced(self.request_at_ms, old.request_ms, policy.request_ms, now_ms)
        self.token_at_ms = repriced(self.token_at_ms, old.token_ms, policy.token_ms, now_ms)

    def after(
        self, clocks: tuple[float, float], tokens: int, now_ms: float, replicas: int
    ) -> tuple[float, float]:
        """Its two quota clocks after one more request."""
        request_ms = self.policy.request_ms * replicas
        return (
            spend(clocks[0], request_ms, now_ms, max(0, BURST_MS - request_ms)),
            spend(clocks[1], tokens * self.policy.token_ms * replicas, now_ms, BURST_MS),
        )

    def spend_tokens(self, tokens: int, now_ms: float) -> None:
        self.token_at_ms = spend(self.token_at_ms, tokens * self.policy.token_ms, now_ms, BURST_MS)

    def is_idle(self, now_ms: float) -> bool:
        if max(self.touched_ms, self.request_at_ms, self.token_at_ms) >= now_ms - IDLE_MS:
            return False
        return not any(flow.waiting or flow.in_flight for flow in self.flows.values())

    def discard(self) -> None:
        """Break the cycle with its flows, so that it is freed without the garbage collector."""
        self.flows.clear()


@dataclass(slots=True, eq=False)
class FlowState:
    id: str
    tenant: TenantState
    priority: int
    # Tokens served divided by weight, and how much of that is still an estimate.
    virtual_time: float = 0
    unsettled: float = 0
    waiting: int = 0
    in_flight: int = 0
    # The groups in which it has a listed lane, by the age of that lane's head.
    heads: Ranking["GroupState"] = field(default_factory=Ranking)


@dataclass(slots=True, eq=False)
class ScopeState:
    """What has been learned about the rate limits of one credential and model."""

    tokens: TokenLimit = field(default_factory=lambda: TokenLimit(LEARNED_BURST_MS))
    call_at_ms: float = PAST
    call_ms: float = 0
    fades: bool = False
    learned_at_ms: float = PAST
    recent_calls: int = 0
    recent_since_ms: float = PAST
    flushed_at_ms: float = PAST
    in_flight: int = 0

    @property
    def free_at_ms(self) -> float:
        return max(self.call_at_ms, self.tokens.at_ms)

    def spacing_ms(self, now_ms: float) -> float:
        if not self.fades:
            return self.call_ms
        faded = self.call_ms * math.pow(0.5, ((now_ms - self.learned_at_ms) / FADE_MS) ** 3)
        return faded if faded >= 1 else 0

    def charge(self, tokens: CallTokens, now_ms: float, replicas: int) -> None:
        call_ms = self.spacing_ms(now_ms) * replicas
        self.call_at_ms = spend(self.call_at_ms, call_ms, now_ms, CALL_SLACK_MS)
        self.tokens.charge(tokens, now_ms)
        if now_ms - self.recent_since_ms > RECENT_MS:
            self.recent_calls, self.recent_since_ms = 0, now_ms
        self.recent_calls += 1
        self.in_flight += 1
        self.flushed_at_ms = now_ms

    def learn(self, pace: Pace, now_ms: float, replicas: int) -> None:
        if pace.call_ms:
            if not self.call_ms:
                self.call_at_ms = max(self.call_at_ms, self.flushed_at_ms + pace.call_ms)
            self.call_ms, self.fades, self.learned_at_ms = pace.call_ms, pace.fades, now_ms
        if pace.token_ms:
            self.tokens.set_rate(pace.token_ms * replicas, now_ms)
        if pace.pause_ms:
            self.call_at_ms = max(self.call_at_ms, now_ms + pace.pause_ms)
            self.recent_calls, self.recent_since_ms = 0, PAST

    def is_idle(self, now_ms: float) -> bool:
        memory_ms = PACE_MEMORY_MS if self.call_ms or self.tokens.token_ms else IDLE_MS
        return not self.in_flight and max(self.flushed_at_ms, self.free_at_ms) < now_ms - memory_ms


@dataclass(slots=True, eq=False)
class GroupState(FlushRule):
    lanes: dict[FlowState, deque[Entry]] = field(default_factory=dict)
    # For this many priorities from the top, its lanes are listed in their flows' heads.
    open: int = 0
    # The last flush skipped requests because of their length, so the next takes them in order.
    reordered: bool = False
    touched_ms: float = PAST

    @classmethod
    def starting(cls, rules: Rules) -> "GroupState":
        return cls(rules, rules.tuning, probe=rules.tuning.probe)

    def is_idle(self, now_ms: float) -> bool:
        return not self.lanes and not self.in_flight and self.touched_ms < now_ms - IDLE_MS


@dataclass(slots=True)
class Lease:
    """The queue's record of a permit that holds a slot."""

    high: bool
    group: GroupState | None = None
    scope: ScopeState | None = None
    # The tenant whose `max_in_flight` it counts against, if any.
    owner: str = ""
    # Its members' estimated tokens, and its group's `generation` when it was granted.
    tokens: int = 0
    generation: int = 0
    # Estimated tokens, and the weight at which they were charged.
    charges: dict[FlowState, tuple[int, float]] = field(default_factory=dict)
