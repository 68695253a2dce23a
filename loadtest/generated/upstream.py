"""A simulated upstream that only takes time: what a call costs, and how calls share its workers."""

import heapq
import itertools
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import partial

from loadtest.generated.timeline import Action, Clock

# What a call takes on its way there and back.
ROUND_TRIP_MS = 1.5


class Sharing(Enum):
    FIRST_COME = "first come"
    PROCESSOR = "shared processor"
    RANDOM = "random balancer"


@dataclass(frozen=True)
class Upstream:
    fixed_ms: float
    token_ms: float = 0
    # 0: as many calls at once as it is sent.
    workers: int = 0
    sharing: Sharing = Sharing.FIRST_COME
    # Every item of a call costs as much as the longest.
    pads: bool = False
    # Beyond this many tokens, a call's time grows with the square of its size.
    knee: float = math.inf
    # The sigma of a log-normal factor.
    noise: float = 0.02
    # It refuses a call beyond this many in any second. 0: no limit.
    calls_per_s: int = 0
    # Its headers state that limit.
    reports_limit: bool = True

    def work_ms(self, lengths: Sequence[int]) -> float:
        tokens = len(lengths) * max(lengths) if self.pads else sum(lengths)
        if tokens <= self.knee:
            return self.fixed_ms + self.token_ms * tokens
        return (self.fixed_ms + self.token_ms * self.knee) * (tokens / self.knee) ** 2


class Server:
    """Its `upstream` may be replaced at any time, but `sharing` must stay as it is."""

    def __init__(self, upstream: Upstream, clock: Clock, seed: int) -> None:
        self.upstream, self._clock, self._rng = upstream, clock, random.Random(seed)
        # The reply to the next call is held up on its way back for this long.
        self.stall_ms = 0.0
        self._admitted_ms: deque[float] = deque()
        self._free_at_ms: list[float] = []
        self._processor = _SharedProcessor(clock)

    def admits(self) -> bool:
        admitted_ms, now_ms = self._admitted_ms, self._clock.now_ms
        while admitted_ms and admitted_ms[0] <= now_ms - 1000:
            admitted_ms.popleft()
        if 0 < self.upstream.calls_per_s <= len(admitted_ms):
            return False
        admitted_ms.append(now_ms)
        return True

    def call(self, lengths: Sequence[int], answer: Action) -> None:
        """`lengths` has each item's tokens."""
        upstream, clock = self.upstream, self._clock
        work_ms = upstream.work_ms(lengths) * self._rng.lognormvariate(0, upstream.noise)
        return_ms, self.stall_ms = ROUND_TRIP_MS + self.stall_ms, 0
        if upstream.sharing is Sharing.PROCESSOR:
            reply = lambda: clock.at(clock.now_ms + return_ms, answer)  # noqa: E731
            self._processor.run(work_ms, upstream.workers, reply)
        else:
            clock.at(self._end_ms(work_ms) + return_ms, answer)

    def _end_ms(self, work_ms: float) -> float:
        workers, free_at_ms, now_ms = self.upstream.workers, self._free_at_ms, self._clock.now_ms
        if not workers:
            return now_ms + work_ms
        free_at_ms[:] = free_at_ms[:workers] + [now_ms] * (workers - len(free_at_ms))
        if self.upstream.sharing is Sharing.RANDOM:
            worker = self._rng.randrange(workers)
        else:
            worker = free_at_ms.index(min(free_at_ms))
        free_at_ms[worker] = max(now_ms, free_at_ms[worker]) + work_ms
        return free_at_ms[worker]


class _SharedProcessor:
    """Every call in progress advances at the same speed, and none faster than on one core."""

    def __init__(self, clock: Clock) -> None:
        self._clock, self._cores = clock, 1
        # The work that a call running since the start would have received, and as of when.
        self._served_ms = self._updated_ms = 0.0
        self._running: list[tuple[float, int, Action]] = []
        self._order, self._version = itertools.count(), 0

    def run(self, work_ms: float, cores: int, done: Action) -> None:
        self._advance()
        self._cores = cores
        heapq.heappush(self._running, (self._served_ms + work_ms, next(self._order), done))
        self._plan()

    @property
    def _speed(self) -> float:
        return min(1, self._cores / max(1, len(self._running)))

    def _advance(self) -> None:
        self._served_ms += (self._clock.now_ms - self._updated_ms) * self._speed
        self._updated_ms = self._clock.now_ms

    def _plan(self) -> None:
        self._version += 1
        if self._running:
            left_ms = max(0, self._running[0][0] - self._served_ms) / self._speed
            self._clock.at(self._clock.now_ms + left_ms, partial(self._finish, self._version))

    def _finish(self, version: int) -> None:
        if version == self._version:
            self._advance()
            heapq.heappop(self._running)[2]()
            self._plan()
