"""What waits in the queue: a type for each role, and the timers that end a wait."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto

from gateway.batching.base import BatchInput
from gateway.clock import now_ms
from gateway.pipeline.request import Request
from gateway.pipeline.response import Response
from gateway.scheduling.model import Entry, Permit

_BUCKET_MS = 20


class State(Enum):
    # The scheduler has it. With Redis, that lasts until the result comes if another replica leads.
    QUEUED = auto()
    # Out of the queue: in a batch that this replica runs, or about to be finished or requeued.
    DISPATCHED = auto()
    FINISHED = auto()


class Waiter(Entry, kw_only=True):
    """Waits for a permit. A batch's retry is just this."""

    timeout_ms: float
    deadline_ms: float
    # A permit, or else the response that says why there is none.
    future: "asyncio.Future[Permit | Response]"
    state: State = State.DISPATCHED
    # How often the scheduler has lost it.
    losses: int = 0
    # How much earlier than the truth `arrived_ms` is, so that its batch is flushed sooner.
    head_start_ms: float = 0

    @property
    def queued_ms(self) -> float:
        return self.arrived_ms + self.head_start_ms

    def finish(self, outcome: Permit | Response) -> bool:
        """A wait ends once. False if it already has, as when the caller has left."""
        self.state = State.FINISHED
        if self.future.done():
            return False
        self.future.set_result(outcome)
        return True


class RequestWaiter(Waiter, kw_only=True):
    """A request that waits for a permit of its own, and counts against its tenant's queue bound."""

    request: Request


class BatchWaiter(RequestWaiter, kw_only=True):
    """A request that waits to join a batch, and then for its response."""

    input: BatchInput
    requeues: int = 0
    # The batch that has it, while it is dispatched.
    batch_id: str = ""


class Deadlines:
    """A timing wheel: one timer for each few milliseconds, which costs less than one a request."""

    def __init__(self, expire: Callable[[Waiter], None]) -> None:
        self._expire = expire
        self._buckets: dict[int, tuple[dict[Waiter, None], asyncio.TimerHandle]] = {}
        self._newest = 0

    def waiters(self) -> list[Waiter]:
        return [waiter for bucket, _ in self._buckets.values() for waiter in bucket]

    def add(self, waiter: Waiter) -> None:
        bucket = int(waiter.deadline_ms // _BUCKET_MS)
        if bucket not in self._buckets:
            # Never at once: the scheduler must have had one chance to send it.
            delay_s = max(((bucket + 1) * _BUCKET_MS - now_ms()) / 1000, 0.002)
            timer = asyncio.get_running_loop().call_later(delay_s, self._on_timer, bucket)
            self._buckets[bucket] = {}, timer
            previous, self._newest = self._newest, bucket
            self._drop_if_empty(previous)
        self._buckets[bucket][0][waiter] = None

    def discard(self, waiter: Waiter) -> None:
        bucket = int(waiter.deadline_ms // _BUCKET_MS)
        if found := self._buckets.get(bucket):
            found[0].pop(waiter, None)
            self._drop_if_empty(bucket)

    def _drop_if_empty(self, bucket: int) -> None:
        # The newest is kept, since the next request probably wants it.
        if bucket != self._newest and bucket in self._buckets and not self._buckets[bucket][0]:
            self._buckets.pop(bucket)[1].cancel()

    def _on_timer(self, bucket: int) -> None:
        for waiter in self._buckets.pop(bucket)[0]:
            self._expire(waiter)
