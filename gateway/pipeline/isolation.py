"""Quarantine: a tenant whose requests keep failing batches is batched apart until it stops.

No I/O, no clock.
"""

import math

from gateway.errors import Code
from gateway.pipeline.response import Response
from gateway.pipeline.retry import Cause, History, M, Step

# Failed batches that put a tenant in quarantine, and how long it takes without a failure to leave.
_STRIKES = 2
QUARANTINE_MS = 30_000
# Under a request limit, its batches and its retries each get about one call in this many. The fair
# order goes by tokens, so it would let many small calls that fail crowd out everyone else's.
_CALL_SHARE = 4
_MAX_SPACING_MS = 2000
# When this many merged calls of one batch have failed, it was not by chance.
_CONCLUSIVE_FAILURES = 4
_MAX_TENANTS = 4096


def _is_own_fault(response: Response) -> bool:
    """Whether the request itself may have caused this, as opposed to its key or a limit."""
    is_shared = response.status in (401, 402, 429) or response.code is Code.queue_timeout
    return response.status >= 400 and not is_shared


class Quarantine:
    """One upstream's, as this replica's own requests show it."""

    def __init__(self) -> None:
        # By tenant: its strikes, and when they lapse. The latest to fail comes last.
        self._strikes: dict[str, tuple[int, float]] = {}
        # What the upstream's request limit, configured or learned, puts between calls.
        self.call_ms = 0.0
        # Until then the upstream is known to fail calls that hold no bad input.
        self._flaky_until_ms = -math.inf

    @property
    def spacing_ms(self) -> float:
        """Between the calls of a tenant in quarantine."""
        return min(_CALL_SHARE * self.call_ms, _MAX_SPACING_MS)

    def holds(self, tenant: str, now_ms: float) -> bool:
        strikes, until_ms = self._strikes.get(tenant, (0, 0))
        return strikes >= _STRIKES and now_ms < until_ms

    def assign_blame(self, step: Step[M], history: History, cause: Cause, now_ms: float) -> None:
        """Marks the response of a request that failed its batch. `cause` is the first failure's."""
        if not history.successes:
            return
        for members, failure in step.fail:
            response, is_conclusive = (
                failure.response,
                history.merged_failures >= _CONCLUSIVE_FAILURES,
            )
            response.failed_batch = (
                len(members) == 1
                and _is_own_fault(response)
                and (is_conclusive or not self._may_be_chance(response, now_ms))
            )
        is_over = not (history.in_flight or step.calls)
        if is_over and not history.lone_failures and cause in (Cause.SERVER, Cause.OUTAGE):
            self._flaky_until_ms = now_ms + QUARANTINE_MS

    def _may_be_chance(self, response: Response, now_ms: float) -> bool:
        is_server_error = response.status >= 500 and response.code is not Code.upstream_timeout
        return is_server_error and now_ms < self._flaky_until_ms

    def observe(self, tenant: str, response: Response, now_ms: float) -> None:
        """For a response that is an error."""
        renews = self.holds(tenant, now_ms) and _is_own_fault(response)
        if not (response.failed_batch or (renews and not self._may_be_chance(response, now_ms))):
            return
        strikes, until_ms = self._strikes.pop(tenant, (0, 0))
        # A timeout has cost the others too much to wait for a second one.
        added = _STRIKES if response.code is Code.upstream_timeout else 1
        self._strikes[tenant] = added + strikes * (now_ms < until_ms), now_ms + QUARANTINE_MS
        if len(self._strikes) > _MAX_TENANTS:
            del self._strikes[next(iter(self._strikes))]
