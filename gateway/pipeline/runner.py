"""One batch from its cut to its end, with the further calls that a failure takes.

The batch belongs to the dispatcher and not to any caller, so one hang-up cannot cancel the rest.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from itertools import chain, zip_longest
from typing import TYPE_CHECKING, Any

import structlog

from gateway.clock import now_ms
from gateway.errors import Code, GatewayError
from gateway.pipeline.call import Call
from gateway.pipeline.faults import Failure
from gateway.pipeline.groups import MergeableGroup
from gateway.pipeline.learned_limits import Evidence
from gateway.pipeline.member import Member
from gateway.pipeline.request import Response, Waiter
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.model import Permit
from gateway.upstream.faults import Fault

if TYPE_CHECKING:
    from gateway.pipeline.dispatcher import Dispatcher

log = structlog.get_logger()

# When an upstream says that it is down or overloaded, this many lone failures confirm it.
_OUTAGE_PROBES = 3
# Below this size, bisecting to the end costs hardly more than testing members one by one.
_WORTH_PROBING = 8


def _open(members: Iterable[Member]) -> list[Member]:
    return [member for member in members if not member.done]


async def _together(work: Iterable[Awaitable[Any]]) -> list[Any]:
    """Their results; None for one that was cancelled because its callers left."""
    tasks = [asyncio.ensure_future(each) for each in work]
    results = await asyncio.gather(*tasks, return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return [None if isinstance(result, BaseException) else result for result in results]


class Batch:
    def __init__(
        self, outlet: "Dispatcher", permit: Permit, family: MergeableGroup, members: list[Member]
    ) -> None:
        self.outlet, self.permit, self.family, self.id = outlet, permit, family, permit.id
        self.evidence = Evidence()
        self.sample: Sample | None = None
        self._members = {member.waiter: member for member in members}
        self._began_ms = now_ms()
        self._reason = permit.reason
        self._plain = family.lesson.plain
        self.task = asyncio.create_task(self._run())
        # Not a `finally`: a task can be cancelled before it starts.
        self.task.add_done_callback(self._end)
        for member in members:
            member.waiter.batch, member.task, member.mates = self, self.task, members

    def leave(self, waiter: Waiter) -> None:
        """A call is cancelled when its last member has left."""
        member = self._members[waiter]
        if member.done:
            return
        member.done = member.left = True
        if member.task and all(mate.done for mate in member.mates):
            member.task.cancel()

    def leave_guest(self, entry_id: str) -> None:
        for waiter in self._members:
            if waiter.remote and waiter.id == entry_id:
                self.leave(waiter)

    def answer(self, member: Member, reply: Response, size: int) -> None:
        """`size` is that of the call. A member with a pipe stays open until its stream ends."""
        if member.done or member.status:
            if reply.stream:
                reply.stream.close()
            return
        member.status, member.done = reply.status, member.pipe is None
        reply.mode = self.family.form.mode if size > 1 else "direct"
        reply.reason, reply.batch_id, reply.batch_size = self._reason, self.id, size
        reply.first_size, reply.call_ms = len(self._members), now_ms() - self._began_ms
        reply.sample = self.sample
        self.outlet.deliver(member.waiter, reply)

    async def _run(self) -> None:
        members = _open(self._members.values())
        if not members:
            return
        failure = await Call(self, members, self.permit, plain=self._plain).make()
        if failure:
            self._reason = "fallback"
            self.outlet.recorder.fell_back(failure)
            await self._mend(members, failure)
        if len(members) > 1 and all(member.status == 200 for member in members):
            self.family.lesson.weigh(self.evidence, now_ms())

    def _end(self, task: "asyncio.Task[None]") -> None:
        error = None if task.cancelled() else task.exception()
        if error:
            log.error("batch_failed", batch_id=self.id, exc_info=error)
        for waiter, member in self._members.items():
            # A guest of a replica that is stopping is resubmitted by its origin.
            if not member.done and not (waiter.remote and task.cancelled()):
                self.answer(member, Response.of(GatewayError(Code.internal_error)), 1)
            if waiter.batch is self:
                waiter.batch = None
            # Leaves no cycle, so that bodies are freed now and not at the next collection.
            member.task, member.mates, member.pipe = None, (), None
        self.outlet.finished(self)

    async def _call(self, members: Sequence[Member]) -> Failure | None:
        """A further call, which takes its turn and its quota like any other."""
        members = _open(members)
        if not members:
            return None
        for member in members:
            member.task, member.mates = asyncio.current_task(), members
        try:
            permit = await self.outlet.further_call(self.family, members)
        except GatewayError as error:
            self._fail(members, error)
            return None
        try:
            if members := _open(members):
                return await Call(self, members, permit, plain=self._plain).make()
            return None
        finally:
            self.outlet.scheduler.close(permit)

    def _fail(self, members: Sequence[Member], error: GatewayError) -> None:
        for member in members:
            self.answer(member, Response.of(error), len(members))

    async def _mend(self, members: Sequence[Member], failure: Failure | None) -> None:
        members = _open(members)
        if not members or failure is None:
            return
        if failure.try_plain:
            self._plain, accepted = True, len(self.evidence.accepted)
            [again] = await _together([self._call(members)])
            if len(members) > 1 and len(self.evidence.accepted) > accepted:
                self.family.lesson.learn_plain(now_ms())
            await self._mend(members, again)
        elif failure.fault is None or members[0].job.stream:
            # Bisecting would make each level of streams wait for the one before to end.
            await _together(self._call([member]) for member in members)
        elif failure.fault is Fault.SERVER:
            await self._probe([members], failure)
        else:
            await self._bisect(members)

    async def _bisect(self, members: Sequence[Member]) -> None:
        members = _open(members)
        halves = [members[: len(members) // 2], members[len(members) // 2 :]]
        failures = await _together(map(self._call, halves))
        answered = any(member.status == 200 for member in members)
        if all(failures) and not self.evidence.accepted and len(members) > _WORTH_PROBING:
            # A shared parameter may be at fault, and then bisecting would double the calls.
            await self._probe(halves, failures[0])
            return
        await _together(
            # The other half's answer shows that this 5xx is no outage.
            self._bisect(half)
            if failure and failure.fault is Fault.SERVER and answered
            else self._mend(half, failure)
            for half, failure in zip(halves, failures, strict=True)
        )

    async def _probe(self, parts: Sequence[Sequence[Member]], failure: Failure) -> None:
        """Send members alone, twice as many each time, until one shows that calls can succeed.

        If none does, each has cost one call and has its own error.
        """
        # Tenants take turns, so that one tenant's bad inputs cannot pass for an outage.
        by_tenant: dict[str, list[Member]] = {}
        for member in chain.from_iterable(parts):
            by_tenant.setdefault(member.waiter.flow.tenant, []).append(member)
        order = [member for row in zip_longest(*by_tenant.values()) for member in row if member]
        tried = 0
        while waiting := _open(order):
            if failure.outage and tried >= _OUTAGE_PROBES:
                self._fail(waiting, failure.outage)
                return
            probes = waiting[: tried + 1]
            await _together(self._call([member]) for member in probes)
            if any(member.status == 200 for member in probes):
                await _together(map(self._bisect, parts))
                return
            tried += len(probes)
