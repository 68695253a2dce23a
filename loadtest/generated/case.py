"""A case: an upstream and a load that may change in mid-run, and how to play it."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from loadtest.generated.timeline import Action, Clock
from loadtest.generated.upstream import Server, Upstream

# Requests that arrive this soon after the start, or after a change, are not judged.
SETTLE_MS = 3000
# A request that has no answer this long after the load has ended never gets one.
DRAIN_MS = 30_000

# Takes a request's tokens, and what to call once it has been answered.
Submit = Callable[[int, Action], None]


@dataclass(frozen=True)
class Phase:
    seconds: float
    upstream: Upstream
    # Poisson arrivals, and callers that each send a request `think_ms` after their last answer.
    rate_per_s: float = 0
    callers: int = 0
    think_ms: float = 2
    # The Poisson arrivals come this many at a time.
    burst: int = 1
    # Each request's tokens are drawn from these.
    lengths: Sequence[int] = (10,)


@dataclass(frozen=True)
class Case:
    phases: Sequence[Phase]
    # When a reply is held up on its way back, and for how long.
    stalls_ms: Sequence[tuple[float, float]] = ()
    # The gateway is told of the upstream's request limit, and need not learn it.
    limit_is_configured: bool = True
    seed: int = 0

    @property
    def duration_ms(self) -> float:
        return 1000 * sum(phase.seconds for phase in self.phases)


class Answer(NamedTuple):
    arrived_ms: float
    # Infinite if it got none.
    took_ms: float
    is_settled: bool


@dataclass
class Outcome:
    answers: list[Answer] = field(default_factory=list)
    # When each call that the upstream took was made, and its items.
    calls: list[tuple[float, int]] = field(default_factory=list)
    refused_ms: list[float] = field(default_factory=list)

    def settled(self) -> "Outcome":
        return Outcome([each for each in self.answers if each.is_settled], self.calls)

    def between(self, from_s: float, to_s: float = math.inf) -> "Outcome":
        first_ms, last_ms = 1000 * from_s, 1000 * to_s
        return Outcome(
            [each for each in self.answers if first_ms <= each.arrived_ms < last_ms],
            [each for each in self.calls if first_ms <= each[0] < last_ms],
            [at_ms for at_ms in self.refused_ms if first_ms <= at_ms < last_ms],
        )

    def percentile_ms(self, percent: float) -> float:
        ordered = sorted(each.took_ms for each in self.answers)
        return ordered[math.ceil(len(ordered) * percent / 100) - 1] if ordered else math.inf

    @property
    def mean_batch(self) -> float:
        return sum(items for _, items in self.calls) / len(self.calls)


class Play:
    """One run of a case. Whatever is under test takes its requests, and makes its calls."""

    def __init__(self, case: Case, clock: Clock) -> None:
        self.case, self.clock, self.outcome = case, clock, Outcome()
        self.server = Server(case.phases[0].upstream, clock, case.seed)
        self._phase, self._changed_ms = case.phases[0], 0.0
        self._rng = random.Random(f"load {case.seed}")
        self._looping: set[int] = set()

    def start(self, submit: Submit) -> None:
        self._submit, at_ms = submit, 0.0
        for phase in self.case.phases:
            self.clock.at(at_ms, partial(self._begin, phase))
            at_ms += 1000 * phase.seconds
        for at_ms, for_ms in self.case.stalls_ms:
            self.clock.at(at_ms, partial(setattr, self.server, "stall_ms", for_ms))

    def call(self, lengths: Sequence[int], answer: Action) -> bool:
        """False if the upstream refuses it."""
        if not self.server.admits():
            self.outcome.refused_ms.append(self.clock.now_ms)
            return False
        self.outcome.calls.append((self.clock.now_ms, len(lengths)))
        self.server.call(lengths, answer)
        return True

    def _begin(self, phase: Phase) -> None:
        self._phase, self._changed_ms, self.server.upstream = (
            phase,
            self.clock.now_ms,
            phase.upstream,
        )
        if phase.rate_per_s:
            self._next_arrival(phase)
        for caller in range(phase.callers):
            if caller not in self._looping:
                self._think(caller)

    def _next_arrival(self, phase: Phase) -> None:
        def arrive() -> None:
            if phase is self._phase and self.clock.now_ms < self.case.duration_ms:
                for _ in range(phase.burst):
                    self._ask(lambda: None)
                self._next_arrival(phase)

        gap_ms = self._rng.expovariate(phase.rate_per_s / phase.burst / 1000)
        self.clock.at(self.clock.now_ms + gap_ms, arrive)

    def _think(self, caller: int) -> None:
        at_ms = self.clock.now_ms + self._phase.think_ms * self._rng.uniform(0.5, 1.5)
        self._looping.discard(caller)
        if caller < self._phase.callers and at_ms < self.case.duration_ms:
            self._looping.add(caller)
            self.clock.at(at_ms, partial(self._ask, partial(self._think, caller)))

    def _ask(self, then: Action) -> None:
        answers, now_ms = self.outcome.answers, self.clock.now_ms
        place, is_settled = len(answers), now_ms >= self._changed_ms + SETTLE_MS
        answers.append(Answer(now_ms, math.inf, is_settled))

        def answered() -> None:
            answers[place] = Answer(now_ms, self.clock.now_ms - now_ms, is_settled)
            then()

        self._submit(self._rng.choice(self._phase.lengths), answered)
