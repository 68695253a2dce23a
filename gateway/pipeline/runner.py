"""The batch runner: one batch from its flush to its end, with the retries that a failure takes.

A batch runs in a task of its own and belongs to no caller, so one hang-up cannot cancel the rest.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from enum import Enum, auto
from functools import partial
from typing import Protocol

import msgspec
import structlog

from gateway.batching.base import BatchInput
from gateway.clock import now_ms
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import Payer
from gateway.pipeline.call import Call, Result
from gateway.pipeline.groups import MergeableGroup
from gateway.pipeline.learned_limits import Evidence, Size
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.retry import Cause, FailedCall, Failure, History, next_step
from gateway.pipeline.sender import Sender
from gateway.pipeline.streams import Pipe
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import Entry, Permit, Scheduler
from gateway.telemetry.recorder import Recorder
from gateway.upstream.encodings import offering_readable_encodings

log = structlog.get_logger()

_MERGED_HEADERS = (("Accept-Encoding", "identity"), ("User-Agent", "batchgate"))
_REASONS = {reason.value: reason for reason in Reason}
_MODES = {mode.value: mode for mode in Mode}
# The labels of batchgate_fallbacks_total.
_FALLBACKS = {
    Cause.CONTENT: "content_error",
    Cause.SERVER: "server_error",
    Cause.OUTAGE: "server_error",
    Cause.UNUSABLE: "unusable_reply",
    Cause.OPTION: "option_refused",
}


class MemberState(Enum):
    WAITING = auto()
    ANSWERED = auto()
    LEFT = auto()


class Member(msgspec.Struct, eq=False):
    """A request's part in one batch. One that is requeued is a new member of its next batch."""

    entry: Entry
    request: Payer
    input: BatchInput
    # Its response may be handed over before it has ended, if it has a call to itself.
    relay: bool = False
    state: MemberState = MemberState.WAITING
    pipe: Pipe | None = None
    # The task that makes its present call, and everyone in that call.
    task: "asyncio.Task[object] | None" = None
    peers: Sequence["Member"] = ()

    @property
    def tenant(self) -> str:
        return self.request.flow.tenant

    @property
    def needs_call(self) -> bool:
        return self.state is MemberState.WAITING or bool(self.pipe and not self.pipe.ended)


class Owner(Protocol):
    """What a runner needs from its dispatcher."""

    sender: Sender
    scheduler: Scheduler
    recorder: Recorder
    max_pause_ms: float

    async def retry_permit(self, group: MergeableGroup, members: Sequence[Member]) -> Permit: ...

    def deliver(
        self, member: Member, response: Response, pause_ms: float | None, sample: Sample | None
    ) -> None: ...

    def finished(self, runner: "BatchRunner") -> None: ...


def _waiting(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if member.state is MemberState.WAITING]


class BatchRunner:
    def __init__(
        self, owner: Owner, permit: Permit, group: MergeableGroup, members: list[Member]
    ) -> None:
        self.permit, self.members = permit, members
        self._owner, self._group, self._began_ms = owner, group, now_ms()
        self._reason = _REASONS.get(permit.reason, Reason.FULL)
        self._history = History(len(members), streams=any(m.input.stream for m in members[:1]))
        self._evidence = Evidence()
        self._sample: Sample | None = None
        self._minimal = group.learned.minimal
        self._successes = 0
        self.task = asyncio.create_task(self._run())
        # Not a `finally`: a task can be cancelled before it starts.
        self.task.add_done_callback(self._end)
        for member in members:
            member.task, member.peers = self.task, members

    def leave_if(self, has_left: Callable[[Entry], bool]) -> None:
        """For a caller that hung up before its response."""
        for member in _waiting(self.members):
            if has_left(member.entry):
                self._leave(member)

    def _leave(self, member: Member) -> None:
        """A call is cancelled when its last member has left."""
        member.state = MemberState.LEFT
        if member.pipe:
            member.pipe.close()
        if member.task and not any(peer.needs_call for peer in member.peers):
            member.task.cancel()

    async def _run(self) -> None:
        members = _waiting(self.members)
        if members and (failed := await self._call(members, self.permit)):
            await self._retry(failed)
        # Only if every member was answered well in the end is it certain that no input was bad.
        if 1 < len(members) == self._successes:
            self._group.learned.update_from(self._evidence, now_ms())

    async def _retry(self, first: FailedCall[Member]) -> None:
        """Carries out the retry policy's steps until no member is waiting."""
        if label := _FALLBACKS.get(first.failure.cause):
            self._reason = Reason.FALLBACK
            self._owner.recorder.fell_back(label)
        failed, running = [first], set[asyncio.Task[FailedCall[Member] | None]]()
        try:
            while True:
                failed = [FailedCall(left, f) for ms, f in failed if (left := _waiting(ms))]
                self._history.in_flight = len(running)
                step = next_step(failed, self._history)
                for members, failure in step.fail:
                    self._answer_all(members, failure.response)
                for members, failure in step.requeue:
                    self._answer_all(members, failure.response, failure.pause_ms)
                running |= {asyncio.create_task(self._call_again(each)) for each in step.calls}
                if not running:
                    return
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                results = (task.result() for task in ended if not task.cancelled())
                failed = [*step.hold, *filter(None, results)]
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _call_again(self, members: Sequence[Member]) -> FailedCall[Member] | None:
        """A retry waits for a permit like any other call."""
        if not (members := _waiting(members)):
            return None
        for member in members:
            member.task, member.peers = asyncio.current_task(), members
        try:
            permit = await self._owner.retry_permit(self._group, members)
        except GatewayError as error:
            return FailedCall(members, Failure(Cause.FINAL, Response.of(error)))
        try:
            return await self._call(members, permit) if (members := _waiting(members)) else None
        finally:
            self._owner.scheduler.close(permit)

    async def _call(self, members: list[Member], permit: Permit) -> FailedCall[Member] | None:
        """Answers the members that it can, and returns the others."""
        group, minimal = self._group, self._minimal
        tuned = group.tuned and permit is self.permit
        call = self._lone_call(members[0]) if len(members) == 1 else self._merged_call(members)
        call.permit, call.controller = permit, group.learned.controller if tuned else None
        result = await self._owner.sender.send(call)
        self._sample = self._sample or call.sample
        self._learn(call, result, minimal=minimal)
        self._history.add(members, None if result.accepted else result.failure)
        closed = asyncio.Event() if result.relay else None
        if result.relay and closed:
            result.relay.on_close(closed.set)
        for member, response in zip(members, result.responses, strict=False):
            if response:
                self._answer(member, len(members), response)
        if closed:
            # The permit holds its slot until the caller has read the rest.
            await closed.wait()
        return FailedCall(members, result.failure) if result.failure else None

    def _lone_call(self, member: Member) -> Call:
        """A request with a call to itself is sent byte for byte, if its origin is this replica."""
        request = member.request
        if not isinstance(request, Request):
            return self._new_call([member], _MERGED_HEADERS, request.body)
        call = self._new_call([member], offering_readable_encodings(request.noise), request.raw)
        call.relay = member.relay
        return call

    def _merged_call(self, members: list[Member]) -> Call:
        batcher, profile = self._group.batcher, self._owner.sender.endpoint.profile
        inputs, tenants = [m.input for m in members], [m.tenant for m in members]
        merged = batcher.merge(inputs, tenants, profile, minimal=self._minimal)
        call = self._new_call(members, _MERGED_HEADERS, merged.body)
        call.merged, call.mode = merged, _MODES[batcher.mode]
        if self._history.streams:
            call.pipes = [self._open_pipe(member, len(members)) for member in members]
        return call

    def _new_call(
        self, members: list[Member], headers: Sequence[tuple[str, str]], body: bytes
    ) -> Call:
        group, requests = self._group, [member.request for member in members]
        call = Call(self.permit.id, group.target, group.model, requests, headers, body)
        call.inputs, call.max_pause_ms = [m.input for m in members], self._owner.max_pause_ms
        return call

    def _open_pipe(self, member: Member, size: int) -> Pipe:
        on_open, on_hang_up = partial(self._answer, member, size), partial(self._leave, member)
        member.pipe = Pipe(self._group.target.api.usage, on_open, on_hang_up)
        return member.pipe

    def _learn(self, call: Call, result: Result, *, minimal: bool) -> None:
        learned, inputs = self._group.learned, call.inputs
        size = Size(sum(len(each.items) for each in inputs), sum(each.tokens for each in inputs))
        if result.accepted:
            self._evidence.accepted.append(size)
            if result.response_bytes and self._group.batcher.idempotent:
                learned.saw_rows(result.response_bytes // size.items)
            if call.merged and minimal and not learned.minimal:
                learned.learn_minimal(now_ms())
        if result.size_refusal:
            self._evidence.note_refusal(size, result.size_refusal)
        if result.failure and result.failure.cause is Cause.OPTION:
            self._minimal = True

    def _answer_all(
        self, members: Sequence[Member], response: Response, pause_ms: float | None = None
    ) -> None:
        for member in members:
            self._answer(member, len(members), copy(response), pause_ms)

    def _answer(
        self, member: Member, size: int, response: Response, pause_ms: float | None = None
    ) -> None:
        """`size` is that of the call. A member is answered once, however many calls it was in."""
        if member.state is not MemberState.WAITING:
            if response.stream:
                response.stream.close()
            return
        member.state = MemberState.ANSWERED
        if response.stream is not member.pipe:
            member.pipe = None
        self._successes += response.status == 200
        response.mode = _MODES[self._group.batcher.mode] if size > 1 else Mode.DIRECT
        response.reason, response.batch_id, response.batch_size = self._reason, self.permit.id, size
        response.first_batch_size, response.call_ms = len(self.members), now_ms() - self._began_ms
        self._owner.deliver(member, response, pause_ms, self._sample)

    def _end(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            log.error("batch_failed", batch_id=self.permit.id, exc_info=error)
        for member in self.members:
            # When this replica is stopping, a remote member is resubmitted by its origin.
            if member.state is MemberState.WAITING and not (
                member.entry.remote and task.cancelled()
            ):
                self._answer(member, 1, Response.of(GatewayError(Code.internal_error)))
            # Leaves no cycle, so that bodies are freed now and not at the next collection.
            member.task, member.peers, member.pipe = None, (), None
        self._owner.finished(self)
