"""Putting a list's response together from its pieces: whole, or a few rows at a time."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from gateway.batching.base import Json, SplitError
from gateway.batching.lists import ListBatcher, ListResponse
from gateway.batching.usage import add_usage
from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import Claim
from gateway.pipeline.streams import CHUNK_BYTES


class Assembly:
    """A stream. Every list API's response is one list of results, and then everything else."""

    def __init__(self, batcher: ListBatcher, claim: Claim | None) -> None:
        self._batcher, self._claim = batcher, claim
        # Adds the next pieces, if there are any left.
        self.fetch_more: Callable[[Assembly], Awaitable[None]] | None = None
        self._head: Any = None
        self._counts: Json | None = None
        self._rows: deque[Any] = deque()
        # For each row that has been written, what of it belongs after that list.
        self._rests: list[Any] = []
        self._ended = False

    def add(self, piece: ListResponse, size: int) -> None:
        if self._counts is None:
            self._head, self._counts = piece.head, piece.counts
        else:
            self._counts = add_usage(self._counts, piece.counts)
        self._rows += piece.rows
        if self._claim:
            self._claim.add(size)

    def whole(self) -> ListResponse:
        return ListResponse(self._head, list(self._rows), self._counts or {})

    async def read(self) -> bytes:
        if self._ended:
            return b""
        if not self._rows and self.fetch_more:
            await self.fetch_more(self)
        if not self._rows:
            self._ended = True
            frame = self._frame()
            return frame[frame.index(b"]") :]
        is_first, entries, size = not self._rests, [], 0
        while self._rows and size < CHUNK_BYTES:
            entry, rest = self._batcher.divide(self._rows.popleft(), len(self._rests))
            self._rests.append(rest)
            entries.append(entry)
            size += len(entry)
        if self._claim:
            self._claim.add(-min(size, self._claim.size))
        opening = self._frame().partition(b"[")[0] + b"[" if is_first else b","
        return opening + b",".join(entries)

    def _frame(self) -> bytes:
        try:
            return self._batcher.write(self._head, self._rests, self._counts or {})
        except SplitError:
            raise GatewayError(Code.upstream_error) from None

    def close(self) -> None:
        self._rows.clear()
        self._rests, self.fetch_more, self._ended = [], None, True
        if self._claim:
            self._claim.release()
