"""Queue timeouts, at one timer per few milliseconds rather than one per request."""

import asyncio
from collections.abc import Callable

from gateway.clock import now_ms
from gateway.pipeline.request import Waiter

_STEP_MS = 20


class Deadlines:
    def __init__(self, expire: Callable[[Waiter], None]) -> None:
        self._expire = expire
        self._steps: dict[int, tuple[dict[Waiter, None], asyncio.TimerHandle]] = {}
        self._newest = 0

    def add(self, waiter: Waiter) -> None:
        step = int(waiter.deadline_ms // _STEP_MS)
        if step not in self._steps:
            delay_s = ((step + 1) * _STEP_MS - now_ms()) / 1000
            # Never at once: the scheduler must have had one chance to send it.
            timer = asyncio.get_running_loop().call_later(max(delay_s, 0.002), self._ring, step)
            self._steps[step] = {}, timer
            previous, self._newest = self._newest, step
            self._drop_if_empty(previous)
        self._steps[step][0][waiter] = None

    def discard(self, waiter: Waiter) -> None:
        step = int(waiter.deadline_ms // _STEP_MS)
        if found := self._steps.get(step):
            found[0].pop(waiter, None)
            self._drop_if_empty(step)

    def _drop_if_empty(self, step: int) -> None:
        # The newest is kept, since the next request probably wants it.
        if step != self._newest and step in self._steps and not self._steps[step][0]:
            self._steps.pop(step)[1].cancel()

    def _ring(self, step: int) -> None:
        for waiter in self._steps.pop(step)[0]:
            self._expire(waiter)
