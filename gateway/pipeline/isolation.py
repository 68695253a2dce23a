"""Quarantine: a tenant whose requests keep failing batches is batched apart until it stops.

No I/O, no clock.
"""

from gateway.errors import Code
from gateway.pipeline.response import Response

# Failed batches that put a tenant in quarantine, and how long it takes without a failure to leave.
_STRIKES = 2
QUARANTINE_MS = 30_000
# Under a request limit, its batches and its retries each get about one call in this many. The fair
# order goes by tokens, so it would let many small calls that fail crowd out everyone else's.
_CALL_SHARE = 4
_MAX_SPACING_MS = 2000
_MAX_TENANTS = 4096


def is_own_fault(response: Response) -> bool:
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

    @property
    def spacing_ms(self) -> float:
        """Between the calls of a tenant in quarantine."""
        return min(_CALL_SHARE * self.call_ms, _MAX_SPACING_MS)

    def holds(self, tenant: str, now_ms: float) -> bool:
        strikes, until_ms = self._strikes.get(tenant, (0, 0))
        return strikes >= _STRIKES and now_ms < until_ms

    def observe(self, tenant: str, response: Response, now_ms: float) -> None:
        """For a response that is an error."""
        if not (response.failed_batch or (self.holds(tenant, now_ms) and is_own_fault(response))):
            return
        strikes, until_ms = self._strikes.pop(tenant, (0, 0))
        # A timeout has cost the others too much to wait for a second one.
        added = _STRIKES if response.code is Code.upstream_timeout else 1
        self._strikes[tenant] = added + strikes * (now_ms < until_ms), now_ms + QUARANTINE_MS
        if len(self._strikes) > _MAX_TENANTS:
            del self._strikes[next(iter(self._strikes))]
