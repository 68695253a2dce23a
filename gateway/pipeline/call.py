"""One upstream call for some members of a batch: send it, and answer those that it answers."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from copy import copy
from functools import partial
from typing import TYPE_CHECKING

import structlog

from gateway.batching.base import MergedCall, SplitError, StreamChunk
from gateway.batching.usage import apportion
from gateway.clock import now_ms
from gateway.errors import Code, GatewayError
from gateway.pipeline.faults import (
    FAILED_TOKENS,
    MAX_SHARED_ERROR_BYTES,
    Failure,
    quotes_any,
    tell_sdks_not_to_retry,
)
from gateway.pipeline.learned_limits import Size
from gateway.pipeline.member import Member
from gateway.pipeline.pacing import DEFAULT_PAUSE_MS, pace_after_429, reported_pace
from gateway.pipeline.request import Response
from gateway.pipeline.streams import Pipe, Relay
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import Feedback, Pace, Permit
from gateway.upstream.client import UpstreamResponse, is_drop
from gateway.upstream.faults import OUTAGE_STATUSES, Fault, classify, retry_after_ms
from gateway.upstream.headers import (
    Header,
    for_rebuilt_body,
    offering_readable_encodings,
    portable,
    retry_advice,
)
from gateway.upstream.meter import Meter

if TYPE_CHECKING:
    from gateway.pipeline.runner import Batch

log = structlog.get_logger()

_MERGED_HEADERS = (("Accept-Encoding", "identity"), ("User-Agent", "batchgate"))


class Call:
    def __init__(
        self, batch: "Batch", members: Sequence[Member], permit: Permit, *, plain: bool
    ) -> None:
        self._batch, self._members, self._grant, self._plain = batch, members, permit, plain
        self._family, self._outlet = batch.family, batch.outlet
        self._size = Size(
            sum(len(member.job.items) for member in members),
            sum(member.job.tokens for member in members),
        )
        self._began_ms = now_ms()
        self._pace: Pace | None = None
        # Real tokens by flow. None leaves the estimate standing.
        self._used: Counter[str] | None = None
        self.succeeded = self._answered = False
        self._record = self._outlet.calls.of_batch(batch.id, batch.family, members)

    async def make(self) -> Failure | None:
        """Always releases the grant. Members that it leaves unanswered need another call."""
        try:
            if len(self._members) == 1:
                await self._alone(self._members[0])
                return None
            return await self._merged()
        except GatewayError as error:
            log.warning("call_failed", batch_id=self._batch.id, error=error.code.name)
            self._record.failed(error)
            if error.code is Code.upstream_unreachable and not self._answered:
                self._refund()
                may_resend = len(self._members) > 1 and self._family.form.idempotent
                if may_resend and is_drop(error.__cause__):
                    # One item may be what brings the connection down.
                    return Failure(Fault.SERVER, outage=error)
            self._tell_all(Response.of(error))
            return None
        finally:
            self._release()
            self._record.end()

    def _release(self) -> None:
        permit, family = self._grant, self._family
        if permit.released:
            return
        used, first = self._used, permit is self._batch.permit
        if used is not None and not first:
            used = Counter({permit.members[0].flow.id: used.total()})
        tuning = None
        if first and self.succeeded and family.tuned:
            controller, now = family.lesson.controller, now_ms()
            self._batch.sample = Sample.of(permit, self._size.items, now - self._began_ms)
            controller.observe(self._batch.sample, now)
            tuning = controller.tuning
        answered = len(self._members) if self.succeeded and family.tuned else 0
        self._outlet.scheduler.release(permit, Feedback(used, answered, tuning, self._pace))

    def _saw_head(self, answer: UpstreamResponse) -> None:
        self._answered, self._record.status = True, answer.status
        if answer.status >= 300:
            self._refund()

    def _refund(self) -> None:
        """Otherwise one oversized request would use up everyone's quota by being refused."""
        self._used = Counter()
        for member in self._members:
            self._used[member.waiter.flow.id] += min(member.job.tokens, FAILED_TOKENS)

    def _succeed(self, answer: UpstreamResponse) -> None:
        self.succeeded = True
        self._pace = reported_pace(answer.headers, self._outlet.limits)
        self._batch.evidence.accepted.append(self._size)

    def _count(self, tokens: Sequence[tuple[int | None, int]]) -> None:
        used: Counter[str] = Counter()
        for member, (given, made) in zip(self._members, tokens, strict=True):
            used[member.waiter.flow.id] += member.job.tokens if given is None else given + made
        self._used, self._record.tokens = used, tokens

    def _tell_all(self, reply: Response) -> None:
        # Before the members hear of it, so that they queue again behind any pause.
        self._release()
        for member in self._members:
            self._batch.answer(member, copy(reply), len(self._members))

    async def _alone(self, member: Member) -> None:
        """Byte for byte, both ways."""
        waiter, request = member.waiter, member.waiter.request
        if request:
            route, body = request.route, request.raw
            headers = [*route.headers, *offering_readable_encodings(request.noise)]
        else:
            route, body = self._family.route, waiter.payload or b""
            headers = [*route.headers, *_MERGED_HEADERS]
        repeat = self._family.form.idempotent
        headers = self._record.sending(headers, body)
        answer = await self._outlet.client.send("POST", route.url, headers, body, repeat=repeat)
        self._saw_head(answer)
        try:
            relayed = answer.relayed_headers
            reply = Response(answer.status, portable(relayed) if waiter.remote else relayed)
            if answer.status == 200 and waiter.relayed:
                await self._hand_over(member, answer, reply)
                return
            reply.body = await answer.read_all()
        finally:
            answer.close()
        plain = answer.decoded(reply.body)
        if answer.status == 200:
            self._succeed(answer)
            meter = Meter()
            meter.feed(plain)
            reply.input_tokens, reply.output_tokens = meter.tokens
            self._count([meter.tokens])
            self._saw_reply(len(plain))
            if not waiter.remote:
                self._batch.answer(member, reply, 1)
                # Lets the caller's reply be written before the books are done.
                await asyncio.sleep(0)
                return
        else:
            fault = classify(answer.status, plain, self._outlet.profile)
            tell_sdks_not_to_retry(reply, fault)
            if fault is Fault.RATE:
                self._put_off(answer, reply)
        self._tell_all(reply)

    async def _hand_over(self, member: Member, answer: UpstreamResponse, reply: Response) -> None:
        """The caller reads the rest at its own pace, and the slot is held until it has."""
        closed = asyncio.Event()

        def count(meter: Meter) -> None:
            reply.input_tokens, reply.output_tokens = meter.tokens
            self._count([meter.tokens])
            closed.set()

        self._succeed(answer)
        reply.stream = Relay(answer, count)
        self._batch.answer(member, reply, 1)
        await closed.wait()

    def _saw_reply(self, size: int) -> None:
        if self._family.form.idempotent:
            self._family.lesson.saw_rows(size // self._size.items)

    def _put_off(self, answer: UpstreamResponse, reply: Response) -> None:
        """A temporary 429: pause the credential and model, unless nobody could wait that long."""
        pause_ms = retry_after_ms(answer.headers, time.time())
        pause_ms = DEFAULT_PAUSE_MS if pause_ms is None else pause_ms
        self._used = Counter({member.waiter.flow.id: 0 for member in self._members})
        if pause_ms <= self._outlet.settings.queue_timeout_ms:
            self._pace = pace_after_429(answer.headers, pause_ms, self._grant, self._outlet.limits)
            reply.retry_ms, self._record.put_off = pause_ms, True
            log.info("paused", batch_id=self._batch.id, pause_ms=round(pause_ms))

    async def _merged(self) -> Failure | None:
        family, members = self._family, self._members
        jobs, tenants = [m.job for m in members], [m.waiter.flow.tenant for m in members]
        merged = family.form.merge(jobs, tenants, self._outlet.profile, minimal=self._plain)
        url = family.route.url
        if merged.path_suffix:
            url = url.with_path(url.raw_path + merged.path_suffix, encoded=True, keep_query=True)
        headers = self._record.sending([*family.route.headers, *_MERGED_HEADERS], merged.body)
        answer = await self._outlet.client.send(
            "POST", url, headers, merged.body, repeat=family.form.idempotent
        )
        self._saw_head(answer)
        try:
            if answer.status != 200:
                return self._refused(answer, merged, await answer.read_some(MAX_SHARED_ERROR_BYTES))
            if jobs[0].stream:
                await self._demultiplex(answer, merged)
            else:
                self._split(answer, merged, answer.decoded(await answer.read_all()))
        except SplitError as error:
            log.warning("unsplittable_reply", batch_id=self._batch.id, problem=str(error))
            if family.form.mode == "native":
                self._batch.evidence.refused.append(self._size)
        finally:
            answer.close()
        return None if all(member.done for member in members) else Failure(None)

    def _split(self, answer: UpstreamResponse, merged: MergedCall, raw: bytes) -> None:
        parts = merged.split(raw, answer.headers)
        self._succeed(answer)
        self._saw_reply(len(raw))
        self._count(
            [(part.input_tokens, part.output_tokens) if part else (None, 0) for part in parts]
        )
        self._release()
        shared, size = for_rebuilt_body(answer.relayed_headers), len(parts)
        for member, part in zip(self._members, parts, strict=True):
            if part:
                reply = Response(200, _replacing(shared, part.headers), part.body)
                reply.input_tokens, reply.output_tokens = part.input_tokens, part.output_tokens
                self._batch.answer(member, reply, size)

    async def _demultiplex(self, answer: UpstreamResponse, merged: MergedCall) -> None:
        demux, meter, members = merged.demux(), Meter(), self._members
        headers = for_rebuilt_body(answer.relayed_headers)
        try:
            while chunk := await answer.read():
                meter.feed(chunk)
                self._pour(demux.feed(chunk), headers)
                # With every stream ended there is only the usage left to read. But the upstream
                # should not go on writing for callers who have gone.
                if any(member.left for member in members) and all(m.done for m in members):
                    return
            self._pour(demux.end(), headers)
        finally:
            for member in members:
                if member.pipe:
                    member.pipe.abort()
                    member.done = True
        self._succeed(answer)
        given, made = meter.tokens
        if given is not None and not self._outlet.profile.choice_usage:
            weights = [member.job.tokens for member in members]
            self._count(list(zip(apportion(given, weights), apportion(made, weights), strict=True)))

    def _pour(self, pieces: list[StreamChunk], headers: list[Header]) -> None:
        for index, data, last in pieces:
            member = self._members[index]
            if member.done:
                continue
            if member.pipe is None:
                member.pipe = Pipe(partial(self._batch.leave, member.waiter))
                self._batch.answer(
                    member, Response(200, headers, stream=member.pipe), len(self._members)
                )
            member.pipe.write(data, last=last)
            member.done = member.left or last

    def _refused(self, answer: UpstreamResponse, merged: MergedCall, raw: bytes) -> Failure | None:
        status, error = answer.status, answer.decoded(raw)
        fault = classify(status, error, self._outlet.profile)
        log.info(
            "merged_call_refused", batch_id=self._batch.id, status=status, fault=fault.name.lower()
        )
        if (
            not self._plain
            and fault in (Fault.CONTENT, Fault.SERVER)
            and merged.refuses_optional_fields(status, error)
        ):
            return Failure(fault, try_plain=True)
        evidence = self._batch.evidence
        # An upstream too old for the batch route says so in the words of a shared error.
        if status < 300 or (merged.path_suffix and status in (404, 405, 501)):
            evidence.refused.append(self._size)
            return Failure(None)
        unquoted = GatewayError(
            Code.upstream_error, status=status, advice=retry_advice(answer.headers.items())
        )
        if fault in (Fault.CONTENT, Fault.SERVER):
            evidence.note_refusal(self._size, status, error)
            return Failure(fault, outage=unquoted if status in OUTAGE_STATUSES else None)
        reply = Response(status, for_rebuilt_body(answer.relayed_headers), error)
        if quotes_any(error, (item for member in self._members for item in member.job.items)):
            if fault is not Fault.RATE:
                return Failure(Fault.CONTENT)
            reply = Response.of(unquoted)
        tell_sdks_not_to_retry(reply, fault)
        if fault is Fault.RATE:
            self._put_off(answer, reply)
        self._tell_all(reply)
        return None


def _replacing(headers: list[Header], own: tuple[Header, ...]) -> list[Header]:
    if not own:
        return headers
    names = {name for name, _ in own}
    return [*(header for header in headers if header[0].lower() not in names), *own]
