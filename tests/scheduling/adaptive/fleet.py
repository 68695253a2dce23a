"""Several replicas' controllers around one real queue, as Redis joins them, in simulated time."""

import math
import random

from gateway.scheduling.adaptive.controller import Controller
from gateway.scheduling.adaptive.sample import Sample
from gateway.scheduling.local.queue import Queue
from gateway.scheduling.model import (
    BatchGroup,
    Entry,
    Feedback,
    Flow,
    FlushPolicy,
    Limits,
    Rules,
    spacing_ms,
)
from loadtest.generated.case import DRAIN_MS, Play
from loadtest.generated.timeline import Timeline

FLOW = Flow("1" + "a" * 16)


class Fleet:
    """Each request comes in at a random replica, which learns only from the calls that hold one."""

    def __init__(self, case, replicas):
        self._timeline, self._rng = Timeline(), random.Random(case.seed)
        self._play = Play(case, self._timeline)
        call_ms = spacing_ms(60 * case.phases[0].upstream.calls_per_s)
        self._queue = Queue(Limits(call_ms=call_ms))
        self._controllers = [Controller(20, call_ms) for _ in range(replicas)]
        self._callers, self._wake_ms = {}, -math.inf

    def run(self):
        self._play.start(self._submit)
        self._timeline.run(self._play.case.duration_ms + DRAIN_MS)
        return self._play.outcome

    def _submit(self, tokens, answer):
        origin, now_ms = self._rng.choice(self._controllers), self._timeline.now_ms
        rules = Rules(256, 10**9, 0, FlushPolicy.ADAPTIVE, False, "ab", origin.tuning)
        entry = Entry(BatchGroup("0" * 32, rules), FLOW, 1, tokens, now_ms)
        self._callers[entry] = origin, answer
        self._queue.add(entry, now_ms)
        self._flush()

    def _flush(self):
        now_ms = self._timeline.now_ms
        for permit in self._queue.flush(now_ms):
            lengths = [entry.tokens for entry in permit.members]
            assert self._play.call(lengths, lambda permit=permit: self._answered(permit, now_ms))
        wake_ms = self._queue.wake_at_ms(now_ms) + 0.5
        if not now_ms < self._wake_ms <= wake_ms:
            self._wake_ms = wake_ms
            self._timeline.at(wake_ms, self._flush)

    def _answered(self, permit, began_ms):
        now_ms, callers = self._timeline.now_ms, [self._callers.pop(e) for e in permit.members]
        sizes = [(entry.items, entry.tokens) for entry in permit.members]
        for origin in dict(callers):
            origin.observe(Sample.of(permit, sizes, now_ms - began_ms))
        leader, _ = callers[0]
        self._queue.release(permit, Feedback(None, len(callers), leader.tuning), now_ms)
        for _, answer in callers:
            answer()
        self._flush()
