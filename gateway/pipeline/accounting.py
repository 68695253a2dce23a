"""Accounting: what a call costs each of its requests, and whose limits and quotas pay for it.

The scheduler charges a call's estimate when it grants the permit. When the call ends, the ledger
settles the difference. Every call is settled here, whether merged, alone or retried.
"""

import hashlib
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from gateway.batching.usage import Usage, divide
from gateway.pipeline.request import Request
from gateway.pipeline.wire import RemoteRequest
from gateway.scheduling.model import NO_FEEDBACK, Debit, Feedback, Flow, Permit, Scheduler
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.records import UsageRecord

# What a refused call costs a request at most. If it cost its estimate, one oversized request would
# use up everyone's limit by being refused. If it were free, a flood of them would keep its place.
REFUSED_TOKENS = 64

Payer = Request | RemoteRequest


class CallOutcome(Enum):
    """What the upstream did with a call, as far as its cost goes."""

    PROCESSED = auto()
    # An error status, or no connection.
    REFUSED = auto()
    RATE_LIMITED = auto()
    # It timed out or was cancelled before any answer, so the upstream may have done the work.
    UNKNOWN = auto()


class ObservedUsage(NamedTuple):
    """What one request's part of a response showed of its usage."""

    reported: Usage | None = None
    # An estimate from the text that went by, for an API that generates text.
    output_tokens: int | None = None
    # False for a stream that stopped early, before its final counts.
    complete: bool = True


def usage_of(observed: ObservedUsage, estimate: Usage) -> Usage:
    reported, seen = observed.reported, observed.output_tokens
    if reported is None:
        return estimate if seen is None else estimate._replace(output_tokens=seen)
    if not observed.complete and seen and seen > reported.output_tokens:
        return reported._replace(output_tokens=seen, estimated=True)
    return reported


def usages_of(
    observations: Sequence[ObservedUsage], estimates: Sequence[Usage], total: Usage | None
) -> list[Usage]:
    """Each request's usage. A `total` for the whole call is divided in proportion to them."""
    if total and not all(each.reported for each in observations):
        # Real counts and estimates are not on one scale, so they cannot be weights together.
        observations = [each._replace(reported=None) for each in observations]
    own = [usage_of(*pair) for pair in zip(observations, estimates, strict=True)]
    return divide(total, own) if total else own


def cost(outcome: CallOutcome, usage: Usage) -> int:
    """The tokens that a call costs one request. Unless it was processed, `usage` is an estimate."""
    if outcome is CallOutcome.RATE_LIMITED:
        return 0
    tokens = usage.limited_tokens
    return min(tokens, REFUSED_TOKENS) if outcome is CallOutcome.REFUSED else tokens


def derived_flow(purpose: str, flow: Flow) -> Flow:
    tenant = hashlib.blake2b(purpose.encode(), digest_size=8).hexdigest()
    return flow._replace(id=f"{flow.priority}{tenant}", request_ms=0, derived_from=flow.owner)


def follow_up_flow(flow: Flow) -> Flow:
    """Where a request queues again once it has counted against its tenant's `rpm`.

    It still keeps to the pace of the tenant's `tpm`, and the tenant is debited afterwards.
    """
    return derived_flow(f"follow-up {flow.tenant}", flow)


def retry_flow(flows: Sequence[Flow]) -> Flow:
    """Where a retry for these flows' requests queues. Each tenant is debited afterwards.

    It has no quota, so that one tenant's quota cannot hold up another's request.
    """
    first = min(flows, key=lambda flow: flow.priority)
    if any(flow.tenant != first.tenant for flow in flows):
        return derived_flow("retry", Flow(first.id))
    return derived_flow(f"retry {first.tenant}", first._replace(token_ms=0))


def allocate(
    queued: Sequence[Flow], payers: Sequence[Flow], costs: Sequence[int]
) -> tuple[dict[str, int], list[Debit]]:
    """The tokens used by each flow that `queued` for a permit, and debits for other `payers`."""
    used = dict.fromkeys([flow.id for flow in queued], 0)
    debits: dict[Flow, int] = {}
    for flow, tokens in zip(payers, costs, strict=True):
        if flow.id in used:
            used[flow.id] += tokens
            continue
        follow_up = follow_up_flow(flow).id
        used[follow_up if follow_up in used else queued[0].id] += tokens
        debits[flow] = debits.get(flow, 0) + tokens
    return used, [Debit(*pair) for pair in debits.items()]


class Ledger:
    """One upstream's."""

    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder

    def release(
        self,
        permit: Permit,
        payers: Sequence[Payer],
        costs: Sequence[int],
        feedback: Feedback = NO_FEEDBACK,
    ) -> None:
        """Frees the permit's slot, and settles its estimate on what the call cost each payer."""
        queued = [entry.flow for entry in permit.members]
        used, debits = allocate(queued, [payer.flow for payer in payers], costs)
        self._scheduler.release(permit, feedback._replace(used=used, debits=debits))

    def record(self, payer: Payer, usage: Usage) -> None:
        """Counts what a processed call used, whether or not it needed a permit."""
        if isinstance(payer, RemoteRequest):
            # Only its origin knows its tenant's name.
            payer.usages.append(usage)
            return
        input_tokens, output_tokens, cached_tokens, _, estimated = usage
        tenant, model = payer.head.tenant.name, payer.model
        self._recorder.used(
            UsageRecord(tenant, model, input_tokens, cached_tokens, output_tokens, estimated)
        )
