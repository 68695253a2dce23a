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
from gateway.pipeline.composite_calls import composite_calls
from gateway.pipeline.groups import MergeableGroup
from gateway.pipeline.learned_limits import TTL_MS, Size, SizedCall, SizeRefusal
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.retry import Cause, FailedCall, Failure, History, next_step
from gateway.pipeline.sender import Sender
from gateway.pipeline.shared_stream import KEEP_ALIVE, PendingStream
from gateway.pipeline.streams import Pipe
from gateway.pipeline.wire import user_agent_of
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.model import Entry, Permit, Scheduler
from gateway.telemetry.recorder import Recorder
from gateway.upstream.encodings import offering_readable_encodings
from gateway.upstream.endpoint import Endpoint
from gateway.upstream.headers import Header

log = structlog.get_logger()

_IDENTITY = ("Accept-Encoding", "identity")
_REASONS = {reason.value: reason for reason in Reason}
_MODES = {mode.value: mode for mode in Mode}
# The labels of batchgate_fallbacks_total.
_FALLBACKS = {
    Cause.CONTENT: "content_error",
    Cause.SERVER: "server_error",
    Cause.OUTAGE: "server_error",
    Cause.TIMEOUT: "timeout",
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
    # The temporary 429s that it has waited out.
    requeues: int = 0
    # The size of the first call that it was in; 0 before that.
    first_call_size: int = 0
    state: MemberState = MemberState.WAITING
    pipe: Pipe | None = None
    # Its caller's response, if that had to begin before there was anything to put in it.
    pending: PendingStream | None = None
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


def _shared_headers(members: Sequence[Member]) -> list[Header]:
    """Some upstreams admit only their own client, so a User-Agent that all share is kept."""
    agent = user_agent_of(members[0].request)
    is_shared = agent and all(user_agent_of(member.request) == agent for member in members)
    return [_IDENTITY, ("User-Agent", agent if is_shared else "batchgate")]


class BatchRunner:
    def __init__(
        self, owner: Owner, permit: Permit, group: MergeableGroup, members: list[Member]
    ) -> None:
        self.permit, self.members = permit, members
        self._owner, self._group, self._began_ms = owner, group, now_ms()
        self._reason = _REASONS.get(permit.reason, Reason.FULL)
        self._history = History(len(members), streams=any(m.input.stream for m in members[:1]))
        self._calls: list[SizedCall] = []
        self._sample: Sample | None = None
        # What the first call's attempts have come to, which later calls carry on from.
        self._failed_on: tuple[Endpoint, ...] = ()
        self._retries = 0
        self._timeout_ms = max([m.request.queue_timeout_ms for m in members], default=0)
        # The 429 that a retry is waiting out, for its members if it waits in vain.
        self._rate_limit: Response | None = None
        self._minimal = self._began_ms < group.learned.minimal_until_ms
        # A member has failed or left, and may have held a bad input.
        self._is_inconclusive = False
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
        member.state, self._is_inconclusive = MemberState.LEFT, True
        if member.pipe:
            member.pipe.close()
        if member.task and not any(peer.needs_call for peer in member.peers):
            member.task.cancel()

    async def _run(self) -> None:
        first, *others = self._divide(_waiting(self.members))
        if others:
            async with asyncio.TaskGroup() as tasks:
                for members in others:
                    tasks.create_task(self._run_part(members))
                await self._run_first(first)
        else:
            await self._run_first(first)
        if self._calls and not self._is_inconclusive:
            self._group.learned.update_from(self._calls, now_ms())

    def _divide(self, members: Sequence[Member]) -> list[list[Member]]:
        """The members of each call. Only a composite batch may need more than one."""
        if self._group.batcher.mode != "composite" or len(members) < 2:
            return [list(members)]
        inputs, profile = [member.input for member in members], self._owner.sender.profile
        calls = composite_calls(inputs, self._group, self.permit, profile, minimal=self._minimal)
        return [[members[place] for place in places] for places in calls]

    async def _run_first(self, members: list[Member]) -> None:
        if members and (failed := await self._call(members, self.permit)):
            await self._retry(failed)

    async def _run_part(self, members: list[Member]) -> None:
        if failed := await self._call_again(members):
            await self._retry(failed)

    async def _retry(self, first: FailedCall[Member]) -> None:
        """Carries out the retry policy's steps until no member is waiting."""
        if label := _FALLBACKS.get(first.failure.cause):
            self._reason = Reason.FALLBACK
            self._owner.recorder.fell_back(label)
        failed, running = [first], set[asyncio.Task[FailedCall[Member] | None]]()
        failed_ms = now_ms()
        try:
            while True:
                failed = [FailedCall(left, f) for ms, f in failed if (left := _waiting(ms))]
                self._history.in_flight = len(running)
                self._history.others_succeed = self._owner.sender.last_success_ms > failed_ms
                step = next_step(failed, self._history)
                self._group.quarantine.assign_blame(
                    step, self._history, first.failure.cause, now_ms()
                )
                for members, failure in step.fail:
                    self._answer_all(members, failure.response)
                for members, failure in step.requeue:
                    self._answer_all(members, failure.response, failure.pause_ms)
                calls = (part for each in step.calls for part in self._divide(each))
                running |= {asyncio.create_task(self._call_again(each)) for each in calls}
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
        """A call after the batch's first waits for a permit of its own."""
        if not (members := _waiting(members)):
            return None
        for member in members:
            member.task, member.peers = asyncio.current_task(), members
        self._group.route.waiting_calls += 1
        try:
            permit = await self._owner.retry_permit(self._group, members)
        except GatewayError as error:
            return FailedCall(members, Failure(Cause.FINAL, self._rate_limit or Response.of(error)))
        finally:
            self._group.route.waiting_calls -= 1
        try:
            if self._history.is_silent:
                timeout = Response.of(GatewayError(Code.upstream_timeout))
                return FailedCall(members, Failure(Cause.FINAL, timeout))
            return await self._call(members, permit) if (members := _waiting(members)) else None
        finally:
            self._owner.scheduler.close(permit)

    async def _call(self, members: list[Member], permit: Permit) -> FailedCall[Member] | None:
        """Answers the members that it can, and returns the others."""
        group, minimal = self._group, self._minimal
        tuned = group.tuned and permit is self.permit
        call = self._lone_call(members[0]) if len(members) == 1 else self._merged_call(members)
        call.permit, call.controller = permit, group.route.controller if tuned else None
        if members[0].first_call_size:
            call.failed_on, call.retries, call.was_sent = self._failed_on, self._retries, True
        else:
            for member in members:
                member.first_call_size = len(members)
        result = await self._owner.sender.send(call)
        if permit is self.permit:
            self._failed_on, self._retries = call.failed_on, call.retries
        if result.accepted and not self._history.streams:
            tokens = sum(each.tokens for each in call.inputs)
            group.route.call_time.observe(tokens, result.took_ms)
            group.route.call_ms = permit.call_ms
        self._sample = self._sample or call.sample
        self._check_rate_limit(members, permit, result)
        self._learn(members, call, result, minimal=minimal)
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
            call = self._new_call([member], _shared_headers([member]), request.body)
        elif member.pending:
            noise = [each for each in request.noise if each[0].lower() != "accept-encoding"]
            call = self._new_call([member], [*noise, _IDENTITY], request.raw)
        else:
            call = self._new_call([member], offering_readable_encodings(request.noise), request.raw)
        call.shares_pause = not member.requeues
        return call

    def _merged_call(self, members: list[Member]) -> Call:
        batcher, profile = self._group.batcher, self._owner.sender.profile
        inputs, tenants = [m.input for m in members], [m.tenant for m in members]
        merged = batcher.merge(inputs, tenants, profile, minimal=self._minimal)
        merged.numbers_choices |= self._group.route.numbers_choices
        call = self._new_call(members, _shared_headers(members), merged.body)
        call.merged, call.mode = merged, _MODES[batcher.mode]
        if self._history.streams:
            call.pipes = [self._open_pipe(member, len(members)) for member in members]
            call.keep_alive = partial(self._keep_alive, members)
        return call

    def _new_call(
        self, members: list[Member], headers: Sequence[tuple[str, str]], body: bytes
    ) -> Call:
        group, requests = self._group, [member.request for member in members]
        call = Call(self.permit.id, group.target, group.model, requests, headers, body)
        call.inputs = [member.input for member in members]
        call.max_pause_ms = max(self._owner.max_pause_ms, self._timeout_ms)
        return call

    def _open_pipe(self, member: Member, size: int) -> Pipe:
        on_open, on_hang_up = partial(self._answer, member, size), partial(self._leave, member)
        member.pipe = Pipe(self._group.target.api.usage, on_open, on_hang_up)
        return member.pipe

    def _keep_alive(self, members: Sequence[Member], headers: Sequence[Header]) -> None:
        for member in members:
            if member.pipe and member.pipe.opened:
                member.pipe.write(headers, KEEP_ALIVE, last=False)
            elif member.pending:
                member.pending.keep_alive()
            elif member.state is MemberState.WAITING:
                # The handler drops its request's body once the response has begun.
                member.request = copy(member.request)
                shape = self._group.target.api.error_shape
                member.pending = PendingStream(shape, partial(self._leave, member))
                self._deliver(member, len(members), Response(200, headers, stream=member.pending))

    def _check_rate_limit(self, members: Sequence[Member], permit: Permit, result: Result) -> None:
        """A 429 for the first call after a pause suggests that the call's size is what counts."""
        failure = result.failure
        is_again = permit.recent_calls <= 1 and any(member.requeues for member in members)
        if failure and failure.cause is Cause.RATE_LIMITED and is_again and len(members) > 1:
            result.failure = failure._replace(cause=Cause.STILL_RATE_LIMITED)
            # It counts once a batch: only a later call can show that larger ones still fail.
            result.size_refusal = None if self._rate_limit else SizeRefusal(doubtful=True)
            self._rate_limit = failure.response

    def _learn(
        self, members: Sequence[Member], call: Call, result: Result, *, minimal: bool
    ) -> None:
        group, learned = self._group, self._group.learned
        items = sum(len(each.items) for each in call.inputs)
        if result.accepted and result.response_bytes and group.batcher.idempotent:
            learned.saw_rows(result.response_bytes // items)
        if call.merged and call.pipes:
            group.route.numbers_choices |= call.merged.numbers_choices
        if result.accepted and minimal and learned.minimal_until_ms < now_ms():
            learned.minimal_until_ms = now_ms() + TTL_MS
        if result.failure and result.failure.cause is Cause.OPTION:
            self._minimal = True
        if result.size_refusal or (result.accepted and (self._calls or learned.is_suspicious)):
            longest: dict[str, int] = {}
            for member in members:
                longest[member.tenant] = max(longest.get(member.tenant, 0), *member.input.sizes)
            size = Size(items, sum(each.tokens for each in call.inputs))
            self._calls.append(SizedCall(size, longest, result.size_refusal, now_ms()))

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
        self._is_inconclusive |= response.status != 200 and pause_ms is None
        if member.pending:
            member.pending.resolve(response)
        else:
            self._deliver(member, size, response, pause_ms)

    def _deliver(
        self, member: Member, size: int, response: Response, pause_ms: float | None = None
    ) -> None:
        response.mode = _MODES[self._group.batcher.mode] if size > 1 else Mode.DIRECT
        response.reason, response.batch_id, response.batch_size = self._reason, self.permit.id, size
        if self._group.must_save and member.first_call_size == 1 < len(self.members):
            response.reason = Reason.NO_SAVING
        response.first_batch_size = member.first_call_size or 1
        response.call_ms = now_ms() - self._began_ms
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
            member.task, member.peers, member.pipe, member.pending = None, (), None, None
        self._owner.finished(self)
