"""The real queue, controllers and pacing around a simulated upstream, in simulated time."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from gateway.pipeline.pacing import pace_after_429, reported_pace
from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.adaptive.latency import Sample
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import (
    BatchGroup,
    Entry,
    Feedback,
    Flow,
    FlushPolicy,
    Limits,
    Rules,
    Tuning,
    spacing_ms,
)

FLOW = Flow("1" + "a" * 16)
# What a call costs on its way there, and again on its way back.
HOP_MS = (0.4, 1.0)


@dataclass(frozen=True)
class Upstream:
    call_ms: float
    item_ms: float = 0
    # 0: as many calls at once as it is sent.
    workers: int = 0
    # Beyond this size, a call's time grows with the square of its items.
    knee: float = math.inf
    # The sigma of a log-normal factor, and the share of calls that take five times as long.
    noise: float = 0.02
    tail: float = 0
    calls_per_s: int = 0
    reports_limit: bool = True

    def work_ms(self, items, rng):
        work_ms = (self.call_ms + self.item_ms * min(items, self.knee)) * max(
            1, (items / self.knee) ** 2
        )
        return work_ms * rng.lognormvariate(0, self.noise) * (5 if rng.random() < self.tail else 1)


@dataclass(frozen=True)
class Gateway:
    adaptive: bool = True
    max_wait_ms: float = 20
    max_size: int = 256
    slots: int = 0
    rpm: int = 0
    replicas: int = 1
    keys: int = 1


class Call(NamedTuple):
    began_ms: float
    items: int
    refused: bool


@dataclass
class Outcome:
    # When each answered request arrived, and how long it took.
    answers: list[tuple[float, float]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def between(self, from_s, to_s=math.inf):
        span = from_s * 1000, to_s * 1000
        return Outcome(
            [answer for answer in self.answers if span[0] <= answer[0] < span[1]],
            [call for call in self.calls if span[0] <= call.began_ms < span[1]],
        )

    def percentile_ms(self, percent):
        ordered = sorted(took_ms for _, took_ms in self.answers)
        return ordered[math.ceil(len(ordered) * percent / 100) - 1]

    @property
    def p99_ms(self):
        return self.percentile_ms(99)

    @property
    def mean_batch(self):
        return sum(call.items for call in self.calls) / len(self.calls)

    @property
    def refused_share(self):
        return sum(call.refused for call in self.calls) / len(self.calls)


class Simulation:
    def __init__(self, upstream, gateway=None, seed=1, lengths=(1,)):
        """A request's text is one of `lengths`, and is as much work as that many short ones."""
        self._lengths, self._texts = lengths, random.Random(seed + 7)
        self.upstream, self._gateway = upstream, gateway or Gateway()
        gateway = self._gateway
        self._rng, self._arrivals = random.Random(seed), random.Random(-seed - 1000)
        self._now_ms, self._wake_ms = 0.0, math.inf
        self._events, self._order = [], itertools.count()
        self._limits = Limits(gateway.slots, call_ms=spacing_ms(gateway.rpm))
        self._queue = Queue(self._limits)
        self._controllers = [
            Controller(gateway.max_size, gateway.max_wait_ms) for _ in range(gateway.replicas)
        ]
        flush, tuning = FlushPolicy.FIXED, Tuning(gateway.max_size, gateway.max_wait_ms)
        if gateway.adaptive:
            flush, tuning = FlushPolicy.ADAPTIVE, self._controllers[0].tuning
        rules = Rules(gateway.max_size, 10**9, 0, flush, False, "ab", tuning)
        self._groups = [BatchGroup(f"{key:032x}", rules) for key in range(gateway.keys)]
        # Each request's origin, and what its caller does once it is answered.
        self._callers: dict[Entry, tuple[int, Callable | None]] = {}
        self._free_at_ms, self._admitted_ms = [], deque()
        self._stall_ms = 0
        self._outcome = Outcome()

    def poisson(self, *phases):
        """Open-loop arrivals. A phase is requests a second, and for how many seconds."""
        start_ms = 0
        for rate_per_s, seconds in phases:
            at_ms, start_ms = start_ms, start_ms + 1000 * seconds
            while rate_per_s:
                at_ms += self._arrivals.expovariate(rate_per_s / 1000)
                if at_ms >= start_ms:
                    break
                self._at(at_ms, self._arrive, self._arrivals.randrange(self._gateway.replicas))
        return self

    def callers(self, count, seconds, turnaround_ms=2, from_s=0):
        """Each sends its next request a moment after the last is answered."""

        def again(origin):
            at_ms = self._now_ms + turnaround_ms * self._arrivals.uniform(0.5, 1.5)
            if at_ms < 1000 * seconds:
                self._at(at_ms, self._arrive, origin, again)

        for caller in range(count):
            self._at(1000 * from_s, again, caller % self._gateway.replicas)
        return self

    def change(self, at_s, upstream):
        self._at(1000 * at_s, setattr, self, "upstream", upstream)
        return self

    def stall(self, at_s, for_s):
        """The reply to the next call is held up on its way back."""
        self._at(1000 * at_s, setattr, self, "_stall_ms", 1000 * for_s)
        return self

    def run(self):
        while self._events or self._wake_ms < math.inf:
            if self._events and self._events[0][0] <= self._wake_ms:
                self._now_ms, _, action, arguments = heapq.heappop(self._events)
                replica = action(*arguments)
            else:
                self._now_ms, replica = self._wake_ms, None
            for permit in self._queue.flush(self._now_ms):
                origins = [self._callers[entry][0] for entry in permit.members]
                self._send(permit, replica if replica in origins else origins[0])
            # The event loop's timers count whole milliseconds.
            self._wake_ms = max(self._queue.wake_at_ms(self._now_ms), self._now_ms) + 0.5
        assert not self._callers, "requests were left unanswered"
        return self._outcome

    def _at(self, at_ms, action, *arguments):
        heapq.heappush(self._events, (at_ms, next(self._order), action, arguments))

    def _arrive(self, origin, then=None):
        length = self._texts.choice(self._lengths)
        entry = Entry(self._arrivals.choice(self._groups), FLOW, 1, length, self._now_ms)
        self._callers[entry] = origin, then
        self._queue.add(entry, self._now_ms)
        return origin

    def _admits(self, at_ms):
        """A sliding window of one second."""
        admitted_ms, allowed = self._admitted_ms, self.upstream.calls_per_s
        while admitted_ms and admitted_ms[0] <= at_ms - 1000:
            admitted_ms.popleft()
        if 0 < allowed <= len(admitted_ms):
            return False
        admitted_ms.append(at_ms)
        return True

    def _send(self, permit, leader):
        upstream, items = self.upstream, len(permit.members)
        at_ms = self._now_ms + self._rng.uniform(*HOP_MS)
        refused = not self._admits(at_ms)
        self._outcome.calls.append(Call(self._now_ms, items, refused))
        if refused:
            self._at(at_ms + self._rng.uniform(*HOP_MS), self._refused, permit, leader)
            return
        while 0 < upstream.workers <= len(self._free_at_ms):
            at_ms = max(at_ms, heapq.heappop(self._free_at_ms))
        at_ms += upstream.work_ms(sum(member.tokens for member in permit.members), self._rng)
        if upstream.workers:
            heapq.heappush(self._free_at_ms, at_ms)
        at_ms, self._stall_ms = at_ms + self._rng.uniform(*HOP_MS) + self._stall_ms, 0
        self._at(at_ms, self._answered, permit, leader, self._now_ms)

    def _headers(self):
        rpm = 60 * self.upstream.calls_per_s * self.upstream.reports_limit
        return {"x-ratelimit-limit-requests": str(rpm)} if rpm else {}

    def _refused(self, permit, leader):
        pace = pace_after_429(self._headers(), 1000, permit, self._limits)
        self._queue.release(permit, Feedback(pace=pace), self._now_ms)
        for entry in permit.members:
            self._queue.add(entry, self._now_ms)
        return leader

    def _answered(self, permit, leader, began_ms):
        items, feedback = len(permit.members), Feedback()
        if self._gateway.adaptive:
            sample = Sample.of(permit, items, self._now_ms - began_ms)
            for origin in {self._callers[entry][0] for entry in permit.members}:
                self._controllers[origin].observe(sample, self._now_ms)
            feedback = Feedback(answered=items, tuning=self._controllers[leader].tuning)
        feedback = feedback._replace(pace=reported_pace(self._headers(), self._limits))
        self._queue.release(permit, feedback, self._now_ms)
        for entry in permit.members:
            origin, then = self._callers.pop(entry)
            self._outcome.answers.append((entry.arrived_ms, self._now_ms - entry.arrived_ms))
            if then:
                then(origin)
        return leader
