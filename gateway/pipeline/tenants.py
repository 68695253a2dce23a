"""Tenant policy: a tenant's share and quotas, and how long and where its requests may go."""

import hashlib
from dataclasses import dataclass

from gateway.config.file import Tenant
from gateway.config.settings import Settings
from gateway.scheduling.model import Flow, Priority, spacing_ms


@dataclass(slots=True)
class TenantPolicy:
    """For one tenant's requests of one priority."""

    name: str
    priority: Priority
    flow: Flow
    queue_timeout_ms: float
    max_queued: int
    isolate: bool = False
    # The upstreams that it may use; None for all.
    upstreams: tuple[str, ...] | None = None
    # Its latency target; 0 for none.
    latency_ms: float = 0
    # Patterns of the models that it may use; None for all.
    models: tuple[str, ...] | None = None
    # The job whose lines these are; 0 for live requests. A job bounds its own read-ahead, so its
    # lines count neither against the tenant's queue nor as timeouts.
    job_id: int = 0


def has_quota(flow: Flow) -> bool:
    return bool(flow.request_ms or flow.token_ms or flow.max_in_flight)


def fleet_key(settings: Settings) -> bytes:
    """The key of every hash that replicas must agree on, and that Redis must not reverse."""
    secret = (settings.fleet_secret or "").encode(errors="surrogateescape")
    return hashlib.blake2b(secret, person=b"batchgate").digest()


def keyed_digest(key: bytes, text: str) -> str:
    return hashlib.blake2b(text.encode(), key=key, digest_size=8).hexdigest()


def tenant_policy(
    settings: Settings,
    name: str,
    entry: Tenant,
    priority: Priority | None = None,
    queue_timeout_ms: int | None = None,
) -> TenantPolicy:
    """`priority` and `queue_timeout_ms` are what the caller asks for, and both have a ceiling."""
    asked = Priority[(entry.priority or "normal").upper()] if priority is None else priority
    priority = max(asked, Priority[entry.max_priority.upper()])
    flow_id = f"{priority:d}{keyed_digest(fleet_key(settings), name)}"
    quotas = spacing_ms(entry.rpm, margin=1), spacing_ms(entry.tpm, margin=1)
    ceiling_ms = entry.queue_timeout_ms or settings.queue_timeout_ms
    high_ms = settings.high_latency_ms if priority is Priority.HIGH else None
    return TenantPolicy(
        name,
        priority,
        Flow(flow_id, entry.weight, *quotas, entry.max_in_flight or 0),
        ceiling_ms if queue_timeout_ms is None else min(queue_timeout_ms, ceiling_ms),
        entry.max_queued or settings.max_queued_per_tenant,
        entry.isolate,
        entry.upstreams,
        min(filter(None, (entry.latency_ms, high_ms)), default=0),
        None if "*" in (entry.models or "*") else entry.models,
    )
