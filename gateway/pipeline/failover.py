"""A call's attempts: each waits for an endpoint, and one that fails may be moved or retried."""

import asyncio
import random
import time
from collections.abc import Awaitable
from functools import partial
from typing import Protocol

from gateway.clock import now_ms
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import CallOutcome, Ledger
from gateway.pipeline.call import Call, Result
from gateway.pipeline.placement import (
    MAY_BE_THE_REQUEST,
    NO_AFFINITY,
    affinity_of,
    demand_of,
    estimated_tokens,
    own_endpoint,
)
from gateway.pipeline.request import Request
from gateway.pipeline.resend_policy import (
    BUDGET_WINDOW_MS,
    Action,
    Attempt,
    RetryBudget,
    backoff_ms,
    next_action,
)
from gateway.pipeline.response import Response
from gateway.pipeline.retry import Cause, Failure
from gateway.pipeline.waiters import Waiter
from gateway.scheduling.model import Permit, Scheduler
from gateway.telemetry.recorder import Recorder
from gateway.upstream.balancing import Demand
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.faults import Verdict, retry_after_ms
from gateway.upstream.health import FAILURES_TO_EJECT
from gateway.upstream.pool import Pool


class Owner(Protocol):
    """What a failover needs from its dispatcher."""

    scheduler: Scheduler
    ledger: Ledger
    recorder: Recorder

    async def permit_again(self, call: Call, timeout_ms: float) -> Permit: ...


class Transport(Protocol):
    """What a failover needs from its sender."""

    pool: Pool
    retries: int
    budget: RetryBudget
    in_flight: int
    last_success_ms: float

    def attempt(self, call: Call, endpoint: Endpoint) -> Awaitable[Result]: ...


class Failover:
    """One call's. Every attempt has a permit of its own, so the limits count each of them."""

    def __init__(self, owner: Owner, sender: Transport, call: Call) -> None:
        self._owner, self._sender, self._pool, self._call = owner, sender, sender.pool, call
        self._affinity, self._demand = NO_AFFINITY, Demand()
        # Where it has failed, in order, and when, if the request may have been the cause.
        self._tried: dict[Endpoint, float | None] = {}
        # The endpoint of its latest attempt, and how many it has made there in a row.
        self._latest: Endpoint | None = None
        self._attempts = 0
        # What is left of its queue timeout, which all further waits share.
        self._left_ms = _queue_time_left_ms(call)

    async def run(self) -> Result:
        call, request = self._call, self._call.requests[0]
        call.scope, call.holds_errors = call.target.scope(call.model), True
        if self._pool.is_balanced and isinstance(request, Request) and not call.merged:
            self._affinity = await affinity_of(request)
        self._demand = demand_of(call, self._affinity)
        self._sender.budget.count_call(now_ms())
        result = await self._attempt(self._first_choice()) or _no_capacity()
        while result.failure and (action := self._next_action(result)) is not Action.STOP:
            if action is Action.RETRY and not await self._back_off(result, result.failure):
                break
            if not (later := await self._send_again(action, result.failure)):
                break
            result = later
        if result.accepted:
            self._blame_others()
        return result

    def _first_choice(self) -> tuple[Endpoint, ...]:
        """The only endpoint that it may go to, if there is one."""
        if endpoint := self._affinity.endpoint:
            return (endpoint,)
        request = self._call.requests[0]
        if not (self._affinity.keeps_state and isinstance(request, Request)):
            return ()
        return (own_endpoint(request, self._pool.usable),)

    async def _attempt(self, among: tuple[Endpoint, ...]) -> Result | None:
        """None if no endpoint could take it in time, or may take it at all."""
        call, pool = self._call, self._pool
        if not call.inputs and self._sender.retries:
            call.max_pause_ms = self._left_ms
        call.among = among if self._is_pinned else ()
        demand = self._demand._replace(among=among, failed=call.failed_on)
        if not (endpoint := pool.acquire(demand)):
            began_ms = now_ms()
            endpoint = await pool.wait(demand, self._left_ms)
            self._left_ms -= now_ms() - began_ms
        if not endpoint:
            self._owner.recorder.timed_out(min(each.flow.priority for each in call.requests))
        elif self._is_pinned and self._latest and call.was_sent and endpoint is not self._latest:
            # Its endpoint has left the pool, and its state is nowhere else.
            pool.release(endpoint, runs_model=demand.runs_model)
            endpoint = None
        if not endpoint:
            if call.permit:
                self._owner.ledger.release(call.permit, call.requests, [0] * len(call.requests))
            return None
        call.tokens = estimated_tokens(call) if endpoint.token_ms and demand.runs_model else 0
        endpoint.spend_tokens(call.tokens, now_ms())
        self._attempts = self._attempts + 1 if endpoint is self._latest else 1
        began_ms = now_ms()
        result, self._latest = await self._sender.attempt(call, endpoint), endpoint
        if result.verdict is not Verdict.ANSWERED:
            # Silence is disproved by any answer since the call began.
            erred_ms = began_ms if result.verdict is Verdict.SILENT else now_ms()
            self._tried[endpoint] = erred_ms if result.verdict in MAY_BE_THE_REQUEST else None
            call.failed_on = tuple(dict.fromkeys((*call.failed_on, endpoint)))
            call.was_sent |= result.verdict is not Verdict.NEVER_SENT
        return result

    @property
    def _is_pinned(self) -> bool:
        return self._affinity.keeps_state or self._affinity.endpoint is not None

    def _untried(self) -> list[Endpoint]:
        """The endpoints that it may move to."""
        if self._is_pinned and (self._call.was_sent or self._affinity.endpoint):
            return []
        if self._is_pinned and self._latest and self._pool.is_up(self._latest):
            # Its tenant moves only when its endpoint is ejected, which these attempts bring about.
            may_reconnect = len(self._pool.endpoints) > 1 and self._attempts < FAILURES_TO_EJECT
            return [self._latest] if may_reconnect else []
        return [each for each in self._pool.endpoints if each not in self._tried]

    def _ready(self) -> list[Endpoint]:
        scope, now, usable = self._call.scope, now_ms(), self._pool.usable
        return [e for e in self._untried() if e in usable and not e.paused_ms(scope, now)]

    def _next_action(self, result: Result) -> Action:
        call, api = self._call, self._call.target.api
        assert result.failure
        is_refused = result.headers.get("x-should-retry") == "false"
        is_upload = not (call.body is None or isinstance(call.body, bytes))
        is_read_only = not (api.runs_model or api.stateful)
        return next_action(
            Attempt(
                result.verdict,
                result.failure.cause,
                0 if is_refused else self._sender.retries - call.retries,
                has_untried=bool(self._untried()),
                has_ready=bool(self._ready()),
                is_idempotent=is_read_only or bool(api.native and api.native.idempotent),
                is_upload=is_upload,
                is_merged=bool(call.merged),
                is_requeued=bool(call.inputs),
            )
        )

    async def _back_off(self, result: Result, failure: Failure) -> bool:
        """False if there is no time for a retry, or no budget."""
        call, sender = self._call, self._sender
        wait_ms = backoff_ms(call.retries, random.random())
        is_paused = failure.cause is Cause.RATE_LIMITED
        # A request may pause the others once. After that, a 429 may be its own business.
        call.shares_pause &= not failure.pause_ms or result.was_paused
        if not self._ready():
            asked_ms = retry_after_ms(result.headers, time.time()) if result.status >= 500 else 0
            wait_ms = max(wait_ms, asked_ms or failure.pause_ms)
        tenant = self._demand.tenant
        if wait_ms >= self._left_ms or not (is_paused or sender.budget.take(tenant, now_ms())):
            return False
        await asyncio.sleep(wait_ms / 1000)
        self._left_ms -= wait_ms
        call.retries += 1
        # Behind a pause and a pace, a retry adds no load to an upstream that is working.
        is_working = sender.in_flight or now_ms() - sender.last_success_ms < BUDGET_WINDOW_MS
        return bool(not is_paused or is_working or sender.budget.take(tenant, now_ms()))

    async def _send_again(self, action: Action, failure: Failure) -> Result | None:
        """None if there was no capacity for it in time."""
        call, owner, permit, result = self._call, self._owner, None, None
        if call.permit:
            began_ms = now_ms()
            try:
                permit = call.permit = await self._permit_again(action)
            except GatewayError:
                return None
            self._left_ms -= now_ms() - began_ms
        # The controller learns only from calls that were made as it had planned.
        call.controller = None
        # A batch's own accounting has already counted a call that it expected to follow up.
        is_counted = bool(call.inputs) and failure.cause is not Cause.FINAL
        label = "other_endpoint" if action is Action.MOVE else "retried"
        owner.recorder.fell_back(label, wasted_calls=not is_counted)
        try:
            result = await self._attempt(self._next_choice(action))
            return result
        finally:
            if permit and result and result.relay:
                result.relay.on_close(partial(owner.scheduler.close, permit))
            elif permit:
                owner.scheduler.close(permit)

    async def _permit_again(self, action: Action) -> Permit:
        """A call that is tied to an endpoint first waits for a slot there. Raises GatewayError."""
        call, queue, deadline_ms = self._call, self._pool.slot_queue, now_ms() + self._left_ms
        if not (self._is_pinned and (among := self._next_choice(action))):
            return await self._owner.permit_again(call, self._left_ms)
        reservation = await queue.reserve(among[0], call.requests[0].flow.id, self._left_ms)
        if not reservation:
            raise GatewayError(Code.queue_timeout)
        try:
            return await self._owner.permit_again(call, max(0, deadline_ms - now_ms()))
        finally:
            queue.end(reservation)

    def _next_choice(self, action: Action) -> tuple[Endpoint, ...]:
        request, others = self._call.requests[0], self._ready() or self._untried()
        if not self._is_pinned:
            return tuple(others) if action is Action.MOVE else ()
        if action is Action.MOVE and others and isinstance(request, Request):
            return (own_endpoint(request, others),)
        return self._call.among

    def _blame_others(self) -> None:
        """It has succeeded, so where it failed before, the endpoint was the cause."""
        for endpoint, erred_ms in self._tried.items():
            if erred_ms is not None and endpoint is not self._latest:
                now = now_ms()
                endpoint.health.confirm(self._demand.tenant, erred_ms, now)
                self._pool.follow_health(endpoint, now)


def _queue_time_left_ms(call: Call) -> float:
    members = call.permit.members if call.permit else ()
    if deadlines := [each.deadline_ms for each in members if isinstance(each, Waiter)]:
        return max(0, max(deadlines) - now_ms())
    return max(each.queue_timeout_ms for each in call.requests)


def _no_capacity() -> Result:
    failure = Failure(Cause.FINAL, Response.of(GatewayError(Code.queue_timeout)))
    return Result(CallOutcome.REFUSED, failure=failure, verdict=Verdict.UNKNOWN)
