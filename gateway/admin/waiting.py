"""Who is waiting just now, for how long, and what holds them up.

The queue keeps no reasons, and may be in Redis, so this is inferred from the limits in force.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.pace_log import PaceInForce
from gateway.pipeline.waiters import BatchWaiter, RequestWaiter
from gateway.telemetry.series import Label

# A wait that is this much longer than the one for a batch has some other cause.
_SPARE_MS = 100


class Wait(NamedTuple):
    """A tenant's oldest waiting request."""

    waited_ms: float
    # What it waits for. There are several where more than one limit could be the cause.
    causes: list[str]


def oldest_waits(dispatchers: Iterable[Dispatcher], label: Label, now_ms: float) -> dict[str, Wait]:
    """By tenant, as it is labelled."""
    waits: dict[str, Wait] = {}
    for dispatcher in dispatchers:
        oldest: dict[str, RequestWaiter] = {}
        for waiter in dispatcher.queued():
            tenant = waiter.request.head.tenant
            is_older = waiter.arrived_ms <= oldest.get(tenant.name, waiter).arrived_ms
            if is_older and not tenant.job_id:
                oldest[tenant.name] = waiter
        paces = dispatcher.sender.paces.in_force(now_ms, dispatcher.sender.last_call_ms)
        for name, waiter in oldest.items():
            waited_ms, name = now_ms - waiter.queued_ms, label.admit(name)
            if name not in waits or waited_ms > waits[name].waited_ms:
                pace = paces.get(waiter.group.rules.scope)
                waits[name] = Wait(waited_ms, _causes(dispatcher, waiter, pace, waited_ms))
    return waits


def _causes(
    dispatcher: Dispatcher, waiter: RequestWaiter, pace: PaceInForce | None, waited_ms: float
) -> list[str]:
    sender, quota = dispatcher.sender, waiter.request.flow
    limits, is_shared = sender.limits, dispatcher.scheduler.state == "shared"
    if pace and pace.paused_ms:
        return ["the end of a pause after a 429"]
    if limits.slots and sender.in_flight >= limits.slots - (quota.priority and limits.reserved):
        return ["a free slot at the upstream"]
    candidates = (
        (quota.request_ms, "its own rpm quota"),
        (quota.token_ms, "its own tpm quota"),
        (quota.max_in_flight, "its own max_in_flight quota"),
        (limits.call_ms or (pace and pace.call_ms), "the upstream's request limit"),
        (limits.token_ms or (pace and pace.token_ms), "the upstream's token limit"),
        (limits.slots and is_shared, "a free slot at the upstream"),
    )
    causes = [cause for is_limited, cause in candidates if is_limited]
    if isinstance(waiter, BatchWaiter) and waited_ms < dispatcher.upstream.max_wait_ms + _SPARE_MS:
        return ["its batch to fill", *causes]
    # With no limit, the adaptive controller holds it, or another replica has it in a call.
    return causes or ["a call to end" if is_shared else "an earlier call to end"]
