"""What an endpoint's recent calls show of it, for operators. No I/O. Time is an argument.

It decides nothing. `Health` does, but it counts only what is surely the endpoint's own fault,
and so is blind to a 429, to a caller's refused key, and to a call that is still hanging.
"""

import math
from typing import Literal, NamedTuple

from gateway.upstream.faults import Verdict

State = Literal["unused", "working", "degraded", "failing", "silent"]

_ERRORS_TO_FAIL = 3
# Errors with a success this recent may be one caller's own.
_SUCCESS_MS = 3000
# Errors that are further apart than this are separate troubles.
_QUIET_MS = 15_000
# The share of errors is a moving average over about this many calls.
_AVERAGED_CALLS, _DEGRADED_SHARE = 50, 0.05
# Silence counts after this long, and after twice the slowest recent reply.
_MIN_SILENCE_MS = 10_000
_SLOWEST_MEMORY_MS = 300_000
# After this long without a call, silence is counted afresh.
_IDLE_MS = 60_000


class CallError(NamedTuple):
    verdict: Verdict
    # 0 if the upstream sent none.
    status: int
    at_ms: float


class Outage(NamedTuple):
    began_ms: float
    ended_ms: float
    error: CallError


class RecentCalls:
    """Of calls that run a model: a server whose model has crashed may still list it."""

    def __init__(self) -> None:
        self.last_error: CallError | None = None
        self.last_outage: Outage | None = None
        self.errors_in_row = 0
        self.succeeded_ms = self.ended_ms = -math.inf
        # Calls that have no reply yet.
        self.open = 0
        self._error_share = 0.0
        self._working_since_ms = self._erring_since_ms = self._failing_since_ms = -math.inf
        # For how long calls have been open since its last reply, up to `_open_since_ms`.
        self._silence_ms = self._open_since_ms = 0.0
        self._slowest_ms = self._slowest_until_ms = 0.0

    def began(self, now_ms: float) -> None:
        if not self.open:
            self._open_since_ms = now_ms
            if self._silence_ms and now_ms > self.ended_ms + _IDLE_MS:
                self._silence_ms = 0
        self.open += 1

    def ended(self, verdict: Verdict, status: int, began_ms: float, now_ms: float) -> None:
        """A streamed call ends here with the head of its reply."""
        self.open -= 1
        self.ended_ms = now_ms
        # Without a held key, the verdict on a refused key or an empty account is "answered".
        if verdict is Verdict.ANSWERED and status != 401 and status != 402:
            self._silence_ms, self._open_since_ms = 0, now_ms
            if self.errors_in_row or self.succeeded_ms < 0:
                self._recover(now_ms)
            self.succeeded_ms = now_ms
            self._error_share *= 1 - 1 / _AVERAGED_CALLS
            if now_ms - began_ms > self._slowest_ms or now_ms > self._slowest_until_ms:
                self._slowest_ms = now_ms - began_ms
                self._slowest_until_ms = now_ms + _SLOWEST_MEMORY_MS
        elif verdict is Verdict.UNKNOWN:
            # Callers that give up before the gateway does must not hide a hang.
            if not self.open:
                self._silence_ms += now_ms - self._open_since_ms
        elif verdict is not Verdict.SILENT or self.succeeded_ms <= began_ms:
            self._silence_ms, self._open_since_ms = 0, now_ms
            self._err(CallError(verdict, status, now_ms), max(began_ms, self.succeeded_ms))
        else:
            # It has answered other calls meanwhile, so this one's timeout is no outage.
            self._note(CallError(verdict, status, now_ms))

    def _err(self, error: CallError, began_ms: float) -> None:
        if not self.errors_in_row:
            self._failing_since_ms = began_ms
        self.errors_in_row += 1
        self._note(error)

    def _note(self, error: CallError) -> None:
        if not self.last_error or error.at_ms > self.last_error.at_ms + _QUIET_MS:
            self._erring_since_ms = error.at_ms
        self.last_error = error
        self._error_share += (1 - self._error_share) / _AVERAGED_CALLS

    def _recover(self, now_ms: float) -> None:
        if self.last_error and self._is_failing(self.last_error.at_ms):
            self.last_outage = Outage(self._failing_since_ms, now_ms, self.last_error)
            self._working_since_ms, self._error_share = now_ms, 0
        elif self.succeeded_ms < 0:
            self._working_since_ms = now_ms
        self.errors_in_row = 0

    def _is_failing(self, now_ms: float) -> bool:
        return self.errors_in_row >= _ERRORS_TO_FAIL and now_ms > self.succeeded_ms + _SUCCESS_MS

    def silence_ms(self, now_ms: float) -> float:
        """For how long calls have been waiting on it without any reply."""
        if self.open:
            return self._silence_ms + now_ms - self._open_since_ms
        return self._silence_ms if now_ms <= self.ended_ms + _IDLE_MS else 0

    @property
    def max_silence_ms(self) -> float:
        return max(_MIN_SILENCE_MS, 2 * self._slowest_ms)

    def state(self, now_ms: float) -> tuple[State, float]:
        """And since when."""
        if self._is_failing(now_ms):
            return "failing", self._failing_since_ms
        if (silence_ms := self.silence_ms(now_ms)) > self.max_silence_ms:
            return "silent", now_ms - silence_ms
        if self.last_error:
            is_latest = self.errors_in_row and now_ms > self.succeeded_ms + _SUCCESS_MS
            is_recent = now_ms <= self.last_error.at_ms + _QUIET_MS
            if is_latest or (is_recent and self._error_share >= _DEGRADED_SHARE):
                return "degraded", self._erring_since_ms
        return ("working" if self.succeeded_ms >= 0 else "unused"), self._working_since_ms
