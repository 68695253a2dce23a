"""Everything that goes to one upstream: queueing, leading batches, and delivering outcomes."""

import asyncio
import contextlib
from collections.abc import Sequence
from copy import copy
from typing import Any

import msgspec
import structlog

from gateway.batching.base import BatchInput, parse_body
from gateway.clock import now_ms
from gateway.config.file import Upstream
from gateway.config.settings import Settings
from gateway.errors import Code, GatewayError
from gateway.pipeline.admission import AdmissionControl
from gateway.pipeline.deadlines import Deadlines
from gateway.pipeline.faults import MAX_SHARED_ERROR_BYTES, quotes_any
from gateway.pipeline.groups import BatchGroups, MergeableGroup, remember, ticket_group
from gateway.pipeline.member import Member
from gateway.pipeline.payload import with_trace, without_trace
from gateway.pipeline.request import Request, Response, TenantPolicy, Waiter
from gateway.pipeline.runner import Batch
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.local.scheduler import LocalScheduler
from gateway.scheduling.model import Entry, Flow, Limits, Permit, Scheduler, spacing_ms
from gateway.scheduling.redis.scheduler import RedisScheduler
from gateway.scheduling.redis.scripts import key_prefix
from gateway.telemetry.calls import Calls
from gateway.telemetry.recorder import Recorder
from gateway.upstream.client import Client
from gateway.upstream.headers import for_rebuilt_body, inflate, retry_advice

log = structlog.get_logger()

# Larger requests stay out of Redis, and merge only within their replica.
MAX_PAYLOAD_BYTES = 2**16
_MOST_REFUSALS = 10
_SPARE_MS = 20
# A request that the scheduler lost gets this much more time, but only the first few times.
_GRACE_MS, _MOST_GRACES = 10_000, 3
# The gateway's own further calls share one place in the fair order.
_OWN_TENANT = "0" * 16


def _limits(upstream: Upstream) -> Limits:
    slots = upstream.max_in_flight or 0
    return Limits(slots, upstream.reserved_high, spacing_ms(upstream.rpm), spacing_ms(upstream.tpm))


class Dispatcher:
    def __init__(
        self, upstream: Upstream, settings: Settings, room: AdmissionControl, recorder: Recorder
    ) -> None:
        self.upstream, self.settings, self.profile = upstream, settings, upstream.profile
        self.limits = _limits(upstream)
        self.recorder, self.calls = recorder, Calls(recorder, upstream)
        self.families = BatchGroups(upstream, settings, recorder.apart)
        self.client = Client(upstream.url, settings.upstream_timeout_s)
        self.fleet: RedisScheduler | None = None
        if settings.redis_url:
            prefix = key_prefix(upstream.name, upstream.url)
            self.fleet = RedisScheduler(settings.redis_url, prefix, self.limits, self)
        self.scheduler: Scheduler = self.fleet or LocalScheduler(Queue(self.limits), self)
        self.batches: dict[str, Batch] = {}
        self._room = room
        self._deadlines = Deadlines(self.scheduler.expire)
        # The latest 429 of each scope, and when its pause ends.
        self._refusals: dict[str, tuple[Response, float]] = {}
        # The last batch of another replica's that was learned from.
        self._sampled = ""
        self._loop = asyncio.get_running_loop()

    def reconfigure(self, upstream: Upstream) -> None:
        """For a change that leaves its URL and kind as they are."""
        if upstream != self.upstream:
            self.upstream, self.limits = upstream, _limits(upstream)
            self.families = BatchGroups(upstream, self.settings, self.recorder.apart)
            self.scheduler.set_limits(self.limits)

    async def stop(self) -> None:
        tasks = [batch.task for batch in self.batches.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.scheduler.stop()
        await self.client.close()

    # What callers ask for.

    async def merge(self, request: Request, family: MergeableGroup, job: BatchInput) -> Response:
        terms, rules, items = request.terms, family.rules, len(job.items)
        self._room.admit(terms)
        oversized = items > rules.max_items or job.tokens > rules.max_tokens
        if oversized:
            family = self.families.alone(family)
        waiter = Waiter(family, terms.flow, items, job.tokens, now_ms())
        waiter.terms, waiter.request, waiter.job, waiter.trace = terms, request, job, request.trace
        waiter.relayed = (oversized or job.stream) and not request.buffered
        if not (oversized or job.stream) and len(request.plain) <= MAX_PAYLOAD_BYTES:
            waiter.payload = with_trace(request.trace, request.plain)
        # Waiting for company must not use up the time that it has to wait for capacity.
        waiter.urgent = (
            not terms.flow.priority or terms.timeout_ms < self.upstream.max_wait_ms + _SPARE_MS
        )
        reply: Response = await self._wait(waiter, terms.timeout_ms)
        return reply

    def is_limited(self, terms: TenantPolicy) -> bool:
        return any(self.limits) or bool(terms.flow.request_ms or terms.flow.token_ms)

    async def turn(self, terms: TenantPolicy, tokens: int) -> Permit:
        """Wait for leave to make one call. The caller must close the grant."""
        self._room.admit(terms)
        waiter = Waiter(ticket_group(terms.flow.tenant), terms.flow, 1, tokens, now_ms())
        waiter.terms = terms
        return await self._ticket(waiter, terms.timeout_ms)

    async def further_call(self, family: MergeableGroup, members: Sequence[Member]) -> Permit:
        flow = Flow(f"{min(member.waiter.flow.priority for member in members)}{_OWN_TENANT}")
        tokens = family.rules.base_tokens + sum(member.job.tokens for member in members)
        waiter = Waiter(ticket_group(_OWN_TENANT, family.rules.scope), flow, 1, tokens, now_ms())
        usual_ms, terms = self.settings.queue_timeout_ms, (m.waiter.terms for m in members)
        return await self._ticket(waiter, max(t.timeout_ms if t else usual_ms for t in terms))

    async def _ticket(self, waiter: Waiter, timeout_ms: float) -> Permit:
        outcome: Permit | Response = await self._wait(waiter, timeout_ms)
        if isinstance(outcome, Response):
            raise outcome.as_error()
        return outcome

    async def _wait(self, waiter: Waiter, timeout_ms: float) -> Any:
        outcome = waiter.outcome = self._loop.create_future()
        waiter.deadline_ms = waiter.arrived_ms + timeout_ms
        self._enqueue(waiter)
        try:
            return await outcome
        except asyncio.CancelledError:
            if outcome.done() and not outcome.cancelled():
                self._discard(outcome.result())
            elif waiter.queued:
                self._dequeue(waiter)
                self.scheduler.withdraw(waiter)
            elif waiter.batch:
                waiter.batch.leave(waiter)
            raise

    def _discard(self, outcome: Permit | Response) -> None:
        """Let go of an outcome that came just as its caller left."""
        if isinstance(outcome, Permit):
            self.scheduler.close(outcome)
        elif outcome.stream:
            outcome.stream.close()

    def _enqueue(self, waiter: Waiter) -> None:
        waiter.queued, waiter.batch = True, None
        if waiter.terms:
            self._room.enter(waiter.terms)
        self._deadlines.add(waiter)
        self.scheduler.submit(waiter)

    def _dequeue(self, entry: Entry) -> Waiter:
        assert isinstance(entry, Waiter)
        if entry.queued:
            entry.queued = False
            if entry.terms:
                self._room.leave(entry.terms)
            self._deadlines.discard(entry)
        return entry

    def _settle(self, waiter: Waiter, outcome: Permit | Response) -> None:
        if waiter.outcome and not waiter.outcome.done():
            waiter.outcome.set_result(outcome)
        else:
            self._discard(outcome)

    # What batches report.

    def deliver(self, waiter: Waiter, reply: Response) -> None:
        if waiter.remote:
            self.scheduler.answer(waiter, reply)
            return
        now = now_ms()
        reply.queue_ms = max(0, now - waiter.arrived_ms - reply.call_ms)
        if reply.retry_ms is not None:
            self._note_refusal(waiter, reply, now + reply.retry_ms)
            waiter.refusals += 1
            can_wait = (
                now + reply.retry_ms < waiter.deadline_ms and waiter.refusals < _MOST_REFUSALS
            )
            if can_wait and waiter.outcome and not waiter.outcome.done():
                self._enqueue(waiter)
                return
        self._settle(waiter, reply)

    def _note_refusal(self, waiter: Waiter, reply: Response, paused_until_ms: float) -> None:
        """Keep a 429 for whoever times out behind it, unless it is this caller's own business."""
        body = inflate(reply.body, reply.header("content-encoding"), MAX_SHARED_ERROR_BYTES)
        if body is None or (waiter.job and quotes_any(body, waiter.job.items)):
            advice = retry_advice(reply.headers)
            shared = Response.of(
                GatewayError(Code.upstream_error, status=reply.status, advice=advice)
            )
        else:
            shared = Response(
                reply.status, for_rebuilt_body(reply.headers), body, error=reply.error
            )
        remember(self._refusals, waiter.group.rules.scope, (shared, paused_until_ms))

    def finished(self, batch: Batch) -> None:
        del self.batches[batch.id]
        self.scheduler.close(batch.permit)

    # What the scheduler reports.

    def granted(self, permit: Permit) -> None:
        family = permit.group
        if not isinstance(family, MergeableGroup):
            for ticket in permit.members:
                self._settle(self._dequeue(ticket), permit)
            return
        self.recorder.flushed(permit.reason)
        members = []
        for entry in permit.members:
            waiter = self._admit_guest(entry, family) if entry.remote else self._dequeue(entry)
            # Its caller may have left so recently that it has not withdrawn yet.
            if waiter.job and not (waiter.outcome and waiter.outcome.done()):
                members.append(Member(waiter, waiter.job))
        self.batches[permit.id] = Batch(self, permit, family, members)

    def _admit_guest(self, entry: Entry, family: MergeableGroup) -> Waiter:
        """One that this release cannot read gets no job. Its origin then finds it lost."""
        remote = Waiter(family, entry.flow, 0, 0, 0, id=entry.id, remote=True)
        remote.trace, remote.payload = without_trace(entry.payload or b"")
        try:
            body = parse_body(remote.payload)
            remote.job = family.form.recognise(body, self.profile) if body else None
        except Exception:
            log.exception("guest_unreadable")
        return remote

    def expired(self, entry: Entry, quota_wait: object) -> None:
        waiter, now = self._dequeue(entry), now_ms()
        self.recorder.timed_out(waiter.flow.priority)
        refusal, paused_until_ms = self._refusals.get(waiter.group.rules.scope, (None, 0))
        if waiter.job and refusal and paused_until_ms > waiter.arrived_ms:
            reply = copy(refusal)
        else:
            reply = Response.of(GatewayError(Code.queue_timeout))
        reply.queue_ms = now - waiter.arrived_ms
        self._settle(waiter, reply)

    def answered(self, entry: Entry, outcome: Any) -> None:
        try:
            reply = msgspec.convert(outcome, Response)
        except msgspec.ValidationError:
            self.lost(entry)
            return
        self.deliver(self._dequeue(entry), reply)
        # A batch's outcomes come together.
        if (
            reply.sample
            and reply.batch_id != self._sampled
            and isinstance(entry.group, MergeableGroup)
        ):
            self._sampled = reply.batch_id
            with contextlib.suppress(msgspec.ValidationError):
                sample = msgspec.convert(reply.sample, Sample)
                entry.group.lesson.controller.observe(sample, now_ms())

    def lost(self, entry: Entry) -> None:
        waiter = self._dequeue(entry)
        if not waiter.outcome or waiter.outcome.done():
            return
        self.recorder.lost()
        waiter.losses += 1
        if waiter.losses <= _MOST_GRACES:
            grace_ms = min(_GRACE_MS, waiter.terms.timeout_ms) if waiter.terms else _GRACE_MS
            waiter.deadline_ms = max(waiter.deadline_ms, now_ms() + grace_ms)
        if waiter.losses >= _MOST_GRACES:
            # Other replicas keep failing it, so this one will send it.
            waiter.payload = None
        self._enqueue(waiter)

    def left(self, permit_id: str, entry_id: str) -> None:
        if batch := self.batches.get(permit_id):
            batch.leave_guest(entry_id)
