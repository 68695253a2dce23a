"""Simulated time: a list of actions, run in the order in which they are due."""

import heapq
import itertools
from collections.abc import Callable
from typing import Protocol

Action = Callable[[], object]


class Clock(Protocol):
    @property
    def now_ms(self) -> float: ...

    def at(self, at_ms: float, action: Action) -> None: ...


class Timeline:
    def __init__(self) -> None:
        self.now_ms = 0.0
        self._actions: list[tuple[float, int, Action]] = []
        self._order = itertools.count()

    def at(self, at_ms: float, action: Action) -> None:
        heapq.heappush(self._actions, (at_ms, next(self._order), action))

    def run(self, until_ms: float) -> None:
        actions = self._actions
        while actions and actions[0][0] <= until_ms:
            self.now_ms, _, action = heapq.heappop(actions)
            action()
