"""A set ordered by score: what a Redis sorted set is to the Lua scripts."""

import heapq
from itertools import count
from typing import Generic, TypeVar

T = TypeVar("T")

_serial = count()


class Ranking(Generic[T]):
    __slots__ = ("_current", "_heap")

    def __init__(self) -> None:
        self._current: dict[T, tuple[float, str, int, T]] = {}
        # Also holds replaced rows, until they reach the top or outnumber the others.
        self._heap: list[tuple[float, str, int, T]] = []

    def __len__(self) -> int:
        return len(self._current)

    def __contains__(self, member: T) -> bool:
        return member in self._current

    def set(self, member: T, score: float, name: str = "") -> None:
        row = self._current.get(member)
        if row is not None and row[0] == score:
            return
        row = self._current[member] = (score, name, next(_serial), member)
        heapq.heappush(self._heap, row)
        if len(self._heap) > 2 * len(self._current) + 32:
            self._heap = sorted(self._current.values())

    def discard(self, member: T) -> None:
        if self._current.pop(member, None) is not None and not self._current:
            self._heap.clear()

    def first(self) -> tuple[float, T]:
        """The lowest score and its member; among equals, by name, then age. Must not be empty."""
        heap = self._heap
        while self._current.get(heap[0][-1]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0], heap[0][-1]
