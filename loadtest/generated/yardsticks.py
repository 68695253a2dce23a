"""What the controller is compared with: direct calls, and the best fixed setting in hindsight.

The fixed rule is short enough to restate here, which makes trying dozens of settings affordable.
A test holds it to the gateway's own.
"""

import itertools
import math
from collections import deque
from typing import NamedTuple

from gateway.scheduling.model import spacing_ms
from loadtest.generated.case import DRAIN_MS, Case, Outcome, Play
from loadtest.generated.timeline import Action, Timeline


class Fixed(NamedTuple):
    """MAX_WAIT_MS, MAX_BATCH_SIZE and MAX_IN_FLIGHT (0: unset), with ADAPTIVE=false."""

    wait_ms: float
    size: int
    slots: int


def direct(case: Case) -> Outcome:
    """A request that the upstream refuses gets no answer."""
    timeline = Timeline()
    play = Play(case, timeline)

    def submit(tokens: int, answer: Action) -> None:
        play.call([tokens], answer)

    play.start(submit)
    timeline.run(case.duration_ms + DRAIN_MS)
    return play.outcome


def fixed(case: Case, setting: Fixed) -> Outcome:
    timeline = Timeline()
    play = Play(case, timeline)
    play.start(_FixedRule(play, setting).submit)
    timeline.run(case.duration_ms + DRAIN_MS)
    return play.outcome


def best_fixed(case: Case) -> tuple[float, Fixed]:
    """The lowest p99, among settings that know the upstream's workers and its request limit."""
    slots = {0, *(phase.upstream.workers for phase in case.phases)}
    settings = itertools.starmap(Fixed, itertools.product((0, 5, 20), (1, 4, 16, 256), slots))
    return min(
        (fixed(case, each).settled().percentile_ms(99), each)
        for each in settings
        if each.size > 1 or not each.wait_ms
    )


class _FixedRule:
    def __init__(self, play: Play, setting: Fixed) -> None:
        self._play, self._clock, self._setting = play, play.clock, setting
        self._spacing_ms = spacing_ms(60 * play.server.upstream.calls_per_s)
        self._waiting: deque[tuple[float, int, Action]] = deque()
        self._in_flight, self._call_at_ms, self._wake_ms = 0, 0.0, -math.inf

    def submit(self, tokens: int, answer: Action) -> None:
        self._waiting.append((self._clock.now_ms, tokens, answer))
        self._flush()

    def _flush(self) -> None:
        (wait_ms, size, slots), waiting, now_ms = self._setting, self._waiting, self._clock.now_ms
        while waiting and not 0 < slots <= self._in_flight:
            due_ms = max(self._call_at_ms, 0 if len(waiting) >= size else waiting[0][0] + wait_ms)
            if due_ms > now_ms:
                if due_ms != self._wake_ms:
                    self._wake_ms = due_ms
                    self._clock.at(due_ms, self._flush)
                return
            self._send([waiting.popleft() for _ in range(min(size, len(waiting)))])
            self._call_at_ms = now_ms + self._spacing_ms

    def _send(self, batch: list[tuple[float, int, Action]]) -> None:
        def answered() -> None:
            self._in_flight -= 1
            for _, _, answer in batch:
                answer()
            self._flush()

        self._in_flight += self._play.call([tokens for _, tokens, _ in batch], answered)
