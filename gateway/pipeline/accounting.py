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


class Billing(Enum):
    """What the upstream did with a call, as far as its cost goes."""

    PROCESSED = auto()
    # An error status, or no connection.
    REFUSED = auto()
    RATE_LIMITED = auto()
    # It timed out or was cancelled before any answer, so the upstream may have done the work.
    UNKNOWN = auto()


class Reading(NamedTuple):
    """What one request's part of a response showed of its usage."""

    reported: Usage | None = None
    # An estimate from the text that went by, for an API that generates text.
    output_tokens: int | None = None
    # False for a stream that stopped early, before its final counts.
    complete: bool = True


def usage_of(reading: Reading, estimate: Usage) -> Usage:
    reported, seen = reading.reported, reading.output_tokens
    if reported is None:
        return estimate if seen is None else estimate._replace(output_tokens=seen)
    if not reading.complete and seen and seen > reported.output_tokens:
        return reported._replace(output_tokens=seen, estimated=True)
    return reported


def usages_of(
    readings: Sequence[Reading], estimates: Sequence[Usage], total: Usage | None
) -> list[Usage]:
    """Each request's usage. A `total` for the whole call is divided in proportion to them."""
    if total and not all(each.reported for each in readings):
        # Real counts and estimates are not on one scale, so they cannot be weights together.
        readings = [each._replace(reported=None) for each in readings]
    own = [usage_of(*pair) for pair in zip(readings, estimates, strict=True)]
    return divide(total, own) if total else own


def cost(billing: Billing, usage: Usage) -> int:
    """The tokens that a call costs one request. Unless it was processed, `usage` is an estimate."""
    if billing is Billing.RATE_LIMITED:
        return 0
    tokens = usage.limited_tokens
    return min(tokens, REFUSED_TOKENS) if billing is Billing.REFUSED else tokens


def follow_up_flow(flow: Flow) -> Flow:
    """Where more work queues for a request that has already passed its tenant's quotas.

    This flow has no quota, so a retry neither counts as a request nor waits for one tenant's
    quota while it holds another's request. Its tokens are debited to their tenants afterwards.
    """
    twin = hashlib.blake2b(f"follow-up {flow.tenant}".encode(), digest_size=8).hexdigest()
    return Flow(f"{flow.priority}{twin}", flow.weight)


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
        twin = follow_up_flow(flow).id
        used[twin if twin in used else queued[0].id] += tokens
        debits[flow] = debits.get(flow, 0) + tokens
    return used, [Debit(*pair) for pair in debits.items()]


class Ledger:
    """One upstream's."""

    def __init__(self, scheduler: Scheduler, recorder: Recorder) -> None:
        self._scheduler, self._recorder = scheduler, recorder

    def settle(
        self,
        permit: Permit | None,
        payers: Sequence[Payer],
        billing: Billing,
        usages: Sequence[Usage],
        feedback: Feedback = NO_FEEDBACK,
    ) -> None:
        """Releases the permit, if the call needed one, and records what each payer used."""
        if permit:
            costs = [cost(billing, usage) for usage in usages]
            queued = [entry.flow for entry in permit.members]
            used, debits = allocate(queued, [payer.flow for payer in payers], costs)
            self._scheduler.release(permit, feedback._replace(used=used, debits=debits))
        if billing is Billing.PROCESSED:
            for payer, usage in zip(payers, usages, strict=True):
                self.record(payer, usage)

    def record(self, payer: Payer, usage: Usage) -> None:
        if isinstance(payer, RemoteRequest):
            # Only its origin knows its tenant's name.
            payer.usages.append(usage)
            return
        counts = usage.input_tokens, usage.cached_tokens, usage.output_tokens
        self._recorder.used(
            UsageRecord(payer.head.tenant.name, payer.model, *counts, usage.estimated)
        )
