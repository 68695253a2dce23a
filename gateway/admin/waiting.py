"""Who is waiting just now, for how long, and what holds them up.

The queue keeps no reasons, and may be in Redis, so the reason is inferred from the limits in force.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.pace_log import PaceInForce
from gateway.pipeline.request import Request
from gateway.pipeline.waiters import BatchWaiter, RequestWaiter
from gateway.telemetry.series import Label
from gateway.upstream.endpoint import Endpoint

# A wait that is this much longer than the one for a batch has some other cause.
_SPARE_MS = 100


class Wait(NamedTuple):
    """A tenant's oldest waiting request."""

    waited_ms: float
    # What it waits for. There are several where more than one limit could be the cause.
    causes: list[str]


def _in_calls(dispatchers: Sequence[Dispatcher]) -> Iterator[tuple[str, Endpoint, float]]:
    """For each of this replica's own requests in a call: its tenant, where to, and since when."""
    for dispatcher in dispatchers:
        for call, endpoint, began_ms in dispatcher.sender.unanswered.values():
            for request in call.requests:
                if isinstance(request, Request):
                    yield request.head.tenant.name, endpoint, began_ms


def unanswered(dispatchers: Sequence[Dispatcher], label: Label) -> Counter[str]:
    """Requests that have been sent and have no reply yet, by tenant as it is labelled."""
    return Counter(label.admit(name) for name, _, _ in _in_calls(dispatchers))


def oldest_waits(dispatchers: Sequence[Dispatcher], label: Label, now_ms: float) -> dict[str, Wait]:
    """By tenant, as it is labelled. A call counts as a wait only if its endpoint is silent."""
    waits: dict[str, Wait] = {}

    def note(tenant: str, wait: Wait) -> None:
        name = label.admit(tenant)
        waits[name] = max(wait, waits.get(name, wait))

    for name, endpoint, began_ms in _in_calls(dispatchers):
        if endpoint.recent_calls.state(now_ms)[0] == "silent":
            note(name, Wait(now_ms - began_ms, [f"a reply from {endpoint.label}"]))
    for dispatcher in dispatchers:
        oldest: dict[str, RequestWaiter] = {}
        for waiter in dispatcher.queued():
            tenant = waiter.request.head.tenant
            is_older = waiter.arrived_ms <= oldest.get(tenant.name, waiter).arrived_ms
            if is_older and not tenant.job_id:
                oldest[tenant.name] = waiter
        paces = dispatcher.sender.paces.in_force(now_ms, dispatcher.sender.last_call_ms)
        for name, waiter in oldest.items():
            waited_ms, pace = now_ms - waiter.queued_ms, paces.get(waiter.group.rules.scope)
            note(name, Wait(waited_ms, _causes(dispatcher, waiter, pace, waited_ms)))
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
