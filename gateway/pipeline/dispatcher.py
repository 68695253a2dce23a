"""The dispatcher: between one upstream's scheduler and the requests that wait on it.

It queues requests, starts a runner for each batch that this replica leads, and routes each
response to its waiter, here or at another replica.
"""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Container, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, cast

import msgspec
import structlog

from gateway.batching.base import BatchInput, parse_body
from gateway.bounded import TTL_MS, remember
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import Ledger, follow_up_flow, retry_flow
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.call import Call
from gateway.pipeline.groups import MergeableGroup, oversized_group, permit_group
from gateway.pipeline.job_lines import QueuedLines, leaving_a_slot
from gateway.pipeline.pacing import limits_of
from gateway.pipeline.placement import affinity_of, estimated_tokens, on_own_endpoint, own_endpoint
from gateway.pipeline.redaction import redacted, shareable
from gateway.pipeline.request import Request
from gateway.pipeline.response import Response
from gateway.pipeline.retry import may_requeue
from gateway.pipeline.runner import BatchRunner, Member
from gateway.pipeline.sender import Sender
from gateway.pipeline.tenants import fleet_key, has_quota
from gateway.pipeline.waiters import BatchWaiter, Deadlines, RequestWaiter, State, Waiter
from gateway.pipeline.wire import RemoteRequest, RemoteResult, pack_request, unpack_request
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.local.scheduler import LocalScheduler
from gateway.scheduling.model import Entry, Flow, Permit, QuotaWait, Scheduler
from gateway.scheduling.redis.scheduler import RedisScheduler
from gateway.scheduling.redis.scripts import key_prefix
from gateway.telemetry.recorder import Recorder
from gateway.upstream.headers import size_of
from gateway.upstream.slot_queue import Reservation

log = structlog.get_logger()

# Larger requests stay out of Redis, and merge only within their replica.
MAX_PAYLOAD_BYTES = 2**16
_SPARE_MS = 20
# A request waits for others to join its batch for this share of its latency target at most.
_WAIT_SHARE = 0.25
_MIN_BACKOFF_MS = 50
# A request that the scheduler lost gets this much more time, but only the first few times.
_GRACE_MS, _MAX_GRACES = 10_000, 3


class Dispatcher:
    def __init__(
        self,
        upstream: Upstream,
        settings: Settings,
        admission: AdmissionControl,
        recorder: Recorder,
    ) -> None:
        self.upstream, self.recorder = upstream, recorder
        self.max_pause_ms: float = settings.queue_timeout_ms
        limits = limits_of(upstream, upstream.endpoints)
        self.redis: RedisScheduler | None = None
        if settings.redis_url:
            prefix = key_prefix(upstream.name, upstream.identity)
            self.redis = RedisScheduler(settings.redis_url, prefix, limits, self)
        self.scheduler: Scheduler = self.redis or LocalScheduler(Queue(limits), self)
        self.ledger = Ledger(self.scheduler, recorder)
        self.sender = Sender(upstream, settings, self, self._follow_sender)
        # They are told when an endpoint has come, gone, been ejected or been restored.
        self.watchers: list[Callable[[], None]] = []
        self._limits, self._fleet_key = limits, fleet_key(settings)
        self.batches: dict[str, BatchRunner] = {}
        self._admission, self._deadlines = admission, Deadlines(self.scheduler.expire)
        self._lines = QueuedLines()
        # The latest 429 of each scope, and when its pause ends.
        self._rate_limits: dict[str, tuple[Response, float]] = {}
        # The last batch of another replica's that the controller learned from.
        self._sampled_id = ""
        self._loop = asyncio.get_running_loop()
        self.reconfigure(upstream)

    def reconfigure(self, upstream: Upstream) -> None:
        """For a change that leaves its identity and kind as they are."""
        self.upstream = upstream
        self.sender.reconfigure(upstream)

    def _follow_sender(self) -> None:
        if self.sender.limits != self._limits:
            self._limits = self.sender.limits
            self.scheduler.set_limits(self._limits)
        for watcher in self.watchers:
            watcher()

    async def start(self) -> None:
        await self.sender.pool.start()
        await self.scheduler.start()

    async def stop(self) -> None:
        tasks = [runner.task for runner in self.batches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.sender.pool.stop()
        await self.scheduler.stop()

    # What requests and runners wait for.

    def batch(
        self, request: Request, group: MergeableGroup, batchable: BatchInput
    ) -> Awaitable[Response]:
        """Queues a request for a batch. Raises GatewayError if its tenant's queue is full."""
        self._admission.admit(request.head.tenant)
        timeout_ms = request.head.tenant.queue_timeout_ms
        oversized = not group.fits(batchable)
        stays_here, now = oversized or batchable.stream, now_ms()
        waiter = BatchWaiter(
            oversized_group(group) if oversized else group,
            _flow_of(request),
            len(batchable.items),
            batchable.tokens,
            now,
            timeout_ms=timeout_ms,
            deadline_ms=now + timeout_ms,
            future=self._loop.create_future(),
            request=request,
            input=batchable,
        )
        if self.redis and not stays_here and len(request.body) <= MAX_PAYLOAD_BYTES:
            waiter.payload = pack_request(request)
        # Waiting for a batch must not use up the time that it has to wait for capacity.
        is_hurried = (
            timeout_ms < max(self.upstream.max_wait_ms, group.rules.tuning.wait_ms) + _SPARE_MS
        )
        waiter.urgent = is_hurried or not request.head.tenant.priority
        if (target_ms := request.head.tenant.latency_ms) and not waiter.urgent:
            waiter.head_start_ms = max(0, group.rules.tuning.wait_ms - _WAIT_SHARE * target_ms)
            waiter.arrived_ms -= waiter.head_start_ms
        return cast("Awaitable[Response]", self._wait(waiter))

    def is_limited(self, request: Request) -> bool:
        """Whether a call of this request alone needs a permit."""
        flow = request.head.tenant.flow
        # As `has_quota`, without the cost of a call.
        quota = flow.request_ms or flow.token_ms or flow.max_in_flight
        is_limited = quota or self.upstream.retries or any(self._limits)
        return request.head.route.api.runs_model and bool(is_limited)

    async def permit(self, request: Request) -> Permit:
        """For a call of this request alone. The caller must close it. Raises GatewayError."""
        scope = ""
        if self.upstream.retries:
            scope = request.head.target_on(self.upstream, self._fleet_key).scope(request.model)
        is_pinned = self.sender.pool.is_balanced and (await affinity_of(request)).keeps_state
        self._admission.admit(request.head.tenant)
        deadline_ms = now_ms() + request.queue_timeout_ms
        if is_pinned:
            return await self._pinned_permit(request, scope, deadline_ms)
        if (tenant := request.head.tenant).job_id:
            tenant = replace(tenant, flow=leaving_a_slot(tenant.flow, self._limits))
            request.head = replace(request.head, tenant=tenant)
        return await self._wait_for_permit(self._waiter(request, request.flow, scope, deadline_ms))

    def _waiter(self, request: Request, flow: Flow, scope: str, deadline_ms: float) -> Waiter:
        return RequestWaiter(
            *(permit_group(flow, scope), flow, 1, request.estimate().limited_tokens, now_ms()),
            timeout_ms=request.queue_timeout_ms,
            deadline_ms=deadline_ms,
            future=self._loop.create_future(),
            request=request,
        )

    async def _pinned_permit(self, request: Request, scope: str, deadline_ms: float) -> Permit:
        """For a call that keeps state. It asks only once its own endpoint has a free slot."""
        pool, flow = self.sender.pool, request.flow
        while True:
            reservation = await self._reserve(request, deadline_ms)
            try:
                if (endpoint := reservation.endpoint) is not own_endpoint(request, pool.usable):
                    continue
                waiter = self._waiter(request, *on_own_endpoint(flow, scope, endpoint), deadline_ms)
                permit = await self._wait_for_permit(waiter)
            finally:
                pool.slot_queue.end(reservation)
            # If the slot was taken meanwhile it starts again, but only once, or it could starve.
            if pool.free_slots(endpoint) > 0 or flow is not request.flow:
                return permit
            self.ledger.release(permit, [request], [0])
            self.scheduler.close(permit)
            flow = follow_up_flow(flow)

    async def _reserve(self, request: Request, deadline_ms: float) -> Reservation:
        """Raises GatewayError."""
        pool, tenant = self.sender.pool, request.head.tenant
        endpoint, left_ms = own_endpoint(request, pool.usable), deadline_ms - now_ms()
        self._admission.enter(tenant)
        try:
            reservation = await pool.slot_queue.reserve(endpoint, tenant.flow.id, left_ms)
        finally:
            self._admission.leave(tenant)
        if not reservation:
            self.recorder.timed_out(tenant.priority)
            raise GatewayError(Code.queue_timeout)
        return reservation

    async def retry_permit(self, group: MergeableGroup, members: Sequence[Member]) -> Permit:
        """Raises GatewayError."""
        flow, now = retry_flow([member.request.flow for member in members]), now_ms()
        if all(group.quarantine.holds(member.tenant, now) for member in members):
            flow = flow._replace(request_ms=group.quarantine.spacing_ms)
        tokens = group.rules.base_tokens + sum(member.input.tokens for member in members)
        timeout_ms = max(member.request.queue_timeout_ms for member in members)
        return await self.permit_for(flow, group.rules.scope, tokens, timeout_ms)

    async def permit_again(self, call: Call, timeout_ms: float) -> Permit:
        """For a call's next attempt. Raises GatewayError."""
        flow = retry_flow([request.flow for request in call.requests])
        scope = call.permit.group.rules.scope if call.permit else ""
        return await self.permit_for(flow, scope, estimated_tokens(call), timeout_ms)

    async def permit_for(self, flow: Flow, scope: str, tokens: int, timeout_ms: float) -> Permit:
        """For a call that is not a request's first. Raises GatewayError."""
        now = now_ms()
        waiter = Waiter(
            *(permit_group(flow, scope), flow, 1, tokens, now),
            timeout_ms=timeout_ms,
            deadline_ms=now + timeout_ms,
            future=self._loop.create_future(),
        )
        return await self._wait_for_permit(waiter)

    async def _wait_for_permit(self, waiter: Waiter) -> Permit:
        outcome = await self._wait(waiter)
        if isinstance(outcome, Response):
            raise outcome.error or GatewayError(Code.queue_timeout)
        return outcome

    async def _wait(self, waiter: Waiter) -> Permit | Response:
        self._enqueue(waiter)
        try:
            return await waiter.future
        except asyncio.CancelledError:
            if waiter.state is State.QUEUED:
                self.scheduler.withdraw(self._dequeue(waiter))
            elif not waiter.future.cancelled():
                self._discard(waiter.future.result())
            elif isinstance(waiter, BatchWaiter) and (runner := self.batches.get(waiter.batch_id)):
                runner.leave_if(lambda entry: entry is waiter)
            raise

    def queued(self) -> list[RequestWaiter]:
        return [each for each in self._deadlines.waiters() if isinstance(each, RequestWaiter)]

    def recall(self, job_ids: Container[int]) -> None:
        """These jobs' lines time out now if they are still queued. Calls under way go on."""
        for waiter in self.queued():
            if waiter.request.head.tenant.job_id in job_ids:
                self.scheduler.expire(waiter)

    def _enqueue(self, waiter: Waiter) -> None:
        waiter.state = State.QUEUED
        if isinstance(waiter, RequestWaiter):
            self._admission.enter(waiter.request.head.tenant)
            self._lines.enter(waiter)
        self._deadlines.add(waiter)
        self.scheduler.submit(waiter)

    def _dequeue(self, entry: Entry) -> Waiter:
        assert isinstance(entry, Waiter)
        if entry.state is State.QUEUED:
            entry.state = State.DISPATCHED
            if isinstance(entry, RequestWaiter):
                self._admission.leave(entry.request.head.tenant)
                self._lines.leave(entry)
            self._deadlines.discard(entry)
        return entry

    def _finish(self, waiter: Waiter, outcome: Permit | Response) -> None:
        if not waiter.finish(outcome):
            self._discard(outcome)

    def _discard(self, outcome: Permit | Response) -> None:
        """Let go of an outcome that came just as its caller left."""
        if isinstance(outcome, Permit):
            self.scheduler.close(outcome)
        elif outcome.stream:
            outcome.stream.close()

    # What runners report.

    def deliver(
        self, member: Member, response: Response, pause_ms: float | None, sample: Sample | None
    ) -> None:
        """With `pause_ms` it is a temporary 429, which the request waits out if it can."""
        if isinstance(member.request, RemoteRequest):
            result = RemoteResult.of(member.request, response, pause_ms, sample)
            self.scheduler.answer(member.entry, result)
        elif isinstance(member.entry, BatchWaiter):
            self._respond(member.entry, response, pause_ms)

    def finished(self, runner: BatchRunner) -> None:
        del self.batches[runner.permit.id]
        self.scheduler.close(runner.permit)

    def _respond(self, waiter: BatchWaiter, response: Response, pause_ms: float | None) -> None:
        now = now_ms()
        response.queue_ms = max(0, now - waiter.queued_ms - response.call_ms)
        if pause_ms is not None and self._requeue(waiter, response, pause_ms, now):
            return
        if response.status >= 400 and isinstance(waiter.group, MergeableGroup):
            waiter.group.quarantine.observe(waiter.request.flow.tenant, response, now)
        self._finish(waiter, response)

    def _requeue(
        self, waiter: BatchWaiter, response: Response, pause_ms: float, now: float
    ) -> bool:
        """After a temporary 429. False if the request cannot wait it out."""
        waits_alone = bool(waiter.requeues) and response.batch_size == 1
        if not waits_alone:
            # Kept for whoever times out behind this pause.
            shared = None if response.error else shareable(response, waiter.input.items)
            latest, scope = shared or redacted(response), waiter.group.rules.scope
            size, ttl_ms = len(latest.body) + size_of(latest.headers), pause_ms + TTL_MS
            remember(self._rate_limits, scope, (latest, now + pause_ms), size=size, ttl_ms=ttl_ms)
        if waiter.future.done() or not may_requeue(
            pause_ms, waiter.deadline_ms - now, waiter.requeues
        ):
            return False
        waiter.requeues, waiter.request.rpm_charged = waiter.requeues + 1, True
        waiter.flow = _flow_of(waiter.request)
        waiter.payload = waiter.payload and pack_request(waiter.request, waiter.requeues)
        if waits_alone:
            self._loop.call_later(
                max(pause_ms, _MIN_BACKOFF_MS) / 1000, self._enqueue_if_wanted, waiter
            )
        else:
            self._enqueue(waiter)
        return True

    def _enqueue_if_wanted(self, waiter: Waiter) -> None:
        if not waiter.future.done():
            self._enqueue(waiter)

    # What the scheduler reports.

    def granted(self, permit: Permit) -> None:
        group = permit.group
        if not isinstance(group, MergeableGroup):
            self._finish(self._dequeue(permit.members[0]), permit)
            return
        self.recorder.flushed(permit.reason)
        members, group.quarantine.call_ms = [], permit.call_ms
        for entry in permit.members:
            if isinstance(entry, BatchWaiter):
                self._dequeue(entry)
                entry.batch_id = permit.id
                # Its caller may have left so recently that it has not withdrawn yet.
                if not entry.future.done():
                    members.append(Member(entry, entry.request, entry.input, entry.requeues))
            elif member := self._remote_member(entry, group):
                members.append(member)
        self.batches[permit.id] = BatchRunner(self, permit, group, members)

    def _remote_member(self, entry: Entry, group: MergeableGroup) -> Member | None:
        """None for one that this release cannot read. Its origin then finds it lost."""
        try:
            request = unpack_request(entry.payload or b"")
            fields, profile = parse_body(request.body), self.sender.profile
            batchable = group.batcher.recognise(fields, profile) if fields else None
        except Exception:
            log.exception("guest_unreadable")
            return None
        return Member(entry, request, batchable, request.requeues) if batchable else None

    def expired(self, entry: Entry, quota_wait: QuotaWait | None) -> None:
        waiter = self._dequeue(entry)
        error, paused_until_ms = self._rate_limits.get(waiter.group.rules.scope, (None, 0))
        if isinstance(waiter, RequestWaiter) and waiter.request.head.tenant.job_id:
            response = Response.of(GatewayError(Code.queue_timeout))
        # Any other cap is that of its tenant's own endpoint.
        elif quota_wait and isinstance(waiter, RequestWaiter) and has_quota(waiter.request.flow):
            self.recorder.over_quota(
                self.upstream.name, waiter.request.head.tenant.name, quota_wait.quota
            )
            response = Response.of(_quota_error(quota_wait))
        else:
            self.recorder.timed_out(waiter.flow.priority)
            was_paused = isinstance(waiter, BatchWaiter) and paused_until_ms > waiter.queued_ms
            response = (
                copy(error)
                if error and was_paused
                else Response.of(GatewayError(Code.queue_timeout))
            )
        response.queue_ms = now_ms() - waiter.queued_ms
        self._finish(waiter, response)

    def answered(self, entry: Entry, response: Any) -> None:
        try:
            result = msgspec.convert(response, RemoteResult)
            response = result.response()
        except (msgspec.ValidationError, KeyError):
            self.lost(entry)
            return
        waiter = self._dequeue(entry)
        assert isinstance(waiter, BatchWaiter) and isinstance(waiter.group, MergeableGroup)
        for usage in result.usages:
            self.ledger.record(waiter.request, usage)
        self._respond(waiter, response, result.pause_ms)
        # A batch's results come together, and each has the same sample.
        if result.sample and result.batch_id != self._sampled_id:
            self._sampled_id = result.batch_id
            with contextlib.suppress(msgspec.ValidationError):
                sample = msgspec.convert(result.sample, Sample)
                waiter.group.route.controller.observe(sample)

    def lost(self, entry: Entry) -> None:
        waiter = self._dequeue(entry)
        if waiter.future.done():
            return
        self.recorder.fell_back("resubmitted")
        waiter.losses += 1
        if waiter.losses <= _MAX_GRACES:
            grace_ms = min(_GRACE_MS, waiter.timeout_ms)
            waiter.deadline_ms = max(waiter.deadline_ms, now_ms() + grace_ms)
        if waiter.losses >= _MAX_GRACES:
            # Other replicas keep failing it, so this one will send it.
            waiter.payload = None
        self._enqueue(waiter)

    def left(self, permit_id: str, entry_id: str) -> None:
        if runner := self.batches.get(permit_id):
            runner.leave_if(lambda entry: entry.remote and entry.id == entry_id)


def _flow_of(request: Request) -> Flow:
    """A request counts once against its tenant's `rpm`, however often it queues."""
    flow = request.flow
    return follow_up_flow(flow) if request.rpm_charged and flow.request_ms else flow


def _quota_error(wait: QuotaWait) -> GatewayError:
    seconds = str(max(1, math.ceil(wait.wait_ms / 1000)))
    message = f"This tenant is at its own {wait.quota} quota. Try again in {seconds} s."
    return GatewayError(Code.queue_timeout, message, retry_headers=[("Retry-After", seconds)])
