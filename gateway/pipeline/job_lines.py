"""Keeping jobs' lines out of the way of live requests, where low priority alone would not."""

from collections import Counter

from gateway.pipeline.accounting import derived_flow
from gateway.pipeline.tenants import has_quota
from gateway.pipeline.waiters import RequestWaiter
from gateway.scheduling.model import Flow, Limits

# A line that times out only queues again, so this merely has to be long.
LINE_TIMEOUT_MS = 3_600_000
# It stands for a tenant's id.
_ALL_JOBS = "0" * 16


class QueuedLines:
    """A tenant's lines share a flow with its live requests of low priority, and so its quota.

    A flow is served in order of arrival, so those requests are backdated to before any line.
    """

    def __init__(self) -> None:
        self._by_flow = Counter[str]()

    def enter(self, waiter: RequestWaiter) -> None:
        tenant = waiter.request.head.tenant
        if tenant.job_id:
            self._by_flow[tenant.flow.id] += 1
        elif tenant.flow.id in self._by_flow and waiter.head_start_ms < LINE_TIMEOUT_MS:
            waiter.head_start_ms += LINE_TIMEOUT_MS
            waiter.arrived_ms -= LINE_TIMEOUT_MS

    def leave(self, waiter: RequestWaiter) -> None:
        tenant = waiter.request.head.tenant
        if tenant.job_id:
            self._by_flow[tenant.flow.id] -= 1
            if not self._by_flow[tenant.flow.id]:
                del self._by_flow[tenant.flow.id]


def leaving_a_slot(flow: Flow, limits: Limits) -> Flow:
    """The flow for a line that goes alone, whose answer may outlast a live request's queue timeout.

    Such flows share one cap over all tenants and replicas. A quota is kept by the tenant's own
    flow, so a tenant that has one stays in that.
    """
    cap = limits.slots - limits.reserved - 1
    if cap < 1 or has_quota(flow):
        return flow
    own = derived_flow(f"lines {flow.tenant}", flow)
    return own._replace(max_in_flight=cap, derived_from=_ALL_JOBS)
