"""The in-process scheduler: a queue, and the timer that drives it."""

import asyncio
import math
from typing import Any

from gateway.clock import now_ms
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import (
    NO_FEEDBACK,
    Entry,
    Feedback,
    Limits,
    LocalListener,
    Permit,
)


class LocalScheduler:
    state = "local"

    def __init__(self, queue: Queue, listener: LocalListener) -> None:
        self.queue = queue
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._soon: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_ms = math.inf
        self.expiring: dict[Entry, None] = {}
        self._draining = False

    async def start(self) -> None:
        pass

    async def stop(self) -> None:
        self.halt()

    def halt(self) -> None:
        for handle in (self._soon, self._timer):
            if handle:
                handle.cancel()

    def set_limits(self, limits: Limits) -> None:
        self.queue.set_limits(limits, now_ms())
        self._wake()

    def submit(self, entry: Entry) -> None:
        entry.urgent |= self._draining
        self.queue.add(entry, now_ms())
        self._wake()

    def withdraw(self, entry: Entry) -> None:
        self.expiring.pop(entry, None)
        self.queue.remove(entry, now_ms())

    def expire(self, entry: Entry) -> None:
        self.expiring[entry] = None
        self._wake()

    def drain(self) -> None:
        self._draining = True
        self.queue.drain()
        self._wake()

    def release(self, permit: Permit, feedback: Feedback = NO_FEEDBACK) -> None:
        if not permit.released:
            permit.released = True
            self.queue.release(permit, feedback, now_ms())
            self._wake()

    def answer(self, remote: Entry, response: Any) -> None:
        raise ValueError("an in-process queue has no remote members")

    def close(self, permit: Permit) -> None:
        self.release(permit)

    def _wake(self) -> None:
        # Not at once: requests that arrived together should be looked at together.
        if self._soon is None:
            self._soon = self._loop.call_soon(self._run)

    def _on_timer(self) -> None:
        self._timer, self._timer_ms = None, math.inf
        self._wake()

    def _run(self) -> None:
        self._soon, now = None, now_ms()
        expiring, self.expiring = self.expiring, {}
        expired = [
            (entry, self.queue.quota_wait(entry.flow, now))
            for entry in expiring
            if self.queue.remove(entry, now)
        ]
        permits = self.queue.flush(now)
        wake_ms = self.queue.wake_at_ms(now)
        if wake_ms < self._timer_ms:
            if self._timer:
                self._timer.cancel()
            self._timer_ms = wake_ms
            # The loop's timers count whole milliseconds; rounding down would spin.
            self._timer = self._loop.call_later(
                math.ceil(max(1, wake_ms - now)) / 1000, self._on_timer
            )
        for entry, quota_wait in expired:
            self._listener.expired(entry, quota_wait)
        for permit in permits:
            self._listener.granted(permit)
