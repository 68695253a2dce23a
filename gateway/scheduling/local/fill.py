"""Choosing a batch's members from the lanes of one batch group. fill.lua does the same."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gateway.scheduling.constants import LENGTH_SPREAD
from gateway.scheduling.local.caps import Caps
from gateway.scheduling.local.gcra import PAST
from gateway.scheduling.local.state import FlowState, GroupState, TenantState
from gateway.scheduling.model import Entry, Priority

_CAPPED_RANK = len(Priority) + 1


class BatchBudget(NamedTuple):
    items: int
    tokens: float
    # For a number of requests, the tokens that padding every item to the longest may add.
    padding: Callable[[int], float]


def choose(group: GroupState, order: Iterator[Entry], max_tokens: float) -> list[Entry]:
    """The next batch, from the group's entries in fair order."""
    budget = BatchBudget(group.rules.max_items, max_tokens, group.max_padding)
    in_order, group.reordered = group.reordered, False
    has_backlog = group.items > budget.items or group.tokens > budget.tokens
    if not group.rules.by_length or in_order or not has_backlog:
        return _fitting(order, budget)
    window = _fitting(order, BatchBudget(2 * budget.items, 2 * budget.tokens, lambda _: math.inf))
    similar = _by_length(window, budget)
    group.reordered = similar is not None
    return similar or _fitting(window, budget)


def fair_order(
    group: GroupState, lead: FlowState, caps: Caps, now_ms: float, replicas: int, *, only_high: bool
) -> Iterator[Entry]:
    """The lead's oldest request, then the others by priority and virtual time, within quotas."""
    policy = lead.tenant.policy
    if len(group.lanes) == 1 and not (policy.request_ms or policy.token_ms):
        yield from group.lanes[lead]
        return
    # The lead's priority comes first: that is how a starved priority gets its share.
    # Tenants at their `max_in_flight` count as a priority below all others.
    lanes = [
        (
            (-1 if flow.priority == lead.priority else flow.priority)
            + (_CAPPED_RANK if caps.is_reached(flow.tenant.policy) else 0),
            PAST if flow is lead else flow.virtual_time,
            flow.id,
            flow.virtual_time,
            flow,
            iter(lane),
        )
        for flow, lane in group.lanes.items()
        if not (only_high and (flow.priority or caps.is_reached(flow.tenant.policy)))
    ]
    heapq.heapify(lanes)
    clocks: dict[TenantState, tuple[float, float]] = {}
    while lanes:
        rank, _, _, virtual_time, flow, lane = lanes[0]
        tenant, entry = flow.tenant, next(lane, None)
        policy = tenant.policy
        if entry and (policy.request_ms or policy.token_ms):
            before = clocks.get(tenant) or (tenant.request_at_ms, tenant.token_at_ms)
            if max(before) > now_ms:
                entry = None
            else:
                clocks[tenant] = tenant.after(before, entry.tokens, now_ms, replicas)
        if entry is None:
            heapq.heappop(lanes)
            continue
        yield entry
        virtual_time += entry.tokens / policy.weight
        heapq.heapreplace(lanes, (rank, virtual_time, flow.id, virtual_time, flow, lane))


def _fitting(entries: Iterator[Entry] | list[Entry], budget: BatchBudget) -> list[Entry]:
    """As many from the front as fit, and at least one."""
    taken: list[Entry] = []
    max_items, max_tokens, max_padding = budget
    items = tokens = 0
    longest = 0.0
    for entry in entries:
        items += entry.items
        tokens += entry.tokens
        longest = max(longest, entry.tokens / entry.items)
        padding = items * longest - tokens
        is_padded = padding > 0 and padding > max_padding(len(taken))
        if taken and (items > max_items or tokens > max_tokens or is_padded):
            break
        taken.append(entry)
    return taken


def _by_length(window: list[Entry], budget: BatchBudget) -> list[Entry] | None:
    """Of the next two batches, the short or the long requests: whichever include the first.

    None if that gains nothing, or would delay anyone by more than one batch.
    """
    first = window[0]
    if any(entry.urgent or entry.flow.id[0] != first.flow.id[0] for entry in window):
        return None
    ordered = sorted(window, key=_length)
    if _length(ordered[-1]) < LENGTH_SPREAD * _length(ordered[0]):
        return None
    short = _fitting(ordered, budget)
    long = ordered[len(short) :]
    if not long or len(_fitting(long, budget)) < len(long):
        return None
    return short if first in short else long


def _length(entry: Entry) -> float:
    return entry.tokens / entry.items
