"""Answering the requests of one session in the order in which they arrived."""

import asyncio
import sys
from collections import deque

from gateway.errors import Code, GatewayError
from gateway.pipeline.budget import FINISHING, NO_ROOM, OPTIONAL, Claim
from gateway.pipeline.response import Response, Stream
from gateway.pipeline.streams import SOCKET_BYTES
from gateway.pipeline.tenants import TenantPolicy


class Position:
    """A request's position in its session. It must be left, however the request ends."""

    def __init__(self, sessions: "Sessions", name: tuple[str, str]) -> None:
        self._sessions, self._name = sessions, name
        self._queue = sessions.queues.setdefault(name, {})
        self._is_first = asyncio.Event()
        if not self._queue:
            self._is_first.set()
        self._queue[self] = None

    @property
    def is_first(self) -> bool:
        return self._is_first.is_set()

    async def wait(self, response: Response, claim: Claim) -> None:
        """Until all before it are answered. Raises GatewayError if there is no room to wait."""
        if not (self.is_first or claim.fits(SOCKET_BYTES, FINISHING)):
            raise GatewayError(Code.queue_full, NO_ROOM)
        if response.stream and not self.is_first:
            # Left unread, the stream would keep a slot that an earlier request may be waiting for.
            response.stream = _ReadAhead(response.stream, claim.another(SOCKET_BYTES))
        await self._is_first.wait()

    def leave(self) -> None:
        del self._queue[self]
        if self._queue:
            next(iter(self._queue))._is_first.set()
        else:
            del self._sessions.queues[self._name]


class Sessions:
    def __init__(self) -> None:
        self.queues: dict[tuple[str, str], dict[Position, None]] = {}

    def join(self, tenant: TenantPolicy, session: str) -> Position:
        name = tenant.name, session
        if len(self.queues.get(name, ())) >= tenant.max_queued:
            raise GatewayError(Code.queue_full, "Too many requests of this session are open.")
        return Position(self, name)


class _ReadAhead:
    def __init__(self, stream: Stream, claim: Claim) -> None:
        self._stream, self._claim = stream, claim
        self._chunks: deque[bytes] = deque()
        self._error: GatewayError | None = None
        self._ended = self._wanted = False
        self._task = asyncio.create_task(self._fill())

    async def _fill(self) -> None:
        try:
            while self._claim.fits(0, OPTIONAL) and not (self._ended or self._wanted):
                if chunk := await self._stream.read():
                    self._chunks.append(chunk)
                    self._claim.add(sys.getsizeof(chunk))
                else:
                    self._ended = True
                    self._claim.add(-SOCKET_BYTES)
        except GatewayError as error:
            self._error = error
            self._stream.close()

    async def read(self) -> bytes:
        self._wanted = True
        if not self._chunks:
            await self._task
        if self._chunks:
            self._claim.add(-sys.getsizeof(self._chunks[0]))
            return self._chunks.popleft()
        if self._error:
            raise self._error
        return b"" if self._ended else await self._stream.read()

    def close(self) -> None:
        self._task.cancel()
        self._chunks.clear()
        self._claim.release()
        self._stream.close()
