"""The bounds on what one replica holds: waiting requests, and request bytes."""

from gateway.errors import Code, GatewayError
from gateway.pipeline.request import TenantPolicy


class AdmissionControl:
    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self.held_bytes = 0
        self._bytes: dict[str, int] = {}
        # By tenant name, then by priority.
        self.depth: dict[str, list[int]] = {}

    def hold(self, terms: TenantPolicy, more_bytes: int, own_bytes: int = 0) -> None:
        """A request that holds `own_bytes` wants more. Raises GatewayError.

        A request is not refused for its own size alone: MAX_BODY_MB decides that.
        """
        tenant = terms.tenant
        held = self._bytes.get(tenant, 0)
        if (held > own_bytes and held + more_bytes > self._most_bytes // 2) or (
            self.held_bytes > own_bytes and self.held_bytes + more_bytes > self._most_bytes
        ):
            raise GatewayError(Code.queue_full, "The gateway holds too many request bytes.")
        self._bytes[tenant] = held + more_bytes
        self.held_bytes += more_bytes

    def free(self, terms: TenantPolicy, size: int) -> None:
        self.held_bytes -= size
        if left := self._bytes.pop(terms.tenant, 0) - size:
            self._bytes[terms.tenant] = left

    def admit(self, terms: TenantPolicy) -> None:
        """Raises GatewayError if this tenant may not queue another request."""
        if sum(self.depth.get(terms.tenant, ())) >= terms.max_queued:
            raise GatewayError(Code.queue_full)

    def enter(self, terms: TenantPolicy) -> None:
        self.depth.setdefault(terms.tenant, [0, 0, 0])[terms.flow.priority] += 1

    def leave(self, terms: TenantPolicy) -> None:
        waiting = self.depth[terms.tenant]
        waiting[terms.flow.priority] -= 1
        if not any(waiting):
            del self.depth[terms.tenant]
