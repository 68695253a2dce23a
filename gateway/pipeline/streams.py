"""Responses that are handed to their caller before they have ended."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from gateway.apis.usage import UsageFormat, UsageReader
from gateway.errors import Code, GatewayError
from gateway.pipeline.accounting import ObservedUsage
from gateway.pipeline.budget import RESPONSE, Claim
from gateway.pipeline.response import Response, Stream
from gateway.upstream.client import UpstreamResponse
from gateway.upstream.encodings import StreamDecoder
from gateway.upstream.headers import Header

# How far a reader may fall behind a shared stream before it is disconnected.
MAX_BEHIND_BYTES = 4 * 2**20

# What the buffers around one connection hold once it has stopped moving.
SOCKET_BYTES = 2**19
CHUNK_BYTES = 2**17
_UNCOUNTED_BYTES = 2**13

_EVENTS = {"Content-Type": "text/event-stream"}


def observed_by(reader: UsageReader, *, complete: bool = True) -> ObservedUsage:
    return ObservedUsage(reader.finish(), reader.estimated_output, complete)


def in_chunks(body: bytes) -> Iterator[bytes]:
    return (body[at : at + CHUNK_BYTES] for at in range(0, len(body), CHUNK_BYTES))


class Relay:
    """An upstream's own bytes, read only as fast as the caller takes them."""

    def __init__(
        self,
        source: UpstreamResponse,
        usage_format: UsageFormat,
        start: bytes = b"",
        claim: Claim | None = None,
    ) -> None:
        """`start` has been read from the source already, and `claim` counts it."""
        self._start = deque(in_chunks(start)) if start else None
        self._claim = claim
        self._source: UpstreamResponse | None = source
        self._reader = UsageReader(usage_format, source.headers)
        encoding = source.headers.get("Content-Encoding", "identity")
        self._decoder = None if encoding == "identity" else StreamDecoder(encoding)
        self._complete = False
        self._callbacks: list[Callable[[], object]] = []

    def on_close(self, callback: Callable[[], object]) -> None:
        self._callbacks.append(callback)

    async def read(self) -> bytes:
        if self._start:
            chunk = self._start.popleft()
        else:
            self._claim = None
            chunk = await self._source.read() if self._source else b""
        if chunk:
            self._reader.feed(self._decoder.decode(chunk) if self._decoder else chunk)
        else:
            self._complete = True
            self.close()
        return chunk

    def observed(self) -> ObservedUsage:
        return observed_by(self._reader, complete=self._complete)

    def close(self) -> None:
        source, self._source, self._start, self._claim = self._source, None, None, None
        if source:
            source.close()
            while self._callbacks:
                self._callbacks.pop(0)()


class Pipe:
    """One caller's part of a shared stream. Writing never waits, so no reader holds up another."""

    def __init__(
        self,
        usage_format: UsageFormat,
        on_open: Callable[[Response], None],
        on_hang_up: Callable[[], None],
    ) -> None:
        """`on_open` is given the caller's response, when there is a first chunk for it."""
        self._on_open, self._on_hang_up = on_open, on_hang_up
        self._reader = UsageReader(usage_format, _EVENTS)
        self._chunks: deque[bytes] = deque()
        self._behind_bytes = 0
        self.claim: Claim | None = None
        self._readable = asyncio.Event()
        self.opened = self.ended = self.abandoned = self._broken = False

    def write(self, headers: Sequence[Header], data: bytes, *, last: bool) -> None:
        if not (self.opened or self.ended):
            self.opened = True
            self._on_open(Response(200, headers, stream=self))
        if self._behind_bytes > _UNCOUNTED_BYTES and not self._may_lag():
            self.close()
        if self.ended:
            return
        if data:
            self._reader.feed(data)
            self._chunks.append(data)
            self._behind_bytes += len(data)
        self.ended = last
        self._readable.set()

    def _may_lag(self) -> bool:
        claim = self.claim
        has_room = not claim or claim.take(self._behind_bytes - claim.size, RESPONSE)
        return has_room and self._behind_bytes <= MAX_BEHIND_BYTES

    def abort(self) -> None:
        """After what has been written, the reader gets an error and not a clean end."""
        if not self.ended:
            self.ended = self._broken = True
            self._readable.set()

    async def read(self) -> bytes:
        while not self._chunks and not self.ended:
            self._readable.clear()
            await self._readable.wait()
        if self._broken and not self._chunks:
            raise GatewayError(Code.upstream_unreachable)
        data = b"".join(self._chunks)
        self._chunks.clear()
        self._behind_bytes = 0
        if self.claim:
            self.claim.release()
        return data

    def observed(self) -> ObservedUsage:
        return observed_by(self._reader, complete=not self._broken)

    def close(self) -> None:
        self._chunks.clear()
        if self.claim:
            self.claim.release()
        if not self.ended:
            self.abandoned = True
            self.abort()
            self._on_hang_up()


class ObservedStream:
    """Reports whether a stream ended cleanly or broke. It reports nothing if its reader leaves."""

    def __init__(self, stream: Stream, on_end: Callable[[bool], None]) -> None:
        self._stream, self._on_end = stream, on_end

    async def read(self) -> bytes:
        try:
            chunk = await self._stream.read()
        except GatewayError:
            self._on_end(False)
            raise
        if not chunk:
            self._on_end(True)
        return chunk

    def close(self) -> None:
        self._stream.close()
