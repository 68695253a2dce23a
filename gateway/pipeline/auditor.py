"""The auditor: it samples merged answers, and compares each with lone ones in the background."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import structlog

from gateway.batching.agreement import agree, answer_in_stream
from gateway.batching.base import Batcher, BatchInput
from gateway.batching.composite.policy import prompt_key
from gateway.batching.drift import AuditResult
from gateway.clock import now_ms
from gateway.errors import GatewayError
from gateway.pipeline.audit_call import (
    MAX_AUDITED_BYTES,
    answer_of,
    ask_alone,
    copy_for_audit,
    prepare_body,
)
from gateway.pipeline.audit_records import AuditRecords, Subject
from gateway.pipeline.budget import OPTIONAL, Budget, Claim
from gateway.pipeline.dispatcher import Dispatcher
from gateway.pipeline.request import Request
from gateway.pipeline.response import Reason, Response, Stream
from gateway.pipeline.target import Target
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.series import shown

log = structlog.get_logger()

MAX_PENDING, MAX_PENDING_PER_TENANT, MAX_RUNNING_PER_TENANT = 1024, 64, 4
# Three answers are held, and each is larger parsed than written.
_BYTES_PER_RESPONSE_BYTE = 8


class Owner(Protocol):
    """What an audit needs of its upstream's planner."""

    dispatcher: Dispatcher
    open_requests: int


class _Audit(NamedTuple):
    owner: Owner
    request: Request
    target: Target
    batcher: Batcher
    subject: Subject


@dataclass(slots=True)
class _TenantAudits:
    pending: int = 0
    running: asyncio.Semaphore = field(
        default_factory=lambda: asyncio.Semaphore(MAX_RUNNING_PER_TENANT)
    )


class Auditor:
    def __init__(self, rate: float, budget: Budget, recorder: Recorder) -> None:
        self.rate, self._budget, self._recorder = rate, budget, recorder
        self.records = AuditRecords()
        # Sampled requests that gave no result: "busy", "too_large" or "failed".
        self.skipped: Counter[str] = Counter()
        self.tasks: set[asyncio.Task[None]] = set()
        self._tenants: dict[str, _TenantAudits] = {}
        self._is_cancelled = False

    def forbids(self, request: Request, batcher: Batcher, batchable: BatchInput) -> bool:
        """Whether this request must go alone, because merging has changed answers like its own."""
        now = now_ms()
        return (
            now < self.records.drift_until_ms
            and _is_enforced(request, batcher.mode)
            and self.records.has_drifted(_subject(request, batcher, batchable), now)
        )

    def watch(
        self,
        answering: Awaitable[Response],
        owner: Owner,
        request: Request,
        target: Target,
        batcher: Batcher,
        batchable: BatchInput,
    ) -> Awaitable[Response]:
        """The same response. If the request is sampled and was merged, an audit follows."""
        if random.random() >= self.rate:
            return answering
        subject = _subject(request, batcher, batchable)
        return self._sample(answering, _Audit(owner, request, target, batcher, subject))

    def cancel(self) -> None:
        """Ends the audits that are under way, and starts no more."""
        self._is_cancelled = True
        for task in self.tasks:
            task.cancel()

    async def stop(self) -> None:
        self.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    async def _sample(self, answering: Awaitable[Response], audit: _Audit) -> Response:
        response, request = await answering, audit.request
        # A list that was sent in pieces may be more than the upstream takes in one call.
        if response.status != 200 or response.batch_size < 2 or response.reason is Reason.CUT:
            return response
        claim = Claim(self._budget, request.head.tenant.name)
        if self._hold(claim, len(request.body), 2) and self._hold(claim, len(response.body)):
            # The handler empties the request and the response once it has written them.
            audit = audit._replace(request=copy_for_audit(request, claim))
            if response.stream:
                hold, start = partial(self._hold, claim), partial(self._start, audit)
                response.stream = _RecordedStream(response.stream, hold, start)
            else:
                self._start(
                    audit, partial(answer_of, Response(200, response.headers, response.body))
                )
        return response

    def _hold(self, claim: Claim, size: int, copies: int = _BYTES_PER_RESPONSE_BYTE) -> bool:
        """Audits take only memory that is to spare."""
        if size > MAX_AUDITED_BYTES or claim.size > _BYTES_PER_RESPONSE_BYTE * MAX_AUDITED_BYTES:
            self.skipped["too_large"] += 1
        elif claim.take(copies * size, OPTIONAL):
            return True
        else:
            self.skipped["busy"] += 1
        return False

    def _start(self, audit: _Audit, read_merged: Callable[[], Any]) -> None:
        tenant = self._tenants.get(audit.subject.tenant) or _TenantAudits()
        is_full = tenant.pending >= MAX_PENDING_PER_TENANT or len(self.tasks) >= MAX_PENDING
        if is_full or self._is_cancelled:
            self.skipped["busy"] += 1
            return
        self._tenants[audit.subject.tenant] = tenant
        tenant.pending += 1
        # So that a reload does not stop its upstream meanwhile.
        audit.owner.open_requests += 1
        task = asyncio.create_task(self._run(audit, read_merged, tenant))
        self.tasks.add(task)
        # Not a `finally`: a task can be cancelled before it starts.
        task.add_done_callback(partial(self._end, audit, tenant))

    async def _run(
        self, audit: _Audit, read_merged: Callable[[], Any], tenant: _TenantAudits
    ) -> None:
        try:
            async with tenant.running:
                result = await _judge(audit, read_merged())
        except (TimeoutError, GatewayError):
            self.skipped["busy"] += 1
            return
        if result is None:
            self.skipped["failed"] += 1
            return
        subject, is_enforced = audit.subject, _is_enforced(audit.request, audit.subject.mode)
        self._recorder.audited(subject.mode, result)
        if self.records.add(subject, result, now_ms(), is_enforced=is_enforced):
            self._recorder.drifted(subject.mode)
            log.warning("drift_found", **subject._asdict(), merging_stopped=is_enforced)

    def _end(self, audit: _Audit, tenant: _TenantAudits, task: "asyncio.Task[None]") -> None:
        self.tasks.discard(task)
        audit.owner.open_requests -= 1
        tenant.pending -= 1
        if not tenant.pending:
            del self._tenants[audit.subject.tenant]
        if audit.request.claim:
            audit.request.claim.release()
        if not task.cancelled() and (error := task.exception()):
            log.error("audit_failed", exc_info=error)


def _subject(request: Request, batcher: Batcher, batchable: BatchInput) -> Subject:
    prompt = prompt_key(batchable)[:12] if batcher.mode == "composite" else ""
    tenant, model = request.head.tenant.name, shown(request.model)
    return Subject(request.upstream, tenant, model, batcher.mode, batcher.name, prompt)


def _is_enforced(request: Request, mode: str) -> bool:
    return mode != "composite" or request.head.batching.composite != "always"


async def _judge(audit: _Audit, merged: Any) -> AuditResult | None:
    """None if any of the answers could not be had."""
    dispatcher, request = audit.owner.dispatcher, audit.request

    async def lone_answer() -> Any:
        return answer_of(await ask_alone(dispatcher, request, audit.target))

    prepare_body(request, audit.batcher, dispatcher.sender.profile)
    if merged is None or (first := await lone_answer()) is None:
        return None
    if agree(merged, first):
        return AuditResult.AGREED
    if (second := await lone_answer()) is None:
        return None
    return AuditResult.DIFFERED if agree(first, second) else AuditResult.NOISY


class _RecordedStream:
    """Keeps a copy of a stream while `hold` allows, and hands it over if the stream ends well."""

    def __init__(
        self,
        stream: Stream,
        hold: Callable[[int], bool],
        on_end: Callable[[Callable[[], Any]], None],
    ) -> None:
        self._stream, self._hold, self._on_end = stream, hold, on_end
        self._copy: bytearray | None = bytearray()

    async def read(self) -> bytes:
        chunk, copy = await self._stream.read(), self._copy
        if copy is None:
            return chunk
        if not chunk:
            self._copy = None
            self._on_end(partial(answer_in_stream, bytes(copy)))
        elif self._hold(len(chunk)):
            copy += chunk
        else:
            self._copy = None
        return chunk

    def close(self) -> None:
        self._stream.close()
