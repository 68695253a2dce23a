"""Admission control: the bounds on a replica's waiting requests and request bytes."""

from gateway.errors import Code, GatewayError
from gateway.pipeline.tenants import TenantPolicy


class AdmissionControl:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.held_bytes = 0
        self._bytes: dict[str, int] = {}
        # By tenant name, then by priority.
        self.depth: dict[str, list[int]] = {}

    def hold(self, tenant: TenantPolicy, more_bytes: int, own_bytes: int = 0) -> bool:
        """Whether a request that holds `own_bytes` gets more.

        A request is not refused for its own size alone: MAX_BODY_MB decides that.
        """
        held, total = self._bytes.get(tenant.name, 0), self.held_bytes + more_bytes
        if held > own_bytes and held + more_bytes > self._max_bytes // 2:
            return False
        if total > self._max_bytes and self.held_bytes > own_bytes:
            # Two tenants can fill it, so there is a little more for those who hold next to nothing.
            reserve = self._max_bytes // 16
            if held + more_bytes > reserve // 4 or total > self._max_bytes + reserve:
                return False
        self._bytes[tenant.name], self.held_bytes = held + more_bytes, total
        return True

    def is_over_share(self, tenant: TenantPolicy, more_bytes: int) -> bool:
        held = self._bytes.get(tenant.name, 0)
        return held > 0 and held + more_bytes > self._max_bytes // 2

    def free(self, tenant: TenantPolicy, size: int) -> None:
        self.held_bytes -= size
        if left := self._bytes.pop(tenant.name, 0) - size:
            self._bytes[tenant.name] = left

    def admit(self, tenant: TenantPolicy) -> None:
        """Raises GatewayError if this tenant may not queue another request."""
        if sum(self.depth.get(tenant.name, ())) >= tenant.max_queued and not tenant.job_id:
            raise GatewayError(
                Code.queue_full,
                f"This tenant may have {tenant.max_queued:,} requests waiting in the gateway "
                "(BATCHGATE_MAX_QUEUED_PER_TENANT, or its max_queued).",
            )

    def enter(self, tenant: TenantPolicy) -> None:
        if not tenant.job_id:
            self.depth.setdefault(tenant.name, [0, 0, 0])[tenant.priority] += 1

    def leave(self, tenant: TenantPolicy) -> None:
        if tenant.job_id:
            return
        waiting = self.depth[tenant.name]
        waiting[tenant.priority] -= 1
        if not any(waiting):
            del self.depth[tenant.name]
