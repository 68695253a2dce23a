"""Deferred requests on this replica: storing each, and waiting for its answer or leaving."""

import asyncio
import hashlib
import secrets
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

import orjson

from gateway.apis.models import MAX_MODEL_CHARS, read_fields
from gateway.errors import Code, GatewayError
from gateway.jobs import placement
from gateway.jobs.records import Answer, Job, NewLine, NewRequest, Owner, Template
from gateway.jobs.store import requests
from gateway.jobs.store.requests import Arrival, Departure, InDoubt, Timing
from gateway.jobs.store.transaction import Unavailable
from gateway.jobs.worker import POLL_S, STORE_ERRORS, Duty, Worker
from gateway.pipeline.budget import NO_ROOM, RESPONSE, Ceiling, Claim
from gateway.pipeline.request import Request
from gateway.pipeline.response import Mode, Reason, Response
from gateway.pipeline.streams import CHUNK_BYTES
from gateway.upstream.client import descriptor_limit

# What a waiting caller's connection and task take. They count apart from their tenant's live ones.
_WAITER_BYTES, _WAITERS = 20 * 2**10, Ceiling(0.25, 0.5)
# This leaves live requests more than half of the proxy's connections.
_DESCRIPTORS_PER_WAITER = 5
_TOO_MANY = "Too many deferred requests are waiting on this replica."
_EVENTS_PER_WRITE = 100
# While the store is away. Those that are dropped are found by `_reconcile`.
_MAX_DEPARTURES = 10_000
_ROOM_WAIT_MS = 60_000
_DOUBT_S, _RECONCILE_S = 0.5, 10


@dataclass(slots=True)
class _Waiter:
    interruption: asyncio.Timeout
    # Why it was interrupted.
    code: Code = Code.draining
    is_stored: bool = False
    # The size of its answer, once there is one.
    answered: asyncio.Future[int] = field(default_factory=asyncio.Future)

    def interrupt(self, code: Code) -> None:
        self.code = code
        if not self.interruption.expired():
            self.interruption.reschedule(0)


class _Delivery:
    """A long answer, in chunks. Until the last has been taken, a retry may collect it."""

    def __init__(self, body: bytes, on_end: Callable[[bool], None]) -> None:
        self._rest = memoryview(body)
        self._on_end: Callable[[bool], None] | None = on_end

    async def read(self) -> bytes:
        chunk, self._rest = self._rest[:CHUNK_BYTES], self._rest[CHUNK_BYTES:]
        return bytes(chunk)

    def close(self) -> None:
        on_end, self._on_end = self._on_end, None
        if on_end:
            on_end(not self._rest)


class Deferred:
    def __init__(self, worker: Worker) -> None:
        settings, self._worker = worker.settings, worker
        self._timing = Timing(settings.defer_wait_s, settings.defer_deadline_s)
        self._waiters: dict[str, _Waiter] = {}
        # The callers whose answers are being written.
        self._delivering: set[str] = set()
        self._events: deque[tuple[NewRequest | Departure, asyncio.Future[Arrival] | None]] = deque()
        self._reconcile_at_s = 0.0
        self._writer, self._watcher = Duty(self._write), Duty(self._watch)
        self.duties = (self._writer, self._watcher)
        worker.on_results.append(self._watcher.wake)

    @property
    def callers(self) -> int:
        return len(self._waiters)

    @property
    def is_busy(self) -> bool:
        return bool(self._events)

    def drain(self) -> None:
        for waiter in self._waiters.values():
            waiter.interrupt(Code.draining)

    async def answer(
        self, request: Request, owner: Owner, template: Template, on_stored: Callable[[], None]
    ) -> Response:
        """After `on_stored` the body is not needed. Raises GatewayError."""
        worker, began_s = self._worker, time.monotonic()
        if worker.is_draining:
            raise GatewayError(Code.draining)
        memory = Claim(worker.pipeline.budget, f"{owner.tenant}\ndeferred")
        max_callers = descriptor_limit() // _DESCRIPTORS_PER_WAITER
        if self.callers >= max_callers or not memory.take(_WAITER_BYTES, _WAITERS):
            raise GatewayError(Code.queue_full, _TOO_MANY)
        caller = secrets.token_hex(16)

        def depart(is_answered: bool) -> None:
            self._delivering.discard(caller)
            memory.release()
            self._post(Departure(caller, is_answered))

        waiter = self._waiters[caller] = _Waiter(asyncio.timeout(None))
        try:
            async with waiter.interruption:
                await self._store(await self._new_request(caller, request, owner, template))
                waiter.is_stored = True
                on_stored()
                self._watcher.wake()
                answer = await self._collect(caller, await waiter.answered, memory)
        except BaseException as error:
            depart(False)
            if isinstance(error, TimeoutError):
                raise GatewayError(waiter.code) from None
            raise
        finally:
            del self._waiters[caller]
        headers = [("Content-Type", answer.content_type)]
        if answer.request_id:
            headers += [(name, answer.request_id) for name in ("X-Request-Id", "Request-Id")]
        response = Response(answer.status, headers, answer.body, mode=Mode.DEFERRED)
        response.reason, response.call_ms = Reason.DEFERRED, 1000 * (time.monotonic() - began_s)
        if len(answer.body) > CHUNK_BYTES:
            self._delivering.add(caller)
            headers.append(("Content-Length", str(len(answer.body))))
            response.body, response.stream = b"", _Delivery(answer.body, depart)
        else:
            depart(True)
        return response

    async def _new_request(
        self, caller: str, request: Request, owner: Owner, template: Template
    ) -> NewRequest:
        worker, job = self._worker, Job(0, template, is_batch=False)
        head = placement.head_to_place(worker, job)
        line = NewLine(
            request.body, placement=await placement.place(worker, job, head, request.body)
        )
        headers = sorted((name.lower(), value) for name, value in request.head.headers)
        await request.take_turn()
        asked = orjson.dumps((owner.digest, request.head.path, headers))
        hasher = hashlib.blake2b(asked, digest_size=20)
        hasher.update(request.body)
        model = (read_fields(request.body, ("model",)) or {}).get("model")
        name = ascii(model[:MAX_MODEL_CHARS]) if type(model) is str else ""
        return NewRequest(caller, hasher.hexdigest(), template, line, name)

    async def _store(self, new: NewRequest) -> None:
        while True:
            arrived: asyncio.Future[Arrival] = asyncio.Future()
            self._post(new, arrived)
            result = await arrived
            if isinstance(result, GatewayError):
                raise result.with_traceback(None)
            if not isinstance(result, InDoubt):
                return
            new = new._replace(doubted_at=result.since)
            await asyncio.sleep(_DOUBT_S)

    async def _collect(self, caller: str, size: int, memory: Claim) -> Answer:
        if not await memory.wait(size, RESPONSE, _ROOM_WAIT_MS):
            raise GatewayError(Code.queue_full, NO_ROOM)
        while True:
            try:
                answer = await self._worker.store.read(requests.answer_for, caller)
            except STORE_ERRORS:
                await asyncio.sleep(POLL_S)
                continue
            if answer is None:
                raise GatewayError(Code.store_unavailable)
            return answer

    def _post(
        self, event: NewRequest | Departure, arrived: asyncio.Future[Arrival] | None = None
    ) -> None:
        self._events.append((event, arrived))
        self._writer.wake()

    async def _write(self) -> None:
        """If the store fails, new requests are told, and departures wait for it."""
        while self._events:
            group = list(islice(self._events, _EVENTS_PER_WRITE))
            events = [event for event, _ in group]
            try:
                results = await self._worker.claim(requests.apply, self._timing, events)
            except Exception as error:
                self._fail_arrivals(error)
                raise
            for (_, arrived), result in zip(group, results, strict=True):
                self._events.popleft()
                if arrived and not arrived.done():
                    arrived.set_result(result)
            if any(isinstance(each, NewRequest) and not each.line.placement for each in events):
                self._worker.wake()

    def _fail_arrivals(self, error: Exception) -> None:
        failure = error if isinstance(error, STORE_ERRORS) else Unavailable(type(error).__name__)
        for _, arrived in self._events:
            if arrived and not arrived.done():
                arrived.set_result(failure)
        departures = [entry for entry in self._events if entry[1] is None]
        self._events = deque(departures[-_MAX_DEPARTURES:])

    async def _watch(self) -> None:
        worker = self._worker
        if self._waiters:
            answered = await worker.store.read(requests.answered_callers, worker.id)
            for caller, size in answered.items():
                if (waiter := self._waiters.get(caller)) and not waiter.answered.done():
                    waiter.answered.set_result(size)
        if time.monotonic() >= self._reconcile_at_s:
            await self._reconcile()
            self._reconcile_at_s = time.monotonic() + _RECONCILE_S

    async def _reconcile(self) -> None:
        """After a lost reply from the store, or after this worker was taken for dead."""
        expected = {caller for caller, waiter in self._waiters.items() if waiter.is_stored}
        stored = await self._worker.store.read(requests.callers, self._worker.id)
        for caller in (expected - stored) & self._waiters.keys():
            self._waiters[caller].interrupt(Code.store_unavailable)
        for caller in stored - self._waiters.keys() - self._delivering:
            self._post(Departure(caller, is_answered=False))
