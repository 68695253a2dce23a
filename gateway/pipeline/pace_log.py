"""The pauses and paces that this replica's calls have told the queue, kept for operators.

The queue's own record may be in Redis. No I/O. Time is an argument.
"""

import math
from typing import NamedTuple

from gateway.bounded import remember
from gateway.scheduling.constants import PACE_MEMORY_MS
from gateway.scheduling.local.state import ScopeState
from gateway.scheduling.model import Pace


class PaceInForce(NamedTuple):
    paused_ms: float
    # The spacing of calls and of tokens, or 0.
    call_ms: float
    token_ms: float
    # The spacing of calls is a guess from bare 429s, and not from rate-limit headers.
    is_guess: bool


_NOTHING = PaceInForce(0, 0, 0, False)
_NO_PACE = Pace(), -math.inf


class PaceLog:
    """By scope, which is a credential and a model."""

    def __init__(self) -> None:
        self._paused_until_ms: dict[str, float] = {}
        # The latest pace that spaced calls, and the latest that spaced tokens, each with its time.
        self._calls: dict[str, tuple[Pace, float]] = {}
        self._tokens: dict[str, tuple[Pace, float]] = {}

    def note(self, scope: str, pace: Pace, now_ms: float) -> None:
        if pace.pause_ms:
            until_ms = max(self._paused_until_ms.get(scope, 0), now_ms + pace.pause_ms)
            remember(self._paused_until_ms, scope, until_ms)
        if pace.call_ms:
            remember(self._calls, scope, (pace, now_ms))
        if pace.token_ms:
            remember(self._tokens, scope, (pace, now_ms))

    def in_force(self, now_ms: float, called_ms: float) -> dict[str, PaceInForce]:
        """`called_ms` is when the upstream was last called. A guess lasts while calls go on."""
        scopes = {*self._paused_until_ms, *self._calls, *self._tokens}
        paces = ((scope, self._of(scope, now_ms, called_ms)) for scope in scopes)
        return {scope: pace for scope, pace in paces if any(pace)}

    def _of(self, scope: str, now_ms: float, called_ms: float) -> PaceInForce:
        until_ms = self._paused_until_ms.get(scope, -math.inf)
        calls, calls_ms = self._calls.get(scope, _NO_PACE)
        tokens, tokens_ms = self._tokens.get(scope, _NO_PACE)
        used_ms = max(until_ms, calls_ms, tokens_ms, called_ms if calls.fades else -math.inf)
        if now_ms > used_ms + PACE_MEMORY_MS:
            return _NOTHING
        state = ScopeState(call_ms=calls.call_ms, fades=calls.fades, learned_at_ms=calls_ms)
        call_ms, paused_ms = state.spacing_ms(now_ms), max(0, until_ms - now_ms)
        return PaceInForce(paused_ms, call_ms, tokens.token_ms, calls.fades and call_ms > 0)
