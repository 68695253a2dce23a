"""A listening port, which keeps its connections within their share of descriptors and memory."""

import asyncio
import ssl
from collections.abc import Callable
from time import monotonic
from typing import Any

from aiohttp import web

from gateway.config.settings import MB
from gateway.config.values import Address
from gateway.errors import Code, GatewayError
from gateway.server.connection import SOCKET_BYTES, Connection, Phase
from gateway.server.framing import MAX_HEAD_BYTES
from gateway.server.tls import TlsConnection
from gateway.telemetry.metrics import Metrics
from gateway.upstream.client import descriptor_limit

_BACKLOG = 4096
_REVIEW_S = 5
_SHRINK_AFTER_S = 10
# While memory is short, input is left with the kernel, which slows its senders down.
_SMALL_READ_BYTES = 2**13
_REUSED_BYTES = 2**22
# For Redis, files, name lookups and the event loop.
_OWN_DESCRIPTORS = 32
_QUEUE_DESCRIPTORS = 4096
# Who gives up a descriptor, in order, and after waiting how long for their client.
_GIVES_WAY_S = {Phase.HEAD: 1, Phase.IDLE: 0, Phase.BODY: 1, Phase.WRITE: 10}
_RANKS = {phase: rank for rank, phase in enumerate(_GIVES_WAY_S)}
_REASONS = (
    *("head_too_large", "head_timeout", "malformed", "tls_handshake", "connection_limit"),
    *("evicted_for_descriptors", "evicted_for_memory"),
)


def _reuse_large_buffers() -> None:
    """glibc gives the kernel back any free memory beyond twice the largest block freed so far.

    Each batch's reply would then be faulted in again, a page at a time.
    """
    bytes(_REUSED_BYTES)


def admin_cap() -> int:
    return max(2, min(64, descriptor_limit() // 16))


def proxy_cap(queued: Callable[[], int]) -> int:
    """Each connection leaves a descriptor for its upstream call, but a long queue shares some."""
    limit = descriptor_limit()
    # An eighth is for the admin port, and for connections that are being refused.
    share = limit - limit // 8 - _OWN_DESCRIPTORS
    if share <= 2 * _QUEUE_DESCRIPTORS:
        return max(2, share // 2)
    return min((share + queued()) // 2, share - _QUEUE_DESCRIPTORS)


class Listener:
    def __init__(
        self,
        name: str,
        metrics: Metrics,
        max_bytes: int,
        cap: Callable[[], int],
        *,
        always_admits: bool = False,
    ) -> None:
        """With `always_admits`, even an open request gives way to a new connection."""
        self._max_bytes, self._read_cap, self._always_admits = max_bytes, cap, always_admits
        self._open = metrics.connections[name]
        self._dropped = {reason: metrics.connections_dropped[name, reason] for reason in _REASONS}
        # Both are ordered sets, with the oldest first.
        self.connections: dict[Connection, None] = {}
        self._refused: dict[Connection, None] = {}
        # One for all: a connection copies what it has read before the next one reads.
        self.read_buffer = self._whole_buffer = memoryview(bytearray(MAX_HEAD_BYTES))
        self.credit_bytes = max_bytes // 8
        self._cap, self._next_search_s = cap(), 0.0
        self._runner: web.BaseRunner | None = None
        self._socket: asyncio.Server | None = None
        # For new connections. Open ones keep the certificate that they began with.
        self.tls: ssl.SSLContext | None = None

    async def start(self, runner: web.BaseRunner, address: Address) -> None:
        """Raises OSError. Call `stop` either way."""
        _reuse_large_buffers()
        await runner.setup()
        assert runner.server
        self._runner, self.server = runner, runner.server
        make_request = self.server.request_factory

        def note_request(message: Any, body: Any, http: Any, writer: Any, task: Any) -> Any:
            request = http.connection.request = make_request(message, body, http, writer, task)
            return request

        self.server.request_factory = note_request
        self._socket = await asyncio.get_running_loop().create_server(
            self._connect, address.host, address.port, backlog=_BACKLOG
        )
        self.address = Address(*self._socket.sockets[0].getsockname()[:2])

    def _connect(self) -> Connection:
        return TlsConnection(self, self.tls) if self.tls else Connection(self)

    async def run(self) -> None:
        """Runs until cancelled."""
        while True:
            for _ in range(_REVIEW_S):
                await asyncio.sleep(1)
                self._keep_cap()
            self.review()

    async def stop(self) -> None:
        if self._socket:
            self._socket.close()
        if self._runner:
            await self._runner.cleanup()
        for connection in (*self.connections, *self._refused):
            connection.transport.abort()

    @property
    def is_writing(self) -> bool:
        return any(each.transport.get_write_buffer_size() for each in self.connections)

    @property
    def _spare(self) -> int:
        """How many may wait over the cap to be refused, and how many more to read their error."""
        return self._cap // 32 + 2

    def opened(self, connection: Connection) -> None:
        self._open.value += 1
        self.connections[connection] = None
        self._keep_cap()
        self.credit_bytes -= SOCKET_BYTES
        if self.credit_bytes < 0:
            self.review()

    def admit(self) -> None:
        """For a connection's first request, whose route shapes the error. Raises GatewayError."""
        if len(self.connections) > self._cap and not self._always_admits:
            raise self._over_cap()

    def refused(self, connection: Connection, reason: str) -> None:
        self._dropped[reason].value += 1
        self.connections.pop(connection, None)
        self._refused[connection] = None
        while len(self._refused) > self._spare:
            oldest = next(iter(self._refused))
            del self._refused[oldest]
            # Its timer ends it if the error cannot be written.
            oldest.transport.close()

    def closed(self, connection: Connection) -> None:
        self._open.value -= 1
        self.connections.pop(connection, None)
        self._refused.pop(connection, None)

    def _over_cap(self) -> GatewayError:
        message = f"The gateway is at its limit of {self._cap} connections."
        return GatewayError(Code.queue_full, message)

    def _keep_cap(self) -> None:
        self._cap, now_s = self._read_cap(), monotonic()
        excess = len(self.connections) - self._cap
        if excess <= 0 or (excess <= self._spare and now_s < self._next_search_s):
            return
        phases = {each: each.phase for each in self.connections}
        overdue = [
            each
            for each, phase in phases.items()
            if phase in _RANKS and now_s - each.since_s >= _GIVES_WAY_S[phase]
        ]
        overdue.sort(key=lambda each: (_RANKS[phases[each]], each.since_s))
        # More than are needed, so that a flood does not cost a search for each connection.
        evicted = dict.fromkeys(overdue[: excess + self._cap // 32])
        if len(evicted) < excess:
            self._next_search_s = now_s + 0.05
        if len(evicted) < excess - self._spare:
            rest = [each for each in phases if each not in evicted]
            heads = [each for each in rest if phases[each] is Phase.HEAD]
            count = excess - len(evicted) - self._spare // 2
            evicted |= dict.fromkeys((rest if self._always_admits else heads)[:count])
        for each in evicted:
            each.refuse(self._over_cap(), "evicted_for_descriptors")

    def review(self) -> None:
        """Measures what the connections hold, and evicts those that hold most for longest.

        It is due whenever an eighth of the limit has been read, so no request pays for a count.
        What is read can triple once parsed, so it leaves three eighths free.
        """
        now_s, is_short = monotonic(), self.read_buffer is not self._whole_buffer
        for each in self.connections:
            if (is_short or now_s - each.since_s > _SHRINK_AFTER_S) and each.phase is Phase.IDLE:
                each.shrink()
        held = {each: size for each in self.connections if (size := each.held_bytes)}
        total, allowed = sum(held.values()), self._max_bytes * 5 // 8
        self.credit_bytes = self._max_bytes // 8
        self.read_buffer = self._whole_buffer
        if total > self._max_bytes // 4:
            self.read_buffer = self._whole_buffer[:_SMALL_READ_BYTES]
        if total <= allowed:
            return
        message = f"Unread requests are over the limit of {self._max_bytes / MB:.0f} MB."
        for each in sorted(held, key=lambda each: held[each] * (each.since_s - now_s - 0.1)):
            if each.phase is Phase.IDLE and each.request and not each.tls_bytes:
                each.shrink()
            elif each.drop_pipelined():
                self._dropped["evicted_for_memory"].value += 1
            else:
                each.refuse(GatewayError(Code.queue_full, message), "evicted_for_memory")
            total -= held[each] - (each.held_bytes if each in self.connections else 0)
            if total <= allowed:
                return
