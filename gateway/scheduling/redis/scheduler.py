"""The Redis scheduler, with a circuit breaker that schedules in process while Redis is away."""

import asyncio
import contextlib
import itertools
import random
import re
from collections import deque
from typing import Any

import msgspec
import structlog

from gateway.clock import now_ms
from gateway.config.redis_url import RedisAddress
from gateway.config.values import Address
from gateway.scheduling.constants import ENTRY_ID_LENGTH, REPLICA_ID_LENGTH
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.local.scheduler import LocalScheduler
from gateway.scheduling.model import (
    NO_FEEDBACK,
    Entry,
    Feedback,
    Flow,
    Limits,
    Listener,
    Permit,
    QuotaWait,
)
from gateway.scheduling.redis import messages
from gateway.scheduling.redis.encryption import decrypt
from gateway.scheduling.redis.link import Command, LinkError
from gateway.scheduling.redis.membership import Membership, Work
from gateway.scheduling.redis.outbox import Outbox

log = structlog.get_logger()

_FIRST_CONTACT_S = 2
_RETRY_S = (0.1, 0.25, 0.5, 1)
# A membership that ends sooner than this does not reset the back-off.
_STABLE_MS = 5000
_MAX_CHECKED = 2000
_SIDE_CALL_S = 0.1
_ENTRY_ID = re.compile(f"[0-9a-f]{{{ENTRY_ID_LENGTH}}}")
_SERIAL_LENGTH = ENTRY_ID_LENGTH - REPLICA_ID_LENGTH


class RedisScheduler:
    def __init__(
        self, address: RedisAddress, prefix: str, limits: Limits, listener: Listener
    ) -> None:
        self.limits, self.prefix = limits, prefix
        self.dropped = 0
        self._address, self._listener = address, listener
        # In use whenever there is no membership.
        self._local = LocalScheduler(Queue(limits), self)
        self._membership: Membership | None = None
        self._outbox = Outbox("")
        self._serial = itertools.count()
        # This replica's requests that Redis or another replica has, and the batches it leads.
        self._pending: dict[str, Entry] = {}
        self._running: dict[str, Permit] = {}
        self._to_check: list[str] = []
        # Replicas rejoin one by one, so the highest recent count is the one to go by.
        self._counts: deque[int] = deque([1], maxlen=10)
        self._draining = self._stopping = False
        self._contacted = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def state(self) -> str:
        return "shared" if self._membership else "alone"

    @property
    def replicas(self) -> int:
        return max(self._counts)

    @property
    def healthy(self) -> bool:
        return self._task is not None and not self._task.done()

    async def start(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._contacted.wait(), _FIRST_CONTACT_S)

    async def stop(self) -> None:
        self._stopping = True
        if self._task:
            if self._membership:
                self._membership.leave()
                await asyncio.wait([self._task], timeout=2)
            self._task.cancel()
            await asyncio.wait([self._task])
        self._local.halt()

    def set_limits(self, limits: Limits) -> None:
        self.limits = limits
        if not self._membership:
            self._local.set_limits(limits)
            return
        # Every step carries the limits.
        self._renew()
        self._membership.wake()

    def submit(self, entry: Entry) -> None:
        if not self._membership:
            self._local.submit(entry)
            return
        entry.id = f"{self._membership.replica}{next(self._serial):0{_SERIAL_LENGTH}x}"
        self._pending[entry.id] = entry
        self._outbox.unsent[entry] = None
        self._membership.wake()

    def withdraw(self, entry: Entry) -> None:
        if not self._membership:
            self._local.withdraw(entry)
        elif self._pending.pop(entry.id, None) and self._outbox.unsent.pop(entry, True):
            self._outbox.add_id("withdraw", entry.id)
            self._membership.wake()

    def expire(self, entry: Entry) -> None:
        if not self._membership:
            self._local.expire(entry)
        elif entry.id in self._pending:
            self._outbox.expire(entry)
            self._membership.wake()

    def drain(self) -> None:
        self._draining = True
        if not self._membership:
            self._local.drain()
            return
        for entry_id in self._pending:
            self._outbox.add_id("drain", entry_id)
        self._membership.wake()

    def release(self, permit: Permit, feedback: Feedback = NO_FEEDBACK) -> None:
        if not self._membership:
            self._local.release(permit, feedback)
        elif not permit.released:
            permit.released = True
            self._outbox.operations.append(("release", permit.id, feedback))
            pace = feedback.pace
            lone = len(permit.members) == 1 and not (
                permit.overlap or permit.backlog or self._pending
            )
            if lone and not (self.limits.slots or permit.capped_owner or (pace and pace.pause_ms)):
                # Probably nobody is waiting for it, and its caller is about to come back.
                self._membership.wake_soon()
            else:
                self._membership.wake()

    def answer(self, remote: Entry, response: Any) -> None:
        # With no membership it is dropped, and the origin resubmits.
        if self._membership:
            self._outbox.answer(remote, response)
            self._membership.wake()

    def close(self, permit: Permit) -> None:
        if not self._running.pop(permit.id, None):
            return
        if not self._membership:
            self._local.close(permit)
            return
        self._outbox.operations.append(("close", permit.id))
        if permit.released:
            self._membership.wake_soon()
        else:
            permit.released = True
            self._membership.wake()

    def tell(self, command: Command) -> None:
        """Send a command outside the queue, if Redis is there."""
        if self._membership:
            self._membership.send(command)

    async def ask(self, command: Command) -> Any:
        """The reply to a command outside the queue. Raises LinkError rather than wait."""
        if not self._membership:
            raise LinkError("Redis is away")
        reply: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        self._membership.send(
            command, lambda value: None if reply.done() else reply.set_result(value)
        )
        try:
            async with asyncio.timeout(_SIDE_CALL_S):
                return await reply
        except TimeoutError:
            raise LinkError("Redis is slow") from None

    # The circuit breaker.

    async def _stay_connected(self) -> None:
        known: list[Address] = []
        predecessor, failures = None, 0
        while not self._stopping:
            membership, began_ms, joined = Membership(self._address, self.prefix), now_ms(), False
            try:
                await membership.open(self.limits, known, predecessor)
                known, predecessor, joined = membership.nodes, membership.replica, True
                self._join(membership)
                await membership.run(self)
            except Exception as error:
                if joined or not self._contacted.is_set():
                    expected = isinstance(error, LinkError | TimeoutError)
                    log.warning(
                        "redis_away",
                        problem=(str(error) or "no answer") if expected else "unexpected reply",
                        share=f"1/{self.replicas} of each limit",
                        exc_info=not expected,
                    )
                if joined:
                    self._go_alone()
            finally:
                self._contacted.set()
                await membership.close()
            failures = 0 if joined and now_ms() - began_ms > _STABLE_MS else failures + 1
            if not self._stopping:
                await asyncio.sleep(
                    _RETRY_S[min(failures, len(_RETRY_S) - 1)] * random.uniform(1, 1.5)
                )

    def _join(self, membership: Membership) -> None:
        log.info("redis_joined", redis=str(self._address), replica=membership.replica)
        self._contacted.set()
        self._local.halt()
        local, self._local = self._local, LocalScheduler(Queue(self.limits), self)
        self._membership, self._outbox = membership, Outbox(membership.replica)
        self._renew()
        for entry in local.queue.entries:
            self.submit(entry)
        for entry in local.expiring:
            self.expire(entry)

    def _go_alone(self) -> None:
        # Every replica does this at the same moment, so each starts at a different phase.
        first_call_ms = now_ms() + random.random() * self.limits.call_ms * self.replicas
        queue = Queue(self.limits, self.replicas, first_call_ms)
        for permit in self._running.values():
            if not permit.released:
                queue.adopt(permit)
        self._membership, self._local, self._outbox = None, LocalScheduler(queue, self), Outbox("")
        if self._draining:
            self._local.drain()
        pending, self._pending = self._pending, {}
        for entry in pending.values():
            self._listener.lost(entry)

    # What the in-process scheduler reports.

    def granted(self, permit: Permit) -> None:
        self._running[permit.id] = permit
        self._listener.granted(permit)

    def expired(self, entry: Entry, quota_wait: QuotaWait | None) -> None:
        self._listener.expired(entry, quota_wait)

    # What the membership asks for and reports.

    def collect(self) -> Work:
        work = self._outbox.collect(now_ms(), draining=self._draining)
        if self._outbox.has_leftovers and self._membership:
            self._membership.wake()
        return work

    def heartbeat(self) -> None:
        self._counts.append(1)
        self._renew()
        self._check_pending()

    def _check_pending(self) -> None:
        # A part at a time, so that a long queue does not make a long script.
        self._to_check = self._to_check or list(self._pending)
        checked, self._to_check = self._to_check[:_MAX_CHECKED], self._to_check[_MAX_CHECKED:]
        for entry_id in checked:
            entry = self._pending.get(entry_id)
            if entry and entry not in self._outbox.unsent:
                self._outbox.add_id("check", entry_id)

    def _renew(self) -> None:
        # An idle replica writes nothing, so that the keys expire.
        if self._pending or self._running:
            rows = [
                (permit.id, not permit.released, permit.high, permit.capped_owner)
                for permit in self._running.values()
            ]
            self._outbox.operations.append(("renew", rows))

    def count_replicas(self, count: int) -> None:
        self._counts[-1] = max(self._counts[-1], count)

    def state_dropped(self) -> None:
        self.drop("state")
        self._renew()
        self._check_pending()

    def drop(self, what: str) -> None:
        """Count something corrupt or forged."""
        self.dropped += 1
        # At 1, 2, 4, 8 and so on, so that a flood of them cannot flood the log.
        if self.dropped.bit_count() == 1:
            log.warning("redis_entry_dropped", what=what, so_far=self.dropped)

    def receive(self, header: bytes, blob: bytes, *, from_inbox: bool) -> None:
        try:
            message = messages.decode_message(header)
        except (msgspec.DecodeError, ValueError, RecursionError):
            self.drop("message")
            return
        match message:
            case messages.Granted():
                self._take_permit(message, blob)
            case messages.Results(ids):
                self._take_results(ids, blob)
            case messages.Lost(ids):
                for entry in self._claim(ids):
                    self._listener.lost(entry)
            case messages.Expired() if from_inbox:
                # It would fail a request, and a real one only ever comes as a step's reply.
                self.drop("message")
            case messages.Expired(entry_id, quota_wait):
                for entry in self._claim([entry_id]):
                    self._listener.expired(entry, quota_wait)
            case messages.Left(permit_id, entry_id):
                self._listener.left(permit_id, entry_id)

    def _claim(self, ids: list[Any]) -> list[Entry]:
        """Those of these that are still pending. They no longer are: the first answer wins."""
        return [entry for entry_id in ids if (entry := self._pending.pop(entry_id, None))]

    def _take_permit(self, message: messages.Granted, blob: bytes) -> None:
        rows = message.rows
        if message.id in self._running:
            self.drop("permit")
            return
        own = self._claim(rows[::3])
        members = [entry for entry in own if entry.group.key == own[0].group.key]
        for entry in own:
            if entry.group.key != own[0].group.key:
                self.drop("permit")
                self._listener.lost(entry)
        at, view = 0, memoryview(blob)
        for entry_id, flow_id, length in zip(rows[::3], rows[1::3], rows[2::3], strict=False):
            if type(entry_id) is not str or type(length) is not int or self._is_own(entry_id):
                continue
            encrypted, at = view[at : at + length], at + length
            # With every member of our own gone, we no longer have the credential.
            remote = self._remote_member(own[0], entry_id, str(flow_id), encrypted) if own else None
            if remote:
                members.append(remote)
            elif _ENTRY_ID.fullmatch(entry_id):
                self._outbox.reject(entry_id)
        if own:
            self.granted(Permit(message.id, own[0].group, members, *message.facts))
        else:
            self._outbox.operations.append(("close", message.id))
        if self._membership:
            self._membership.wake()

    def _is_own(self, entry_id: str) -> bool:
        return self._membership is not None and entry_id.startswith(self._membership.replica)

    def _remote_member(
        self, own: Entry, entry_id: str, flow_id: str, encrypted: memoryview
    ) -> Entry | None:
        payload = decrypt(own.group.secret, encrypted, messages.payload_label(entry_id, flow_id))
        if payload is None:
            self.drop("payload")
            return None
        return Entry(own.group, Flow(flow_id), 0, 0, 0, payload=payload, id=entry_id, remote=True)

    def _take_results(self, ids: list[str], blob: bytes) -> None:
        known = next(
            (self._pending[entry_id] for entry_id in ids if entry_id in self._pending), None
        )
        if known is None:
            return
        plaintext = decrypt(known.group.secret, blob, messages.results_label(ids))
        if plaintext is None:
            # The requests stay pending, until their real results come or a heartbeat misses them.
            self.drop("results")
            return
        for entry_id, response in zip(ids, msgspec.msgpack.decode(plaintext), strict=False):
            entry = self._pending.get(entry_id)
            if entry and entry.group.secret == known.group.secret:
                del self._pending[entry_id]
                self._listener.answered(entry, response)
