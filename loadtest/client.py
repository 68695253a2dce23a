"""A lean HTTP/1.1 client for loopback.

The load shares its cores with what it measures, and a general client costs about as much CPU
a request as the proxy under test.
"""

import asyncio
from dataclasses import dataclass
from typing import Any, cast

import orjson

HOST = "127.0.0.1"


@dataclass(slots=True)
class Response:
    status: int
    head: bytes  # In lower case.
    body: bytes

    def header(self, name: str) -> str | None:
        value = header_value(self.head, name.encode())
        return None if value is None else value.decode()


def header_value(head: bytes, name: bytes) -> bytes | None:
    """`head` is in lower case and each of its lines ends in CRLF."""
    start = head.find(b"\r\n" + name + b":")
    if start < 0:
        return None
    start += len(name) + 3
    return head[start : head.index(b"\r\n", start)].strip()


class CutOff(ConnectionResetError):
    """The connection closed before the response ended."""

    def __init__(self, partial: Response | None) -> None:
        super().__init__("closed before the response ended")
        self.partial = partial


def post_head(
    path: str, size: int, headers: dict[str, str] | None, content_type: str = "application/json"
) -> bytes:
    more = "".join(f"{name}: {value}\r\n" for name, value in headers.items()) if headers else ""
    return (
        f"POST {path} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer sk-loadtest\r\n"
        f"Content-Type: {content_type}\r\nContent-Length: {size}\r\n{more}\r\n"
    ).encode()


def post(path: str, body: Any, headers: dict[str, str] | None = None) -> bytes:
    payload = orjson.dumps(body)
    return post_head(path, len(payload), headers) + payload


def get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode()


class ResponseParser:
    """Reads one response that is framed by length or by chunks."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._head = b""
        self._length: int | None = None
        self._chunks: list[bytearray] = []

    def feed(self, data: bytes) -> Response | None:
        self._buffer += data
        if not self._head:
            end = self._buffer.find(b"\r\n\r\n")
            if end < 0:
                return None
            self._head = bytes(self._buffer[: end + 2]).lower()
            del self._buffer[: end + 4]
            if header_value(self._head, b"transfer-encoding") != b"chunked":
                self._length = int(header_value(self._head, b"content-length") or 0)
        if self._length is None:
            body = self._read_chunks()
        else:
            body = bytes(self._buffer) if len(self._buffer) >= self._length else None
        return None if body is None else Response(int(self._head[9:12]), self._head, body)

    def partial(self) -> Response | None:
        """The head and the whole chunks that have come, if the response is chunked."""
        if not self._head or self._length is not None:
            return None
        return Response(int(self._head[9:12]), self._head, b"".join(self._chunks))

    def _read_chunks(self) -> bytes | None:
        while (line_end := self._buffer.find(b"\r\n")) >= 0:
            size = int(self._buffer[:line_end], 16)
            end = line_end + 2 + size
            if len(self._buffer) < end + 2:
                break
            if size == 0:
                return b"".join(self._chunks)
            self._chunks.append(self._buffer[line_end + 2 : end])
            del self._buffer[: end + 2]
        return None


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    _parser: ResponseParser
    _waiter: asyncio.Future[Response] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def exchange(self, request: bytes) -> asyncio.Future[Response]:
        self._parser = ResponseParser()
        self._waiter = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._waiter

    def data_received(self, data: bytes) -> None:
        if self._waiter and not self._waiter.done() and (response := self._parser.feed(data)):
            self._waiter.set_result(response)

    def connection_lost(self, exc: Exception | None) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_exception(CutOff(self._parser.partial()))


class Client:
    """Kept-alive connections to one port. It never retries, so no failure is hidden."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle: list[_Connection] = []

    async def send(self, request: bytes, timeout_s: float = 10) -> Response:
        """Raises TimeoutError, or another OSError if the connection fails."""
        async with asyncio.timeout(timeout_s):
            connection = self._reuse() or await self._connect()
            try:
                response = await connection.exchange(request)
            except BaseException:
                connection.transport.abort()
                raise
        if b"\r\nconnection: close" in response.head:
            connection.transport.close()
        else:
            self._idle.append(connection)
        return response

    def hang_up(self) -> None:
        """Close the idle connections. The client can still be used."""
        while self._idle:
            self._idle.pop().transport.abort()

    def _reuse(self) -> _Connection | None:
        while self._idle:
            connection = self._idle.pop()
            if not connection.transport.is_closing():
                return connection
        return None

    async def _connect(self) -> _Connection:
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Connection, HOST, self._port))[1]


async def fetch(port: int, request: bytes, timeout_s: float = 10) -> Response:
    """One exchange on a connection of its own."""
    client = Client(port)
    try:
        return await client.send(request, timeout_s)
    finally:
        client.hang_up()
