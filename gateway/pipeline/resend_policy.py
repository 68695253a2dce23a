"""When a call that failed is sent again as it is, and the retry budget. No I/O, no clock.

A *move* goes to another endpoint at once, because that is known to be harmless. A *retry* is one of
the operator's RETRIES: it backs off, and may repeat work. What this policy gives up on goes to the
one in retry.py, which takes merged calls apart.
"""

from collections import Counter, deque
from enum import Enum, auto
from typing import NamedTuple

from gateway.pipeline.retry import Cause
from gateway.upstream.faults import Verdict

_FIRST_BACKOFF_MS, _MAX_BACKOFF_MS = 250, 8000
BUDGET_WINDOW_MS, BUDGET_SHARE, MIN_BUDGET = 10_000, 0.2, 10
_BUCKET_MS = 500


class Action(Enum):
    MOVE = auto()
    RETRY = auto()
    STOP = auto()


class Attempt(NamedTuple):
    """A call that has just failed."""

    verdict: Verdict
    cause: Cause
    retries_left: int
    # The pool has an endpoint that it has not tried: any, and one that is healthy and not paused.
    has_untried: bool = False
    has_ready: bool = False
    # Sending it twice changes nothing.
    is_idempotent: bool = False
    # Its body is passed on as it arrives, and cannot be read again.
    is_upload: bool = False
    is_merged: bool = False
    # Its requests go back to the queue after a temporary 429, whatever RETRIES is.
    is_requeued: bool = False


def next_action(attempt: Attempt) -> Action:
    verdict, cause = attempt.verdict, attempt.cause
    retry = Action.RETRY if attempt.retries_left > 0 else Action.STOP
    if verdict is Verdict.NEVER_SENT:
        # Even to an ejected endpoint, which may be back by now.
        return Action.MOVE if attempt.has_untried else retry
    if verdict in (Verdict.ANSWERED, Verdict.UNKNOWN) or attempt.is_upload or cause is Cause.OPTION:
        return Action.STOP
    # One item may cause silence. Splitting finds that out in one more timeout, and also moves.
    is_split = attempt.is_merged and verdict is Verdict.SILENT
    if attempt.is_idempotent and attempt.has_ready and not is_split:
        return Action.MOVE
    if verdict in (Verdict.RATE_LIMITED, Verdict.OUT_OF_QUOTA) and cause is Cause.RATE_LIMITED:
        return Action.STOP if attempt.is_requeued else retry
    if verdict in (Verdict.KEY_REFUSED, Verdict.UNPAID):
        return retry if attempt.has_ready else Action.STOP
    if verdict in (Verdict.LOST, Verdict.SERVER_ERROR) and cause in (Cause.FINAL, Cause.OUTAGE):
        return retry
    return Action.STOP


def backoff_ms(retries: int, jitter: float) -> float:
    """Before the retry that follows this many. `jitter` is a random number from 0 to 1."""
    return min(_FIRST_BACKOFF_MS << retries, _MAX_BACKOFF_MS) * (1 + jitter) / 2


class RetryBudget:
    """Keeps retries from multiplying the load on an upstream that is failing."""

    def __init__(self) -> None:
        # The start of each bucket, and its first attempts.
        self._buckets: deque[list[float]] = deque()
        self._retries: deque[tuple[float, str]] = deque()
        self._by_tenant: Counter[str] = Counter()

    def count_call(self, now_ms: float) -> None:
        if self._buckets and now_ms < self._buckets[-1][0] + _BUCKET_MS:
            self._buckets[-1][1] += 1
        else:
            self._expire(now_ms)
            self._buckets.append([now_ms, 1])

    def take(self, tenant: str, now_ms: float) -> bool:
        """A tenant that has used it up leaves others their equal share, within twice the budget."""
        self._expire(now_ms)
        budget = max(MIN_BUDGET, BUDGET_SHARE * sum(calls for _, calls in self._buckets))
        own, total = self._by_tenant[tenant] + 1, len(self._retries) + 1
        tenants = len(self._by_tenant) + (own == 1)
        if total > budget and (own > budget / tenants or total > 2 * budget):
            return False
        self._retries.append((now_ms, tenant))
        self._by_tenant[tenant] = own
        return True

    def _expire(self, now_ms: float) -> None:
        since_ms = now_ms - BUDGET_WINDOW_MS
        while self._buckets and self._buckets[0][0] <= since_ms:
            self._buckets.popleft()
        while self._retries and self._retries[0][0] <= since_ms:
            tenant = self._retries.popleft()[1]
            self._by_tenant[tenant] -= 1
            if not self._by_tenant[tenant]:
                del self._by_tenant[tenant]
