"""Replies that are handed to their caller before they have ended."""

import asyncio
from collections import deque
from collections.abc import Callable

from gateway.errors import Code, GatewayError
from gateway.pipeline.request import Stream
from gateway.upstream.client import UpstreamResponse
from gateway.upstream.meter import Meter

# How far a reader may fall behind a shared stream before it is cut off.
MAX_BEHIND_BYTES = 4 * 2**20


class Relay:
    """An upstream's own bytes, read only as fast as the caller takes them."""

    def __init__(self, answer: UpstreamResponse, closed: Callable[[Meter], None]) -> None:
        self._answer: UpstreamResponse | None = answer
        self._closed = closed
        self._meter = Meter(answer.headers.get("Content-Encoding", ""))

    async def read(self) -> bytes:
        chunk = await self._answer.read() if self._answer else b""
        if chunk:
            self._meter.feed(chunk)
        else:
            self.close()
        return chunk

    def close(self) -> None:
        answer, self._answer = self._answer, None
        if answer:
            answer.close()
            self._closed(self._meter)


class Pipe:
    """One caller's part of a shared stream. Writing never waits, so no reader holds up another."""

    def __init__(self, hung_up: Callable[[], None]) -> None:
        self._hung_up = hung_up
        self._chunks: deque[bytes] = deque()
        self._behind_bytes = 0
        self._readable = asyncio.Event()
        self._ended = self._broken = False

    def write(self, data: bytes, *, last: bool) -> None:
        if self._ended:
            return
        if self._behind_bytes > MAX_BEHIND_BYTES:
            self.close()
            return
        if data:
            self._chunks.append(data)
            self._behind_bytes += len(data)
        self._ended = last
        self._readable.set()

    def abort(self) -> None:
        """After what has been written, the reader gets an error and not a clean end."""
        if not self._ended:
            self._ended = self._broken = True
            self._readable.set()

    async def read(self) -> bytes:
        while not self._chunks and not self._ended:
            self._readable.clear()
            await self._readable.wait()
        if self._broken and not self._chunks:
            raise GatewayError(Code.upstream_unreachable)
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._behind_bytes = 0
        return data

    def close(self) -> None:
        self._chunks.clear()
        if not self._ended:
            self.abort()
            self._hung_up()


class Watched:
    """A stream, and something to tell whether it ended cleanly, unless its reader leaves first."""

    def __init__(self, stream: Stream, ended: Callable[[bool], None]) -> None:
        self._stream, self._ended = stream, ended

    async def read(self) -> bytes:
        try:
            chunk = await self._stream.read()
        except GatewayError:
            self._ended(False)
            raise
        if not chunk:
            self._ended(True)
        return chunk

    def close(self) -> None:
        self._stream.close()
