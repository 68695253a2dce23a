"""The pauses and paces that this replica's calls have told the queue, kept for operators.

The queue's own record may be in Redis. No I/O. Time is an argument.
"""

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


class PaceLog:
    """By scope, which is a credential and a model."""

    def __init__(self) -> None:
        self._paused_until_ms: dict[str, float] = {}
        self._paces: dict[str, tuple[Pace, float]] = {}

    def note(self, scope: str, pace: Pace, now_ms: float) -> None:
        if pace.pause_ms:
            until_ms = max(self._paused_until_ms.get(scope, 0), now_ms + pace.pause_ms)
            remember(self._paused_until_ms, scope, until_ms)
        if pace.call_ms or pace.token_ms:
            remember(self._paces, scope, (pace, now_ms))

    def in_force(self, now_ms: float, called_ms: float) -> dict[str, PaceInForce]:
        """`called_ms` is when the upstream was last called. A guess lasts while calls go on."""
        found = {
            scope: PaceInForce(until_ms - now_ms, 0, 0, False)
            for scope, until_ms in self._paused_until_ms.items()
            if until_ms > now_ms
        }
        for scope, (pace, at_ms) in self._paces.items():
            if scope in found or now_ms < (called_ms if pace.fades else at_ms) + PACE_MEMORY_MS:
                state = ScopeState(call_ms=pace.call_ms, fades=pace.fades, learned_at_ms=at_ms)
                paused_ms = found[scope].paused_ms if scope in found else 0
                current = paused_ms, state.spacing_ms(now_ms), pace.token_ms
                if any(current):
                    found[scope] = PaceInForce(*current, pace.fades)
        return found
