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

    def hold(self, tenant: TenantPolicy, more_bytes: int, own_bytes: int = 0) -> None:
        """A request that holds `own_bytes` wants more. Raises GatewayError.

        A request is not refused for its own size alone: MAX_BODY_MB decides that.
        """
        held = self._bytes.get(tenant.name, 0)
        if (held > own_bytes and held + more_bytes > self._max_bytes // 2) or (
            self.held_bytes > own_bytes and self.held_bytes + more_bytes > self._max_bytes
        ):
            raise GatewayError(Code.queue_full, "The gateway holds too many request bytes.")
        self._bytes[tenant.name] = held + more_bytes
        self.held_bytes += more_bytes

    def free(self, tenant: TenantPolicy, size: int) -> None:
        self.held_bytes -= size
        if left := self._bytes.pop(tenant.name, 0) - size:
            self._bytes[tenant.name] = left

    def admit(self, tenant: TenantPolicy) -> None:
        """Raises GatewayError if this tenant may not queue another request."""
        if sum(self.depth.get(tenant.name, ())) >= tenant.max_queued:
            raise GatewayError(Code.queue_full)

    def enter(self, tenant: TenantPolicy) -> None:
        self.depth.setdefault(tenant.name, [0, 0, 0])[tenant.priority] += 1

    def leave(self, tenant: TenantPolicy) -> None:
        waiting = self.depth[tenant.name]
        waiting[tenant.priority] -= 1
        if not any(waiting):
            del self.depth[tenant.name]
