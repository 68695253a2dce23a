"""One client's connection: it times and bounds each head, and gives aiohttp a request at a time."""

import asyncio
from enum import Enum, auto
from time import monotonic
from typing import Any, Protocol, cast

from aiohttp import web
from aiohttp.http import HttpProcessingError

from gateway.errors import GatewayError
from gateway.server import framing
from gateway.server.framing import BODY_HEADER, MAX_HEAD_BYTES, ChunkedBody
from gateway.server.heads import Identity

# Longer than a load balancer keeps an idle connection, so that it is the one to close it.
_KEEP_ALIVE_S = 3630
# Closing with input unread sends a reset, which can overtake the error.
_LINGER_S = 2
# aiohttp stops reading a body when twice this much is unread.
_READ_AHEAD_BYTES = 2**14
_ROUTE_BYTES = 1024
_USUAL_HEAD_BYTES = 4096
# A body that arrives more slowly than this falls behind, and may have to give way.
_MIN_BODY_BYTES_PER_S = 2**14
# Unwritten output up to this size counts against the connection, and more against its request.
WRITE_AHEAD_BYTES = 2**16
# Estimates of the objects behind a socket, behind aiohttp's protocol, and behind a parsed header.
SOCKET_BYTES, _HTTP_BYTES, _HEADER_BYTES = 3072, 9216, 320


class Phase(Enum):
    """What a connection is waiting for."""

    IDLE = auto()
    HEAD = auto()
    BODY = auto()
    # The gateway, or its upstream.
    ANSWER = auto()
    # The client, to read.
    WRITE = auto()


class Owner(Protocol):
    """What a connection needs of its listener."""

    server: web.Server
    read_buffer: memoryview
    # Bytes that may yet be read before `review` is due.
    credit_bytes: int

    def opened(self, connection: "Connection") -> None: ...
    def admit(self) -> None: ...
    def refused(self, connection: "Connection", reason: str) -> None: ...
    def closed(self, connection: "Connection") -> None: ...
    def review(self) -> None: ...


class Connection(asyncio.BufferedProtocol):
    __slots__ = (
        *("_buffer", "_checked_bytes", "_chunked", "_http", "_is_answering", "_is_last", "_is_new"),
        *("_is_paused", "_is_refused", "_is_upgraded", "_is_write_paused", "_left_bytes", "_owner"),
        *("_repeated", "_start", "_timer", "head_bytes", "identity", "is_body_counted", "refusal"),
        *("request", "since_s", "transport"),
    )

    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        # Made for the first whole head, so that an unfinished one costs little.
        self._http: _Http | None = None
        self.request: web.BaseRequest | None = None
        # The memory budget counts its request, with the part of the body that has yet to be read.
        self.is_body_counted = False
        # Its last head less the body's length, and what that was read as. Clients repeat it.
        self._repeated = b""
        self.identity: Identity | None = None
        # The error that it has answered with itself, in place of the handler.
        self.refusal: GatewayError | None = None
        # What aiohttp has not been given: an unfinished head, or pipelined requests.
        self._buffer = bytearray()
        self._chunked: ChunkedBody | None = None
        self._checked_bytes = self.head_bytes = self._left_bytes = 0
        self._start = b""
        self._timer: asyncio.TimerHandle | None = None
        self._is_answering = self._is_last = self._is_refused = False
        self._is_paused = self._is_write_paused = self._is_upgraded = False
        self._is_new = True
        # When it began to wait for its client.
        self.since_s = monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._set_timer(framing.HEAD_TIMEOUT_S, self._head_timed_out)
        self._owner.opened(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_refused = True
        self._clear_timer()
        self._detach(exc)
        self._owner.closed(self)

    def pause_writing(self) -> None:
        self._is_write_paused, self.since_s = True, monotonic()
        self._owner.credit_bytes -= WRITE_AHEAD_BYTES
        if self._http:
            self._http.pause_writing()

    def resume_writing(self) -> None:
        self._is_write_paused = False
        if self._http:
            self._http.resume_writing()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._owner.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self._owner.read_buffer[:nbytes].tobytes())

    def data_received(self, data: bytes) -> None:
        owner, http, nbytes = self._owner, self._http, len(data)
        if self._left_bytes >= nbytes and http and not self._buffer:
            self._left_bytes -= nbytes
            self._give_body(http, data)
        elif (
            # The usual case: a whole head and some or all of its body, on an idle connection.
            http
            and not (self._is_answering or self._buffer or self._left_bytes or self._chunked)
            and (end := data.find(b"\r\n\r\n", 0, _USUAL_HEAD_BYTES) + 4) > 4
            and (found := BODY_HEADER.search(data, 0, end))
            and found[1]
            and (left_bytes := end + int(found[1]) - nbytes) >= 0
            and data[0] > 32
            and not self._is_last
        ):
            self._is_answering, self.request, self.since_s = True, None, monotonic()
            self.head_bytes, self._left_bytes, self._start = end, left_bytes, data[:_ROUTE_BYTES]
            if (head := data[: found.start(1)] + data[found.end(1) : end]) != self._repeated:
                self._repeated, self.identity = head, None
            http.data_received(data)
        elif not self._is_refused:
            self._buffer += data
            self._advance()
        owner.credit_bytes -= nbytes
        if owner.credit_bytes < 0:
            owner.review()

    def answered(self, response: web.StreamResponse) -> None:
        self._is_answering, self.since_s = False, monotonic()
        if type(response) is web.Response:
            # aiohttp keeps a response until the next one on its connection has ended.
            response.body = None
        if not response.keep_alive:
            self._is_last = True
        elif self._is_last:
            self.transport.close()
        elif self._buffer:
            self._advance()

    def upgraded(self) -> None:
        """From here on all input is aiohttp's, like a body without end."""
        self._left_bytes, self._is_upgraded = 2**63, True
        asyncio.get_running_loop().call_soon(self._advance)

    def _advance(self) -> None:
        """Gives aiohttp as much of the buffer as it may have now."""
        buffer = self._buffer
        try:
            while buffer and not self._is_refused:
                if self._http and (self._left_bytes or self._chunked):
                    if not self._take_body(self._http):
                        return
                elif self._is_last:
                    buffer.clear()
                elif self._is_answering or not self._take_head():
                    break
        except GatewayError as error:
            reasons = {431: "head_too_large", 429: "connection_limit"}
            self.refuse(error, reasons.get(error.status, "malformed"))
        # Not for every pipelined byte: a connection that is not read cannot be seen to close.
        self._pause(self._is_answering and len(buffer) > _READ_AHEAD_BYTES)

    def _take_head(self) -> bool:
        buffer = self._buffer
        if buffer[0] in b"\r\n":
            # Some clients end a body with a spare line.
            buffer[:] = buffer.lstrip(b"\r\n")
            return True
        self._start = bytes(buffer[:_ROUTE_BYTES])
        end = buffer.find(b"\r\n\r\n", max(0, self._checked_bytes - 3), MAX_HEAD_BYTES) + 4
        if end < 4:
            framing.check_unfinished_head(buffer, self._checked_bytes)
            if not (self._checked_bytes or self._is_new):
                self.since_s = monotonic()
                self._set_timer(framing.HEAD_TIMEOUT_S, self._head_timed_out)
            self._checked_bytes = len(buffer)
            return False
        # aiohttp 3.13.0 does not enforce its own limit.
        if buffer.count(b"\n", 0, end) > framing.MAX_HEADERS + 2:
            raise framing.malformed_head()
        if self._is_new:
            self._owner.admit()
        self._clear_timer()
        self._is_new, self._is_answering, self.request = False, True, None
        self._checked_bytes, self.head_bytes, self.since_s = 0, end, monotonic()
        self._repeated, self.identity = b"", None
        head = bytes(buffer[:end])
        del buffer[:end]
        if found := BODY_HEADER.search(head):
            self._left_bytes = int(found[1] or 0)
            self._chunked = None if found[1] else ChunkedBody()
        (self._http or self._attach()).data_received(head)
        return True

    def _take_body(self, http: "_Http") -> bool:
        """Returns whether the buffer's rest can be dealt with now."""
        buffer, chunked = self._buffer, self._chunked
        # First, so that aiohttp has the last word if it wants no more.
        self._pause(False)
        if not chunked:
            data = bytes(buffer[: self._left_bytes])
            del buffer[: len(data)]
            self._left_bytes -= len(data)
            self._give_body(http, data)
            return True
        self._give_body(http, chunked.take(buffer))
        if chunked.is_done:
            self._chunked = None
        elif chunked.has_more and buffer:
            self._pause(True)
            asyncio.get_running_loop().call_soon(self._advance)
        return chunked.is_done

    def _give_body(self, http: "_Http", data: bytes) -> None:
        self.since_s = min(monotonic(), self.since_s + len(data) / _MIN_BODY_BYTES_PER_S)
        http.data_received(data)

    def _pause(self, is_paused: bool) -> None:
        if self.transport.is_closing():
            return
        if is_paused:
            self.transport.pause_reading()
        elif self._is_paused:
            self.transport.resume_reading()
        self._is_paused = is_paused

    def _attach(self) -> "_Http":
        http = self._http = _Http(self, self._owner.server)
        self._owner.credit_bytes -= _HTTP_BYTES
        http.connection_made(self.transport)
        if self._is_write_paused:
            http.pause_writing()
        return http

    def _detach(self, cause: Exception | None = None) -> None:
        """Ends aiohttp's protocol, and any request that it has, but leaves the socket open."""
        http, self._http, self.request = self._http, None, None
        self._repeated, self.identity = b"", None
        if http:
            http.transport = None
            http.connection_lost(cause)

    def _set_timer(self, delay_s: float, callback: Any) -> None:
        self._clear_timer()
        self._timer = asyncio.get_running_loop().call_later(delay_s, callback)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _head_timed_out(self) -> None:
        self.refuse(framing.head_too_slow(), "head_timeout")

    @property
    def phase(self) -> Phase:
        if self._is_write_paused or self.transport.is_closing():
            return Phase.WRITE
        if self._is_answering:
            is_owed = self._chunked or (self._left_bytes and not self._is_upgraded)
            return Phase.BODY if is_owed and self.transport.is_reading() else Phase.ANSWER
        is_unfinished = self._is_new or self._buffer or self._left_bytes or self._chunked
        return Phase.HEAD if is_unfinished else Phase.IDLE

    @property
    def held_bytes(self) -> int:
        """An estimate of the memory that admission control does not count."""
        request = self.request
        # Buffers that grow side by side leave about as much again in gaps.
        held = 2 * self._buffer.__sizeof__() if self._buffer else 0
        if self.is_body_counted and not held:
            return 0
        if request:
            # aiohttp has no public figure for the part of a body that nobody has read.
            held += getattr(request.content, "_size", 0)
            if self.phase is Phase.ANSWER and not held:
                return 0
            held += len(request.raw_headers) * _HEADER_BYTES
        if self._http:
            # Twice as bytes, and as text, which takes two bytes a character if it is not UTF-8.
            held += _HTTP_BYTES + 4 * self.head_bytes
        held += min(self.transport.get_write_buffer_size(), WRITE_AHEAD_BYTES)
        return held + SOCKET_BYTES + self.tls_bytes

    @property
    def tls_bytes(self) -> int:
        """An estimate of what TLS adds. While a request is open, the memory budget counts it."""
        return 0

    def shrink(self) -> None:
        """For an idle connection: forgets its last request, which aiohttp would keep."""
        if self._http and not self._is_last:
            self._detach()
            self._set_timer(_KEEP_ALIVE_S, self.transport.close)

    def drop_pipelined(self) -> bool:
        """Makes the current response the last, if requests wait behind it. Says whether any did."""
        if not (self._is_answering and self._buffer) or self._left_bytes or self._chunked:
            return False
        self._is_last = True
        self._advance()
        return True

    def refuse_head(self, start: bytes, error: GatewayError) -> None:
        """Refuses a new connection for how its input starts."""
        self._buffer += start
        self._start = start[:_ROUTE_BYTES]
        self.refuse(error, "malformed")

    def refuse(self, error: GatewayError | None, reason: str) -> None:
        """Ends the connection, with the error, if any, if a request is waiting for its response."""
        if self._is_refused:
            return
        self._is_refused, request, transport = True, self.request, self.transport
        if self._is_answering:
            can_answer = not (request and request.writer.output_size)
        else:
            can_answer = bool(self._buffer) and not self._chunked
        self._detach()
        self._buffer = bytearray()
        self._is_answering = False
        if error and can_answer and not transport.is_closing():
            self.refusal = error.with_traceback(None)
            transport.write(framing.error_response(error, self._start))
            transport.write_eof()
            transport.resume_reading()
            self._set_timer(_LINGER_S, transport.abort)
        else:
            transport.abort()
        self._owner.refused(self, reason)


def connection_of(http: web.BaseRequest) -> Connection:
    return http.protocol.connection  # type: ignore[attr-defined, no-any-return]


class _Http(web.RequestHandler):
    """aiohttp's protocol, made to tell its connection how each request ends."""

    __slots__ = ("connection",)

    def __init__(self, connection: Connection, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            keepalive_timeout=_KEEP_ALIVE_S,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,
            read_bufsize=_READ_AHEAD_BYTES,
            max_line_size=framing.MAX_TARGET_BYTES,
            max_field_size=MAX_HEAD_BYTES,
            max_headers=framing.MAX_HEADERS,
        )
        self.connection = connection

    def log_access(self, request: web.BaseRequest, response: web.StreamResponse, time: Any) -> None:
        if self.transport:
            self.connection.answered(response)

    def resume_reading(self, *args: Any, **kwargs: Any) -> None:
        """aiohttp 3.14 calls this twice for every body, and runs its parser again."""
        if self._reading_paused:
            super().resume_reading(*args, **kwargs)

    def set_parser(self, *args: Any, **kwargs: Any) -> None:
        super().set_parser(*args, **kwargs)
        self.connection.upgraded()

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if status != 400 or not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        # aiohttp's own message would quote the head, credentials and all.
        self.connection.refuse(framing.malformed_head(), "malformed")
        return web.Response(status=status)
