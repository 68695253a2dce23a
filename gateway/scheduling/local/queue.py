"""One upstream's queue, in memory and without I/O. Time is an argument.

The order is strict priority, with a minimum share for the lower ones, and within a priority
virtual-time fair queueing: a flow's virtual time advances by the tokens that it is served, divided
by its weight, and the flow with the lowest goes next.

A *lane* is one flow's requests in one batch group, oldest first. A group that is due is *open*:
its lanes are listed under their flows, and the flows with a listed lane are ranked by virtual time.
The first flow's oldest listed lane leads the next batch. A group that turns out not to be due any
more is closed, with a timer to look at it again. While its scope is in token debt, a group can be
open for high priority alone.
"""

import math
import os
from collections import deque

from gateway.scheduling.constants import IDLE_MS, MAX_SKIPS, PACED_BACKLOG_MS, RECHECK_MS
from gateway.scheduling.local.capacity import Capacity
from gateway.scheduling.local.caps import Caps, capped_owner
from gateway.scheduling.local.fill import choose, fair_order
from gateway.scheduling.local.gcra import NO_TOKENS, PAST
from gateway.scheduling.local.ranking import Ranking
from gateway.scheduling.local.state import FlowState, GroupState, Lease, ScopeState, TenantState
from gateway.scheduling.model import (
    Entry,
    Feedback,
    Flow,
    FlushPolicy,
    Limits,
    Permit,
    Priority,
    QuotaWait,
)

_ALL = len(Priority)


class Queue:
    def __init__(self, limits: Limits, replicas: int = 1, first_call_ms: float = PAST) -> None:
        """With `replicas` above 1, it keeps to that fraction of every limit."""
        self._replicas = replicas
        self._capacity = Capacity(limits, replicas, first_call_ms)
        self._caps = Caps(replicas)
        self._entries: dict[Entry, tuple[GroupState, FlowState]] = {}
        self._groups: dict[str, GroupState] = {}
        self._tenants: dict[str, TenantState] = {}
        self._scopes: dict[str, ScopeState] = {}
        self._leases: dict[str, Lease] = {}
        self._ready: list[Ranking[FlowState]] = [Ranking() for _ in Priority]
        # Each priority's virtual time. A returning flow starts there, so idling earns nothing.
        self._virtual_clock = [0.0 for _ in Priority]
        self._skips = [0 for _ in Priority]
        self._timers: Ranking[GroupState | TenantState] = Ranking()
        self._changed: dict[GroupState, None] = {}
        self._swept_ms = PAST

    def set_limits(self, limits: Limits, now_ms: float) -> None:
        self._capacity.set_limits(limits, now_ms)

    @property
    def entries(self) -> list[Entry]:
        return list(self._entries)

    @property
    def records(self) -> int:
        """How much it remembers. 0 once it has been idle for a while."""
        return len(self._groups) + len(self._tenants) + len(self._scopes) + len(self._leases)

    def add(self, entry: Entry, now_ms: float) -> None:
        rules = entry.group.rules
        group = self._groups.get(entry.group.key)
        if group is None or group.is_idle(now_ms):
            group = self._groups[entry.group.key] = GroupState.starting(rules)
        flow = self._activate(entry.flow, now_ms)
        group.rules, tenant = rules, flow.tenant
        if tenant.policy != entry.flow:
            recapped = tenant.capped and tenant.policy.max_in_flight != entry.flow.max_in_flight
            tenant.set_policy(entry.flow, now_ms)
            if tenant.blocked or recapped:
                self._timers.set(tenant, tenant.free_at_ms if tenant.blocked else now_ms)
        self._entries[entry] = group, flow
        flow.waiting += 1
        group.items += entry.items
        group.tokens += entry.tokens
        group.urgent += entry.urgent
        if entry.arrived_ms < group.oldest_ms:
            group.oldest_ms = entry.arrived_ms
        if group.expected:
            group.expected -= 1
        lane = group.lanes.get(flow)
        if lane is None:
            lane = group.lanes[flow] = deque()
        if lane and lane[-1].arrived_ms > entry.arrived_ms:
            # A requeued request keeps its place.
            place = next(i for i, other in enumerate(lane) if other.arrived_ms > entry.arrived_ms)
            lane.insert(place, entry)
        else:
            lane.append(entry)
        if group.open < _ALL:
            self._changed[group] = None
        if flow.priority < group.open and lane[0] is entry:
            self._list(group, flow)

    def remove(self, entry: Entry, now_ms: float) -> bool:
        """False if it is not waiting."""
        if entry not in self._entries:
            return False
        group, flow = self._take(entry)
        self._after_taking(group, flow, now_ms)
        return True

    def quota_wait(self, flow: Flow, now_ms: float) -> QuotaWait | None:
        """None unless the tenant's own quota is holding its requests."""
        tenant = self._tenants.get(flow.tenant)
        if tenant is None:
            return None
        return tenant.quota_wait(now_ms, at_cap=self._caps.is_reached(tenant.policy))

    def drain(self) -> None:
        """Nothing that is waiting waits for its batch to fill any longer."""
        for entry, (group, _) in self._entries.items():
            group.urgent += not entry.urgent
            entry.urgent = True
            self._changed[group] = None

    def adopt(self, permit: Permit) -> None:
        """Count a call that another queue granted."""
        self._hold(permit, Lease(permit.high, owner=permit.capped_owner))

    def release(self, permit: Permit, feedback: Feedback, now_ms: float) -> None:
        lease = self._leases.pop(permit.id, None)
        if lease is None:
            return
        self._capacity.free(high=lease.high)
        estimated = used = NO_TOKENS
        for flow, (estimate, weight) in lease.charges.items():
            extra = feedback.used.get(flow.id, estimate) - estimate if feedback.used else 0
            estimated = estimated.plus(flow.priority, estimate)
            used = used.plus(flow.priority, estimate + extra)
            flow.in_flight -= 1
            flow.unsettled = flow.unsettled - estimate / weight if flow.in_flight else 0
            self._settle(flow, extra, weight, now_ms)
        for policy, tokens in feedback.debits:
            flow = self._activate(policy, now_ms)
            self._settle(flow, tokens, flow.tenant.policy.weight, now_ms)
        for name in self._caps.free(lease.owner) if lease.owner else ():
            if (tenant := self._tenants.get(name)) and tenant.capped:
                self._timers.set(tenant, now_ms)
        self._capacity.tokens.charge(used, now_ms, before=estimated)
        if scope := lease.scope:
            scope.in_flight -= 1
            scope.tokens.charge(used, now_ms, before=estimated)
            if feedback.pace:
                scope.learn(feedback.pace, now_ms, self._replicas)
        if group := lease.group:
            group.end_call(lease.tokens, lease.generation, now_ms)
            if feedback.tuning:
                group.retune(feedback.tuning)
            group.touched_ms = now_ms
            group.expect(feedback.answered, now_ms)
            self._changed[group] = None

    def flush(self, now_ms: float) -> list[Permit]:
        """Every batch that may go now."""
        while self._timers and self._timers.first()[0] <= now_ms:
            woken = self._timers.first()[1]
            self._timers.discard(woken)
            if isinstance(woken, GroupState):
                self._changed[woken] = None
            else:
                self._unblock(woken)
        for group in self._changed:
            if group.lanes and group.open < _ALL:
                self._review(group, now_ms)
        self._changed.clear()
        permits = []
        while picked := self._pick(now_ms):
            permits.append(self._dispatch(*picked, now_ms))
        if now_ms - self._swept_ms > IDLE_MS / 2:
            self._forget(now_ms)
        return permits

    def wake_at_ms(self, now_ms: float) -> float:
        """When `flush` should be called next, if nothing is added or released before."""
        wake_ms = self._swept_ms + IDLE_MS if self.records else math.inf
        if self._timers:
            wake_ms = min(wake_ms, self._timers.first()[0])
        for priority, ready in enumerate(self._ready):
            if ready:
                wake_ms = min(wake_ms, self._capacity.free_at_ms(priority, now_ms))
        return wake_ms

    def _activate(self, policy: Flow, now_ms: float) -> FlowState:
        """Its record, created if need be, and caught up if it has nothing waiting."""
        name, priority = policy.tenant, policy.priority
        tenant = self._tenants.get(name)
        if tenant is None or tenant.is_idle(now_ms):
            if tenant:
                tenant.discard()
            tenant = self._tenants[name] = TenantState(policy, touched_ms=now_ms)
        flow = tenant.flows.get(priority)
        if flow is None:
            flow = tenant.flows[priority] = FlowState(policy.id, tenant, priority)
        if not flow.waiting:
            self._catch_up(flow)
        return flow

    def _catch_up(self, flow: FlowState) -> None:
        flow.virtual_time = max(
            flow.virtual_time, self._virtual_clock[flow.priority] + flow.unsettled
        )

    def _rank(self, flow: FlowState) -> None:
        ready = self._ready[flow.priority]
        if flow.heads and not (flow.tenant.blocked or flow.tenant.capped):
            if flow not in ready:
                self._catch_up(flow)
            ready.set(flow, flow.virtual_time, flow.id)
        else:
            ready.discard(flow)

    def _list(self, group: GroupState, flow: FlowState) -> None:
        lane = group.lanes.get(flow)
        if lane and flow.priority < group.open:
            flow.heads.set(group, lane[0].arrived_ms)
        else:
            flow.heads.discard(group)
        self._rank(flow)

    def _unblock(self, tenant: TenantState) -> None:
        tenant.blocked = tenant.capped = False
        for flow in tenant.flows.values():
            self._rank(flow)

    def _review(self, group: GroupState, now_ms: float) -> None:
        """Open it for the priorities for which it is due, and set a timer for the others."""
        due_ms = high_due_ms = group.due_at_ms(self._capacity.limits.slots, now_ms)
        if scope := self._scopes.get(group.rules.scope):
            due_ms = high_due_ms = max(due_ms, scope.call_at_ms)
            due_ms = max(due_ms, min(scope.tokens.at_ms, now_ms + RECHECK_MS))
            if not scope.tokens.high_allowance(now_ms):
                high_due_ms = due_ms
        if due_ms <= now_ms:
            opened = _ALL
            self._timers.discard(group)
        else:
            opened = int(high_due_ms <= now_ms)
            self._timers.set(group, due_ms if opened else high_due_ms)
        if opened != group.open:
            group.open = opened
            for flow in group.lanes:
                self._list(group, flow)

    def _front(self, priority: int, now_ms: float) -> tuple[GroupState, FlowState] | None:
        """The first flow of this priority that has a due lane, and that lane's group."""
        ready = self._ready[priority]
        while ready:
            flow = ready.first()[1]
            tenant, group = flow.tenant, flow.heads.first()[1]
            if tenant.blocked or tenant.free_at_ms > now_ms:
                tenant.blocked = True
                self._timers.set(tenant, tenant.free_at_ms)
                ready.discard(flow)
                continue
            if self._caps.is_reached(tenant.policy):
                tenant.capped = True
                self._caps.wait(tenant.policy)
                ready.discard(flow)
                continue
            self._review(group, now_ms)
            if priority < group.open:
                return group, flow
        return None

    def _pick(self, now_ms: float) -> tuple[GroupState, FlowState] | None:
        fronts = []
        for priority, ready in enumerate(self._ready):
            may_call = ready and self._capacity.free_at_ms(priority, now_ms) <= now_ms
            if may_call and (front := self._front(priority, now_ms)):
                fronts.append(front)
        if not fronts:
            return None
        starved = (front for front in fronts if self._skips[front[1].priority] >= MAX_SKIPS)
        picked = next(starved, fronts[0])
        for _, flow in fronts:
            self._skips[flow.priority] += 1
        self._skips[picked[1].priority] = 0
        return picked

    def _members(
        self,
        group: GroupState,
        lead: FlowState,
        scope: ScopeState | None,
        call_ms: float,
        now_ms: float,
    ) -> tuple[list[Entry], str]:
        rules, slots = group.rules, self._capacity.limits.slots
        reason = group.reason(lead.priority, slots, now_ms)
        if rules.flush is FlushPolicy.WHEN_PACED:
            if len(self._entries) * call_ms <= PACED_BACKLOG_MS:
                return [group.lanes[lead][0]], "long"
            reason = "paced"
        allowance = self._capacity.tokens.high_allowance(now_ms)
        if scope:
            allowance = min(allowance, scope.tokens.high_allowance(now_ms))
        # Lower priorities would slow a call that has a reserved slot in order to be quick.
        reserved = self._capacity.limits.reserved > 0 and lead.priority == Priority.HIGH
        only_high = reserved or allowance < math.inf
        order = fair_order(group, lead, self._caps, now_ms, self._replicas, only_high=only_high)
        tokens = min(rules.max_tokens, allowance - rules.base_tokens, group.batch_tokens(slots))
        return choose(group, order, tokens), reason

    def _dispatch(self, group: GroupState, lead: FlowState, now_ms: float) -> Permit:
        rules, limits = group.rules, self._capacity.limits
        scope = self._scopes.get(rules.scope)
        if rules.scope and (scope is None or scope.is_idle(now_ms)):
            scope = self._scopes[rules.scope] = ScopeState()
        learned_ms = scope.spacing_ms(now_ms) if scope else 0
        call_ms = max(limits.call_ms, learned_ms * self._replicas)
        members, reason = self._members(group, lead, scope, call_ms, now_ms)
        self._virtual_clock[lead.priority] = max(
            self._virtual_clock[lead.priority], lead.virtual_time - lead.unsettled
        )

        lease = Lease(lead.priority == Priority.HIGH, group, scope)
        estimates = {lead: rules.base_tokens}
        for entry in members:
            flow = self._take(entry)[1]
            estimates[flow] = estimates.get(flow, 0) + entry.tokens
            tenant = flow.tenant
            if tenant.policy.request_ms or tenant.policy.token_ms:
                clocks = tenant.request_at_ms, tenant.token_at_ms
                clocks = tenant.after(clocks, entry.tokens, now_ms, self._replicas)
                tenant.request_at_ms, tenant.token_at_ms = clocks
        if lead.tenant.policy.max_in_flight:
            lease.owner = capped_owner([flow.tenant.policy for flow in estimates])
        lead.tenant.spend_tokens(rules.base_tokens * self._replicas, now_ms)
        tokens = NO_TOKENS
        for flow, estimate in estimates.items():
            tokens = tokens.plus(flow.priority, estimate)
            weight = flow.tenant.policy.weight
            lease.charges[flow] = estimate, weight
            flow.virtual_time += estimate / weight
            flow.unsettled += estimate / weight
            flow.in_flight += 1
            self._after_taking(group, flow, now_ms)
        # A full batch waits for nobody, so its age can be left out of date.
        if group.lanes and not group.is_full(limits.slots):
            group.oldest_ms = min(lane[0].arrived_ms for lane in group.lanes.values())

        self._capacity.spend_call(now_ms)
        self._capacity.tokens.charge(tokens, now_ms)
        if scope:
            scope.charge(tokens, now_ms, self._replicas)
        permit = Permit(
            os.urandom(8).hex(),
            members[0].group,
            members,
            reason,
            high=lease.high,
            overlap=scope.in_flight - 1 if scope else group.in_flight,
            backlog=group.items,
            overlap_tokens=group.mean_active_tokens,
            progress_ms=group.progress_ms(now_ms),
            call_ms=call_ms,
            learned_ms=learned_ms,
            recent_calls=scope.recent_calls if scope else 0,
            recent_ms=now_ms - scope.recent_since_ms if scope else 0,
        )
        lease.tokens = sum(entry.tokens for entry in members)
        group.begin_call(len(members), lease.tokens, now_ms)
        lease.generation = group.generation
        self._hold(permit, lease)
        return permit

    def _hold(self, permit: Permit, lease: Lease) -> None:
        self._leases[permit.id] = lease
        self._capacity.hold(high=lease.high)
        if lease.owner:
            self._caps.hold(lease.owner)

    def _take(self, entry: Entry) -> tuple[GroupState, FlowState]:
        group, flow = self._entries.pop(entry)
        lane = group.lanes[flow]
        lane.remove(entry)
        if not lane:
            del group.lanes[flow]
        flow.waiting -= 1
        group.items -= entry.items
        group.tokens -= entry.tokens
        group.urgent -= entry.urgent
        return group, flow

    def _after_taking(self, group: GroupState, flow: FlowState, now_ms: float) -> None:
        group.touched_ms = flow.tenant.touched_ms = now_ms
        if not group.lanes:
            group.open, group.reordered, group.oldest_ms = 0, False, math.inf
            self._timers.discard(group)
        self._list(group, flow)

    def _settle(self, flow: FlowState, extra: int, weight: float, now_ms: float) -> None:
        flow.virtual_time += extra / weight
        tenant = flow.tenant
        tenant.spend_tokens(extra * self._replicas, now_ms)
        tenant.touched_ms = now_ms
        if tenant.blocked:
            self._timers.set(tenant, tenant.free_at_ms)
        self._rank(flow)

    def _forget(self, now_ms: float) -> None:
        """Only frees memory: an idle record that is used again before this is replaced anyway."""
        self._swept_ms = now_ms
        self._groups = {k: group for k, group in self._groups.items() if not group.is_idle(now_ms)}
        self._scopes = {k: scope for k, scope in self._scopes.items() if not scope.is_idle(now_ms)}
        for name in [name for name, tenant in self._tenants.items() if tenant.is_idle(now_ms)]:
            self._tenants.pop(name).discard()
